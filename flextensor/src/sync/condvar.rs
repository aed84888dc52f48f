//! A condition variable that a forked child can use.
//!
//! Those of `parking_lot` list their waiters in one table for the process. A child inherits that table but not the threads
//! in it, whose memory its own threads then reuse.

use parking_lot::MutexGuard;
use rustix::thread::futex::{self, Flags, Timespec};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

#[derive(Default)]
pub struct Condvar {
    signals: AtomicU32,
    waiters: AtomicU32,
}

impl Condvar {
    pub fn new() -> Self {
        Self::default()
    }

    /// It may return without a signal.
    pub fn wait<T>(&self, guard: &mut MutexGuard<T>) {
        self.sleep(guard, None);
    }

    pub fn wait_for<T>(&self, guard: &mut MutexGuard<T>, timeout: Duration) {
        self.sleep(guard, timeout.try_into().ok());
    }

    fn sleep<T>(&self, guard: &mut MutexGuard<T>, timeout: Option<Timespec>) {
        self.waiters.fetch_add(1, SeqCst);
        let signals = self.signals.load(SeqCst);
        MutexGuard::unlocked(guard, || {
            let _ = futex::wait(&self.signals, Flags::PRIVATE, signals, timeout.as_ref());
            self.waiters.fetch_sub(1, SeqCst);
        });
    }

    pub fn wait_while<T>(&self, guard: &mut MutexGuard<T>, mut condition: impl FnMut(&mut T) -> bool) {
        while condition(guard) {
            self.wait(guard);
        }
    }

    pub fn notify_one(&self) {
        self.wake(1);
    }

    pub fn notify_all(&self) {
        self.wake(i32::MAX as u32);
    }

    fn wake(&self, count: u32) {
        if self.waiters.load(SeqCst) > 0 {
            self.signals.fetch_add(1, SeqCst);
            let _ = futex::wake(&self.signals, Flags::PRIVATE, count);
        }
    }
}
