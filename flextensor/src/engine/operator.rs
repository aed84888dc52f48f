//! What happens around each operator.

use super::state::{Guard, State};
use super::transfers::{Locked, Preparation, Readiness, Transfers};
use super::{Engine, chunks};
use crate::error::{Error, Result};
use crate::residency::{Pinning, RangeId};
use crate::sources::{Form, Span};
use crate::torch::{self, Access, Keeper, Pointer, Rows};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use tch::{Kind, Tensor};

impl Keeper for Engine {
    fn acquire(&self, accesses: &mut [Access]) -> Result<()> {
        let mut state = self.lock()?;
        if state.failure.is_some() {
            return state.failure.take().map_or(Ok(()), Err);
        }
        let (caller, mut is_lookup) = (state.callers.current(), false);
        accesses[0].token = caller;
        if let [table @ Access { is_lookup: true, .. }] = accesses
            && lend(&mut state, caller, table)?
        {
            return Ok(());
        }
        for access in &mut *accesses {
            is_lookup |= std::mem::take(&mut access.is_lookup);
            state.catalog.note_access(access);
        }
        if !is_lookup && self.observe(&mut state, caller, accesses) && state.callers[caller].recorder.is_timing() {
            let (asked, mut prepared) = (self.device().stamp(), Preparation::default());
            self.pin(&mut state, caller, accesses, Some(&mut prepared))?;
            let began = if prepared.is_empty() { asked.clone() } else { self.device().stamp() };
            state.callers[caller].record(prepared, asked, began);
        } else {
            self.pin(&mut state, caller, accesses, None)?;
        }
        for &Access { id, trains, .. } in accesses.iter().filter(|access| access.written.is_some()) {
            if trains && state.pool.choice(id).is_some_and(|choice| !choice.resident) {
                self.controller.note_trained_weight();
            }
            if !state.transfers.writes_through(id) {
                state.pool.mark_dirty(id);
                Transfers::begin_write(&mut state, id);
            }
            state.catalog.take_packed(id).into_iter().for_each(|packed| state.unlocked(|_| drop(packed)));
        }
        Ok(())
    }

    fn release(&self, accesses: &[Access]) {
        let (mut state, caller) = (self.shared().lock(), accesses[0].token);
        if accesses[0].is_lookup {
            let loan = state.callers[caller].loans.pop();
            return drop((state, loan));
        }
        for access in accesses.iter().filter(|access| access.written.is_some()) {
            if state.transfers.writes_through(access.id) {
                state.pool.spill(access.id, access.written.clone());
                // Bytes that cannot be passed on stay dirty, and the cause is reported when they are next in the way.
                let _ = state.run_commands();
            }
        }
        if state.callers[caller].recorder.is_timing() {
            state.callers[caller].recorder.end_operator(|| self.device().stamp());
        }
        if let Err(failure) = state.transfers.end_use(accesses) {
            state.failure = Some(failure);
        }
        unpin(&mut state, caller, accesses);
        prefetch(&mut state, caller);
    }

    fn attach(&self, id: RangeId, pointer: Option<Pointer>) {
        if let Ok(mut state) = self.lock() {
            state.in_turn(|state| Transfers::attach(state, id, pointer));
        }
    }

    fn expose(&self, id: RangeId) -> Result<()> {
        let mut state = self.lock()?;
        if state.transfers.is_exposed(id) {
            return Ok(());
        }
        state.pause_operators(|state| {
            if !state.transfers.is_read_in_place(id) {
                state.pool.spill(id, None);
            }
            state.run_commands().and_then(|()| state.in_turn(|state| Transfers::expose(state, id)))
        })
    }

    fn forget(&self, id: RangeId) {
        self.controller().into_iter().for_each(|controller| controller.remove(id));
    }

    fn read(&self, id: RangeId, out: &mut dyn FnMut() -> Result<*mut u8>) -> Result<bool> {
        let Some(raw) = self.lock()?.catalog[id].raw.clone() else { return Ok(false) };
        // SAFETY: the caller provides room for the whole storage.
        raw.raw_home().read(0, unsafe { Span { address: out()? as usize, len: raw.len }.as_mut() }).map(|()| true)
    }

