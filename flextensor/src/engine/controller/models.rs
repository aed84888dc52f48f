//! Models and managed tensors joining and leaving the engine.
//!
//! A managed tensor, such as a cache, joins the plan in force without a new one being made: as a resident if there is room,
//! or else as a streamed weight. Only one that proves long-lived enters the order and the profile.

use super::{Controller, Planning};
use crate::engine::catalog::{Label, ModelId};
use crate::engine::state::{Contents, Guard, State};
use crate::error::Result;
use crate::planner::Placement;
use crate::residency::{Choice, RangeId};
use std::collections::BTreeMap;
use tch::{Kind, Tensor};

/// Weights that are removed again when this is dropped, after an error or a panic.
struct Provisional<'a> {
    controller: &'a Controller,
    ids: Vec<RangeId>,
    /// Held until a plan has room for them, or they are gone. Another thread's plan would fail for their sake.
    planning: Option<Planning<'a>>,
}

impl<'a> Provisional<'a> {
    fn new(controller: &'a Controller) -> Self {
        Self { controller, ids: Vec::new(), planning: None }
    }

    fn planning(&mut self) -> &Planning<'a> {
        self.planning.get_or_insert_with(|| self.controller.lock_planning())
    }

    fn keep(mut self) -> Vec<RangeId> {
        std::mem::take(&mut self.ids)
    }
}

impl Drop for Provisional<'_> {
    fn drop(&mut self) {
        if !self.ids.is_empty() {
            let controller = self.controller;
            self.ids.iter().for_each(|&id| controller.remove(id));
            // The others get back the room that these took.
            let planning = self.planning();
            let _ = controller.budget_for(None, 0).and_then(|budget| controller.replan(planning, Some(budget)));
        }
    }
}

impl Controller {
    /// Takes over a model's weights, given in the order in which they will probably be used. Returns their ids, each of
    /// which must be removed in the end, and whether a stored profile tells what runs next. After an error nothing has changed.
    ///
    /// With `progress`, or with such a profile, resident weights are loaded now and not on their first use.
    pub fn register(
        &self,
        name: &str,
        weights: Vec<(Label, Contents)>,
        progress: Option<&dyn Fn(u64, u64)>,
    ) -> Result<(Vec<RangeId>, bool)> {
        let (mut new, mut groups) = (Provisional::new(self), BTreeMap::<_, Vec<_>>::new());
        if weights.is_empty() {
            return Ok((Vec::new(), false));
        }
        new.planning();
        let mut state = self.shared.lock();
        state.wait_while(|state| state.is_closed(|| false));
        let model = state.catalog.add_model(name);
        new.ids = weights.into_iter().map(|weight| state.add(weight, Some(model))).collect();
        // Processes agree on a segment by all the weights of a model.
        if self.settings.sharing.is_none() {
            state.catalog.share_with_earlier(&new.ids);
        }
        let ids = &Vec::from_iter(new.ids.iter().copied().filter(|&id| state.catalog[id].is_whole()));
        for (id, group) in ids.iter().filter_map(|&id| Some((id, state.catalog[id].label.group?))) {
            groups.entry(group).or_default().push(id);
        }
        let is_alone = state.catalog.distinct_models() == 1;
        drop(state);
        if ids.is_empty() {
            return Ok((new.keep(), false));
        }
        let capacity = self.device().capacity()?;
        self.knowledge.lock().groups.extend(groups.into_values().filter(|group| group.len() > 1));
        self.knowledge.lock().budget.forget_working_memory(capacity);
        // What is loaded for one stage of a pipeline might have to make room for the next.
        let is_profiled = self.introduce(model, ids)? && is_alone;

        if let Some(progress) = progress {
            let snapshot = self.snapshot_to_plan();
            if let Ok(plan) = self.plan(&snapshot, self.budget_for(None, 0)?.bytes()) {
                let streamed =
                    snapshot.ids.into_iter().zip(plan.choices).filter(|(_, choice)| !choice.resident).map(|(id, _)| id);
                new.planning = None;
                self.spill_newcomers(streamed.collect(), model, progress)?;
            }
        }
        self.replan(new.planning(), Some(self.budget_for(None, 0)?))?;
        if is_profiled {
            self.settle(new.planning())?;
        }
        new.planning = None;
        let state = self.shared.lock();
        let is_due = |&id: &RangeId| {
            is_profiled || progress.is_some() || state.catalog.placement(id) == Some(Placement::Resident)
        };
        let due: Vec<_> = ids.iter().copied().filter(is_due).collect();
        drop(state);
        self.load(Some(&due), progress.unwrap_or(&|_, _| {}))?;
        Ok((new.keep(), is_profiled))
    }

