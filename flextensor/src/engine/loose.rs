//! Tensors that come and go outside any model, such as caches and activations, and weights that users keep resident.
//!
//! A loose tensor joins the plan in force without a new one being made: as a resident if there is room, or else as a
//! streamed weight. Only one that proves long-lived enters the order and the profile.

use super::weight::{Contents, Label, Weight};
use super::{Engine, State};
use crate::error::Result;
use crate::planner::{Choice, Placement};

impl Engine {
    /// Takes over tensors, as `register` does. Dormant ones leave the device, and may be of any size.
    pub fn admit(&self, tensors: Vec<(Label, Contents)>) -> Result<Vec<usize>> {
        self.idle()?.admit(tensors, None)
    }

    /// Keeps weights resident until as many calls of `let_stream`. After an error nothing has changed.
    pub fn keep_resident(&self, ids: &[usize]) -> Result<()> {
        let state = &mut *self.idle()?;
        ids.iter().for_each(|&id| state.store.weights[id].resident_requests += 1);
        let mut load = || {
            if ids.iter().any(|&id| !state.store.weights[id].choice.resident) {
                state.replan()?;
            }
            state.store.load(ids, |_, _| {})
        };
        load().inspect_err(|_| ids.iter().for_each(|&id| state.store.weights[id].resident_requests -= 1))
    }

    pub fn let_stream(&self, ids: &[usize]) {
        let Ok(state) = &mut self.lock() else { return };
        for &id in ids {
            state.store.weights[id].resident_requests = state.store.weights[id].resident_requests.saturating_sub(1);
        }
        state.steering.schedule.review_is_due = true;
    }
}

impl State {
    /// Adds tensors to the plan in force, as weights of a model or as loose ones. After an error nothing has changed.
    pub(super) fn admit(&mut self, tensors: Vec<(Label, Contents)>, model: Option<usize>) -> Result<Vec<usize>> {
        if self.store.weights.has_many_stale() {
            self.forget_missing();
        }
        let mut insert = |(label, contents): (Label, Contents)| {
            self.next_model += 1;
            self.trimmer.note_freed(if self.store.device.traits().is_host { label.len } else { 0 });
            let layout = label.layout.filter(|_| model.is_some());
            let label = Label { is_loose: model.is_none(), layout, ..label };
            let id = self.store.insert(Weight::new(label, model.unwrap_or(self.next_model - 1)), contents);
            self.choose(id, Choice::default());
            id
        };
        let ids: Vec<_> = tensors.into_iter().map(&mut insert).collect();
        self.place(&ids).inspect_err(|_| ids.iter().for_each(|&id| self.remove(id)))?;
        self.store.peak_held = self.store.peak_held.max(self.store.held);
        Ok(ids)
    }

    fn place(&mut self, ids: &[usize]) -> Result<()> {
        let mut needs_plan = false;
        for &id in ids {
            let Label { len, is_dormant, is_loose, fixed, .. } = self.store.weights[id].label;
            let size = self.store.device.size(len);
            if !is_dormant && self.make_spare(size.kept)? {
                self.choose(id, Choice { resident: true, packed: false });
                self.newcomers.extend(is_loose.then_some((self.store.weights[id].model, id)));
            } else if fixed == Some(Placement::Resident) || (!is_dormant && size.slot > self.store.ring.len as u64) {
                needs_plan = true;
            } else {
                self.store.evict(id)?;
            }
        }
        if needs_plan { self.replan() } else { Ok(()) }
    }

    /// Moves the oldest loose tensors out, if that leaves `bytes` of the budget unplanned. They stream from then on.
    fn make_spare(&mut self, bytes: u64) -> Result<bool> {
        let mut spare = self.steering.allowance.bytes.saturating_sub(self.steering.plan.peak + self.store.slab_holes);
        let mut leaving = Vec::new();
        for &id in self.newcomers.values() {
            let (weight, size) = (&self.store.weights[id], self.store.device.size(self.store.weights[id].label.len));
            if spare >= bytes {
                break;
            } else if weight.choice.resident && weight.placement().is_none() && size.slot <= self.store.ring.len as u64
            {
                spare += size.kept;
                leaving.push(id);
            }
        }
        for id in leaving.into_iter().filter(|_| spare >= bytes) {
            self.store.evict(id)?;
            self.choose(id, Choice::default());
            self.newcomers.remove(&self.store.weights[id].model);
        }
        Ok(spare >= bytes)
    }

    /// Amends the plan in force.
    fn choose(&mut self, id: usize, choice: Choice) {
        let (plan, weight) = (&mut self.steering.plan, &mut self.store.weights[id]);
        let planned = |weight: &Weight| {
            if weight.choice.resident { self.store.device.size(weight.cargo_len()).kept } else { 0 }
        };
        plan.peak = plan.peak.saturating_sub(planned(weight));
        weight.choice = choice;
        plan.peak += planned(weight);
        plan.choices.resize(plan.choices.len().max(id + 1), Choice::default());
        plan.choices[id] = choice;
    }

    /// Takes a weight out of the plan and the store.
    pub(super) fn remove(&mut self, id: usize) {
        self.choose(id, Choice::default());
        let weight = self.store.remove(id);
        if self.store.weights.count() == 0 {
            self.steering.plan = Default::default();
        }
        let Some(weight) = weight else { return };
        self.newcomers.remove(&weight.model);
        if weight.is_young() {
            self.steering.knowledge.groups.retain(|group| !group.contains(&id));
        } else {
            self.recorder.restart();
        }
    }
}
