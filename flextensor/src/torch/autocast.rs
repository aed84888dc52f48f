//! Autocast, and casts of managed weights that give their memory back.
//!
//! Autograd saves each cast for the backward pass, so a copy of the whole model would pile up on the device. A cast of a
//! managed weight therefore has memory only while an operator uses it, and is made again when one needs it.

use super::ffi;
use super::storage::{Facts, Keeper, Rows, Storage, Tag, Use};
use crate::error::{Error, Result};
use crate::sync::Mutex;
use std::cell::Cell;
use std::sync::Arc;
use tch::{Kind, Tensor};

thread_local!(static IS_CASTING: Cell<bool> = const { Cell::new(false) });

/// Autocast on this thread, until it is dropped.
pub struct Scope(ffi::Autocast);

impl Scope {
    /// Without a dtype, autocast is off. Casts are never cached, since a cached one misses an optimiser's step.
    pub fn enter(is_cuda: bool, kind: Option<Kind>) -> Self {
        // The numbers of libtorch's `ScalarType`.
        let number = if kind == Some(Kind::Half) { 5 } else { 15 };
        let mut mode = ffi::Autocast { is_cuda, is_on: kind.is_some(), caches: false, kind: number };
        // SAFETY: it only swaps thread-local flags.
        unsafe { ffi::ft_autocast_swap(&mut mode) };
        Self(mode)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { ffi::ft_autocast_swap(&mut self.0) };
    }
}

/// Runs an operator's autocast kernel or, with `false`, something of our own inside one. It must not panic.
pub fn casting<T>(is_casting: bool, run: impl FnOnce() -> T) -> T {
    let before = IS_CASTING.replace(is_casting);
    let result = run();
    IS_CASTING.set(before);
    result
}

pub fn is_casting() -> bool {
    IS_CASTING.get()
}

struct Recast(Mutex<State>);

struct State {
    weight: Tensor,
    version: i64,
    kind: Kind,
    memory: Option<Tensor>,
    holds: usize,
    /// It can no longer be made again.
    is_written: bool,
}

/// Takes over a fresh cast of `weight`. It keeps its memory until its first operator has run.
pub fn manage_cast(weight: &Tensor, cast: &Tensor) -> Result<()> {
    let (Some(facts), Some(old)) = (Facts::of(cast), Storage::of(cast)) else { return Ok(()) };
    let (kind, memory) = (cast.f_kind()?, Some(old.bytes()));
    if facts.storage_bytes == 0 || cast.device() != weight.device() || weight.f_kind()? == kind {
        return Ok(());
    }
    let (weight, version) = (weight.f_detach()?, weight.f_internal_version()?);
    let keeper = Arc::new(Recast(Mutex::new(State { weight, version, kind, memory, holds: 0, is_written: false })));
    let storage = Storage::placeholder(facts.storage_bytes, cast.device());
    // SAFETY: the placeholder is new.
    unsafe { storage.tag(Tag { keeper, id: 0 }) };
    storage.rebind(cast, None)
}

impl Keeper for Recast {
    fn acquire(&self, uses: &[Use], _: Option<Rows>) -> Result<()> {
        let state = &mut *self.0.lock();
        if state.holds == 0 {
            if state.memory.is_none() && state.weight.f_internal_version()? != state.version {
                return Err(Error::Argument(
                    "a weight was changed in place while autocast's copy of it was still needed; \
                     finish the backward pass first"
                        .into(),
                ));
            }
            let memory =
                state.memory.take().map_or_else(|| casting(false, || state.weight.f_to_kind(state.kind)), Ok)?;
            // SAFETY: the memory is kept until the last hold ends, and the lock orders the calls.
            unsafe { uses[0].storage.point_at(Some(state.memory.insert(memory).data_ptr() as usize)) };
        }
        state.holds += 1;
        state.is_written |= uses[0].writes;
        Ok(())
    }

    fn release(&self, uses: &[Use]) {
        let state = &mut *self.0.lock();
        state.holds -= 1;
        if state.holds == 0 {
            // SAFETY: null is always safe, and the lock orders the calls.
            unsafe { uses[0].storage.point_at(None) };
            state.memory.take_if(|_| !state.is_written);
        }
    }

    fn forget(&self, _: usize) {}

    fn runs_operators(&self) -> bool {
        true
    }
}
