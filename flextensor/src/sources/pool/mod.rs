//! Threads that run reads in the order in which they are needed.

use crate::error::{Error, Result};
use crate::sync::{self, Condvar, Mutex, MutexGuard};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

pub type Job = Box<dyn FnOnce() -> Result<()> + Send>;

/// When a batch begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// Before all that have not begun.
    First,
    /// In order, once a thread is free.
    InOrder,
    /// In order, once no more than this many bytes are being read. A disk shares its rate among the reads under way, so
    /// each further one delays those that are needed sooner.
    Behind(usize),
}

impl Turn {
    /// Jobs that keep a core busy, and not only a disk, gain from running side by side.
    pub fn for_busy_jobs(self) -> Self {
        if self == Self::First { self } else { Self::InOrder }
    }
}

/// Jobs that succeed or fail together. Whoever waits for them helps to run them.
pub struct Batch {
    state: Mutex<Progress>,
    finished: Condvar,
    succeeded: AtomicBool,
    queue: Arc<Queue>,
    turn: Turn,
    /// It has begun, or was abandoned.
    has_had_turn: AtomicBool,
    /// What each job reads, on average; 0 if that is not metered.
    job_bytes: usize,
}

struct Progress {
    waiting: VecDeque<Job>,
    running: usize,
    /// Runs once the others have succeeded.
    last: Option<Job>,
    error: Option<Error>,
    /// When the first job began, and when the latest ended.
    times: Option<[Instant; 2]>,
}

impl Batch {
    /// Runs one job, and `last` if it was the last. `false` if none was waiting, or the batch has failed.
    fn run_job(&self) -> bool {
        let mut state = self.state.lock();
        let Some(mut job) = state.waiting.pop_front() else { return false };
        let [began, _] = *state.times.get_or_insert_with(|| [Instant::now(); 2]);
        loop {
            state.running += 1;
            let panicked = |_| Err(Error::Device("a transfer panicked".into()));
            let result =
                MutexGuard::unlocked(&mut state, || catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(panicked));
            state.running -= 1;
            state.times = Some([began, Instant::now()]);
            if let Err(error) = result {
                state.cancel(error);
            }
            if !state.has_ended() {
                return state.error.is_none();
            }
            let Some(last) = state.last.take() else { break };
            job = last;
        }
        self.succeeded.store(state.error.is_none(), Ordering::Release);
        self.finished.notify_all();
        state.error.is_none()
    }

    pub fn has_succeeded(&self) -> bool {
        self.succeeded.load(Ordering::Acquire)
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().has_ended()
    }

    pub fn times(&self) -> Option<[Instant; 2]> {
        self.state.lock().times
    }

    pub fn wait(self: &Arc<Self>) -> Result<()> {
        while !self.has_succeeded() {
            let mut state = self.state.lock();
            let waiting = state.waiting.len();
            if waiting == 0 {
                self.finished.wait_while(&mut state, |state| !state.has_ended());
                return state.error.clone().map_or(Ok(()), Err);
            }
            drop(state);
            let mut line = self.queue.line.lock();
            // The pool's threads help at once, whatever stands before it. Its later places in the line then find no job.
            if !self.has_had_turn.load(Ordering::Relaxed) {
                (1..waiting).for_each(|_| line.batches.push_front(self.clone()));
            }
            self.queue.run_metered(&mut line, self);
            self.queue.wake(&mut line);
        }
        Ok(())
    }

    /// Drops the jobs that have not started, and waits for those that have.
    pub fn abandon(&self) {
        let mut state = self.state.lock();
        if !state.has_ended() {
            self.has_had_turn.store(true, Ordering::Relaxed);
            state.cancel(Error::Device("the transfer was abandoned".into()));
            self.finished.wait_while(&mut state, |state| state.running > 0);
            self.finished.notify_all();
        }
    }
}

impl Progress {
    fn has_ended(&self) -> bool {
        self.running == 0 && self.waiting.is_empty()
    }

    fn cancel(&mut self, error: Error) {
        self.waiting.clear();
        self.last = None;
        self.error.get_or_insert(error);
    }
}

#[derive(Default)]
struct Queue {
    line: Mutex<Line>,
    changed: Condvar,
}

#[derive(Default)]
struct Line {
    /// A batch stands here once for each of its jobs.
    batches: VecDeque<Arc<Batch>>,
    is_closed: bool,
    /// Bytes that running jobs read, and since when that has been so.
    under_way: usize,
    since: Option<Instant>,
    /// Bytes read, and the time during which any read was under way.
    read_bytes: u64,
    busy_seconds: f64,
}

