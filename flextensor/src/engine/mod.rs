//! Moves bytes from their homes to a device, by a plan, ahead of the operators that need them. It does not know which
//! device it drives.
//!
//! Each of these imports only from those after it: `operator` and `chunks` (the threads of users), `router` and `convoy`,
//! `controller`, `state`, `callers`, `predictor` and `transfers`, `catalog`. The buffer pool is in `residency`, below the planner that simulates it.

mod callers;
mod catalog;
mod chunks;
mod controller;
mod convoy;
mod operator;
mod predictor;
mod router;
mod state;
#[cfg(test)]
mod tests;
mod transfers;

pub use catalog::Label;
pub use chunks::Repeat;
pub use controller::{Controller, Limit, Settings, Sharing};
pub use state::Contents;

use crate::devices::Device;
use crate::error::Result;
use crate::fork::Process;
use crate::residency::RangeId;
use crate::sources::Home;
use crate::torch::Tag;
use controller::Worker;
use state::{Guard, Shared, State};
use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use tch::Tensor;

/// A tensor that a block announces.
#[derive(Clone, Copy)]
pub struct View {
    pub weight: RangeId,
    /// Its first byte, if it is at most three quarters of the weight.
    pub start: Option<usize>,
}

pub struct Engine {
    this: Weak<Self>,
    /// A forked child leaves the rest alone, even when it drops it.
    process: Process,
    worker: ManuallyDrop<Worker>,
    controller: ManuallyDrop<Arc<Controller>>,
    /// Lets blocks skip their announcement without taking the lock.
    wants_hints: AtomicBool,
}

impl Engine {
    pub fn new(device: Arc<dyn Device>, settings: Settings) -> Result<Arc<Self>> {
        let controller = ManuallyDrop::new(Arc::new(Controller::new(device, settings)?));
        let (process, worker, wants_hints) = (Process::current(), ManuallyDrop::new(Worker::new()), true.into());
        Ok(Arc::new_cyclic(|this| Self { this: this.clone(), process, worker, controller, wants_hints }))
    }

    pub fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("an engine that is borrowed is alive")
    }

    /// Fails in a forked child.
    pub fn controller(&self) -> Result<&Controller> {
        self.process.check().map(|()| &**self.controller)
    }

    pub fn device(&self) -> &dyn Device {
        &*self.shared().device
    }

    fn shared(&self) -> &Shared {
        self.controller.shared()
    }

    fn lock(&self) -> Result<Guard<'_>> {
        self.controller().map(|controller| controller.shared().lock())
    }

    /// Takes over a model as `Controller::register` does, and begins to fetch for its first pass if that is known.
    pub fn register(
        &self,
        name: &str,
        weights: Vec<(Label, Contents)>,
        progress: Option<&dyn Fn(u64, u64)>,
    ) -> Result<Vec<RangeId>> {
        let (ids, is_profiled) = self.controller()?.register(name, weights, progress)?;
        self.wants_hints.store(true, Relaxed);
        if is_profiled {
            let mut state = self.lock()?;
            let caller = state.callers.latest_index();
            operator::prefetch(&mut state, caller);
        }
        Ok(ids)
    }

    /// Gives the memory that has been freed, and the pages of direct reads, back to the system.
    pub fn trim(&self) {
        self.process.is_current().then(|| self.device().trim(true));
    }

    /// Where a weight can be read without room on the device. `None` if the device has its only copy.
    pub fn home(&self, id: RangeId) -> Result<Option<Home>> {
        Ok(self.lock()?.current_form(id).map(|raw| raw.raw_home()))
    }

    /// Whether any weight is known only through a `VarStore`.
    pub fn has_hidden_weights(&self) -> bool {
        self.lock().is_ok_and(|state| state.catalog.iter().any(|(_, weight)| weight.label.is_hidden))
    }

    /// Whether an operator may have changed a weight.
    pub fn is_written(&self, id: RangeId) -> bool {
        !self.lock().is_ok_and(|state| !state.catalog[id].is_written)
    }

    pub fn is_on_demand(&self, id: RangeId) -> bool {
        self.lock().is_ok_and(|state| state.catalog[state.catalog.canonical(id)].label.on_demand)
    }

    /// A tensor's id, if this engine keeps it, or will again after its growth.
    pub fn id_of(&self, tensor: &Tensor) -> Option<RangeId> {
        Tag::with_latest(tensor, |tag| std::ptr::addr_eq(&*tag.keeper, self).then_some(tag.id))?
    }

    /// Calls `read` with the engine that keeps a tensor, and the tensor's id there.
    pub fn with<T>(tensor: &Tensor, read: impl FnOnce(&Self, RangeId) -> T) -> Option<T> {
        Tag::with(tensor, |tag| Some(read((&*tag.keeper as &dyn Any).downcast_ref()?, tag.id)))?
    }

    pub fn wants_hints(&self) -> bool {
        self.wants_hints.load(Relaxed)
    }

    /// A block is about to use `views`, in this order, and will choose among `choices`, which were not known to be on demand.
    /// Returns what to pass to `leave_block`, if anything.
    pub fn enter_block(&self, name: &str, views: &[View], choices: &[View]) -> Option<(usize, u64)> {
        let mut state = self.lock().ok()?;
        let (caller, State { callers, catalog, pool, .. }) = (state.callers.current(), &mut *state);
        // A tensor behind a lock may have been dropped since the block saw it.
        views.iter().chain(choices).try_for_each(|view| catalog.get(view.weight).map(drop))?;
        // A part of a weight that has yet to be cut is no reason to fetch all of it.
        let range = |view: &View| {
            let id = catalog.canonical(view.weight);
            view.start
                .filter(|_| catalog[id].label.is_divisible())
                .map_or(Some(id), |start| catalog[id].relatives().pieces.at(start))
        };
        let ids: Vec<_> = views.iter().filter_map(range).collect();
        let choices: Vec<_> = choices.iter().map(|view| catalog.canonical(view.weight)).collect();
        catalog.name_block(name, &ids);
        let entry = callers[caller].enter_block((&ids, &choices), catalog, pool)?;
        operator::prefetch(&mut state, caller);
        Some((caller, entry))
    }

    pub fn leave_block(&self, (caller, entry): (usize, u64)) {
        let Ok(mut state) = self.lock() else { return };
        let State { callers, pool, .. } = &mut *state;
        callers[caller].leave_block(entry, pool);
        operator::prefetch(&mut state, caller);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: neither is used again.
            unsafe {
                ManuallyDrop::drop(&mut self.worker);
                ManuallyDrop::drop(&mut self.controller);
            }
        }
    }
}
