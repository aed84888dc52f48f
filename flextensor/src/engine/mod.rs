//! Moves bytes from their homes to a device, by a plan, ahead of the operators that need them. It does not know which
//! device it drives.
//!
//! One lock guards all of it, and is not held while an operator runs or awaits a transfer. A managed storage must
//! never be dropped under that lock, since its destructor takes it.

mod acquire;
mod address;
mod allowance;
mod blocks;
mod head_start;
mod history;
mod hold;
mod loose;
mod models;
mod observe;
mod order;
mod packer;
mod prefetch;
mod recorder;
mod repeat;
mod replan;
mod ring;
mod schedule;
mod sharing;
mod slabs;
mod snapshot;
mod steering;
mod store;
#[cfg(test)]
mod tests;
mod weight;
mod workload;

pub use allowance::Limit;
pub use repeat::Repeat;
pub use sharing::Sharing;
pub use weight::{Contents, Label};

use crate::devices::{Device, host_allocations_can_fail};
use crate::error::{Error, Result};
use crate::fork::Process;
use crate::sources::{Cache, HeapTrimmer, Home};
use crate::sync::{Condvar, Mutex, MutexGuard};
use crate::torch::Tag;
use allowance::Allowance;
use order::Order;
use packer::Packer;
use prefetch::Window;
use recorder::Recorder;
use std::any::Any;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use steering::Steering;
use store::Store;
use tch::Tensor;

#[derive(Clone, Default)]
pub struct Settings {
    pub budget: Limit,
    pub max_slowdown: Option<f64>,
    pub discovery_iters: u32,
    pub profiling_iters: u32,
    pub packing: bool,
    pub cache: Option<Cache>,
    pub profile_dir: Option<PathBuf>,
    pub profile_read_only: bool,
    pub sharing: Option<Sharing>,
}

pub struct Engine {
    this: Weak<Self>,
    /// A forked child leaves the state and the device alone, even when it drops them.
    process: Process,
    state: ManuallyDrop<Mutex<State>>,
    /// Signalled when an operator binds or lets go.
    changed: Condvar,
    device: ManuallyDrop<Arc<dyn Device>>,
    settings: Settings,
    /// Lets blocks skip their announcement without taking the lock.
    wants_hints: AtomicBool,
    /// The budget is automatic, and allocations on the device can fail.
    is_elastic: AtomicBool,
}

struct State {
    store: Store,
    order: Order,
    window: Window,
    recorder: Recorder,
    steering: Steering,
    models: Vec<models::Model>,
    next_model: usize,
    segments_opened: usize,
    /// Loose tensors that were given room when they came, the oldest first.
    newcomers: BTreeMap<usize, usize>,
    trimmer: HeapTrimmer,
    /// Operators that hold weights.
    holders: usize,
    last_used: Option<usize>,
    block_entries: u64,
    has_on_demand: bool,
    /// A failure that had nobody to report it to. The next operator gets it.
    failure: Option<Error>,
}

