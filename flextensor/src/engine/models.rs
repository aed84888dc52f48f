//! Models joining and leaving the engine, and their stored profiles.

use super::weight::{Contents, Label, Weight};
use super::{Engine, State};
use crate::error::{Error, Result};
use crate::planner::{Placement, Step};
use crate::profile::Stored;
use crate::sources::Segment;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use tch::{Kind, Tensor};

/// A stored profile is taken as a sign that the model will run for this many passes.
const PROFILED_PASSES: f64 = 1000.0;

pub struct Model {
    serial: usize,
    /// How many of its weights are left.
    weights: usize,
    /// Set if profiles are kept, until the model begins to be dropped.
    profile: Option<Stored>,
    segment: Option<Arc<Segment>>,
}

impl Engine {
    /// Takes over a model's weights, given in the order in which they will probably be used, and returns their ids.
    /// Each must be passed to `forget` in the end. After an error the engine is as it was.
    ///
    /// With `progress`, or with a stored profile, resident weights are loaded now and not on their first use.
    pub fn register(&self, weights: Vec<(Label, Contents)>, progress: Option<&dyn Fn(u64, u64)>) -> Result<Vec<usize>> {
        let state = &mut *self.idle()?;
        let serial = state.next_model;
        state.next_model += 1;
        state.window.reset(&mut state.store);
        state.recorder.restart();
        state.forget_missing();

        let names = weights.iter().map(|(label, _)| (label.name.as_str(), label.len));
        let is_kept = self.settings.profile_dir.is_some() || self.settings.sharing.is_some();
        let profile = is_kept.then(|| Stored::new(names, &self.device.traits().model));
        let (mut ids, mut groups) = (Vec::with_capacity(weights.len()), BTreeMap::<_, Vec<_>>::new());
        for (label, contents) in weights {
            state.has_on_demand |= label.on_demand;
            let (group, id) = (label.group, state.store.insert(Weight::new(label, serial), contents));
            group.into_iter().for_each(|group| groups.entry(group).or_default().push(id));
            ids.push(id);
        }
        state.steering.knowledge.groups.extend(groups.into_values().filter(|group| group.len() > 1));

        let segment = self.open_segment(state, &ids).inspect_err(|_| ids.iter().for_each(|&id| state.remove(id)))?;
        let stored = profile.as_ref().and_then(|profile| self.read_profile(state, profile, segment.as_deref(), &ids));
        let is_profiled = stored.is_some();
        let steps = stored.unwrap_or_else(|| self.guess(state, &ids));
        state
            .order
            .history
            .declare(steps.iter().map(|step| step.item).filter(|&id| !state.store.weights[id].label.on_demand));
        state.steering.knowledge.declared.extend(steps);
        let allowance = state.steering.allowance.clone();
        // `progress` is the user's, and may panic.
        let settled = catch_unwind(AssertUnwindSafe(|| self.settle(state, &ids, is_profiled, progress)));
        if !matches!(settled, Ok(Ok(()))) {
            state.steering.allowance = allowance;
            ids.iter().for_each(|&id| state.remove(id));
            // Other models get back the room that this one took.
            let _ = state.replan();
        }
        settled.unwrap_or_else(|panic| resume_unwind(panic))?;
        if !ids.is_empty() {
            state.models.push(Model { serial, weights: ids.len(), profile, segment });
        }
        state.steering.schedule.timed_left =
            self.settings.profiling_iters + if is_profiled { 0 } else { self.settings.discovery_iters };
        state.recorder.is_timing = state.steering.schedule.wants_timing();
        self.wants_hints.store(true, Ordering::Relaxed);
        if is_profiled {
            state.prefetch();
        }
        Ok(ids)
    }

    pub(super) fn guess(&self, state: &State, ids: &[usize]) -> Vec<Step> {
        let labels = ids.iter().map(|&id| (id, &state.store.weights[id].label)).filter(|(_, label)| !label.is_dormant);
        labels
            .map(|(item, label)| Step { item, compute: label.len as f64 / self.device.traits().compute_rate })
            .collect()
    }

    /// Plans for the new weights, and loads those that should be there from the start.
    fn settle(
        &self,
        state: &mut State,
        ids: &[usize],
        is_profiled: bool,
        progress: Option<&dyn Fn(u64, u64)>,
    ) -> Result<()> {
        let State { steering, store, .. } = state;
        let report = |done, total| progress.iter().for_each(|progress| progress(done, total));
        let capacity = self.device.capacity()?;
        steering.allowance.forget_working_memory(capacity);
        steering.allowance.work_out(capacity, store.held, store.weight_bytes());
        steering.replan(store, report)?;
        if is_profiled {
            steering.review(store, Some(PROFILED_PASSES))?;
            if let Some(packer) = steering.packer.as_mut().filter(|packer| packer.is_busy()) {
                packer.wait();
                packer.collect(&mut store.weights);
                steering.replan(store, report)?;
            }
        }
        store.peak_held = store.peak_held.max(store.held);

        let is_due = |&id: &usize| {
            let Weight { choice, label, .. } = &store.weights[id];
            choice.resident && (is_profiled || progress.is_some() || label.fixed == Some(Placement::Resident))
        };
        let due: Vec<_> = ids.iter().copied().filter(is_due).collect();
        store.load(&due, report)
    }

