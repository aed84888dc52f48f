//! The occasions on which the plan changes, and whether a better one is worth changing to.

use super::budget::Budget;
use super::packing::PACKING_RATE;
use super::snapshot::{Forms, Snapshot};
use super::trial::Trial;
use super::{Controller, Knowledge, Limit, Planning};
use crate::error::Result;
use crate::planner::{self, Cost, Plan};
use crate::residency::{Choice, RangeId};
use std::time::Instant;

/// A new plan must be predicted to save this share of the time; more if the order is irregular.
const LEAST_GAIN: (f64, f64) = (0.03, 0.10);
/// A stored profile or a warm-up is taken as a sign that this many passes will follow.
const LASTING_PASSES: f64 = 1000.0;

impl Controller {
    pub(super) fn snapshot_to_plan(&self) -> Snapshot {
        let period = self.knowledge.lock().profile.to_plan();
        self.snapshot(&period, Forms::Ready)
    }

    /// The budget that a limit comes to, or the limit in force, with so many more bytes of weights.
    pub(super) fn budget_for(&self, limit: Option<Limit>, more_weights: u64) -> Result<Budget> {
        let (capacity, meter) = (self.device().capacity()?, &self.shared.meter);
        let (weights, budget) = (self.weight_bytes(&self.shared.lock().catalog).0, self.knowledge.lock().budget);
        Ok(budget.with(limit.unwrap_or(budget.limit()), capacity, meter.held(), weights + more_weights))
    }

    /// About what the budget will have free for a new model of so many bytes.
    pub fn room_for(&self, bytes: u64) -> Result<u64> {
        Ok(self.budget_for(None, bytes)?.bytes().saturating_sub(self.shared.meter.held()))
    }

    pub(super) fn measure_working_memory(&self) -> Result<()> {
        let (meter, capacity) = (&self.shared.meter, self.device().capacity()?);
        self.knowledge.lock().budget.measure(capacity, meter.held(), meter.peak());
        Ok(())
    }

    /// Plans for a budget, or for the one in force, and adopts both whatever they gain. Returns the plan's memory.
    pub(super) fn replan(&self, planning: &Planning, budget: Option<Budget>) -> Result<u64> {
        let mut budget = budget.unwrap_or_else(|| self.knowledge.lock().budget);
        self.collect();
        loop {
            let snapshot = self.snapshot_to_plan();
            budget.stretch_to(&snapshot.workload);
            let plan = self.plan(&snapshot, budget.bytes())?;
            if self.adopt(planning, &snapshot.ids, &plan, budget.bytes())? {
                self.knowledge.lock().budget = budget;
                return Ok(plan.peak);
            }
        }
    }

    /// After an error the old budget stands. Weights that gain room begin to load at once.
    pub fn set_budget(&self, limit: Limit) -> Result<()> {
        let planning = self.lock_planning();
        self.measure_working_memory()?;
        self.replan(&planning, Some(self.budget_for(Some(limit), 0)?))?;
        self.shared.meter.reset_peak();
        let capacity = self.device().capacity()?;
        self.knowledge.lock().budget.forget_peak(capacity);
        self.note_limit(limit);
        self.begin_loading(None);
        Ok(())
    }

    /// Follows the device's free memory.
    pub(super) fn follow_free_memory(&self, planning: &Planning) -> Result<()> {
        self.measure_working_memory()?;
        let (capacity, mut budget) = (self.device().capacity()?, self.knowledge.lock().budget);
        let state = self.shared.lock();
        let (planned, overhead) = (state.planned_bytes(), self.weight_bytes(&state.catalog).1);
        drop(state);
        let has_changed = budget.follow(capacity, self.shared.meter.held(), planned + overhead);
        if has_changed && budget.bytes() < planned + overhead {
            return self.replan(planning, Some(budget)).map(|_| self.shared.lock().callers.disturb_passes());
        }
        self.shared.lock().limit = budget.bytes().saturating_sub(overhead);
        self.knowledge.lock().budget = budget;
        has_changed.then(|| self.knowledge.lock().schedule.ask_for_review());
        Ok(())
    }

    /// Shrinks an automatic budget for an allocation that has failed. `false` if it cannot shrink any more; the working
    /// memory that was expected before the first attempt is then expected again.
    pub fn yield_memory(&self, attempt: u32) -> bool {
        let Some(planning) = self.is_elastic().then(|| self.lock_planning()) else { return false };
        let (mut budget, Ok(capacity)) = ({ self.knowledge.lock().budget }, self.device().capacity()) else {
            return false;
        };
        budget.give_way(capacity, self.shared.meter.held(), attempt == 0);
        let planned = self.snapshot_to_plan().peak;
        let has_shrunk = self.replan(&planning, Some(budget)).is_ok_and(|peak| peak < planned);
        self.shared.lock().callers.disturb_passes();
        self.device().trim(true);
        (!has_shrunk).then(|| self.knowledge.lock().budget.undo_giving_way());
        has_shrunk
    }

