//! Locks and threads. Unit tests get ones that shuttle can schedule.

#[cfg(test)]
mod scheduled;

#[cfg(not(test))]
pub use parking_lot::{Condvar, Mutex, MutexGuard};
#[cfg(test)]
pub use scheduled::*;

/// Starts a thread, and returns what waits for its end. `None` if the system has no thread to give.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Option<Box<dyn FnOnce() + Send>> {
    #[cfg(test)]
    if is_scheduled() {
        let thread = shuttle::thread::spawn(work);
        return Some(Box::new(|| drop(thread.join())));
    }
    let thread = std::thread::Builder::new().name(name.into()).spawn(work).ok()?;
    Some(Box::new(|| drop(thread.join())))
}
