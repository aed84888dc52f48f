//! A log of what libtorch allocates and frees for one thread.

use super::ffi;
use rustc_hash::FxHashMap;
use std::ffi::c_void;
use tch::Device;

/// One step in a log. Memory that was allocated before the log began does not appear.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Change {
    Allocate(u64),
    /// Of the allocation at this position in the log.
    Free(usize),
}

/// Ends on the thread that began it, and before any that began earlier.
struct Logging<'a>(*mut ffi::Logging, &'a mut Vec<ffi::Allocation>);

impl Drop for Logging<'_> {
    fn drop(&mut self) {
        extern "C" fn push(entries: *mut c_void, entry: &ffi::Allocation) {
            // SAFETY: it is the vector below.
            unsafe { (*entries.cast::<Vec<ffi::Allocation>>()).push(*entry) }
        }
        // SAFETY: the log is ours, and `push` is used only until this returns.
        unsafe { ffi::ft_log_end(self.0, push, (&raw mut *self.1).cast()) }
    }
}

fn within<T>(is_on: bool, entries: &mut Vec<ffi::Allocation>, work: impl FnOnce() -> T) -> T {
    // SAFETY: the guard ends it, also on a panic.
    let _logging = Logging(unsafe { ffi::ft_log_begin(is_on) }, entries);
    work()
}

/// What `work` allocates on a device, with its backward passes.
pub fn logged<T>(device: Device, work: impl FnOnce() -> T) -> (T, Vec<Change>) {
    let (mut entries, mut changes, mut live) = (Vec::new(), Vec::new(), FxHashMap::default());
    let result = within(true, &mut entries, work);
    let wanted = ffi::cuda_index(device);
    for entry in entries.into_iter().filter(|entry| entry.device == wanted) {
        if entry.bytes > 0 {
            live.insert(entry.address, changes.len());
            changes.push(Change::Allocate(entry.bytes as u64));
        } else {
            changes.extend(live.remove(&entry.address).map(Change::Free));
        }
    }
    (result, changes)
}

/// Keeps the runtime's own allocations out of any log.
pub fn unlogged<T>(work: impl FnOnce() -> T) -> T {
    within(false, &mut Vec::new(), work)
}

/// The most that is allocated at once.
pub fn peak(changes: &[Change]) -> u64 {
    let size = |at: usize| if let Change::Allocate(bytes) = changes[at] { u128::from(bytes) } else { 0 };
    let totals = changes.iter().scan(0, |total, change| {
        *total = match *change {
            Change::Allocate(bytes) => *total + u128::from(bytes),
            Change::Free(at) => *total - size(at),
        };
        Some(*total)
    });
    totals.max().map_or(0, |peak| peak.try_into().unwrap_or(u64::MAX))
}