    fn gather(&self, id: RangeId, rows: &mut dyn FnMut() -> Result<Rows>) -> Result<bool> {
        let mut state = self.lock()?;
        let Some(table) = table_in_host(&state, id) else { return Ok(false) };
        let caller = state.callers.current();
        count_lookup(&mut state, caller);
        drop(state);
        // SAFETY: the caller provides the output.
        unsafe { self.device().gather(table.raw_home(), rows()?) }.map(|()| true)
    }

    fn succeed(&self, id: RangeId, bytes: Tensor, kind: Kind) -> Option<RangeId> {
        let successor = self.controller().and_then(|controller| controller.succeed(id, bytes, kind));
        successor.inspect_err(|error| tracing::warn!("{}", error.in_full())).ok()
    }

    fn is_elastic(&self) -> bool {
        self.controller.is_elastic()
    }

    fn yield_memory(&self, attempt: u32) -> bool {
        self.controller().is_ok_and(|controller| controller.yield_memory(attempt))
    }
}

impl Engine {
    /// Tells the caller's predictor and the controller of an operator. Says whether any of its ranges counts as a use.
    #[inline]
    fn observe(&self, state: &mut Guard, caller: usize, accesses: &[Access]) -> bool {
        let State { callers, catalog, pool, .. } = &mut **state;
        let mut boundary = None;
        let is_use = callers.observe(caller, ids(accesses), catalog, pool, &mut boundary);
        if pool.ring_bytes() > 0 && chunks::is_chunking(self) {
            callers[caller].keep_for_chunks(catalog, pool);
        }
        let wants_hints = callers[caller].wants_hints(catalog, pool);
        if self.wants_hints.load(Relaxed) != wants_hints {
            self.wants_hints.store(wants_hints, Relaxed);
        }
        if let Some(ended) = boundary {
            let (streams, models, may_wait) =
                (pool.ring_bytes() > 0, catalog.models().len(), callers[caller].depth() == 0);
            let end = |ended| self.worker.end_pass(&self.controller, ended, streams, models, may_wait);
            ended.into_iter().for_each(|ended| state.unlocked(|_| end(ended)));
            state.callers[caller].recorder.set_timing(self.controller.wants_timing());
        } else if self.controller.has_work() {
            state.unlocked(|_| self.worker.wake(&self.controller));
        }
        is_use
    }

    /// Pins an operator's ranges and sets their addresses, for all or none. In a timed pass it notes what it waited for.
    #[inline]
    fn pin(
        &self,
        state: &mut Guard,
        caller: usize,
        accesses: &mut [Access],
        mut timed: Option<&mut Preparation>,
    ) -> Result<()> {
        let (is_nested, mut failures) = (state.callers[caller].depth() > 0, 0);
        loop {
            while state.is_closed(|| is_nested || torch::is_in_parallel_region()) {
                state.wait();
            }
            let pinning =
                if self.fits_scratch(state, accesses) { state.pool.pin(ids(accesses)) } else { Pinning::NoRoom };
            if pinning != Pinning::Pinned {
                self.wait_for_room(state, caller, accesses, pinning)?;
                continue;
            }
            state.callers.enter_operator(caller);
            prefetch(state, caller);
            while !ids(accesses).all(|id| state.pool.is_settled(id)) {
                state.wait();
            }
            let error = match state.transfers.bind(accesses, timed.is_some()) {
                Readiness::Bound => return Ok(()),
                Readiness::Unprepared => match Transfers::prepare(state, accesses, timed.as_deref_mut()) {
                    Ok(()) => return Ok(()),
                    Err(error) => error,
                },
                obstacle => {
                    unpin(state, caller, accesses);
                    // Other operators may be using the scratch, or the range where it lies.
                    let is_evicted = matches!(obstacle, Readiness::Misaligned(id) if state.pool.evict(id));
                    if is_evicted || state.pool.has_commands() {
                        state.run_commands()?
                    } else {
                        state.wait()
                    }
                    continue;
                }
            };
            let _ = state.transfers.end_use(accesses);
            unpin(state, caller, accesses);
            for id in ids(accesses) {
                state.catalog[id].raw.is_some().then(|| state.pool.evict(id));
            }
            state.run_commands()?;
            // A prefetch may have failed long ago, for a cause that is gone. Then activations may have taken the room that
            // the plan counted on.
            let may_yield = matches!(error, Error::Device(_)) && !is_nested;
            if failures > 0 && !(may_yield && state.unlocked(|_| self.controller.yield_memory(failures - 1))) {
                return Err(error);
            }
            failures += 1;
        }
    }