impl Engine {
    pub fn new(device: Arc<dyn Device>, settings: Settings) -> Result<Arc<Self>> {
        let allowance = Allowance::new(settings.budget, device.capacity()?);
        let packer = settings.packing.then(|| Packer::new(settings.cache.clone()));
        let state = State {
            store: Store::new(device.clone()),
            order: Order::default(),
            window: Window::default(),
            recorder: Recorder::new(),
            steering: Steering::new(allowance, settings.max_slowdown, packer, settings.profiling_iters),
            models: Vec::new(),
            next_model: 0,
            segments_opened: 0,
            newcomers: BTreeMap::new(),
            trimmer: HeapTrimmer::default(),
            holders: 0,
            last_used: None,
            block_entries: 0,
            has_on_demand: false,
            failure: None,
        };
        let is_elastic = AtomicBool::new(is_elastic(settings.budget, &*device));
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            process: Process::current(),
            state: ManuallyDrop::new(Mutex::new(state)),
            changed: Condvar::new(),
            device: ManuallyDrop::new(device),
            settings,
            wants_hints: AtomicBool::new(true),
            is_elastic,
        }))
    }

    pub fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("an engine that is borrowed is alive")
    }

    pub fn device(&self) -> &dyn Device {
        &**self.device
    }

    /// The state, except in a forked child.
    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.process.check().map(|()| self.state.lock())
    }

    /// The same, at a moment when no operator holds a weight.
    fn idle(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = self.lock()?;
        self.changed.wait_while(&mut state, |state| state.holders > 0);
        Ok(state)
    }

    /// After an error the old budget stands.
    pub fn set_budget(&self, limit: Limit) -> Result<()> {
        let State { steering, store, window, .. } = &mut *self.idle()?;
        let capacity = self.device.capacity()?;
        steering.allowance.measure(capacity, store.held, store.peak_held);
        let old = steering.allowance.clone();
        steering.allowance.limit = limit;
        steering.allowance.work_out(capacity, store.held, store.weight_bytes());
        window.reset(store);
        steering.replan(store, |_, _| {}).inspect_err(|_| steering.allowance = old)?;
        store.peak_held = store.held;
        steering.allowance.forget_peak(self.device.capacity()?);
        self.is_elastic.store(is_elastic(limit, self.device()), Ordering::Relaxed);
        Ok(())
    }

    /// Gives the memory that has been freed, and the pages of direct reads, back to the system.
    pub fn trim(&self) {
        if self.process.is_current() {
            self.device.trim();
        }
    }

    /// About what the budget will have free for a new model of so many bytes.
    pub fn room_for(&self, bytes: u64) -> Result<u64> {
        let State { steering, store, .. } = &*self.lock()?;
        let mut allowance = steering.allowance.clone();
        allowance.work_out(self.device.capacity()?, store.held, store.weight_bytes() + bytes);
        Ok(allowance.bytes.saturating_sub(store.held))
    }

    pub fn note(&self, note: String) {
        self.lock().into_iter().for_each(|mut state| state.steering.note(note.clone()));
    }

    pub fn pause_profiling(&self, is_paused: bool) {
        let Ok(mut state) = self.lock() else { return };
        state.steering.schedule.is_paused = is_paused;
        state.restart_timing();
    }

    pub fn clear_profile(&self) {
        let Ok(mut state) = self.lock() else { return };
        state.steering.knowledge.profile = Default::default();
        state.steering.schedule.timed_left = self.settings.discovery_iters + self.settings.profiling_iters;
        state.restart_timing();
    }

    /// Where a weight can be read without room on the device. `None` if the device has its only copy.
    pub fn home(&self, id: usize) -> Result<Option<Home>> {
        Ok(self.idle()?.store.weights[id].raw.as_ref().map(|raw| raw.raw_home()))
    }

    /// Whether any weight is known only through a `VarStore`.
    pub fn has_hidden_weights(&self) -> bool {
        self.lock().is_ok_and(|state| state.store.weights.iter().any(|(_, weight)| weight.label.is_hidden))
    }

    /// A tensor's id, if this engine keeps it.
    pub fn id_of(&self, tensor: &Tensor) -> Option<usize> {
        Self::with(tensor, |engine, id| std::ptr::eq(engine, self).then_some(id))?
    }

    /// Calls `read` with the engine that keeps a tensor, and the tensor's id there.
    pub fn with<T>(tensor: &Tensor, read: impl FnOnce(&Self, usize) -> T) -> Option<T> {
        Tag::with(tensor, |tag| Some(read((&*tag.keeper as &dyn Any).downcast_ref()?, tag.id)))?
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: neither is used again.
            unsafe {
                ManuallyDrop::drop(&mut self.state);
                ManuallyDrop::drop(&mut self.device);
            }
        }
    }
}

impl State {
    fn restart_timing(&mut self) {
        self.recorder.restart();
        self.recorder.is_timing = self.steering.schedule.wants_timing();
    }

    /// Drops all mention of weights that are gone, so that their ids can be used again.
    fn forget_missing(&mut self) {
        self.steering.knowledge.forget_missing(&self.store);
        self.store.weights.free_stale();
    }
}

fn is_elastic(limit: Limit, device: &dyn Device) -> bool {
    limit == Limit::Auto && (!device.traits().is_host || host_allocations_can_fail())
}
