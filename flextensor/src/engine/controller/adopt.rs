//! Puts a plan in force, and loads its resident weights.

use super::{Controller, Planning};
use crate::engine::state::Guard;
use crate::engine::transfers::Locked;
use crate::error::Result;
use crate::planner::{Placement, Plan};
use crate::residency::{Choice, RangeId, Urgency};
use rustc_hash::FxHashSet;
use slotmap::SecondaryMap;
use std::sync::Arc;

impl Controller {
    /// Frees what does not fit a plan for the weights `ids`; the rest follows as weights are fetched. `false` if the weights
    /// have changed in a way that spoils the plan. Then, and after an error, the old plan stands.
    pub(super) fn adopt(&self, _: &Planning, ids: &[RangeId], plan: &Plan, budget: u64) -> Result<bool> {
        let held = self.shared.meter.held();
        let is_adopted = self.shared.lock().pause_operators(|state| match self.choices(state, ids, plan, budget) {
            Some(choices) => self.follow(state, &choices, (ids, plan), budget).map(|()| true),
            None => Ok(false),
        })?;
        if self.shared.meter.held() < held || plan.ring > 0 {
            self.device().trim(true);
        }
        let name = |&item: &usize| Some(self.shared.lock().catalog.get(ids[item])?.label.name.clone());
        if let Some(name) = plan.in_place.first().and_then(name) {
            self.note(format!(
                "the budget has no room for all of `{name}`, so operators read it in place, which is slower"
            ));
        }
        let count = |wanted: fn(&Choice) -> bool| plan.choices.iter().filter(|choice| wanted(choice)).count();
        let (resident, packed) = (count(|choice| choice.resident), count(|choice| choice.packed));
        tracing::debug!(resident, packed, plan.ring, plan.peak, plan.cost.seconds, is_adopted, "following a new plan");
        let knowledge = &mut self.knowledge.lock();
        (knowledge.plans, knowledge.trial) = (knowledge.plans + u64::from(is_adopted), None);
        knowledge.schedule.begin_plan();
        Ok(is_adopted)
    }

    /// The plan's choices for the weights that there are now. One that came after it was made stays resident if it fits.
    fn choices(
        &self,
        state: &Guard,
        ids: &[RangeId],
        plan: &Plan,
        budget: u64,
    ) -> Option<SecondaryMap<RangeId, Choice>> {
        let planned: SecondaryMap<_, _> = ids.iter().copied().zip(plan.choices.iter().copied()).collect();
        let mut spare = budget.saturating_sub(plan.peak);
        let known = state
            .catalog
            .iter()
            .filter(|(_, it)| it.is_planned())
            .filter_map(|(id, weight)| Some((id, weight, state.pool.choice(id)?)));
        let choices = known.map(|(id, weight, now)| {
            let choice = planned.get(id).copied().unwrap_or_else(|| {
                let left = spare.checked_sub((self.device().traits().size)(weight.label.len).kept);
                Choice { resident: left.filter(|_| now.resident).map(|left| spare = left).is_some(), packed: false }
            });
            let is_spoilt = choice.packed && weight.label.layout.and(weight.packed.as_ref()).is_none();
            let is_misplaced = match state.catalog.placement(id) {
                Some(Placement::Resident) => !choice.resident,
                _ => choice.resident && !weight.relatives().pieces.is_empty(),
            };
            (!is_spoilt && !is_misplaced).then_some((id, choice))
        });
        choices.collect()
    }

