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
pub struct ThreadToken(Weak<()>);

impl ThreadToken {
    pub fn current() -> Self {
        Self(with_life(Arc::downgrade).unwrap_or_default())
    }

    pub fn is_current(&self) -> bool {
        with_life(Arc::as_ptr) == Some(self.0.as_ptr())
    }

    pub fn has_ended(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// Whether this is one of the threads on which libtorch runs a GPU's backward passes.
pub fn is_autograd_thread() -> bool {
    thread_local!(static IS: bool = rustix::thread::name().is_ok_and(|name| name.to_bytes().starts_with(b"pt_autograd")));
    IS.with(|is| *is)
}
