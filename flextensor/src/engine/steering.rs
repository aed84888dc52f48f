//! Makes plans, and decides whether a better one is worth changing to.

use super::allowance::Allowance;
use super::packer::{self, Packer};
use super::recorder::{Ended, Recorder};
use super::schedule::Schedule;
use super::store::Store;
use super::weight::Weight;
use super::workload::{Knowledge, Packing, too_small};
use crate::error::Result;
use crate::planner::{self, Choice, Placement, Plan, Workload};
use std::time::Instant;

/// A new plan must be predicted to save this share of the time; more if the order is irregular.
const LEAST_GAIN: (f64, f64) = (0.03, 0.10);
/// Bytes a second at which a weight is surveyed or packed by all the threads that do so, roughly.
const PACKING_RATE: f64 = 6e9;

pub struct Steering {
    pub knowledge: Knowledge,
    pub allowance: Allowance,
    pub plan: Plan,
    /// With a value, the aim is the least memory within this slowdown.
    pub max_slowdown: Option<f64>,
    /// `None` if packing is off.
    pub packer: Option<Packer>,
    pub schedule: Schedule,
    pub notes: Vec<String>,
}

impl Steering {
    pub fn new(allowance: Allowance, max_slowdown: Option<f64>, packer: Option<Packer>, passes_to_time: u32) -> Self {
        Self {
            knowledge: Knowledge::default(),
            allowance,
            plan: Plan::default(),
            max_slowdown,
            packer,
            schedule: Schedule::new(passes_to_time),
            notes: Vec::new(),
        }
    }

    pub fn end_pass(&mut self, pass: Ended, recorder: &mut Recorder, store: &mut Store) {
        if std::mem::take(&mut self.schedule.is_settling) {
            store.device.take_link_time();
            return;
        }
        self.schedule.end_pass(pass, recorder.is_timing, self.plan.ring > 0);
        let is_surveying = self.packer.as_ref().is_some_and(Packer::is_busy);
        if recorder.is_timing || self.schedule.is_review_round() || is_surveying {
            let (bytes, seconds) = store.device.take_link_time();
            // A survey shares the link, and would make it seem slower than it is.
            if !is_surveying && !self.schedule.is_paused {
                self.knowledge.profile.link.add(bytes, seconds);
            }
        }
        while let Some(timed) = recorder.take_resolved() {
            self.knowledge.declared.clear();
            let order = timed.order;
            if self.knowledge.profile.add(timed) {
                self.schedule.begin_workload(order);
            }
        }
        let has_forms = self.packer.as_mut().is_some_and(|packer| packer.end_pass(&mut store.weights));
        self.schedule.consider_review(has_forms || store.streams_trained);
    }

    /// The plan for a budget, by the user's aim.
    pub fn plan_for(&self, store: &Store, workload: &Workload, budget: u64) -> Result<Plan> {
        let plan = |workload| match self.max_slowdown {
            Some(slowdown) => planner::leanest(workload, budget, slowdown),
            None => planner::fastest(workload, budget),
        };
        let mut preferred: Option<Workload> = None;
        for (id, _) in store.weights.iter().filter(|(_, weight)| weight.stays) {
            preferred.get_or_insert_with(|| workload.clone()).items[id].fixed.get_or_insert(Placement::Resident);
        }
        preferred.as_ref().and_then(plan).or_else(|| plan(workload)).ok_or_else(|| too_small(store, workload, budget))
    }

    /// Plans again and follows the plan, whatever it gains. No operator may hold anything.
    pub fn replan(&mut self, store: &mut Store, progress: impl FnMut(u64, u64)) -> Result<()> {
        let (workload, _) = self.knowledge.workload(store, Packing::Ready);
        self.allowance.bytes = self.allowance.at_least(&workload);
        let plan = self.plan_for(store, &workload, self.allowance.bytes)?;
        self.adopt(store, plan, progress)
    }

    fn adopt(&mut self, store: &mut Store, plan: Plan, progress: impl FnMut(u64, u64)) -> Result<()> {
        store.follow(&plan, progress)?;
        let count = |wanted: fn(&Choice) -> bool| plan.choices.iter().filter(|choice| wanted(choice)).count();
        let (resident, packed) = (count(|choice| choice.resident), count(|choice| choice.packed));
        tracing::debug!(
            resident,
            packed,
            ring = plan.ring,
            peak = plan.peak,
            seconds = plan.seconds,
            "following a new plan"
        );
        store.counters.plans += 1;
        self.plan = plan;
        self.schedule.begin_plan();
        Ok(())
    }

    /// Follows the device's free memory. Says whether the plan changed. No operator may hold anything.
    pub fn poll_memory(&mut self, store: &mut Store) -> Result<bool> {
        let capacity = store.device.capacity()?;
        self.allowance.measure(capacity, store.held, store.peak_held);
        if !self.allowance.follow(capacity, store.held, self.plan.peak) {
            return Ok(false);
        }
        let must_shrink = self.allowance.bytes < self.plan.peak;
        if must_shrink {
            self.replan(store, |_, _| {})?;
        }
        self.schedule.review_is_due |= !must_shrink;
        Ok(must_shrink)
    }

