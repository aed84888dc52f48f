//! The lock around what operators touch, and the two ways of waiting one's turn without holding it.
//!
//! The lock is held only for bookkeeping. A managed storage must never be dropped under it, since its destructor takes it.

use super::callers::Callers;
use super::catalog::{Catalog, Label, ModelId};
use super::transfers::{Locked, Meter, Transfers};
use crate::devices::{Buffer, Device};
use crate::error::{Error, Result};
use crate::residency::{BufferPool, RangeId, Size};
use crate::sources::{Form, Home};
use crate::sync::{Condvar, Mutex, MutexGuard, assert_no_leaf};
use smallvec::SmallVec;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

/// Where a weight's bytes are when the engine takes it over.
pub enum Contents {
    Stored(Home),
    OnDevice(Box<dyn Buffer>),
}

pub struct State {
    pub catalog: Catalog,
    pub pool: BufferPool,
    pub transfers: Transfers,
    pub callers: Callers,
    /// What resident weights, the ring and the scratch may take together.
    pub limit: u64,
    /// The plan in force does not keep every weight resident.
    pub is_tight: bool,
    /// What so many bytes cost on the device.
    pub size: fn(usize) -> Size,
    /// A failure that had nobody to report it to. The next operator gets it.
    pub failure: Option<Error>,
    /// Threads that wait for operators to pause, and whether one has got its pause.
    pausing: usize,
    is_paused: bool,
    /// Turns at the device that have been given out, and that have ended.
    turns: (u64, u64),
}

pub struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    /// For callers that wait for a convoy, whom most changes do not concern.
    convoy: Condvar,
    pub device: Arc<dyn Device>,
    pub meter: Arc<Meter>,
}

pub struct Guard<'a> {
    state: MutexGuard<'a, State>,
    shared: &'a Shared,
}

impl Shared {
    pub fn new(device: Arc<dyn Device>, limit: u64) -> Self {
        let (meter, pool) = (Arc::<Meter>::default(), BufferPool::new(device.traits().link.smallest_partial));
        let (transfers, (catalog, callers, failure, pausing, is_paused, turns)) =
            (Transfers::new(device.clone(), meter.clone()), Default::default());
        let (is_tight, size) = (false, device.traits().size);
        let state =
            State { catalog, pool, transfers, callers, limit, is_tight, size, failure, pausing, is_paused, turns };
        Self { state: Mutex::new(state), changed: Condvar::new(), convoy: Condvar::new(), device, meter }
    }

    pub fn lock(&self) -> Guard<'_> {
        assert_no_leaf();
        Guard { state: self.state.lock(), shared: self }
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Guard<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Locked for Guard<'_> {
    fn parts(&mut self) -> (&mut Transfers, &mut Catalog) {
        let state = &mut *self.state;
        (&mut state.transfers, &mut state.catalog)
    }

    fn unlocked<T>(&mut self, work: impl FnOnce(&dyn Device) -> T) -> T {
        MutexGuard::unlocked(&mut self.state, || work(&*self.shared.device))
    }
}

impl State {
    /// Whether new operators must wait. A thread that is inside one already must not wait for a pause that waits for it.
    pub fn is_closed(&self, is_inside: impl FnOnce() -> bool) -> bool {
        self.is_paused || (self.pausing > 0 && !is_inside())
    }

    /// What the plan in force takes once all of it is allocated.
    pub fn planned_bytes(&self) -> u64 {
        self.pool.resident_bytes() + (self.pool.ring_bytes() + self.transfers.scratch_bytes()) as u64
    }

    /// Adds a weight as a streamed one. Memory that it comes in is not counted yet.
    pub fn add(&mut self, (label, contents): (Label, Contents), model: Option<ModelId>) -> RangeId {
        let size = (self.size)(label.len);
        let (home, buffer) = match contents {
            Contents::Stored(home) => (Some(home), None),
            Contents::OnDevice(buffer) => (None, Some(buffer)),
        };
        let id = self.catalog.add(label, model, home);
        self.pool.add(id, size, buffer.is_some());
        buffer.into_iter().for_each(|buffer| self.transfers.adopt(id, buffer));
        id
    }