    /// The steps of a stored profile that fits. One that does not is noted, and the model runs without it.
    fn read_profile(
        &self,
        state: &mut State,
        wanted: &Stored,
        segment: Option<&Segment>,
        ids: &[usize],
    ) -> Option<Vec<Step>> {
        let shared = segment.and_then(Segment::read_note).and_then(|text| wanted.parse(&text).ok());
        let directory = self.settings.profile_dir.as_deref().or(shared.as_ref().map(|_| "shared memory".as_ref()))?;
        let by_name: FxHashMap<_, _> =
            ids.iter().map(|&id| (state.store.weights[id].label.name.as_str(), id)).collect();
        let resolve = |stored: Stored| {
            let unknown =
                |name| Error::file(&wanted.path_in(directory), format!("is damaged: the model has no `{name}`"));
            let step = |(name, compute): &(String, f64)| {
                Ok(Step { item: *by_name.get(name.as_str()).ok_or_else(|| unknown(name.clone()))?, compute: *compute })
            };
            Ok((stored.steps.iter().map(step).collect::<Result<Vec<_>>>()?, stored))
        };
        match shared
            .map_or_else(|| wanted.read_from(directory), |shared| Ok(Some(shared)))
            .and_then(|stored| stored.map(resolve).transpose())
        {
            Ok(Some((steps, stored))) => {
                let profile = &mut state.steering.knowledge.profile;
                stored.link_bytes_per_second.into_iter().for_each(|rate| profile.link.set(rate));
                stored.unpack_bytes_per_second.into_iter().for_each(|rate| profile.unpacking.set(rate));
                steps.iter().for_each(|step| state.store.weights[step.item].label.is_dormant = false);
                state.store.counters.profiles_loaded += 1;
                Some(steps)
            }
            Ok(None) => {
                tracing::info!("{} holds no profile of this model on this device", directory.display());
                None
            }
            Err(error) => {
                state.steering.note(format!("the profile is not used: {}", error.in_full()));
                None
            }
        }
    }

    /// Stores the profile of one model, or of all. Failing to is noted, since the model works without.
    pub(super) fn save_profiles(&self, state: &mut State, only: Option<usize>) {
        if state.models.iter().all(|model| model.profile.is_none()) {
            return;
        }
        let directory = self.settings.profile_dir.as_ref().filter(|_| !self.settings.profile_read_only);
        let measured = &state.steering.knowledge.profile;
        let (mut steps, _) = measured.period();
        if steps.is_empty() && state.store.counters.profiles_loaded == 0 {
            // A program that ran one pass has still measured it.
            let uses = state.recorder.current().into_iter().flat_map(|pass| pass.uses);
            steps.extend(uses.map(|used| Step { item: used.id, compute: used.compute }));
        }
        let mut failures = Vec::new();
        for model in state.models.iter().filter(|model| only.is_none_or(|serial| serial == model.serial)) {
            let Some(mut stored) = model.profile.clone() else { continue };
            let weight = |step: &Step| state.store.weights.get(step.item).filter(|weight| weight.model == model.serial);
            stored.steps =
                steps.iter().filter_map(|step| Some((weight(step)?.label.name.clone(), step.compute))).collect();
            (stored.link_bytes_per_second, stored.unpack_bytes_per_second) =
                (measured.link.get(), measured.unpacking.get());
            if stored.steps.is_empty() {
                continue;
            }
            model
                .segment
                .iter()
                .for_each(|segment| segment.write_note(&serde_json::to_string(&stored).unwrap_or_default()));
            let directory = directory.filter(|directory| !stored.is_superseded_in(directory));
            failures.extend(directory.and_then(|directory| stored.write_to(directory).err()));
        }
        failures
            .into_iter()
            .for_each(|error| state.steering.note(format!("the profile is not saved: {}", error.in_full())));
    }

    /// Takes over memory that replaces a weight's, under that weight's name and in its model.
    pub(super) fn admit_successor(&self, old: usize, bytes: Tensor, kind: Kind) -> Result<usize> {
        let state = &mut *self.idle()?;
        let Weight { label, model, pointer, resident_requests, .. } = &state.store.weights[old];
        // A storage that has grown has left its weight, and takes the requests to keep it resident along.
        let requests = if pointer.is_none() { *resident_requests } else { 0 };
        let (label, serial) = (label.clone().with_elements(bytes.numel(), Some(kind)), *model);
        let at = state.models.iter().position(|model| model.serial == serial);
        let id = state.admit(vec![(label, Contents::OnDevice(Box::new(bytes)))], at.map(|_| serial))?[0];
        if requests > 0 {
            (state.store.weights[old].resident_requests, state.store.weights[id].resident_requests) = (0, requests);
            state.replan().unwrap_or_else(|_| state.store.weights[id].resident_requests = 0);
        }
        if let Some(at) = at {
            state.models[at].weights += 1;
            // The order and the times are those of other weights now.
            state.steering.schedule.timed_left = self.settings.discovery_iters + self.settings.profiling_iters;
        }
        Ok(id)
    }

    /// A weight's storage is gone.
    pub fn forget(&self, id: usize) {
        let Ok(state) = &mut self.lock() else { return };
        let serial = state.store.weights[id].model;
        let Some(at) = state.models.iter().position(|model| model.serial == serial) else { return state.remove(id) };
        if state.models[at].profile.is_some() {
            self.save_profiles(state, Some(serial));
            state.models[at].profile = None;
        }
        state.remove(id);
        state.models[at].weights -= 1;
        if state.models[at].weights == 0 {
            state.models.swap_remove(at);
            // The others may have its room.
            state.steering.schedule.review_is_due = !state.models.is_empty();
            if state.models.is_empty() {
                state.steering.packer.iter_mut().for_each(super::Packer::stop);
            }
        }
    }
}