    /// Changes to a better plan if that pays within `passes`, or else within the workload's expected life. Says whether
    /// it did. No operator may hold anything.
    pub fn review(&mut self, store: &mut Store, passes: Option<f64>) -> Result<bool> {
        (self.schedule.review_is_due, store.streams_trained) = (false, false);
        let streams = self.plan.ring > 0
            || self.plan.scratch > 0
            || store.weights.iter().any(|(_, weight)| !weight.choice.resident);
        if !streams && self.max_slowdown.is_none() {
            return Ok(false);
        }
        let began = Instant::now();
        let (workload, period) = self.knowledge.workload(store, Packing::Ready);
        let periods = passes.unwrap_or(self.schedule.passes_to_come()) / period as f64;
        let Ok(plan) = self.plan_for(store, &workload, self.allowance.bytes.max(self.plan.peak)) else {
            return Ok(false);
        };
        let now = planner::pass_seconds(&workload, &self.plan.choices, self.plan.ring);
        let is_better = self.is_better(store, &workload, &plan, now, periods);
        tracing::trace!(
            now,
            best = plan.seconds,
            compute = workload.compute_seconds(),
            link = workload.link.rate,
            unpack = workload.unpacking.rate,
            "reviewed the plan"
        );
        self.consider_packing(store, &workload, plan.seconds.min(now), periods);
        self.schedule.end_review(began.elapsed(), is_better);
        if is_better {
            self.adopt(store, plan, |_, _| {})?;
        }
        Ok(is_better)
    }

    /// Whether `plan` beats the one in force, whose period takes `now`, over so many periods.
    fn is_better(&self, store: &Store, workload: &Workload, plan: &Plan, now: f64, periods: f64) -> bool {
        let share = if self.knowledge.profile.is_irregular() { LEAST_GAIN.1 } else { LEAST_GAIN.0 };
        let (gain, least_gain) = (now - plan.seconds, now * share * self.schedule.gain_factor());
        let is_rescued =
            |(id, weight): (usize, &Weight)| weight.stays && !weight.choice.resident && plan.choices[id].resident;
        let all_stay = || store.weights.iter().all(|(id, weight)| !weight.stays || plan.choices[id].resident);
        match self.max_slowdown {
            _ if store.weights.iter().any(is_rescued) && all_stay() => true,
            Some(slowdown) if now <= workload.compute_seconds() * (1.0 + slowdown) => {
                plan.peak < self.plan.peak / 16 * 15
            }
            Some(slowdown) if plan.seconds <= workload.compute_seconds() * (1.0 + slowdown) => true,
            _ => gain > least_gain && gain * periods > self.cost_of_changing(store, workload, plan),
        }
    }

    fn cost_of_changing(&self, store: &Store, workload: &Workload, plan: &Plan) -> f64 {
        let changed = store.weights.iter().filter(|(id, weight)| weight.choice != plan.choices[*id]);
        let cost = changed.map(|(id, weight)| {
            let (choice, bytes) = (plan.choices[id], weight.label.len as f64);
            let is_encoded = choice.packed && weight.packed.as_ref().is_some_and(|packed| !packed.is_cached());
            // Fresh memory must be mapped and cleared, which about doubles the time of a load.
            f64::from(u8::from(choice.resident)) * 2.0 * bytes / workload.link.rate
                + if is_encoded { bytes / PACKING_RATE } else { 0.0 }
        });
        cost.sum::<f64>() + (self.plan.ring + plan.ring) as f64 / workload.link.rate
    }

    /// Starts the survey if packing would probably repay it.
    fn consider_packing(&mut self, store: &mut Store, ready: &Workload, seconds: f64, periods: f64) {
        let Some(packer) = self.packer.as_ref().filter(|packer| !packer.is_busy()) else { return };
        let untried = store.weights.iter().map(|(_, weight)| weight).filter(|weight| weight.unsurveyed().is_some());
        let bytes = untried.map(|weight| weight.label.len as f64).sum::<f64>();
        if bytes == 0.0 || seconds < ready.compute_seconds() * (1.0 + LEAST_GAIN.1) {
            return;
        }
        packer::spot_widened(&mut store.weights);
        let (expected, _) = self.knowledge.workload(store, Packing::Expected { cached: packer.cache.is_some() });
        let gain = planner::fastest(&expected, self.allowance.bytes).map_or(0.0, |plan| seconds - plan.seconds);
        let cost = bytes / ready.link.rate.min(PACKING_RATE);
        if gain < seconds * LEAST_GAIN.1 || gain * periods < cost {
            return;
        }
        // A survey from disk takes the same time from the passes whether it is quick or slow. So once the gain that they
        // have missed is half of its cost, it gets the link to itself.
        let is_from_disk = store.device.host_room().is_none();
        let patience = if is_from_disk { (cost / 2.0 / gain).ceil() as u64 } else { u64::MAX };
        match (store.device.check_unpacking(), &mut self.packer) {
            (Ok(()), Some(packer)) => packer.start(&store.weights, patience),
            (checked, _) => {
                self.packer = None;
                checked.err().into_iter().for_each(|error| self.note(format!("{error}; weights stay unpacked")));
            }
        }
    }

    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            tracing::warn!("{note}");
            self.notes.push(note);
        }
    }
}
