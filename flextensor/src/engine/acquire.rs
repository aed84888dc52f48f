//! What happens around each operator.

use super::hold::{Attempt, Preparation, is_misaligned};
use super::{Engine, State};
use crate::error::{Error, Result};
use crate::sources::{Cargo, Span};
use crate::sync::MutexGuard;
use crate::torch::{Access, Keeper, Pointer, Rows};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use tch::{Kind, Tensor};

/// Whole weights move, whichever of their bytes are needed.
impl Keeper for Engine {
    fn acquire(&self, accesses: &mut [Access]) -> Result<()> {
        self.bind(accesses).inspect(|()| self.note_repeat(accesses))
    }

    fn release(&self, accesses: &[Access]) {
        self.let_go(accesses);
    }

    fn attach(&self, id: usize, pointer: Option<Pointer>) {
        if let Ok(mut state) = self.lock() {
            state.store.attach(id, pointer);
        }
    }

    fn expose(&self, id: usize) -> Result<()> {
        if self.lock()?.store.weights[id].is_exposed { Ok(()) } else { self.idle()?.store.expose(id) }
    }

    fn forget(&self, id: usize) {
        self.forget(id);
    }

    fn read(&self, id: usize, out: &mut dyn FnMut() -> Result<*mut u8>) -> Result<bool> {
        let Some(raw) = self.idle()?.store.weights[id].raw.clone() else { return Ok(false) };
        // SAFETY: the caller provides room for the whole storage.
        raw.raw_home().read(0, unsafe { Span { address: out()? as usize, len: raw.len }.as_mut() }).map(|()| true)
    }

    fn gather(&self, id: usize, rows: &mut dyn FnMut() -> Result<Rows>) -> Result<bool> {
        let mut state = self.lock()?;
        let Some(table) = state.table_in_host(id) else { return Ok(false) };
        state.store.counters.row_lookups += 1;
        state.prefetch();
        drop(state);
        // SAFETY: the caller provides the output.
        unsafe { self.device.gather(table.raw_home(), rows()?) }.map(|()| true)
    }

    fn succeed(&self, id: usize, bytes: Tensor, kind: Kind) -> Option<usize> {
        self.admit_successor(id, bytes, kind).inspect_err(|error| tracing::warn!("{}", error.in_full())).ok()
    }

    fn is_elastic(&self) -> bool {
        self.is_elastic.load(Ordering::Relaxed)
    }

    fn yield_memory(&self, attempt: u32) -> bool {
        self.is_elastic() && self.idle().is_ok_and(|mut state| state.yield_memory(attempt))
    }
}

impl Engine {
    /// Holds distinct weights until `let_go`, and sets their addresses.
    fn bind(&self, operands: &mut [Access]) -> Result<()> {
        let mut state = self.lock()?;
        if let Some(failure) = state.failure.take() {
            return Err(failure);
        }
        if (state.holders > 0 && state.join(operands)?) || (operands[0].is_lookup && state.lend(operands)?) {
            return Ok(());
        }
        let is_step = !operands.iter().any(|operand| operand.is_lookup) && self.observe(&mut state, operands);
        let is_ready = |operand: &Access| {
            let weight = &state.store.weights[operand.id];
            let is_there = weight.spot.as_ref().is_some_and(|spot| spot.transfer.is_none() && spot.packed.is_none());
            is_there && !is_misaligned(weight, operand)
        };
        let is_quiet =
            state.holders == 0 && !state.steering.schedule.review_is_due && !state.steering.allowance.is_due();
        if is_quiet && !state.recorder.is_timing && operands.iter().all(is_ready) {
            state.store.take(operands);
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
            let prepare = || preparation.run(self.device(), asked.is_some());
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

    fn hold(&self, state: &mut MutexGuard<State>, operands: &[Access]) -> Result<Preparation> {
        let mut failed_allocations = 0;
        loop {
            let is_alone = state.holders == 0;
            let demand_loads = state.store.counters.demand_loads;
            let attempt = match state.store.hold(operands, is_alone) {
                // Activations may have taken the room that the plan counted on.
                Err(Error::Device(_)) if self.is_elastic() && is_alone && state.yield_memory(failed_allocations) => {
                    failed_allocations += 1;
                    continue;
                }
                attempt => attempt?,
            };
            match attempt {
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

    fn let_go(&self, operands: &[Access]) {
        let state = &mut *self.state.lock();
        state.holders -= 1;
        for operand in operands {
            operand.written.iter().for_each(|bytes| state.store.end_write(operand.id, bytes.clone()));
        }
        if let Some(last) = operands.last().filter(|_| state.recorder.is_timing) {
            state.recorder.end(last.id, || self.device.stamp());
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
    fn join(&mut self, operands: &mut [Access]) -> Result<bool> {
        let can_share = |operand: &Access| {
            let weight = &self.store.weights[operand.id];
            let is_there = weight.is_bound && weight.loan.is_none() && !is_misaligned(weight, operand);
            is_there && (weight.is_writable() || operand.written.is_none())
        };
        if !operands.iter().all(can_share) {
            return Ok(false);
        }
        self.store.share(operands)?;
        self.holders += 1;
        Ok(true)
    }

    /// The home of a table that streams or is packed, from which a lookup can have its rows alone.
    fn table_in_host(&self, id: usize) -> Option<Arc<Cargo>> {
        let weight = &self.store.weights[id];
        let is_away = weight.holds == 0 && (weight.choice.packed || (weight.spot.is_none() && !weight.choice.resident));
        weight.raw.clone().filter(|_| is_away)
    }

    /// Lets the kernel of a lookup read such a table where it lies, if the device can.
    fn lend(&mut self, operands: &mut [Access]) -> Result<bool> {
        let [table @ Access { is_lookup: true, .. }] = operands else { return Ok(false) };
        let Some(cargo) = self.table_in_host(table.id) else { return Ok(false) };
        let Some(loan) = self.store.device.lend(&cargo)? else { return Ok(false) };
        let weight = &mut self.store.weights[table.id];
        (weight.loan, weight.holds) = (Some(loan), 1);
        self.prefetch();
        self.store.counters.row_lookups += 1;
        self.store.bind(operands);
        self.holders += 1;
        Ok(true)
    }
}