    /// Gives homes to those of a new model's weights that have none, so that `progress` is called with nothing held.
    fn spill_newcomers(&self, ids: Vec<RangeId>, model: ModelId, progress: &dyn Fn(u64, u64)) -> Result<()> {
        let state = self.shared.lock();
        let homeless = |id| state.catalog.get(id).filter(|weight| weight.model == Some(model) && weight.raw.is_none());
        let due: Vec<_> = ids.into_iter().filter_map(|id| Some((id, homeless(id)?.label.len as u64))).collect();
        drop(state);
        let (mut done, total) = (0, due.iter().map(|(_, bytes)| bytes).sum());
        due.into_iter().try_for_each(|(id, bytes)| {
            self.shared.lock().pause_operators(|state| state.evict(id))?;
            done += bytes;
            progress(done, total);
            Ok(())
        })
    }

    /// Adds managed tensors, or further weights of a model, to the plan in force. Cold ones leave the device, and may be of
    /// any size. After an error nothing has changed.
    pub fn admit(&self, tensors: Vec<(Label, Contents)>, model: Option<ModelId>) -> Result<Vec<RangeId>> {
        let (traits, mut new) = (self.device().traits(), Provisional::new(self));
        let bytes = tensors.iter().map(|(label, _)| (traits.size)(label.len).kept).sum::<u64>();
        self.knowledge.lock().trimmer.note_freed(if traits.is_host { bytes as usize } else { 0 });
        if tensors.iter().any(|(label, _)| label.fixed == Some(Placement::Resident)) {
            new.planning();
        }
        let (are_warm, mut state) = (tensors.iter().all(|(label, _)| !label.is_cold), self.shared.lock());
        state.wait_while(|state| state.is_closed(|| false));
        let fits = are_warm && state.planned_bytes() + state.transfers.slabs().holes() + bytes <= state.limit;
        let add = |state: &mut Guard| {
            new.ids = tensors.into_iter().map(|tensor| state.add(tensor, model)).collect();
            new.ids.iter().try_fold(false, |needs_plan, &id| Ok(needs_plan | !self.place(state, id)?))
        };
        let needs_plan: Result<bool> = if fits { add(&mut state) } else { state.pause_operators(add) };
        drop(state);
        if needs_plan? {
            self.replan(new.planning(), None)?;
        }
        Ok(new.keep())
    }

    /// Finds a place for a new weight under the plan in force. `false` if there is none.
    fn place(&self, state: &mut Guard, id: RangeId) -> Result<bool> {
        let (&Label { len, is_cold, fixed, .. }, size) = (&state.catalog[id].label, self.device().traits().size);
        let others = state.planned_bytes() - state.pool.resident_bytes() + state.transfers.slabs().holes();
        let State { pool, catalog, limit, .. } = &mut **state;
        let may_stream = |id| catalog[id].model.is_none() && catalog.placement(id).is_none();
        match (!is_cold).then(|| pool.make_room(size(len).kept, limit.saturating_sub(others), may_stream)).flatten() {
            Some(victims) => {
                for victim in victims {
                    state.evict(victim)?;
                    let len = state
                        .catalog
                        .get(victim)
                        .filter(|_| state.pool.choice(victim).is_some())
                        .map(|it| it.label.len);
                    len.into_iter().for_each(|len| state.pool.assign(victim, Choice::default(), size(len)));
                }
                state.pool.admit(id);
                state.transfers.keep(id);
            }
            None if fixed == Some(Placement::Resident) || (!is_cold && size(len).slot > pool.ring_bytes() as u64) => {
                return Ok(false);
            }
            None => state.evict(id)?,
        }
        Ok(true)
    }

