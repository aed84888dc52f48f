//! Counts forks. A child has none of our threads, but shares our files and locks, so it must leave them alone.

use crate::error::{Error, Result};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// How many forks lie between the first process and this one.
static DEPTH: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        extern "C" fn before() {
            FORKS.fetch_add(1, Relaxed);
        }
        extern "C" fn in_child() {
            DEPTH.fetch_add(1, Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handlers only count, which is safe at any moment.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), None, Some(in_child)) });
        Self(DEPTH.load(Relaxed))
    }

    pub fn is_current(self) -> bool {
        self.0 == DEPTH.load(Relaxed)
    }

    pub fn check(self) -> Result<()> {
        let message = "a runtime cannot be used after `fork`; make a new one in the child, and load the model there";
        if self.is_current() { Ok(()) } else { Err(Error::Device(message.into())) }
    }
}

/// Changes with each fork, in the parent and in the child.
pub fn count() -> u32 {
    Process::current();
    FORKS.load(Relaxed)
}
