//! Decides which passes are timed, and when the plan is reviewed.

use super::trial::TRIAL_PASSES;
use crate::engine::callers::Ended;
use crate::profile::{LONGEST_LOOP, Order, differ};
use std::time::Duration;

/// A workload is expected to last this many times as long as it has so far.
pub const HORIZON: f64 = 16.0;
/// Planning may take this share of the time, once the first passes are over.
const PLANNING_SHARE: f64 = 0.02;

#[derive(Default)]
pub struct Schedule {
    /// How many passes are timed after a change, and how many of those are left.
    passes_to_time: u32,
    timed_left: u32,
    is_paused: bool,
    is_review_due: bool,
    /// The order and the seconds of the last pass, and whether it led from one loop into another.
    last: Option<(Order, f64, bool)>,
    workload: Life,
    /// Passes so far, whatever their workload, and the count at which a review has been booked.
    passes: u64,
    booked: Option<u64>,
    /// Reviews that are made whatever they cost, and the time that all have taken.
    free_reviews: u32,
    planning_time: Duration,
}

/// The current workload so far.
#[derive(Default)]
struct Life {
    order: Order,
    passes: u64,
    /// The count of passes at which the plan is next reviewed.
    next_review: u64,
    better_plans: u32,
    /// The largest share of the time that a plan was to save, and did not.
    broken_promise: f64,
}

impl Schedule {
    pub fn new(passes_to_time: u32) -> Self {
        Self { passes_to_time, free_reviews: 3, ..Self::default() }
    }

    pub fn wants_timing(&self) -> bool {
        !self.is_paused && self.timed_left > 0
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn pause(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    pub fn time_passes(&mut self, count: u32) {
        self.timed_left = count;
    }

    /// `run` passes in a row have now had this order. A model that does not stream gains nothing from being timed again.
    /// Nobody can tell beforehand which pass of a pipeline's loop will lead on to the next stage, so all of those are timed.
    pub fn end_pass(&mut self, pass: &Ended, run: u32, streams: bool, is_pipeline: bool) {
        self.timed_left =
            self.timed_left.saturating_sub(u32::from(pass.trace.is_some() && !(is_pipeline && run <= LONGEST_LOOP)));
        if streams && self.last.is_some_and(|(order, seconds, _)| order != pass.order || differ(seconds, pass.seconds))
        {
            self.timed_left = self.timed_left.max(self.passes_to_time);
        }
        self.last = Some((pass.order, pass.seconds, pass.is_transition));
        (self.passes, self.workload.passes) = (self.passes + 1, self.workload.passes + 1);
        self.is_review_due |= self.booked.take_if(|booked| self.passes >= *booked).is_some();
    }

    /// Times may seem new through noise, again and again. A new order is always worth a review.
    pub fn begin_workload(&mut self, order: Order) {
        self.free_reviews = self.free_reviews.max(u32::from(self.workload.order != order));
        let broken_promise = if self.workload.order == order { self.workload.broken_promise } else { 0.0 };
        self.workload = Life { order, passes: 1, next_review: 1, better_plans: 0, broken_promise };
    }

    /// Reviews grow rarer as a workload lasts.
    pub fn is_review_round(&self) -> bool {
        self.workload.passes >= self.workload.next_review
    }

    pub fn is_review_due(&self) -> bool {
        self.is_review_due
    }

    /// Books a review for when so many passes have ended. `false` if they have already.
    pub fn book_review(&mut self, passes: u64) -> bool {
        self.booked = Some(passes).filter(|passes| self.passes < *passes);
        self.booked.is_some()
    }

    pub fn ask_for_review(&mut self) {
        self.is_review_due = true;
    }

    /// Whether to review now: if that was asked for, or if it is a round for one and a runtime of this `age` has time.
    /// A pass that led into a loop says nothing of it, unless the loop is known from an earlier request.
    pub fn take_review(&mut self, age: Duration, knows_request: bool) -> bool {
        let has_time = self.free_reviews > 0 || self.planning_time < age.mul_f64(PLANNING_SHARE);
        let is_round = self.last.is_some_and(|(.., is_transition)| match is_transition {
            true => knows_request,
            false => self.is_review_round() && has_time,
        });
        let is_due = std::mem::take(&mut self.is_review_due) || (is_round && !self.is_paused);
        if is_due {
            self.workload.next_review = self.workload.passes + (self.workload.passes / 2).max(1);
            self.last.iter_mut().for_each(|(.., is_transition)| *is_transition = false);
        }
        is_due
    }

    pub fn end_review(&mut self, took: Duration, found_better: bool) {
        self.free_reviews = self.free_reviews.saturating_sub(1);
        self.planning_time += took;
        self.workload.better_plans += u32::from(found_better);
    }

    /// The next passes show what a new plan costs.
    pub fn begin_plan(&mut self) {
        self.timed_left = self.timed_left.max(self.passes_to_time.min(TRIAL_PASSES));
    }

    /// The passes that the workload probably has left.
    pub fn passes_to_come(&self) -> f64 {
        HORIZON * self.workload.passes as f64
    }

    /// The share of the time that a plan must promise to save, if the first must promise `least`. Each better plan makes the
    /// next less credible, so that noise cannot flip the plan, and so does one that lost.
    pub fn least_gain(&self, least: f64) -> f64 {
        least * f64::from(1 + self.workload.better_plans.min(5)) + self.workload.broken_promise
    }

    pub fn note_loss(&mut self, promise: f64) {
        self.workload.broken_promise = self.workload.broken_promise.max(promise);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pass(uses: u64, seconds: f64) -> Ended {
        Ended { order: Order { uses, models: 1 }, seconds, trace: None, is_disturbed: false, is_transition: false }
    }

    #[test]
    fn passes_are_timed_again_when_their_order_or_time_changes_but_only_if_weights_stream() {
        for (next, streams, is_timed) in [
            (pass(1, 1.1), true, false),
            (pass(2, 1.0), true, true),
            (pass(1, 2.0), true, true),
            (pass(2, 2.0), false, false),
        ] {
            let mut schedule = Schedule::new(3);
            schedule.end_pass(&pass(1, 1.0), 1, streams, false);
            schedule.end_pass(&next, 1, streams, false);
            assert_eq!(schedule.wants_timing(), is_timed);
        }
    }

    #[test]
    fn a_booked_review_comes_even_if_planning_has_taken_its_share() {
        let mut schedule = Schedule { free_reviews: 0, ..Schedule::new(3) };
        assert!(schedule.book_review(3));
        let is_reviewed = |run| {
            schedule.end_pass(&pass(1, 1.0), run, true, false);
            schedule.take_review(Duration::ZERO, false)
        };
        assert_eq!([1, 2, 3, 4].map(is_reviewed), [false, false, true, false]);
        assert!(!schedule.book_review(3));
    }

    #[test]
    fn reviews_grow_rarer_and_stop_while_planning_has_taken_its_share() {
        let reviews = |age: Duration| {
            let mut schedule = Schedule::new(3);
            let is_reviewed = |run: &u32| {
                schedule.end_pass(&pass(1, 1.0), *run, true, false);
                let is_due = schedule.take_review(age, false);
                is_due.then(|| schedule.end_review(Duration::from_secs(1), false)).is_some()
            };
            (1..=20).filter(is_reviewed).collect::<Vec<_>>()
        };
        assert_eq!(reviews(Duration::from_secs(1000)), [1, 2, 3, 4, 6, 9, 13, 19]);
        assert_eq!(reviews(Duration::from_secs(10)), [1, 2, 3]);
    }
}