    /// Makes a plan in which these weights fit together. They are forgotten if they cannot, so that others go on working.
    fn plan_for(&self, planning: &Planning, group: Vec<RangeId>) -> Result<()> {
        self.knowledge.lock().groups.push(group.clone());
        self.replan(planning, None).map(drop).inspect_err(|_| self.knowledge.lock().groups.retain(|it| *it != group))
    }

    pub fn plan_for_operator(&self, ids: Vec<RangeId>) -> Result<()> {
        let planning = self.lock_planning();
        ids.iter().for_each(|&id| self.shared.lock().catalog.set_cold(id, false));
        self.plan_for(&planning, ids.clone()).inspect_err(|_| {
            // Later plans need no room for a weight that has never had any.
            let state = &mut *self.shared.lock();
            for &id in ids.iter().filter(|&&id| state.pool.choice(id).is_some_and(|choice| !choice.resident)) {
                state
                    .catalog
                    .set_cold(id, state.catalog.get(id).is_some_and(|it| it.label.len > state.pool.ring_bytes()));
            }
        })
    }

    /// Fails if no plan would have room for a second copy of a weight that must be resident.
    pub fn check_room_for_copy(&self, id: RangeId) -> Result<()> {
        let mut snapshot = self.snapshot_to_plan();
        let Some(at) = snapshot.ids.iter().position(|&other| other == id) else { return Ok(()) };
        snapshot.ids.push(id);
        snapshot.workload.items.extend_from_within(at..=at);
        let mut budget = self.budget_for(None, snapshot.workload.items[at].size.kept)?;
        budget.stretch_to(&snapshot.workload);
        self.plan(&snapshot, budget.bytes()).map(drop)
    }

    /// Makes room for the weights of a chunked operation together, if the budget allows it and that has not been tried.
    pub fn fit_together(&self, mut tight: Vec<RangeId>) {
        tight.sort_unstable();
        let (planning, state) = (self.lock_planning(), self.shared.lock());
        // The largest counts twice, for the gap that it may leave at the ring's end.
        let largest = tight.iter().max_by_key(|&&id| state.catalog.get(id).map(|weight| weight.label.len));
        let roomy: Vec<_> = tight.iter().chain(largest).copied().collect();
        drop(state);
        let is_tried = self.knowledge.lock().groups.iter().any(|group| [&roomy, &tight].contains(&group));
        // Moving a weight for each chunk is quicker than leaving one in place.
        let fits = |group: &Vec<RangeId>| {
            self.knowledge.lock().groups.push(group.clone());
            let snapshot = self.snapshot_to_plan();
            let mut budget = self.knowledge.lock().budget;
            budget.stretch_to(&snapshot.workload);
            self.knowledge.lock().groups.retain(|it| it != group);
            self.plan(&snapshot, budget.bytes())
                .is_ok_and(|plan| plan.in_place.len() <= snapshot.plan_in_force().in_place.len())
        };
        if !is_tried && ![roomy, tight].into_iter().any(|group| fits(&group) && self.plan_for(&planning, group).is_ok())
        {
            self.note("the weights of a chunked operation do not fit together, so each chunk moves them".into());
        }
    }

    /// Plans and packs as for a long run, and waits for that.
    pub(super) fn settle(&self, planning: &Planning) -> Result<()> {
        self.collect();
        self.review(planning, Some(LASTING_PASSES))?;
        self.packer.wait();
        if self.packer.collect(&self.shared) { self.review(planning, Some(LASTING_PASSES)) } else { Ok(()) }
    }

    /// The same, and loads the resident weights.
    pub fn warm_up(&self) -> Result<()> {
        self.settle(&self.lock_planning())?;
        self.load(None, &|_, _| {}).inspect(|()| self.return_planning_memory())
    }