    #[cold]
    fn wait_for_room(&self, state: &mut Guard, caller: usize, accesses: &[Access], pinning: Pinning) -> Result<()> {
        let depth = state.callers[caller].depth();
        match pinning {
            Pinning::Blocked if state.pool.has_commands() => return state.run_commands(),
            Pinning::Blocked if depth == 0 || state.callers.operators() > depth => state.wait(),
            Pinning::NoRoom if depth == 0 => {
                state.unlocked(|_| self.controller.plan_for_operator(ids(accesses).collect()))?
            }
            _ => return Err(Error::Model("the budget has no room for an operator inside another".into())),
        }
        Ok(())
    }

    /// Whether the packed ones among these ranges can be unpacked together, and none of them is to be written.
    fn fits_scratch(&self, state: &State, accesses: &[Access]) -> bool {
        let slot = |access: &Access| (self.device().traits().size)(state.catalog[access.id].label.len).slot as usize;
        let mut packed =
            accesses.iter().filter(|access| state.pool.choice(access.id).is_some_and(|choice| choice.packed));
        let room = state.transfers.scratch_bytes();
        room == 0 || (packed.clone().map(slot).sum::<usize>() <= room && packed.all(|access| access.written.is_none()))
    }
}

fn ids(accesses: &[Access]) -> impl Iterator<Item = RangeId> + Clone {
    accesses.iter().map(|access| access.id)
}

fn unpin(state: &mut Guard, caller: usize, accesses: &[Access]) {
    ids(accesses).for_each(|id| state.pool.unpin(id));
    state.callers.leave_operator(caller);
    state.notify();
}

/// Fetches ahead for a caller, and carries out all that the pool has asked for.
#[inline]
pub fn prefetch(state: &mut Guard, caller: usize) {
    if !state.is_closed(|| false) {
        let State { callers, catalog, pool, .. } = &mut **state;
        callers[caller].prefetch(catalog, pool);
    }
    if state.pool.has_commands() {
        // A failure will come again, and be reported, if an operator does need the room.
        let _ = state.run_commands();
    }
}

/// The home of a table that streams or is packed, from which a lookup can have its rows alone.
fn table_in_host(state: &State, id: RangeId) -> Option<Arc<Form>> {
    let is_away = state.pool.choice(id).is_some_and(|it| it.packed || !(it.resident || state.pool.is_present(id)));
    state.catalog[id].raw.clone().filter(|_| is_away)
}

fn count_lookup(state: &mut Guard, caller: usize) {
    state.transfers.count_lookup();
    prefetch(state, caller);
}

/// Lets the kernel of a lookup on a GPU read such a table where it lies, if it can.
fn lend(state: &mut Guard, caller: usize, table: &mut Access) -> Result<bool> {
    let Some(form) = table_in_host(state, table.id) else { return Ok(false) };
    let mapped =
        state.unlocked(|device| if device.traits().is_host { Ok(None) } else { device.address_of(&form, true) });
    let Some((address, loan)) = mapped? else { return Ok(false) };
    table.address = address;
    state.callers[caller].loans.push(loan);
    count_lookup(state, caller);
    Ok(true)
}
