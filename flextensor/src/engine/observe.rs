//! Tells the order, the recorder and the steering of each operator.

use super::hold::Preparation;
use super::recorder::Times;
use super::{Engine, State};
use crate::devices::Stamp;
use crate::torch::Access;
use std::sync::atomic::Ordering;

impl Engine {
    /// Notes the uses. `false` if they only repeat the last, which makes them part of that step.
    pub(super) fn observe(&self, state: &mut State, operands: &[Access]) -> bool {
        let ids = || operands.iter().map(|operand| operand.id);
        let first = ids().find(|&id| !state.store.weights[id].label.is_loose).or_else(|| ids().next());
        let previous = std::mem::replace(&mut state.last_used, first);
        // A model of one operator repeats all the time, and has no order to learn.
        if previous == first || first.is_some_and(|id| state.store.weights[id].is_repeated) {
            return false;
        }
        if state.has_on_demand {
            ids().for_each(|id| state.learn_choices(previous, id));
        }
        let mut is_step = false;
        for id in ids() {
            let weights = state.store.weights.count();
            let weight = &mut state.store.weights[id];
            weight.uses = weight.uses.saturating_add(1);

            let (model, is_young) = ((!weight.label.is_loose).then_some(weight.model), weight.is_young());
            let on_demand = weight.label.on_demand || is_young || weight.resident_requests > 0;
            is_step |= !is_young;
            if std::mem::take(&mut weight.label.is_dormant) {
                state.window.reset(&mut state.store);
            }
            if !is_young && let Some(ended) = state.recorder.observe(id, model) {
                self.device.trim_views();
                let was_timing = state.recorder.is_timing;
                state.steering.end_pass(ended, &mut state.recorder, &mut state.store);
                state.recorder.is_timing = state.steering.schedule.wants_timing();
                if was_timing {
                    state.free_scraps();
                }
                if was_timing && !state.recorder.is_timing {
                    self.save_profiles(state, None);
                }
            }
            if state.is_at_rest() {
                continue;
            } else if state.order.observe(id, on_demand, weights) {
                state.window.advance(&mut state.store);
            } else if !on_demand || state.store.weights[id].wanted > 0 {
                state.window.reset(&mut state.store);
            }
        }
        let is_unsure = state.recorder.passes == 0 || (state.store.ring.len > 0 && !state.order.history.is_sure());
        self.wants_hints.store(is_unsure || (state.has_on_demand && state.store.ring.len > 0), Ordering::Relaxed);
        is_step
    }

    /// Notes the times of an operator in a timed pass.
    pub(super) fn record(
        &self,
        state: &mut State,
        operands: &[Access],
        prepared: &Preparation,
        asked: Stamp,
        arrived: Option<Stamp>,
    ) {
        for id in operands.iter().map(|operand| operand.id).filter(|&id| !state.store.weights[id].is_young()) {
            let transfer = prepared.transfers.iter().find(|(fetched, _)| *fetched == id);
            let bytes = transfer.and(state.store.weights[id].cargo()).map_or(0, |cargo| cargo.len as u64);
            state.recorder.visit(id, bytes, transfer.and_then(|(_, transfer)| transfer.times()));
        }
        let began = if prepared.is_empty() { asked.clone() } else { self.device.stamp() };
        state.recorder.set_times(Times {
            asked,
            arrived,
            began,
            ended: None,
            unpacked_bytes: prepared.unpacked_bytes(),
        });
    }
}

impl State {
    /// Learns where choices are made from a weight and one of the previous operator.
    fn learn_choices(&mut self, previous: Option<usize>, id: usize) {
        let was_chosen =
            previous.and_then(|id| self.store.weights.get(id)).is_some_and(|weight| weight.label.on_demand);
        let weight = &mut self.store.weights[id];
        if weight.label.on_demand {
            weight.chosen_with.get_or_insert(id as u32);
            self.window.note_choice(&self.store, &[id]);
        } else {
            weight.follows_choice |= was_chosen;
        }
    }
}