impl Line {
    fn is_next_due(&self) -> bool {
        self.batches.front().is_some_and(|batch| match batch.turn {
            Turn::Behind(bytes) => self.under_way <= bytes || batch.has_had_turn.load(Ordering::Relaxed),
            Turn::First | Turn::InOrder => true,
        })
    }

    fn set_under_way(&mut self, bytes: usize) {
        let now = Instant::now();
        if let Some(since) = self.since.replace(now).filter(|_| self.under_way > 0) {
            self.busy_seconds += (now - since).as_secs_f64();
        }
        self.under_way = bytes;
    }
}

impl Queue {
    fn serve(&self) {
        let mut line = self.line.lock();
        loop {
            self.changed.wait_while(&mut line, |line| !line.is_next_due() && !line.is_closed);
            let Some(batch) = line.batches.pop_front() else { return };
            self.run_metered(&mut line, &batch);
        }
    }

    fn run_metered(&self, line: &mut MutexGuard<Line>, batch: &Batch) {
        batch.has_had_turn.store(true, Ordering::Relaxed);
        let under_way = line.under_way + batch.job_bytes;
        line.set_under_way(under_way);
        self.wake(line);
        if MutexGuard::unlocked(line, || batch.run_job()) {
            line.read_bytes += batch.job_bytes as u64;
        }
        let under_way = line.under_way - batch.job_bytes;
        line.set_under_way(under_way);
    }

    /// Wakes one thread, which wakes the next in its turn.
    fn wake(&self, line: &mut Line) {
        if line.is_next_due() {
            self.changed.notify_one();
        }
    }
}

/// Starts its threads when it is first used.
pub struct Pool {
    name: &'static str,
    size: usize,
    /// What each thread does first.
    set_up: fn(),
    queue: Arc<Queue>,
    threads: Mutex<Vec<sync::Join>>,
}

impl Pool {
    pub fn new(name: &'static str, size: usize) -> Self {
        Self { name, size, set_up: || (), queue: Arc::default(), threads: Mutex::default() }
    }

    /// Threads that mostly wait for a disk, which would be idle while they wait for a core as well.
    pub fn of_readers(name: &'static str, size: usize) -> Self {
        let mut pool = Self::new(name, size);
        pool.set_up = sync::prefer_short_slices;
        pool
    }

    /// Queues `jobs`, and `last` to follow them. They count as reads of `metered` bytes, in the meter and in others' turns.
    pub fn submit(&self, mut jobs: Vec<Job>, mut last: Option<Job>, turn: Turn, metered: usize) -> Arc<Batch> {
        if jobs.is_empty() {
            jobs.extend(last.take());
        }
        let count = jobs.len();
        let batch = Arc::new(Batch {
            state: Mutex::new(Progress { waiting: jobs.into(), running: 0, last, error: None, times: None }),
            finished: Condvar::new(),
            succeeded: AtomicBool::new(count == 0),
            queue: self.queue.clone(),
            turn,
            has_had_turn: AtomicBool::new(false),
            job_bytes: metered / count.max(1),
        });
        self.start();
        let mut line = self.queue.line.lock();
        for batch in std::iter::repeat_n(batch.clone(), count) {
            if turn == Turn::First { line.batches.push_front(batch) } else { line.batches.push_back(batch) }
        }
        self.queue.wake(&mut line);
        batch
    }

    /// Runs `jobs` before all others, and waits for them.
    pub fn run(&self, mut jobs: Vec<Job>) -> Result<()> {
        if jobs.len() > 1 {
            self.submit(jobs, None, Turn::First, 0).wait()
        } else {
            jobs.pop().map_or(Ok(()), |job| job())
        }
    }

    /// The metered bytes and seconds so far.
    pub fn meter(&self) -> (u64, f64) {
        let line = &mut *self.queue.line.lock();
        line.set_under_way(line.under_way);
        (line.read_bytes, line.busy_seconds)
    }

    fn start(&self) {
        let mut threads = self.threads.lock();
        for _ in threads.len()..self.size {
            let (queue, set_up) = (self.queue.clone(), self.set_up);
            // A pool without threads still works, since those who wait run the jobs.
            threads.extend(sync::spawn(self.name, move || {
                set_up();
                queue.serve();
            }));
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let mut line = self.queue.line.lock();
        line.is_closed = true;
        let left = std::mem::take(&mut line.batches);
        drop(line);
        self.queue.changed.notify_all();
        left.iter().for_each(|batch| batch.abandon());
        self.threads.get_mut().drain(..).for_each(|join| join());
    }
}

#[cfg(test)]
mod tests;