    /// Changes to a better plan if that pays within `passes`, or else within the workload's expected life.
    pub(super) fn review(&self, planning: &Planning, passes: Option<f64>) -> Result<()> {
        // The plan on trial gets its passes, unless those are not being timed.
        let is_on_trial = |knowledge: &Knowledge| knowledge.trial.is_some() && knowledge.schedule.wants_timing();
        if passes.is_none() && is_on_trial(&self.knowledge.lock()) {
            self.knowledge.lock().schedule.ask_for_review();
            return Ok(());
        }
        let is_in_the_way = move || passes.is_none() && self.is_awaited();
        let (began, period) = (Instant::now(), self.knowledge.lock().profile.to_plan());
        let snapshot = self.snapshot(&period, Forms::Ready);
        let is_plain = snapshot.choices().iter().all(|choice| choice.resident && !choice.packed);
        if is_plain && self.settings.max_slowdown.is_none() {
            return Ok(());
        }
        let budget = self.knowledge.lock().budget.bytes().max(snapshot.peak);
        if self.settings.max_slowdown.is_none()
            && let Some(plan) = planner::with_ring_for_choices(&snapshot.workload, snapshot.plan_in_force(), budget)
            && self.adopt(planning, &snapshot.ids, &plan, budget)?
        {
            return self.review(planning, passes);
        }
        let passes = passes.unwrap_or_else(|| self.knowledge.lock().schedule.passes_to_come());
        let periods = period.lifetime.unwrap_or(passes / period.passes as f64);
        let Ok(mut plan) = self.plan(&snapshot, budget) else { return Ok(()) };
        if self.settings.max_slowdown.is_none() && period.passes == 1 && plan.in_place.is_empty() {
            plan = planner::refine(&snapshot.workload, plan, budget, &is_in_the_way);
        }
        if is_in_the_way() {
            self.ask_for_review();
            return Ok(());
        }
        let (now, share) = (snapshot.cost(), if period.passes > 1 { LEAST_GAIN.1 } else { LEAST_GAIN.0 });
        let is_better = self.is_better(
            &snapshot,
            (&plan, budget),
            now,
            { self.knowledge.lock().schedule.least_gain(share) },
            periods,
        );
        tracing::trace!(?now, best = ?plan.cost, link = snapshot.workload.link.rate, is_better, "reviewed the plan");
        if is_better && self.adopt(planning, &snapshot.ids, &plan, budget)? {
            self.shared.lock().callers.disturb_passes();
            // Other changes are not made for speed.
            if self.settings.max_slowdown.is_none() && snapshot.preferred.is_empty() {
                let (before, promise) =
                    ((snapshot.ids.clone(), snapshot.plan_in_force()), 1.0 - plan.cost.seconds / now.seconds);
                self.knowledge.lock().trial = Trial::new(before, &period, promise, self.epoch.elapsed().as_secs_f64());
            }
        }
        let seconds = plan.cost.seconds.min(now.seconds);
        self.consider_packing(&period, &snapshot, budget, seconds, periods);
        self.consider_aligning(&period, &snapshot, seconds, periods);
        self.knowledge.lock().schedule.end_review(began.elapsed(), is_better);
        Ok(())
    }

    /// Goes back to the plan before if the one on trial has lost.
    pub(super) fn end_trial(&self, planning: &Planning) -> Result<()> {
        let mut knowledge = self.knowledge.lock();
        let ended = knowledge.trial.take_if(|trial| trial.has_lost().is_some());
        let Some(Trial { before: (ids, plan), promise, .. }) = ended.filter(|it| it.has_lost() == Some(true)) else {
            return Ok(());
        };
        let budget = knowledge.budget.bytes();
        knowledge.schedule.note_loss(promise);
        drop(knowledge);
        if plan.peak <= budget && self.adopt(planning, &ids, &plan, budget)? {
            self.knowledge.lock().reverted_plans += 1;
            self.shared.lock().callers.disturb_passes();
        }
        Ok(())
    }

    /// Whether `plan` beats the one in force by a `share` of its cost, and repays the change within so many periods.
    fn is_better(
        &self,
        snapshot: &Snapshot,
        (plan, budget): (&Plan, u64),
        now: Cost,
        share: f64,
        periods: f64,
    ) -> bool {
        let (Snapshot { workload, preferred, .. }, choices) = (snapshot, snapshot.choices());
        let changed = workload.items.iter().zip(&choices).zip(&plan.choices).filter(|((_, now), then)| now != then);
        let (mut loaded, mut encoded) = ((snapshot.ring + plan.ring) as f64, 0.0);
        for ((item, _), choice) in changed {
            // Fresh memory must be mapped and cleared, which about doubles the time of a load.
            loaded += if choice.resident { 2.0 * item.size.moved as f64 } else { 0.0 };
            encoded += if choice.packed && self.settings.cache.is_none() { item.size.moved as f64 } else { 0.0 };
        }
        let (gain, saved) =
            (now.seconds - plan.cost.seconds, now.streamed_bytes as f64 - plan.cost.streamed_bytes as f64);
        let is_faster =
            gain > now.seconds * share && gain * periods > loaded / workload.link.rate + encoded / PACKING_RATE;
        // Bytes that are moved for nothing take the link from others, even where compute hides them.
        let is_thriftier = gain >= 0.0
            && encoded == 0.0
            && saved > 2.0 * share * now.streamed_bytes as f64
            && saved * periods > loaded;
        let all_resident = |choices: &[Choice]| preferred.iter().all(|&item| choices[item].resident);
        match self.settings.max_slowdown.map(|slowdown| workload.compute_seconds() * (1.0 + slowdown)) {
            _ if all_resident(&plan.choices) && !all_resident(&choices) => true,
            Some(allowed) if now.seconds <= allowed => plan.peak < snapshot.peak / 16 * 15,
            Some(allowed) if plan.cost.seconds <= allowed => true,
            _ => (is_faster || is_thriftier) && planner::holds_out(workload, budget, &snapshot.plan_in_force(), saved),
        }
    }
}
