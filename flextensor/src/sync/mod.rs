//! Locks and threads. Unit tests get ones that shuttle can schedule.

#[cfg(not(test))]
mod condvar;
mod leaf;
#[cfg(test)]
mod scheduled;
mod threads;

pub use leaf::{Leaf, assert_no_leaf};
#[cfg(test)]
pub use scheduled::*;
pub use threads::{ThreadToken, is_autograd_thread, is_runnable};
#[cfg(not(test))]
pub use {
    condvar::Condvar,
    parking_lot::{Mutex, MutexGuard},
};

/// Waits for a thread's end.
pub type Join = Box<dyn FnOnce() + Send>;

/// Starts a thread. `None` if the system has no thread to give.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Option<Join> {
    #[cfg(test)]
    if is_scheduled() {
        let thread = shuttle::thread::spawn(work);
        return Some(Box::new(|| drop(thread.join())));
    }
    let thread = std::thread::Builder::new().name(name.into()).spawn(work).ok()?;
    Some(Box::new(|| drop(thread.join())))
}

/// Asks that this thread get a core as soon as it wakes, in return for short time slices. Linux heeds this from 6.12 on,
/// and needs no privilege for it. Under a filter of system calls nothing is asked, since asking could end the process.
pub fn prefer_short_slices() {
    const SHORTEST_SLICE_NS: u64 = 100_000;
    // SAFETY: zeroes are a valid `sched_attr`, and the calls get its size. They concern only this thread.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::prctl(libc::PR_GET_SECCOMP) == 0
            && libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size_of_val(&attributes), 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = SHORTEST_SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
