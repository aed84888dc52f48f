//! Learns that someone is about to write to a file, and holds them up until we are ready.
//!
//! The kernel does that for the holder of a read lease, whom it tells by a signal. The signal goes to one thread of ours
//! that waits for it, so no handler is installed. Only a file's owner gets a lease, and not on every file system.

use crate::fork::Process;
use std::ffi::c_int;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;

// From Linux's fcntl.h.
const F_SETSIG: c_int = 10;
const F_SETOWN_EX: c_int = 15;
const F_OWNER_TID: c_int = 0;
/// It is ignored by default, so one that goes astray does no harm.
const SIGNAL: c_int = libc::SIGURG;

/// Something that holds a lease.
pub trait Watched: Send + Sync {
    /// Some lease is being broken, which may be this one.
    fn check_lease(&self);
}

type WatchList = Arc<Mutex<Option<Vec<Weak<dyn Watched>>>>>;

/// The thread that waits for the signal. It ends when the list is taken away.
struct Watcher {
    list: WatchList,
    thread: Option<JoinHandle<()>>,
    thread_id: libc::pid_t,
    process: Process,
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Watcher {
    /// The one that all leases of this process share.
    fn shared() -> Option<Arc<Self>> {
        static CURRENT: Mutex<Weak<Watcher>> = Mutex::new(Weak::new());
        let mut current = lock(&CURRENT);
        let watcher = current.upgrade().filter(|watcher| watcher.process.is_current()).or_else(Self::start)?;
        *current = Arc::downgrade(&watcher);
        Some(watcher)
    }

    fn start() -> Option<Arc<Self>> {
        let (list, (sender, receiver)) = (WatchList::new(Mutex::new(Some(Vec::new()))), mpsc::channel());
        let shared = list.clone();
        let serve = move || {
            // SAFETY: the set is initialised by `sigemptyset`, and the calls concern only this thread.
            let signals = unsafe {
                let mut signals = std::mem::zeroed();
                libc::sigemptyset(&mut signals);
                libc::sigaddset(&mut signals, SIGNAL);
                libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
                signals
            };
            let _ = sender.send(rustix::thread::gettid().as_raw_pid());
            let watched = || lock(&shared).clone();
            while let Some(watched) = watched() {
                watched.iter().filter_map(Weak::upgrade).for_each(|watched| watched.check_lease());
                // SAFETY: the set is valid.
                unsafe { libc::sigwaitinfo(&signals, std::ptr::null_mut()) };
            }
        };
        let thread = std::thread::Builder::new().name("flextensor-lease".into()).spawn(serve).ok()?;
        Some(Arc::new(Self {
            list,
            thread: Some(thread),
            thread_id: receiver.recv().ok()?,
            process: Process::current(),
        }))
    }

    fn wake(&self) {
        // SAFETY: the thread blocks the signal, and runs until its list is taken.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), self.thread_id, SIGNAL) };
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.process.is_current() {
            return std::mem::forget(thread);
        }
        let mut list = lock(&self.list);
        self.wake();
        *list = None;
        drop(list);
        // The thread itself may have had the last reference to a lease.
        thread.filter(|thread| thread.thread().id() != std::thread::current().id()).map(JoinHandle::join);
    }
}

/// A read lease. While it is held, nobody has the file open for writing.
pub struct ReadLease {
    file: File,
    watcher: Arc<Watcher>,
}

impl ReadLease {
    /// `None` if the kernel grants none.
    pub fn take(file: &File) -> Option<Self> {
        let lease = Self { file: file.try_clone().ok()?, watcher: Watcher::shared()? };
        let (descriptor, owner) = (lease.file.as_raw_fd(), [F_OWNER_TID, lease.watcher.thread_id]);
        // SAFETY: the descriptor is open, and `owner` is an `f_owner_ex`.
        let is_granted = unsafe {
            libc::fcntl(descriptor, F_SETSIG, SIGNAL) == 0
                && libc::fcntl(descriptor, F_SETOWN_EX, &raw const owner) == 0
                && libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_RDLCK) == 0
        };
        is_granted.then_some(lease)
    }

    pub fn report_to(&self, holder: Weak<dyn Watched>) {
        if let Some(list) = &mut *lock(&self.watcher.list) {
            list.retain(|watched| watched.strong_count() > 0);
            list.push(holder);
        }
        if !self.is_undisturbed() {
            self.watcher.wake();
        }
    }

    /// Whether nobody has tried to write since it was taken.
    pub fn is_undisturbed(&self) -> bool {
        // SAFETY: the descriptor is open.
        unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_GETLEASE) == libc::F_RDLCK }
    }

    /// Lets writers go on. `false` if the kernel had let them already, as it does after 45 s.
    pub fn end(&self) -> bool {
        // A child shares the lease, which is its parent's to end.
        // SAFETY: the descriptor is open.
        self.watcher.process.is_current()
            && unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_SETLEASE, libc::F_UNLCK) == 0 }
    }
}

impl Drop for ReadLease {
    fn drop(&mut self) {
        self.end();
    }
}
