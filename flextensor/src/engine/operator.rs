//! What happens around each operator.

use super::state::{Guard, State};
use super::transfers::{Locked, Preparation, Readiness, Transfers};
use super::{Engine, chunks, range_of};
use crate::error::{Error, Result};
use crate::residency::{Pinning, RangeId};
use crate::sources::{Form, Span};
use crate::torch::{self, Access, Keeper, Pointer, Rows};
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use tch::{Kind, Tensor};

type Ids = SmallVec<RangeId, 4>;

impl Keeper for Engine {
    fn acquire(&self, accesses: &mut [Access]) -> Result<()> {
        let (mut state, ids) = (self.lock()?, accesses.iter().map(|access| range_of(access.id)).collect::<Ids>());
        state.failure.take().map_or(Ok(()), Err)?;
        let caller = state.callers.current();
        accesses[0].token = caller;
        if let [table @ Access { is_lookup: true, .. }] = accesses
            && lend(&mut state, caller, table)?
        {
            return Ok(());
        }
        let is_lookup = accesses.iter_mut().fold(false, |any, access| any | std::mem::take(&mut access.is_lookup));
        ids.iter().zip(&*accesses).for_each(|(&id, access)| state.catalog.note_access(id, access));
        let uses = if is_lookup { SmallVec::new() } else { self.observe(&mut state, caller, &ids) };
        let is_timed = |state: &Guard| !uses.is_empty() && state.callers[caller].recorder.is_timing();
        let asked = is_timed(&state).then(|| self.device().stamp());
        let prepared = self.pin(&mut state, caller, &ids, accesses, asked.is_some())?;
        if let Some(asked) = asked.filter(|_| is_timed(&state)) {
            let has_waited = !prepared.transfers.is_empty() || prepared.unpacked_bytes > 0;
            let began = if has_waited { self.device().stamp() } else { asked.clone() };
            state.callers[caller].recorder.record(&uses, prepared, asked, began);
        }
        for (&id, access) in ids.iter().zip(&*accesses).filter(|(_, access)| access.written.is_some()) {
            if access.trains && state.pool.choice(id).is_some_and(|choice| !choice.resident) {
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
        let ids: Ids = accesses.iter().map(|access| range_of(access.id)).collect();
        for (&id, access) in ids.iter().zip(accesses) {
            if access.written.is_some() && state.transfers.writes_through(id) {
                state.pool.spill(id, access.written.clone());
            }
        }
        // If the bytes cannot be passed on they stay dirty, and the cause is reported when they are next in the way.
        let _ = state.run_commands();
        if state.callers[caller].recorder.is_timing() {
            state.callers[caller].recorder.end_operator(|| self.device().stamp());
        }
        state.failure = state.transfers.end_use(&ids).err().or(state.failure.take());
        unpin(&mut state, caller, &ids);
        prefetch(&mut state, caller);
    }

    fn attach(&self, id: usize, pointer: Option<Pointer>) {
        self.lock()
            .into_iter()
            .next()
            .map(|mut state| state.in_turn(|it| Transfers::attach(it, range_of(id), pointer)));
    }

    fn expose(&self, id: usize) -> Result<()> {
        let (mut state, id) = (self.lock()?, range_of(id));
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

    fn forget(&self, id: usize) {
        self.controller().into_iter().for_each(|controller| controller.remove(range_of(id)));
    }

    fn read(&self, id: usize, out: &mut dyn FnMut() -> Result<*mut u8>) -> Result<bool> {
        let Some(raw) = self.lock()?.catalog[range_of(id)].raw.clone() else { return Ok(false) };
        // SAFETY: the caller provides room for the whole storage.
        raw.raw_home().read(0, unsafe { Span { address: out()? as usize, len: raw.len }.as_mut() }).map(|()| true)
    }

    fn gather(&self, id: usize, rows: &mut dyn FnMut() -> Result<Rows>) -> Result<bool> {
        let mut state = self.lock()?;
        let Some(table) = table_in_host(&state, range_of(id)) else { return Ok(false) };
        let caller = state.callers.current();
        count_lookup(&mut state, caller);
        drop(state);
        // SAFETY: the caller provides the output.
        unsafe { self.device().gather(table.raw_home(), rows()?) }.map(|()| true)
    }

    fn succeed(&self, id: usize, bytes: Tensor, kind: Kind) -> Option<usize> {
        let successor = self.controller().and_then(|controller| controller.succeed(range_of(id), bytes, kind));
        successor.inspect_err(|error| tracing::warn!("{}", error.in_full())).ok().map(super::key_of)
    }

    fn is_elastic(&self) -> bool {
        self.controller.is_elastic()
    }

    fn yield_memory(&self, attempt: u32) -> bool {
        self.controller().is_ok_and(|controller| controller.yield_memory(attempt))
    }
}

impl Engine {
    /// Tells the caller's predictor and the controller of an operator. Returns the ranges that count as uses.
    fn observe(&self, state: &mut Guard, caller: usize, ids: &[RangeId]) -> SmallVec<RangeId, 2> {
        let State { callers, catalog, pool, .. } = &mut **state;
        let (uses, boundary) = callers.observe(caller, ids, catalog, pool);
        if chunks::is_chunking(self) {
            callers[caller].keep_for_chunks(ids, catalog, pool);
        }
        let wants_hints = callers[caller].wants_hints(catalog, pool);
        if self.wants_hints.load(Relaxed) != wants_hints {
            self.wants_hints.store(wants_hints, Relaxed);
        }
        let (streams, models, may_wait) = (pool.ring_bytes() > 0, catalog.models().len(), callers[caller].depth() == 0);
        if let Some(ended) = boundary {
            let end = |ended| self.worker.end_pass(&self.controller, ended, streams, models, may_wait);
            ended.into_iter().for_each(|ended| state.unlocked(|_| end(ended)));
            state.callers[caller].recorder.set_timing(self.controller.wants_timing());
        } else if self.controller.has_work() {
            state.unlocked(|_| self.worker.wake(&self.controller));
        }
        uses
    }

    /// Pins an operator's ranges and sets their addresses, for all or none.
    fn pin(
        &self,
        state: &mut Guard,
        caller: usize,
        ids: &Ids,
        accesses: &mut [Access],
        is_timed: bool,
    ) -> Result<Preparation> {
        let mut failures = 0;
        loop {
            let is_nested = state.callers[caller].depth() > 0;
            state.wait_while(|state| state.is_closed(|| is_nested || torch::is_in_parallel_region()));
            let is_alone = state.callers.operators() == state.callers[caller].depth();
            match if self.fits_scratch(state, ids, accesses) { state.pool.pin(ids) } else { Pinning::NoRoom } {
                Pinning::Pinned => state.callers.enter_operator(caller),
                Pinning::Blocked if state.pool.has_commands() => {
                    state.run_commands()?;
                    continue;
                }
                Pinning::Blocked if !(is_nested && is_alone) => {
                    state.wait();
                    continue;
                }
                Pinning::NoRoom if !is_nested => {
                    state.unlocked(|_| self.controller.plan_for_operator(ids))?;
                    continue;
                }
                _ => return Err(Error::Model("the budget has no room for an operator inside another".into())),
            }
            prefetch(state, caller);
            let is_blocked = |state: &State| matches!(state.transfers.readiness(ids, accesses), Readiness::Blocked);
            state.wait_while(|state| !ids.iter().all(|&id| state.pool.is_settled(id)) || is_blocked(state));
            if let Readiness::Misaligned(id) = state.transfers.readiness(ids, accesses) {
                unpin(state, caller, ids);
                // Other operators may be using it where it lies.
                if state.pool.evict(id) || state.pool.has_commands() {
                    state.run_commands()?
                } else {
                    state.wait()
                }
                continue;
            }
            let error = match Transfers::begin_use(state, ids, accesses, is_timed) {
                Ok(prepared) => return Ok(prepared),
                Err(error) => error,
            };
            let _ = state.transfers.end_use(ids);
            unpin(state, caller, ids);
            for &id in ids {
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

    /// Whether the packed ones among these ranges can be unpacked together, and none of them is to be written.
    fn fits_scratch(&self, state: &State, ids: &[RangeId], accesses: &[Access]) -> bool {
        let (mut room, size) = (state.transfers.scratch_bytes() as u64, self.device().traits().size);
        room == 0
            || ids.iter().zip(accesses).filter(|(id, _)| state.pool.choice(**id).is_some_and(|it| it.packed)).all(
                |(&id, it)| {
                    let left = room.checked_sub(size(state.catalog[id].label.len).slot);
                    left.map(|left| room = left).is_some() && it.written.is_none()
                },
            )
    }
}

fn unpin(state: &mut Guard, caller: usize, ids: &[RangeId]) {
    ids.iter().for_each(|&id| state.pool.unpin(id));
    state.callers.leave_operator(caller);
    state.notify();
}

/// Fetches ahead for a caller, and carries out all that the pool has asked for.
pub fn prefetch(state: &mut Guard, caller: usize) {
    if !state.is_closed(|| false) {
        let State { callers, catalog, pool, .. } = &mut **state;
        callers[caller].prefetch(catalog, pool);
    }
    // A failure will come again, and be reported, if an operator does need the room.
    let _ = state.run_commands();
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
    let Some(form) = table_in_host(state, range_of(table.id)) else { return Ok(false) };
    let mapped =
        state.unlocked(|device| if device.traits().is_host { Ok(None) } else { device.address_of(&form, true) });
    let Some((address, loan)) = mapped? else { return Ok(false) };
    table.address = address;
    state.callers[caller].loans.push(loan);
    count_lookup(state, caller);
    Ok(true)
}
