//! Borrows libtorch's threads, which would otherwise spin while they wait for the next operator.

use super::ffi;
use crate::error::{Error, Result};
use crate::sync::Mutex;
use std::ffi::c_void;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Splits `0..count` among the threads, in the way that libtorch's own operators do.
pub fn parallel(count: usize, work: impl Fn(Range<usize>) -> Result<()> + Sync) -> Result<()> {
    type Share<'a> = &'a (dyn Fn(Range<usize>) + Sync);
    extern "C" fn run(share: *const c_void, start: usize, len: usize) {
        // SAFETY: it is the reference below, which outlives the call into the glue.
        unsafe { (*share.cast::<Share>())(start..start + len) }
    }
    let outcome = Mutex::new(Ok(()));
    let share: Share = &|range| {
        let panicked = |_| Err(Error::Device("a worker panicked".into()));
        if let Err(error) = catch_unwind(AssertUnwindSafe(|| work(range))).unwrap_or_else(panicked) {
            *outcome.lock() = Err(error);
        }
    };
    // SAFETY: the glue returns only when every share is done.
    unsafe { ffi::check(ffi::ft_parallel(count, run, (&raw const share).cast()))? };
    outcome.into_inner()
}

/// Whether this thread is working on a share of some operator.
pub fn is_in_parallel_region() -> bool {
    // SAFETY: it only reads a thread-local flag.
    unsafe { ffi::ft_is_in_parallel_region() }
}
