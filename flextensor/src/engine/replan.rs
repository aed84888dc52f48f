//! The occasions on which the plan changes while models run.

use super::State;
use super::hold::Operand;
use crate::error::Result;

impl State {
    /// Changes the plan if that is due and nothing is held.
    pub(super) fn steer(&mut self) -> Result<()> {
        if self.holders > 0 {
            return Ok(());
        }
        let has_shrunk = self.steering.allowance.is_due() && self.steering.poll_memory(&mut self.store)?;
        if has_shrunk || (self.steering.schedule.review_is_due && self.steering.review(&mut self.store, None)?) {
            self.reset_window();
            self.recorder.stop_timing();
            self.steering.schedule.is_settling = true;
        }
        Ok(())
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

    pub(super) fn plan_for_operator(&mut self, operands: &[impl Operand]) -> Result<()> {
        let ids = || operands.iter().map(Operand::id);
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
