//! What happens around each operator.

use super::hold::{Attempt, Operand, Preparation};
use super::{Engine, State};
use crate::error::Result;
use crate::sync::MutexGuard;
use crate::torch::{Keeper, Rows, Use};

impl Operand for Use {
    fn id(&self) -> usize {
        self.id
    }

    fn writes(&self) -> bool {
        self.writes
    }

    fn trains(&self) -> bool {
        self.trains
    }

    unsafe fn point_at(&self, address: Option<usize>) {
        // SAFETY: a use is of a tagged storage; the rest is passed on to the caller.
        unsafe { self.storage.point_at(address) }
    }
}

impl Keeper for Engine {
    fn acquire(&self, uses: &[Use], rows: Option<Rows>) -> Result<()> {
        self.acquire(uses, rows).inspect(|()| self.note_repeat(uses))
    }

    fn release(&self, uses: &[Use]) {
        self.release(uses);
    }

    fn forget(&self, id: usize) {
        self.forget(id);
    }

    fn gpu(&self) -> Option<usize> {
        self.settings.gpu
    }
}

impl Engine {
    /// Binds distinct weights until `release`. `rows` is given for a lookup in one table.
    pub fn acquire(&self, operands: &[impl Operand], rows: Option<Rows>) -> Result<()> {
        let mut state = self.state.lock();
        if let Some(failure) = state.failure.take() {
            return Err(failure);
        }
        if state.join(operands)? || rows.map_or(Ok(false), |rows| state.lend(operands, rows))? {
            return Ok(());
        }
        let is_step = rows.is_none() && self.observe(&mut state, operands);
        let is_ready = |id: usize| {
            state.store.weights[id].spot.as_ref().is_some_and(|spot| spot.transfer.is_none() && spot.packed.is_none())
        };
        let is_quiet =
            state.holders == 0 && !state.steering.schedule.review_is_due && !state.steering.allowance.is_due();
        if is_quiet && !state.recorder.is_timing && operands.iter().map(Operand::id).all(is_ready) {
            state.store.share(operands)?;
            state.holders += 1;
            state.prefetch();
            return Ok(());
        }
        let mut asked = None;
        // A transfer may have failed long ago, as a prefetch, for a cause that is gone.
        let mut may_retry = true;
        loop {
            state.steer()?;
            asked = asked.or_else(|| (is_step && state.recorder.is_timing).then(|| self.device.stamp()));
            let preparation = self.hold(&mut state, operands)?;
            state.prefetch();
            let prepare = || preparation.run(&*self.device, asked.is_some());
            let prepared = if preparation.is_empty() { Ok(None) } else { MutexGuard::unlocked(&mut state, prepare) };
            match prepared.and_then(|arrived| state.store.fence_scratch(&preparation).map(|()| arrived)) {
                Ok(arrived) => {
                    state.store.bind(operands);
                    if let Some(asked) = asked {
                        self.record(&mut state, operands, &preparation, asked, arrived);
                    }
                    self.changed.notify_all();
                    return Ok(());
                }
                Err(error) => {
                    state.holders -= 1;
                    self.changed.notify_all();
                    state.store.give_up(operands)?;
                    state.reset_window();
                    if !std::mem::take(&mut may_retry) {
                        return Err(error);
                    }
                }
            }
        }
    }

    fn hold(&self, state: &mut MutexGuard<State>, operands: &[impl Operand]) -> Result<Preparation> {
        loop {
            let is_alone = state.holders == 0;
            let demand_loads = state.store.counters.demand_loads;
            match state.store.hold(operands, is_alone)? {
                Attempt::Held(preparation) => {
                    state.holders += 1;
                    // A demand load may have evicted what the window counts on.
                    if state.store.counters.demand_loads != demand_loads {
                        state.reset_window();
                    }
                    return Ok(preparation);
                }
                Attempt::NeedsPlan if is_alone => state.plan_for_operator(operands)?,
                Attempt::NeedsPlan | Attempt::Busy => self.changed.wait(state),
            }
        }
    }

    pub fn release(&self, operands: &[impl Operand]) {
        let state = &mut *self.state.lock();
        state.holders -= 1;
        if let Some(last) = operands.last().filter(|_| state.recorder.is_timing) {
            state.recorder.end(last.id(), || self.device.stamp());
        }
        match state.store.let_go(operands) {
            Ok(false) => {}
            Ok(true) => {
                state.window.is_blocked = false;
                state.prefetch();
            }
            Err(failure) => state.failure = Some(failure),
        }
        self.changed.notify_all();
    }
}

impl State {
    pub(super) fn prefetch(&mut self) {
        if !self.is_at_rest() {
            self.window.fill(&mut self.store, &self.order);
        }
    }

    /// Everything is resident and has been used, so there is nothing to predict.
    pub(super) fn is_at_rest(&self) -> bool {
        self.store.ring.len == 0 && self.steering.schedule.timed_left == 0 && self.recorder.passes > 1
    }

    pub(super) fn reset_window(&mut self) {
        self.window.reset(&mut self.store);
    }

    /// Shares weights that are all bound already. An operator's own threads come this way, so it must not wait.
    fn join(&mut self, operands: &[impl Operand]) -> Result<bool> {
        let can_share = |operand: &dyn Operand| {
            let weight = &self.store.weights[operand.id()];
            weight.is_bound && weight.loan.is_none() && (weight.is_writable() || !operand.writes())
        };
        if self.holders == 0 || !operands.iter().all(|operand| can_share(operand)) {
            return Ok(false);
        }
        self.store.share(operands)?;
        self.holders += 1;
        Ok(true)
    }

    /// Serves a lookup in a streamed or packed table with only its rows, if the device can.
    fn lend(&mut self, operands: &[impl Operand], rows: Rows) -> Result<bool> {
        let [table] = operands else { return Ok(false) };
        let weight = &self.store.weights[table.id()];
        let is_away = weight.holds == 0 && (weight.choice.packed || (weight.spot.is_none() && !weight.choice.resident));
        let Some(cargo) = weight.raw.clone().filter(|_| is_away) else { return Ok(false) };
        let Some(loan) = self.store.device.lend(&cargo, rows)? else { return Ok(false) };
        let weight = &mut self.store.weights[table.id()];
        (weight.loan, weight.holds) = (Some(loan), 1);
        self.prefetch();
        self.store.counters.row_lookups += 1;
        self.store.bind(operands);
        self.holders += 1;
        Ok(true)
    }
}
