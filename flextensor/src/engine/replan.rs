//! The occasions on which the plan changes while models run.

use super::State;
use crate::error::Result;
use crate::sources::trim_heap;
use crate::torch::Access;

/// From here on, what is freed comes to some megabytes.
const MANY_WEIGHTS: usize = 20_000;

impl State {
    /// Changes the plan if that is due and nothing is held.
    pub(super) fn steer(&mut self) -> Result<()> {
        if self.holders > 0 {
            return Ok(());
        }
        let has_shrunk = self.steering.allowance.is_due() && self.steering.poll_memory(&mut self.store)?;
        let is_reviewing = !has_shrunk && self.steering.schedule.review_is_due;
        if has_shrunk || (is_reviewing && self.steering.review(&mut self.store, None)?) {
            self.reset_window();
            self.recorder.stop_timing();
            self.steering.schedule.is_settling = true;
        }
        if is_reviewing {
            self.free_scraps();
        }
        Ok(())
    }

    /// Measuring and planning take memory for each weight, which `malloc` keeps once it is freed.
    pub(super) fn free_scraps(&self) {
        if self.store.weights.count() >= MANY_WEIGHTS {
            trim_heap();
        }
    }

    /// Shrinks an automatic budget for an allocation that has failed. `false` if it cannot shrink any more; the working
    /// memory that was expected before the first attempt is then expected again. No operator may hold anything.
    pub(super) fn yield_memory(&mut self, attempt: u32) -> bool {
        let (planned, Ok(capacity)) = (self.steering.plan.peak, self.store.device.capacity()) else { return false };
        self.steering.allowance.give_way(capacity, self.store.held, attempt == 0);
        let has_shrunk = self.replan().is_ok() && self.steering.plan.peak < planned;
        self.recorder.stop_timing();
        self.store.device.trim();
        if !has_shrunk {
            self.steering.allowance.undo_giving_way();
        }
        has_shrunk
    }

    pub(super) fn replan(&mut self) -> Result<()> {
        self.reset_window();
        self.steering.replan(&mut self.store, |_, _| {})
    }

    /// Makes a plan in which these weights fit together.
    pub(super) fn plan_for(&mut self, group: Vec<usize>) -> Result<()> {
        self.steering.knowledge.groups.push(group);
        // The group is forgotten if it cannot fit, so that the operators that do fit go on working.
        self.replan().inspect_err(|_| drop(self.steering.knowledge.groups.pop()))
    }

    pub(super) fn plan_for_operator(&mut self, operands: &[Access]) -> Result<()> {
        let ids = || operands.iter().map(|operand| operand.id);
        ids().for_each(|id| self.store.weights[id].label.is_dormant = false);
        self.plan_for(ids().collect()).inspect_err(|_| {
            // Later plans need no room for a weight that has never had any.
            for id in ids() {
                let weight = &mut self.store.weights[id];
                weight.label.is_dormant = !weight.choice.resident && weight.label.len > self.store.ring.len;
            }
        })
    }
}
