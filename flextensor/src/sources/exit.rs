//! Keeps our threads out of libtorch while the process exits, which destroys libtorch's globals.

use crate::fork::Process;
use parking_lot::{RecursiveRwLock, RecursiveRwLockReadGuard};
use std::sync::OnceLock;

/// A thread that holds it may be waiting for another that wants it, so readers must not queue behind the writer.
static IN_LIBTORCH: RecursiveRwLock<()> = RecursiveRwLock::new(());
static PROCESS: OnceLock<Process> = OnceLock::new();

/// `exit` waits while the result lives. Once `exit` has begun, this never returns.
pub fn hold_off() -> RecursiveRwLockReadGuard<'static, ()> {
    extern "C" fn wait_and_close() {
        // A forked child has none of the threads that it would wait for.
        if PROCESS.get().is_some_and(|process| process.is_current()) {
            std::mem::forget(IN_LIBTORCH.write());
        }
    }
    PROCESS.get_or_init(|| {
        // SAFETY: the handler lives as long as the process. It runs before those that libtorch registered when it loaded.
        unsafe { libc::atexit(wait_and_close) };
        Process::current()
    });
    IN_LIBTORCH.read()
}
