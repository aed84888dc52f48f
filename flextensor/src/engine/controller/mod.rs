//! Measures passes, makes plans and packs weights, on a thread of its own. Users' calls that change the plan come here too.
//!
//! Plans are made from snapshots, with no lock that operators take. Operators pause only while a new plan is put in force.

mod adopt;
mod budget;
mod models;
mod packer;
mod packing;
mod planning;
mod profiles;
mod reports;
mod schedule;
mod sharing;
mod snapshot;
mod trial;
mod worker;

pub use budget::Limit;
pub use sharing::Sharing;
pub use worker::Worker;

use super::callers::Trace;
use super::catalog::ModelId;
use super::state::Shared;
use crate::devices::{Device, host_allocations_can_fail};
use crate::error::Result;
use crate::profile::Profile;
use crate::residency::RangeId;
use crate::sources::{Cache, HeapTrimmer, Spill};
use crate::sync::{Leaf, Mutex, MutexGuard};
use budget::Budget;
use packer::Packer;
use profiles::Kept;
use schedule::Schedule;
use slotmap::SecondaryMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;
use trial::Trial;

/// Milliseconds between looks at the device's free memory, under an automatic budget.
const POLL_INTERVAL: u64 = 200;

#[derive(Clone, Default)]
pub struct Settings {
    pub budget: Limit,
    /// With a value, the aim is the least memory within this slowdown.
    pub max_slowdown: Option<f64>,
    pub discovery_iters: u32,
    pub profiling_iters: u32,
    pub packing: bool,
    pub cache: Option<Cache>,
    /// Where aligned copies may go, and packed forms without a cache.
    pub spill: Option<Arc<Spill>>,
    pub profile_dir: Option<PathBuf>,
    pub profile_read_only: bool,
    pub sharing: Option<Sharing>,
}

pub struct Controller {
    shared: Shared,
    settings: Settings,
    epoch: Instant,
    knowledge: Leaf<Knowledge>,
    /// Lets one thread at a time change the plan. An operator takes it only if it cannot run under the plan in force.
    planning: Mutex<()>,
    /// Threads other than the worker that wait for that lock.
    waiting: AtomicUsize,
    /// Held while passes are on their way into the profile, so that nobody finds them in neither place.
    collecting: Mutex<()>,
    packer: Packer,
    is_elastic: AtomicBool,
    /// A review has been asked for, and the worker has not been woken for it.
    has_news: AtomicBool,
    /// The plan must be made again when the pass under way ends.
    needs_plan: AtomicBool,
    /// Milliseconds after the epoch at which free memory is next looked at, if ever.
    next_poll: AtomicU64,
}

/// Proof that this thread is the one that may change the plan.
type Planning<'a> = MutexGuard<'a, ()>;

/// A model's uses with guessed or stored seconds of compute, and how often a request runs it.
type Declared = (Arc<Vec<(RangeId, f64)>>, u32);

#[derive(Default)]
struct Knowledge {
    budget: Budget,
    schedule: Schedule,
    profile: Profile,
    /// Timed passes that are not in the profile yet.
    traces: Vec<Trace>,
    /// The link's totals when they were last sampled.
    link: (u64, f64),
    /// Models that have not been measured.
    declared: Vec<Declared>,
    /// Weights that one operator needs together.
    groups: Vec<Vec<RangeId>>,
    kept: SecondaryMap<ModelId, Kept>,
    trimmer: HeapTrimmer,
    notes: Vec<String>,
    /// The plan in force, while it has yet to show that it beats the one before.
    trial: Option<Trial>,
    plans: u64,
    reverted_plans: u64,
    profiles_loaded: u64,
    segments_opened: usize,
}

impl Controller {
    pub fn new(device: Arc<dyn Device>, settings: Settings) -> Result<Self> {
        let budget = Budget::new(settings.budget, device.capacity()?);
        let knowledge = Knowledge { budget, schedule: Schedule::new(settings.profiling_iters), ..Knowledge::default() };
        let this = Self {
            shared: Shared::new(device, budget.bytes()),
            packer: Packer::new(settings.packing, settings.cache.clone(), settings.spill.clone()),
            settings,
            epoch: Instant::now(),
            knowledge: Leaf::new(knowledge),
            planning: Mutex::default(),
            waiting: 0.into(),
            collecting: Mutex::default(),
            is_elastic: false.into(),
            has_news: false.into(),
            needs_plan: false.into(),
            next_poll: u64::MAX.into(),
        };
        this.note_limit(budget.limit());
        Ok(this)
    }

    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    fn device(&self) -> &dyn Device {
        &*self.shared.device
    }

    /// The worker cuts a review short for this.
    fn lock_planning(&self) -> Planning<'_> {
        self.waiting.fetch_add(1, Relaxed);
        let planning = self.planning.lock();
        self.waiting.fetch_sub(1, Relaxed);
        planning
    }

    fn is_awaited(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    fn note_limit(&self, limit: Limit) {
        let can_fail = !self.device().traits().is_host || host_allocations_can_fail();
        self.is_elastic.store(limit == Limit::Auto && can_fail, Relaxed);
        self.next_poll
            .store(if limit == Limit::Auto { self.milliseconds() + POLL_INTERVAL } else { u64::MAX }, Relaxed);
    }

    fn milliseconds(&self) -> u64 {
        self.epoch.elapsed().as_millis() as u64
    }

    /// Whether the budget is automatic, and allocations on the device can fail.
    pub fn is_elastic(&self) -> bool {
        self.is_elastic.load(Relaxed)
    }

    /// Whether the worker should be woken. It says so only once for each cause.
    pub fn has_work(&self) -> bool {
        let due = self.next_poll.load(Relaxed);
        let is_poll_due = due != u64::MAX
            && self.milliseconds() >= due
            && self.next_poll.compare_exchange(due, self.milliseconds() + POLL_INTERVAL, Relaxed, Relaxed).is_ok();
        is_poll_due || (self.has_news.load(Relaxed) && self.has_news.swap(false, Relaxed))
    }

    fn ask_for_review(&self) {
        self.knowledge.lock().schedule.ask_for_review();
        self.has_news.store(true, Relaxed);
    }

    /// The plan in force was not made for the weights that there are now, or for what is done to them.
    pub fn ask_for_plan(&self) {
        self.needs_plan.store(true, Relaxed);
    }

    pub fn wants_timing(&self) -> bool {
        self.knowledge.lock().schedule.wants_timing()
    }

    pub fn pause_profiling(&self, is_paused: bool) {
        self.knowledge.lock().schedule.pause(is_paused);
        self.shared.lock().callers.restart_passes();
    }

    pub fn clear_profile(&self) {
        let mut knowledge = self.knowledge.lock();
        (knowledge.profile, knowledge.traces) = Default::default();
        knowledge.schedule.time_passes(self.settings.discovery_iters + self.settings.profiling_iters);
        drop(knowledge);
        self.shared.lock().callers.restart_passes();
    }

    /// Tells users of a fallback, once.
    pub fn note(&self, note: String) {
        let mut knowledge = self.knowledge.lock();
        if !knowledge.notes.contains(&note) {
            knowledge.notes.push(note.clone());
            drop(knowledge);
            tracing::warn!("{note}");
        }
    }
}
