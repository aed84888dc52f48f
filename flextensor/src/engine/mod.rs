//! Moves bytes from their homes to a device, by a plan, ahead of the operators that need them. It does not know which
//! device it drives.
//!
//! One lock guards all of it, and is not held while an operator runs or awaits a transfer. A managed storage must
//! never be dropped under that lock, since its destructor takes it.

mod acquire;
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

use crate::devices::Device;
use crate::error::{Error, Result};
use crate::sources::{Cache, Home};
use crate::sync::{Condvar, Mutex, MutexGuard};
use crate::torch::Tag;
use allowance::Allowance;
use order::Order;
use packer::Packer;
use prefetch::Window;
use recorder::Recorder;
use std::any::Any;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use steering::Steering;
use store::Store;
use tch::Tensor;

#[derive(Clone, Default)]
pub struct Settings {
    pub gpu: Option<usize>,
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
    state: Mutex<State>,
    /// Signalled when an operator binds or lets go.
    changed: Condvar,
    device: Arc<dyn Device>,
    settings: Settings,
    /// Lets blocks skip their announcement without taking the lock.
    wants_hints: AtomicBool,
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
    /// What is known may still mention ids that are free.
    has_lost_weights: bool,
    /// Loose tensors that were given room when they came, the oldest first.
    newcomers: BTreeMap<usize, usize>,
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
            has_lost_weights: false,
            newcomers: BTreeMap::new(),
            holders: 0,
            last_used: None,
            block_entries: 0,
            has_on_demand: false,
            failure: None,
        };
        let (state, changed, wants_hints) = (Mutex::new(state), Condvar::new(), AtomicBool::new(true));
        Ok(Arc::new_cyclic(|this| Self { this: this.clone(), state, changed, device, settings, wants_hints }))
    }

    pub fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("an engine that is borrowed is alive")
    }

    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    /// The state, at a moment when no operator holds a weight.
    fn idle(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.holders > 0);
        state
    }

    /// After an error the old budget stands.
    pub fn set_budget(&self, limit: Limit) -> Result<()> {
        let State { steering, store, window, .. } = &mut *self.idle();
        let (old, capacity) = (steering.allowance.clone(), self.device.capacity()?);
        steering.allowance.limit = limit;
        steering.allowance.work_out(capacity, store.held, store.weight_bytes());
        window.reset(store);
        steering.replan(store, |_, _| {}).inspect_err(|_| steering.allowance = old)?;
        store.peak_held = store.held;
        Ok(())
    }

    pub fn note(&self, note: String) {
        self.state.lock().steering.note(note);
    }

    pub fn pause_profiling(&self, is_paused: bool) {
        let State { steering, recorder, .. } = &mut *self.state.lock();
        steering.schedule.is_paused = is_paused;
        recorder.restart();
        recorder.is_timing = steering.schedule.wants_timing();
    }

    pub fn clear_profile(&self) {
        let State { steering, recorder, .. } = &mut *self.state.lock();
        steering.knowledge.profile = Default::default();
        steering.schedule.timed_left = self.settings.discovery_iters + self.settings.profiling_iters;
        recorder.restart();
        recorder.is_timing = steering.schedule.wants_timing();
    }

    /// Where a weight can be read without room on the device. `None` if the device has its only copy.
    pub fn home(&self, id: usize) -> Option<Home> {
        self.idle().store.weights[id].raw.as_ref().map(|raw| raw.raw_home())
    }

    /// A tensor's id, if this engine keeps it.
    pub fn id_of(&self, tensor: &Tensor) -> Option<usize> {
        Self::of(tensor).filter(|(engine, _)| std::ptr::eq(*engine, self)).map(|(_, id)| id)
    }

    /// The engine that keeps a tensor, and the tensor's id there.
    pub fn of(tensor: &Tensor) -> Option<(&Self, usize)> {
        let tag = Tag::of(tensor)?;
        Some(((&*tag.keeper as &dyn Any).downcast_ref()?, tag.id))
    }
}
