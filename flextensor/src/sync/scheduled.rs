//! Locks that let shuttle choose the next thread inside `explore`, and are ordinary ones elsewhere.

use parking_lot::lock_api::{self, GuardNoSend, RawMutex};
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

// Shuttle runs all of its threads on the one that called it.
thread_local!(static IS_SCHEDULED: Cell<bool> = const { Cell::new(false) });

pub fn is_scheduled() -> bool {
    IS_SCHEDULED.get() && !std::thread::panicking()
}

/// Runs a test under this many seeded schedules. A deadlock fails it.
pub fn explore(schedules: u32, test: impl Fn() + Send + Sync + 'static) {
    let mut config = shuttle::Config::new();
    (config.stack_size, config.failure_persistence) = (1 << 20, shuttle::FailurePersistence::None);
    let scheduler = shuttle::scheduler::RandomScheduler::new_from_seed(1, crate::seeded(schedules).cases as usize);
    IS_SCHEDULED.set(true);
    shuttle::Runner::new(scheduler, config).run(test);
    IS_SCHEDULED.set(false);
}

pub struct Raw(parking_lot::RawMutex);
pub type Mutex<T> = lock_api::Mutex<Raw, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, Raw, T>;

// SAFETY: every way to take or release it goes through the mutex inside.
unsafe impl RawMutex for Raw {
    const INIT: Self = Self(parking_lot::RawMutex::INIT);
    type Guard = GuardNoSend;

    fn lock(&self) -> Self::Guard {
        while is_scheduled() {
            shuttle::thread::yield_now();
            if let Some(guard) = self.try_lock() {
                return guard;
            }
        }
        self.0.lock()
    }

    fn try_lock(&self) -> Option<Self::Guard> {
        self.0.try_lock()
    }

    unsafe fn unlock(&self, guard: Self::Guard) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.unlock(guard) }
    }

    fn is_locked(&self) -> bool {
        self.0.is_locked()
    }
}

/// How to wake each waiter.
#[derive(Default)]
pub struct Condvar(parking_lot::Mutex<VecDeque<Box<dyn FnOnce() + Send>>>);

impl Condvar {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<T>) {
        let (is_woken, real, scheduled) =
            (Arc::new(AtomicBool::new(false)), std::thread::current(), is_scheduled().then(shuttle::thread::current));
        let flag = is_woken.clone();
        self.0.lock().push_back(Box::new(move || {
            flag.store(true, SeqCst);
            scheduled.map_or_else(|| real.unpark(), |thread| thread.unpark());
        }));
        MutexGuard::unlocked(guard, || {
            while !is_woken.load(SeqCst) {
                if is_scheduled() { shuttle::thread::park() } else { std::thread::park() }
            }
        });
    }

    /// Always waits for the timeout, which under shuttle is one turn.
    pub fn wait_for<T>(&self, guard: &mut MutexGuard<T>, timeout: std::time::Duration) {
        MutexGuard::unlocked(guard, || {
            if is_scheduled() { shuttle::thread::yield_now() } else { std::thread::sleep(timeout) }
        });
    }

    pub fn wait_while<T>(&self, guard: &mut MutexGuard<T>, mut condition: impl FnMut(&mut T) -> bool) {
        while condition(guard) {
            self.wait(guard);
        }
    }

    pub fn notify_one(&self) {
        let first = self.0.lock().pop_front();
        first.into_iter().for_each(|wake| wake());
    }

    pub fn notify_all(&self) {
        let all = std::mem::take(&mut *self.0.lock());
        all.into_iter().for_each(|wake| wake());
    }
}
