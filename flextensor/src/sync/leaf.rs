//! A lock that is taken last. Debug builds check that order, since a breach deadlocks too rarely for a test to show it.

use super::{Mutex, MutexGuard};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};

thread_local!(static IS_HELD: Cell<bool> = const { Cell::new(false) });

/// Whoever holds it must not take the engine's lock, or another leaf.
pub struct Leaf<T>(Mutex<T>);

pub struct LeafGuard<'a, T>(MutexGuard<'a, T>);

/// Comes before each lock under which a leaf may be taken.
#[inline]
#[track_caller]
pub fn assert_no_leaf() {
    debug_assert!(!IS_HELD.get(), "a lock is taken under a leaf lock");
}

fn set_held(is_held: bool) {
    // Shuttle's threads share their thread-locals, and it finds deadlocks itself.
    #[cfg(test)]
    let is_held = is_held && !super::is_scheduled();
    cfg!(debug_assertions).then(|| IS_HELD.set(is_held));
}

impl<T> Leaf<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[track_caller]
    pub fn lock(&self) -> LeafGuard<'_, T> {
        assert_no_leaf();
        set_held(true);
        LeafGuard(self.0.lock())
    }
}

impl<T> Drop for LeafGuard<'_, T> {
    fn drop(&mut self) {
        set_held(false);
    }
}

impl<T> Deref for LeafGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for LeafGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