    /// A weight's raw form, if that has all of its current bytes.
    pub fn current_form(&self, id: RangeId) -> Option<Arc<Form>> {
        self.catalog[id].raw.clone().filter(|_| !self.pool.has_writer(id))
    }
}

impl Guard<'_> {
    /// Lets go of the lock until another thread has changed something.
    pub fn wait(&mut self) {
        self.shared.changed.wait(&mut self.state);
    }

    pub fn wait_while(&mut self, condition: impl Fn(&State) -> bool) {
        self.shared.changed.wait_while(&mut self.state, |state| condition(state));
    }

    pub fn notify(&self) {
        self.shared.changed.notify_all();
    }

    pub fn wait_for_convoy(&mut self, timeout: Duration) {
        self.shared.convoy.wait_for(&mut self.state, timeout);
    }

    pub fn notify_convoy(&self) {
        self.shared.convoy.notify_all();
    }

    /// Runs `work` after the commands that other threads have taken, and before any that they take later.
    pub fn in_turn<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let turn = self.turns.0;
        self.turns.0 += 1;
        self.wait_while(|state| state.turns.1 != turn);
        let outcome = work(self);
        self.turns.1 += 1;
        self.notify();
        outcome
    }

    /// Carries out all that the pool has asked for, and returns the first error.
    pub fn run_commands(&mut self) -> Result<()> {
        if !self.pool.has_commands() {
            return Ok(());
        }
        let commands = self.pool.take_commands();
        self.in_turn(|state| {
            let mut first = Ok(());
            for command in &commands {
                let outcome = Transfers::run(state, command);
                state.pool.finish(command, outcome.is_ok());
                first = first.and(outcome);
            }
            first
        })
    }

    /// Runs `work` while no operator does. Those that are running end first, and new ones wait.
    pub fn pause_operators<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.pausing += 1;
        self.wait_while(|state| state.is_paused || state.callers.operators() > 0);
        (self.pausing, self.is_paused) = (self.pausing - 1, true);
        self.in_turn(|_| ());
        let outcome = work(self);
        self.is_paused = false;
        self.notify();
        outcome
    }

    /// Takes a range off the device while operators are paused. If its bytes cannot be kept, it stays.
    pub fn evict(&mut self, id: RangeId) -> Result<()> {
        while !self.pool.evict(id) {
            self.run_commands()?;
        }
        self.run_commands()
    }

    /// As `Transfers::resize`, for the pool too. It must run in turn, or an eviction might find its ring gone.
    pub fn resize(&mut self, ring: usize, scratch: usize, leaving: &[RangeId]) {
        self.pool.resize_ring(ring);
        Transfers::resize(self, ring, scratch, leaving);
    }

    /// Makes a weight that is in pieces whole again, while operators are paused.
    pub fn join(&mut self, id: RangeId) {
        let pieces = self.catalog.join(id);
        self.remove_ranges(&pieces);
    }

    /// Takes a weight out of every part, whatever its memory holds. Says whether another has taken over its aliases.
    pub fn remove(&mut self, id: RangeId) -> bool {
        let has_heir = self.catalog.retire(id);
        // Operators of those that shared it may still be running.
        self.wait_while(|state| state.catalog[id].parts().chain([id]).any(|id| state.pool.is_pinned(id)));
        let ranges: Vec<_> = self.catalog[id].parts().chain([id]).collect();
        self.remove_ranges(&ranges);
        has_heir
    }

    /// The ranges leave the pool at once, and the catalog together, after their last commands.
    pub fn remove_ranges(&mut self, ids: &[RangeId]) {
        ids.iter().for_each(|&id| self.pool.remove(id));
        // A device that cannot order its queues any more fails the next fetch too.
        let _ = self.run_commands();
        let (removed, is_last) = self.in_turn(|state| {
            let removed: SmallVec<_, 1> =
                ids.iter().map(|&id| (state.transfers.remove(id), state.catalog.remove(id))).collect();
            if removed.iter().filter_map(|(_, weight)| weight.as_ref()).any(|weight| !weight.is_transient()) {
                state.callers.restart_passes();
            }
            let is_last = state.catalog.len() == 0;
            is_last.then(|| state.resize(0, 0, &[]));
            (removed, is_last)
        });
        self.unlocked(|device| {
            drop(removed);
            is_last.then(|| device.trim(true));
        });
    }
}