    fn follow(
        &self,
        state: &mut Guard,
        choices: &SecondaryMap<RangeId, Choice>,
        (ids, plan): (&[RangeId], &Plan),
        budget: u64,
    ) -> Result<()> {
        let (traits, ring) = (self.device().traits(), plan.ring as usize);
        // Managed tensors come and go one by one, so they would leave holes in slabs.
        let is_small = |state: &Guard, id: RangeId| {
            let weight = state.catalog.get(id).filter(|weight| weight.model.is_some() && choices[id].resident);
            weight.zip(traits.slabs).is_some_and(|(weight, slabs)| weight.form_len(choices[id].packed) < slabs.below)
        };
        let changes = |id| state.pool.choice(id) != choices.get(id).copied();
        let slabs = state.transfers.slabs();
        let regrouped = slabs.wasteful(changes, choices.keys().any(|id| is_small(state, id) && changes(id)));
        // A small one that came in libtorch's own memory lies among the holes that streamed weights have left.
        let is_scattered = |id| ring > 0 && is_small(state, id) && slabs.place_of(id).is_none();
        let leaving =
            choices.iter().filter(|&(id, &choice)| state.pool.is_misplaced(id, choice, ring) || is_scattered(id));
        let extracts = state.catalog.iter().map(|(id, _)| id).filter(|&id| state.catalog.extract(id).is_some());
        let leaving: Vec<_> = leaving.map(|(id, _)| id).chain(regrouped.iter().copied()).chain(extracts).collect();
        leaving.into_iter().try_for_each(|id| state.evict(id))?;

        let (mut homeless, mut mirrors) = (Vec::new(), Vec::new());
        let in_place: FxHashSet<_> = plan.in_place.iter().map(|&item| ids[item]).collect();
        for (id, &choice) in choices {
            let Some(weight) = state.catalog.get(id).filter(|_| state.pool.choice(id).is_some()) else { continue };
            // A mirror of a form that no longer streams would only take host memory.
            let unused = [false, true].into_iter().filter(|&is_packed| choice.resident || choice.packed != is_packed);
            mirrors.extend(unused.filter_map(|it| weight.form(it)?.take_spare_mirror()));
            let size = (traits.size)(weight.form_len(choice.packed));
            homeless.extend((is_small(state, id) && !state.pool.is_present(id)).then_some((id, size)));
            state.pool.assign(id, choice, size);
            state.catalog.set_in_place(id, in_place.contains(&id));
        }
        state.is_tight = choices.values().any(|choice| !choice.resident);
        state.limit = budget.saturating_sub(self.weight_bytes(&state.catalog).1);
        state.in_turn(|state| state.resize(ring, plan.scratch as usize, &regrouped));
        homeless.retain(|&(id, _)| state.pool.choice(id).is_some() && state.transfers.slabs().place_of(id).is_none());
        traits.slabs.into_iter().for_each(|slabs| state.transfers.assign_slabs(&homeless, slabs.most));
        choices.keys().for_each(|id| state.transfers.keep(id));
        state.unlocked(|_| drop(mirrors));
        Ok(())
    }

    /// Begins to load the resident ones among these weights, or among all. Returns those that were absent, with their bytes.
    pub(super) fn begin_loading(&self, ids: Option<&[RangeId]>) -> Vec<(RangeId, u64)> {
        let mut state = self.shared.lock();
        state.wait_while(|state| state.is_closed(|| false));
        let ids = ids.map_or_else(|| state.catalog.iter().map(|(id, _)| id).collect(), <[_]>::to_vec);
        let is_planned = |id| state.catalog.get(id).is_some_and(|weight| weight.is_planned());
        let resident =
            ids.into_iter().filter(|&id| is_planned(id) && state.pool.choice(id).is_some_and(|it| it.resident));
        let resident: Vec<_> = resident.map(|id| (id, state.catalog[id].label.len as u64)).collect();
        let due = resident
            .into_iter()
            .filter(|&(id, _)| !state.pool.is_present(id) || state.transfers.transfer(id).is_some());
        let due: Vec<_> = due.collect();
        due.iter().for_each(|&(id, _)| _ = state.pool.fetch(id, Urgency::Later));
        // Fetches keep their errors for whoever waits for them.
        let _ = state.run_commands();
        due
    }

    /// The same, and waits for them. `progress` is told the bytes that have arrived, and those to come in all.
    pub(super) fn load(&self, ids: Option<&[RangeId]>, progress: &dyn Fn(u64, u64)) -> Result<()> {
        let due = self.begin_loading(ids);
        let (mut done, total) = (0, due.iter().map(|(_, bytes)| bytes).sum());
        for (id, bytes) in due {
            self.wait_for_load(id)?;
            done += bytes;
            progress(done, total);
        }
        Ok(())
    }

    fn wait_for_load(&self, id: RangeId) -> Result<()> {
        let mut state = self.shared.lock();
        state.wait_while(|state| state.is_closed(|| false) || !state.pool.is_settled(id));
        let is_resident = state.pool.choice(id).is_some_and(|choice| choice.resident);
        let Some(transfer) = state.transfers.transfer(id).filter(|_| is_resident).transpose()? else { return Ok(()) };
        let outcome = state.unlocked(|_| transfer.wait());
        // The load was abandoned if another plan has evicted the weight meanwhile, which is no failure.
        let is_wanted = matches!(state.transfers.transfer(id), Some(Ok(now)) if Arc::ptr_eq(&now, &transfer));
        if is_wanted { outcome } else { Ok(()) }
    }
}
