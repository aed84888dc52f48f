//! What happens around each operator.

use super::router::{self, Router, Uses, put_back};
use super::state::{Guard, State};
use super::transfers::{Locked, Preparation, Readiness, Transfers};
use super::{Engine, chunks, convoy};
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
        let caller = state.callers.current();
        accesses[0].token = caller;
        state.callers.arrive(caller);
        if lease_at_rest(&mut state, caller, accesses) {
            drop(state);
            self.controller.has_work().then(|| self.worker.wake(&self.controller));
            return Ok(());
        }
        if let Err(error) = self.bring_in(&mut state, caller, accesses) {
            ids(accesses).for_each(|id| put_back(&mut state, id));
            depart(&mut state, caller);
            return Err(error);
        }
        for &Access { id, weight, .. } in accesses.iter().filter(|access| access.written.is_some()) {
            if !state.transfers.writes_through(id) {
                state.pool.mark_dirty(id);
                Transfers::begin_write(&mut state, id);
            }
            state.catalog.take_packed(weight).into_iter().for_each(|packed| state.unlocked(|_| drop(packed)));
        }
        Ok(())
    }

    fn release(&self, accesses: &[Access]) {
        let (mut state, caller) = (self.shared().lock(), accesses[0].token);
        for access in accesses.iter().filter(|access| access.written.is_some()) {
            if state.transfers.writes_through(access.id) {
                state.pool.spill(access.id, access.written);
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
        accesses.iter().filter(|it| it.id != it.weight).for_each(|access| put_back(&mut state, access.id));
        depart(&mut state, caller);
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
        let Some(raw) = self.lock()?.current_form(id) else { return Ok(false) };
        // SAFETY: the caller provides room for the whole storage.
        raw.raw_home().read(0, unsafe { Span { address: out()? as usize, len: raw.len }.as_mut() }).map(|()| true)
    }

    fn start(&self, id: RangeId, offset: usize) -> Result<Option<torch::Start>> {
        let state = self.lock()?;
        let is_cheaper = |raw: &Arc<Form>| raw.in_checkpoint().is_some() && (offset == 0 || state.pool.is_away(id));
        let raw = state.current_form(id).filter(is_cheaper);
        drop(state);
        raw.map(|raw| raw.raw_home().peek(offset)).transpose()
    }

    fn gather(&self, id: RangeId, rows: &mut dyn FnMut() -> Result<Option<Rows>>) -> Result<bool> {
        let mut state = self.lock()?;
        let id = state.catalog.canonical(id);
        let Some(table) = state.current_form(id).filter(|_| router::looks_up_in_home(&state, id)) else {
            return Ok(false);
        };
        let caller = state.callers.current();
        state.callers.arrive(caller);
        prefetch(&mut state, caller);
        // SAFETY: the caller provides the output.
        let gathered =
            state.unlocked(|device| rows()?.map(|rows| unsafe { device.gather(table.raw_home(), rows) }).transpose());
        matches!(gathered, Ok(Some(()))).then(|| state.transfers.count_lookup());
        depart(&mut state, caller);
        drop(state);
        Ok(gathered?.is_some())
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
    /// Pins an operator's ranges and sets their addresses, for all or none.
    #[inline(never)]
    fn bring_in(&self, state: &mut Guard, caller: usize, accesses: &mut [Access]) -> Result<()> {
        let (mut router, mut uses) = (Router::default(), Uses::new());
        router.begin(state, &self.controller, (caller, accesses), &mut uses)?;
        if !uses.is_empty() && self.observe(state, caller, &uses) && state.callers[caller].recorder.is_timing() {
            let (asked, mut prepared) = (self.device().stamp(), Preparation::default());
            self.pin(state, caller, &mut router, accesses, Some(&mut prepared))?;
            let began = if prepared.is_empty() { asked.clone() } else { self.device().stamp() };
            state.callers[caller].record(prepared, asked, began);
        } else {
            self.pin(state, caller, &mut router, accesses, None)?;
        }
        for access in accesses.iter_mut().filter(|_| !router.is_simple()) {
            access.address = access.address.wrapping_sub(state.catalog[access.id].start());
        }
        Ok(())
    }

    /// Tells the caller's predictor and the controller of an operator. Says whether any of its ranges counts as a use.
    #[inline]
    fn observe(&self, state: &mut Guard, caller: usize, ids: &[RangeId]) -> bool {
        let State { callers, catalog, pool, .. } = &mut **state;
        let mut boundary = None;
        let is_use = callers.observe(caller, ids, catalog, pool, &mut boundary);
        if pool.ring_bytes() > 0 && chunks::is_chunking(self) {
            callers[caller].keep_for_chunks(catalog, pool);
        }
        let wants_hints = callers[caller].wants_hints(catalog, pool);
        if self.wants_hints.load(Relaxed) != wants_hints {
            self.wants_hints.store(wants_hints, Relaxed);
        }
        if let Some(ended) = boundary {
            let (streams, models, may_wait) =
                (pool.ring_bytes() > 0, catalog.distinct_models(), callers[caller].depth() == 0);
            let end = |ended| self.worker.end_pass(&self.controller, ended, streams, models, may_wait);
            ended.into_iter().for_each(|ended| state.unlocked(|_| end(ended)));
            convoy::drop_stragglers(state);
            state.callers[caller].recorder.set_timing(self.controller.wants_timing());
        } else if self.controller.has_work() {
            state.unlocked(|_| self.worker.wake(&self.controller));
        }
        is_use
    }

    /// In a timed pass it notes what it waited for.
    #[inline]
    fn pin(
        &self,
        state: &mut Guard,
        caller: usize,
        router: &mut Router,
        accesses: &mut [Access],
        mut timed: Option<&mut Preparation>,
    ) -> Result<()> {
        let (is_nested, mut failures) = (state.callers[caller].depth() > 0, 0);
        loop {
            while state.is_closed(|| is_nested || torch::is_in_parallel_region()) {
                state.wait();
            }
            if !router.assign(state, &self.controller, accesses)? || convoy::wait(state, caller, ids(accesses)) {
                continue;
            }
            let pinning =
                if self.fits_scratch(state, accesses) { state.pool.pin(ids(accesses)) } else { Pinning::NoRoom };
            if pinning != Pinning::Pinned {
                self.wait_for_room(state, caller, router, accesses, pinning)?;
                continue;
            }
            let State { callers, pool, .. } = &mut **state;
            callers.enter_operator(caller, pool);
            prefetch(state, caller);
            while state.pool.has_unfinished() && !ids(accesses).all(|id| state.pool.is_settled(id)) {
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
                (state.catalog[id].raw.is_some() || state.catalog.extract(id).is_some()).then(|| state.pool.evict(id));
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
    fn wait_for_room(
        &self,
        state: &mut Guard,
        caller: usize,
        router: &mut Router,
        accesses: &[Access],
        pinning: Pinning,
    ) -> Result<()> {
        let depth = state.callers[caller].depth();
        let weights = (pinning == Pinning::NoRoom).then(|| router.without_room(state, accesses)).flatten();
        match pinning {
            Pinning::Blocked if state.pool.has_commands() => return state.run_commands(),
            Pinning::Blocked if depth == 0 || state.callers.operators() > depth => state.wait(),
            Pinning::NoRoom if weights.is_none() => {}
            Pinning::NoRoom if let (0, Some(weights)) = (depth, weights) => {
                router.count_plan()?;
                state.unlocked(|_| self.controller.plan_for_operator(weights))?
            }
            _ => return Err(Error::Model("the budget has no room for an operator inside another".into())),
        }
        Ok(())
    }

    /// Whether the packed ones among these ranges can be unpacked together, and none of them is to be written.
    #[inline]
    fn fits_scratch(&self, state: &State, accesses: &[Access]) -> bool {
        let slot = |access: &Access| (state.size)(state.catalog[access.id].label.len).slot as usize;
        let mut packed =
            accesses.iter().filter(|access| state.pool.choice(access.id).is_some_and(|choice| choice.packed));
        let room = state.transfers.scratch_bytes();
        room == 0 || (packed.clone().map(slot).sum::<usize>() <= room && packed.all(|access| access.written.is_none()))
    }
}

/// Once every weight is resident and has been used, a read of whole ones within a pass needs no routing, prediction or room.
/// `false`, with nothing pinned or counted, for any other operator.
#[inline]
fn lease_at_rest(state: &mut State, caller: usize, accesses: &mut [Access]) -> bool {
    if !state.callers.is_at_rest(caller, &state.pool) || state.is_closed(|| false) || state.pool.has_unfinished() {
        return false;
    }
    let State { callers, catalog, pool, transfers, .. } = state;
    let recorder = &callers[caller].recorder;
    let is_bound = |access: &mut Access| {
        let (id, weight) = (access.weight, &catalog[access.weight]);
        let is_plain = access.written.is_none() && router::is_direct(access, weight) && weight.is_known_for(access);
        let address =
            transfers.resident_address(id).filter(|_| is_plain && !recorder.would_begin_pass(id, weight.model));
        address.map(|address| (access.id, access.address) = (id, address)).is_some()
    };
    if !accesses.iter_mut().all(is_bound) {
        return false;
    }
    ids(accesses).for_each(|id| _ = pool.pin_only(id));
    callers[caller].observe_at_rest(ids(accesses), catalog);
    callers.enter_operator(caller, pool);
    true
}

fn ids(accesses: &[Access]) -> impl Iterator<Item = RangeId> + Clone {
    accesses.iter().map(|access| access.id)
}

#[inline(always)]
fn unpin(state: &mut Guard, caller: usize, accesses: &[Access]) {
    ids(accesses).for_each(|id| state.pool.unpin(id));
    state.callers.leave_operator(caller);
    state.notify();
}

/// A caller is about to leave the engine.
#[inline(always)]
fn depart(state: &mut Guard, caller: usize) {
    if !state.callers.is_at_rest(caller, &state.pool) || state.pool.has_commands() {
        prefetch(state, caller);
    }
    let State { callers, pool, .. } = &mut **state;
    if callers.depart(caller, pool) {
        state.notify_convoy();
    }
}

/// Fetches ahead for a caller, and carries out all that the pool has asked for.
#[inline]
pub fn prefetch(state: &mut Guard, caller: usize) {
    if !state.is_closed(|| false) && !state.callers.is_at_rest(caller, &state.pool) {
        let State { callers, catalog, pool, .. } = &mut **state;
        if callers.prefetch(caller, catalog, pool) {
            state.notify_convoy();
        }
    }
    if state.pool.has_commands() {
        // A failure will come again, and be reported, if an operator does need the room.
        let _ = state.run_commands();
    }
}
