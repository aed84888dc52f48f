//! Decides which passes are timed, and when the plan is reviewed.

use super::recorder::Ended;
use crate::profile::differ;
use std::time::{Duration, Instant};

/// A workload is expected to last this many times as long as it has so far.
const HORIZON: f64 = 16.0;
/// Planning may take this share of the time, once the first passes are over.
const PLANNING_SHARE: f64 = 0.02;

pub struct Schedule {
    /// How many passes are timed after a change, and how many of those are left.
    passes_to_time: u32,
    pub timed_left: u32,
    pub is_paused: bool,
    /// The pass under way is loading weights for a better plan, so its times say nothing.
    pub is_settling: bool,
    pub review_is_due: bool,
    /// The last pass, timed or not.
    last: Option<Ended>,
    workload: Life,
    /// Reviews that are made whatever they cost, and the time that all have taken.
    free_reviews: u32,
    planning_time: Duration,
    made: Instant,
}

/// The current workload so far.
#[derive(Default)]
struct Life {
    order: u64,
    passes: u64,
    /// The count of passes at which the plan is next reviewed.
    next_review: u64,
    better_plans: u32,
}

impl Schedule {
    pub fn new(passes_to_time: u32) -> Self {
        Self {
            passes_to_time,
            timed_left: 0,
            is_paused: false,
            is_settling: false,
            review_is_due: false,
            last: None,
            workload: Life::default(),
            free_reviews: 3,
            planning_time: Duration::ZERO,
            made: Instant::now(),
        }
    }

    pub fn wants_timing(&self) -> bool {
        !self.is_paused && self.timed_left > 0
    }

    /// A model that does not stream gains nothing from being timed again.
    pub fn end_pass(&mut self, pass: Ended, was_timed: bool, streams: bool) {
        self.timed_left = self.timed_left.saturating_sub(u32::from(was_timed));
        let has_changed = |last: &Ended| last.order != pass.order || differ(last.seconds, pass.seconds);
        if streams && self.last.as_ref().is_some_and(has_changed) {
            self.timed_left = self.timed_left.max(self.passes_to_time);
        }
        self.last = Some(pass);
        self.workload.passes += 1;
    }

    /// Times may seem new through noise, again and again. A new order is always worth a review.
    pub fn begin_workload(&mut self, order: u64) {
        self.free_reviews = self.free_reviews.max(u32::from(self.workload.order != order));
        self.workload = Life { order, passes: 1, next_review: 1, better_plans: 0 };
    }

    /// Reviews grow rarer as a workload lasts.
    pub fn is_review_round(&self) -> bool {
        self.workload.passes >= self.workload.next_review
    }

    /// Asks for a review if there is news, or else if it is a round for one and there is time.
    pub fn consider_review(&mut self, has_news: bool) {
        let has_time = self.free_reviews > 0 || self.planning_time < self.made.elapsed().mul_f64(PLANNING_SHARE);
        if has_news || (self.is_review_round() && has_time && !self.is_paused) {
            self.workload.next_review = self.workload.passes + (self.workload.passes / 2).max(1);
            self.review_is_due = true;
        }
    }

    pub fn end_review(&mut self, took: Duration, found_better: bool) {
        self.free_reviews = self.free_reviews.saturating_sub(1);
        self.planning_time += took;
        self.workload.better_plans += u32::from(found_better);
    }

    /// The next passes show what a new plan costs.
    pub fn begin_plan(&mut self) {
        self.timed_left = self.timed_left.max(self.passes_to_time.min(3));
    }

    /// The passes that the workload probably has left.
    pub fn passes_to_come(&self) -> f64 {
        HORIZON * self.workload.passes as f64
    }

    /// A factor on the gain that a plan must promise. Each better plan makes the next less credible, so that noise cannot
    /// flip the plan.
    pub fn gain_factor(&self) -> f64 {
        f64::from(1 + self.workload.better_plans.min(5))
    }
}
