//! Autocast, and casts of managed weights that give their memory back.
//!
//! Autograd saves each cast for the backward pass, so a copy of the whole model would pile up on the device. A cast of a
//! managed weight therefore has memory only while an operator uses it, and is made again when one needs it. Before the
//! weight is written, the cast is made a last time and kept.

use super::ffi;
use super::keeper::{Access, Keeper, Pointer};
use super::storage::{Facts, Storage, Tag};
use crate::error::Result;
use crate::residency::RangeId;
use crate::sync::Mutex;
use std::cell::Cell;
use std::sync::Arc;
use tch::{Kind, Tensor};

// Whether a scope has turned autocast on, for the CPU and for CUDA.
thread_local!(static IS_ON: Cell<[bool; 2]> = const { Cell::new([false; 2]) });
thread_local!(static IS_RECASTING: Cell<bool> = const { Cell::new(false) });

/// Autocast on this thread, until it is dropped.
pub struct Scope(ffi::Autocast, [bool; 2]);

impl Scope {
    /// Without a dtype, autocast is off. Casts are never cached, since a cached one misses an optimiser's step.
    pub fn enter(is_cuda: bool, kind: Option<Kind>) -> Self {
        // The numbers of libtorch's `ScalarType`.
        let number = if kind == Some(Kind::Half) { 5 } else { 15 };
        let mut mode = ffi::Autocast { is_cuda, is_on: kind.is_some(), caches: false, kind: number };
        // SAFETY: it only swaps thread-local flags.
        unsafe { ffi::ft_autocast_swap(&mut mode) };
        let mut is_on = IS_ON.get();
        is_on[usize::from(is_cuda)] = kind.is_some();
        Self(mode, IS_ON.replace(is_on))
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        IS_ON.set(self.1);
        // SAFETY: as above.
        unsafe { ffi::ft_autocast_swap(&mut self.0) };
    }
}

/// Whether autocast would cast this tensor for an operator.
pub(super) fn is_on(tensor: &Tensor) -> bool {
    // SAFETY: it only reads thread-local flags.
    unsafe { ffi::ft_autocast_is_on(tensor.device().is_cuda(), &mut false) }
}

/// Whether it is autocast that converts this tensor. It turns itself off inside its own kernels.
pub(super) fn is_casting(tensor: &Tensor) -> bool {
    let (is_cuda, mut is_in_tchs_region) = (tensor.device().is_cuda(), false);
    // SAFETY: it only reads thread-local flags.
    let is_on = unsafe { ffi::ft_autocast_is_on(is_cuda, &mut is_in_tchs_region) };
    !is_on && !IS_RECASTING.get() && (IS_ON.get()[usize::from(is_cuda)] || (is_cuda && is_in_tchs_region))
}

/// Keeps one cast.
struct Recast(Mutex<State>);

struct State {
    /// `None` once the cast cannot be made again, and so keeps its memory.
    weight: Option<Tensor>,
    kind: Kind,
    memory: Option<Tensor>,
    leases: usize,
    pointer: Option<Pointer>,
}

/// Takes over a fresh cast of `weight`. It keeps its memory until its first operator has run.
pub(super) fn manage_cast(weight: &Tensor, cast: &Tensor) -> Result<()> {
    let (Some(facts), Some(old)) = (Facts::of(cast), Storage::of(cast)) else { return Ok(()) };
    let (kind, memory) = (cast.f_kind()?, Some(old.bytes()));
    if facts.storage_bytes == 0 || cast.device() != weight.device() || weight.f_kind()? == kind {
        return Ok(());
    }
    let state = State { weight: Some(weight.f_detach()?), kind, memory, leases: 0, pointer: None };
    let keeper: Arc<dyn Keeper> = Arc::new(Recast(Mutex::new(state)));
    Tag::with(weight, |tag| tag.add_dependent(Arc::downgrade(&keeper)));
    let storage = Storage::placeholder(facts.storage_bytes, cast.device());
    storage.tag(Tag::new(keeper, RangeId::default()));
    storage.rebind(cast, None)
}

impl State {
    /// Makes the cast if it has no memory, and returns its address.
    fn fill(&mut self) -> Result<usize> {
        if let (None, Some(weight)) = (&self.memory, &self.weight) {
            IS_RECASTING.set(true);
            let cast = weight.f_to_kind(self.kind);
            IS_RECASTING.set(false);
            self.memory = Some(cast?);
        }
        Ok(self.memory.as_ref().expect("a cast has its memory or its weight").data_ptr() as usize)
    }

    fn keep_for_good(&mut self) -> Result<()> {
        let address = self.fill()?;
        self.weight = None;
        // SAFETY: the memory stays until the storage is forgotten.
        self.pointer.iter_mut().for_each(|pointer| unsafe { pointer.set(Some(address)) });
        Ok(())
    }
}

impl Keeper for Recast {
    fn acquire(&self, accesses: &mut [Access]) -> Result<()> {
        let state = &mut *self.0.lock();
        accesses[0].address = state.fill()?;
        if accesses[0].written.is_some() {
            state.keep_for_good()?;
        }
        state.leases += 1;
        Ok(())
    }

    fn release(&self, _: &[Access]) {
        let state = &mut *self.0.lock();
        state.leases -= 1;
        state.memory.take_if(|_| state.leases == 0 && state.weight.is_some());
    }

    fn attach(&self, _: RangeId, pointer: Option<Pointer>) {
        self.0.lock().pointer = pointer;
    }

    fn expose(&self, _: RangeId) -> Result<()> {
        self.0.lock().keep_for_good()
    }

    fn forget(&self, id: RangeId) {
        self.attach(id, None);
    }

    fn runs_operators(&self) -> bool {
        true
    }
}