    /// Takes over memory that replaces a weight's, under that weight's name and in its model.
    pub fn succeed(&self, old: RangeId, bytes: Tensor, kind: Kind) -> Result<RangeId> {
        let state = self.shared.lock();
        let weight = &state.catalog[old];
        // A storage that has grown has left its weight, and takes the requests to keep it resident along.
        let requests = if state.transfers.has_pointer(old) { 0 } else { weight.resident_requests as i32 };
        let (label, model) = (weight.label.clone().with_elements(bytes.numel(), Some(kind)), weight.model);
        drop(state);
        let id = self.admit(vec![(label, Contents::OnDevice(Box::new(bytes)))], model)?[0];
        if requests > 0 {
            self.request_resident(&[old], -requests);
            let _ = self.hold_resident(&[id], requests);
        }
        // The order and the times are those of other weights now.
        let passes = self.settings.discovery_iters + self.settings.profiling_iters;
        model.into_iter().for_each(|_| self.knowledge.lock().schedule.time_passes(passes));
        Ok(id)
    }

    fn request_resident(&self, ids: &[RangeId], change: i32) {
        let catalog = &mut self.shared.lock().catalog;
        ids.iter().for_each(|&id| catalog.request_resident(id, change));
    }

    fn hold_resident(&self, ids: &[RangeId], requests: i32) -> Result<()> {
        let planning = self.lock_planning();
        self.request_resident(ids, requests);
        let (requested, mut state) = (ids, self.shared.lock());
        // Another thread may have released one since.
        let ids =
            &Vec::from_iter(ids.iter().filter_map(|&id| state.catalog.get(id).map(|_| state.catalog.canonical(id))));
        for &id in ids {
            let is_cut = |state: &Guard| state.catalog.get(id).is_some_and(|it| !it.relatives().pieces.is_empty());
            if is_cut(&state) {
                state.pause_operators(|state| is_cut(state).then(|| state.join(id)));
            }
        }
        drop(state);
        let are_resident =
            ids.iter().all(|&id| self.shared.lock().pool.choice(id).is_none_or(|choice| choice.resident));
        let take_back = |_: &_| self.request_resident(requested, -requests);
        if !are_resident {
            self.replan(&planning, None).inspect_err(take_back)?;
        }
        drop(planning);
        self.load(Some(ids), &|_, _| {}).inspect_err(take_back)
    }

    /// Keeps weights resident until as many calls of `let_stream`. After an error nothing has changed.
    pub fn keep_resident(&self, ids: &[RangeId]) -> Result<()> {
        self.hold_resident(ids, 1)
    }

    pub fn let_stream(&self, ids: &[RangeId]) {
        self.request_resident(ids, -1);
        self.ask_for_review();
    }

    /// A weight's storage is gone.
    pub fn remove(&self, id: RangeId) {
        let model = self.shared.lock().catalog[id].model;
        model.into_iter().for_each(|model| self.save_profile_at_last(model));
        let mut state = self.shared.lock();
        if state.remove(id) {
            self.ask_for_plan();
        }
        let (gone, is_last) =
            (model.filter(|&model| !state.catalog.models().contains_key(model)), state.catalog.models().is_empty());
        drop(state);
        if let Some(model) = gone {
            let kept = self.knowledge.lock().kept.remove(model);
            drop(kept);
            // The others may have its room.
            if is_last { self.packer.stop() } else { self.ask_for_review() }
        }
    }
}
