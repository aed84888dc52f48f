//! The reasons for which all of a thread's operators go to the entry hook.

use super::ffi;
use std::cell::Cell;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Mode {
    /// A constructor is running, whose operators are recorded.
    pub defers: bool,
    /// Operators that run out of memory are tried again, after weights have made room.
    pub retries: bool,
}

thread_local!(static MODE: Cell<Mode> = const { Cell::new(Mode { defers: false, retries: false }) });

pub fn get() -> Mode {
    MODE.get()
}

pub fn set(mode: Mode) {
    MODE.set(mode);
    // SAFETY: it only sets a thread-local flag.
    unsafe { ffi::ft_hook_every_entry(mode != Mode::default()) }
}

/// Lets the runtime's own operators run as they are, until it is dropped.
pub struct Suspended(Mode);

pub fn suspend() -> Suspended {
    let mode = get();
    if mode != Mode::default() {
        set(Mode::default());
    }
    Suspended(mode)
}

impl Drop for Suspended {
    fn drop(&mut self) {
        if self.0 != Mode::default() {
            set(self.0);
        }
    }
}
