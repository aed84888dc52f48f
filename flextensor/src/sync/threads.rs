//! Telling threads apart.

use std::sync::{Arc, Weak};

thread_local!(static LIFE: Arc<()> = Arc::new(()));
#[cfg(test)]
shuttle::thread_local!(static SCHEDULED_LIFE: Arc<()> = Arc::new(()));

/// `None` while the thread ends.
fn with_life<T>(read: impl FnOnce(&Arc<()>) -> T) -> Option<T> {
    #[cfg(test)]
    if super::is_scheduled() {
        return SCHEDULED_LIFE.try_with(read).ok();
    }
    LIFE.try_with(read).ok()
}

/// Stands for one thread, even after its end. The default is one that has ended.
#[derive(Default)]
pub struct ThreadToken(Weak<()>, i32);

impl ThreadToken {
    pub fn current() -> Self {
        thread_local!(static ID: i32 = rustix::thread::gettid().as_raw_pid());
        Self(with_life(Arc::downgrade).unwrap_or_default(), ID.with(|id| *id))
    }

    /// The kernel's number for the thread.
    pub fn id(&self) -> i32 {
        self.1
    }

    pub fn is_current(&self) -> bool {
        with_life(Arc::as_ptr) == Some(self.0.as_ptr())
    }

    pub fn has_ended(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// Whether this is one of the threads on which libtorch runs a GPU's backward passes.
#[inline]
pub fn is_autograd_thread() -> bool {
    thread_local!(static IS: bool = rustix::thread::name().is_ok_and(|name| name.to_bytes().starts_with(b"pt_autograd")));
    IS.with(|is| *is)
}

/// Whether a thread of this process is running, or waits only for a core or the disk.
pub fn is_runnable(thread: i32) -> bool {
    #[cfg(test)]
    if super::is_scheduled() {
        return false;
    }
    let status = std::fs::read(format!("/proc/self/task/{thread}/stat")).unwrap_or_default();
    // The state follows the thread's name, which is in parentheses.
    status.rsplit(|byte| *byte == b')').next().is_some_and(|rest| matches!(rest, [b' ', b'R' | b'D', ..]))
}
