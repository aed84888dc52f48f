//! Threads that run reads in the order in which they are needed.

use crate::error::{Error, Result};
use crate::sync::{Condvar, Mutex};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

pub type Job = Box<dyn FnOnce() -> Result<()> + Send>;

/// Jobs that succeed or fail together. Whoever waits for them helps to run them.
pub struct Batch {
    state: Mutex<Progress>,
    finished: Condvar,
    succeeded: AtomicBool,
    meter: Option<(Arc<Mutex<Meter>>, u64)>,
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

/// Bytes read, and the time during which any read was under way.
#[derive(Default)]
struct Meter {
    running: usize,
    since: Option<Instant>,
    seconds: f64,
    bytes: u64,
}

impl Meter {
    fn change(&mut self, by: isize) {
        let now = Instant::now();
        if let Some(since) = self.since.replace(now).filter(|_| self.running > 0) {
            self.seconds += (now - since).as_secs_f64();
        }
        self.running = self.running.saturating_add_signed(by);
    }
}

impl Batch {
    /// Runs one job; `false` if none was waiting.
    fn run_one(&self) -> bool {
        let mut state = self.state.lock();
        let Some(job) = state.waiting.pop_front() else { return false };
        state.running += 1;
        let [began, _] = *state.times.get_or_insert_with(|| [Instant::now(); 2]);
        drop(state);
        self.meter.iter().for_each(|(meter, _)| meter.lock().change(1));
        let panicked = |_| Err(Error::Device("a transfer panicked".into()));
        let result = catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(panicked);
        self.meter.iter().for_each(|(meter, _)| meter.lock().change(-1));

        let mut state = self.state.lock();
        state.running -= 1;
        state.times = Some([began, Instant::now()]);
        if let Err(error) = result {
            state.cancel(error);
        }
        if state.running > 0 || !state.waiting.is_empty() {
            return true;
        }
        if let Some(last) = state.last.take() {
            state.waiting.push_back(last);
            drop(state);
            self.run_one();
            return true;
        }
        if state.error.is_none() {
            self.meter.iter().for_each(|(meter, bytes)| meter.lock().bytes += bytes);
            self.succeeded.store(true, Ordering::Release);
        }
        self.finished.notify_all();
        true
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

    pub fn wait(&self) -> Result<()> {
        while !self.has_succeeded() {
            if !self.run_one() {
                let mut state = self.state.lock();
                self.finished.wait_while(&mut state, |state| !state.has_ended());
                return state.error.clone().map_or(Ok(()), Err);
            }
        }
        Ok(())
    }

    /// Drops the jobs that have not started, and waits for those that have.
    pub fn abandon(&self) {
        let mut state = self.state.lock();
        if !state.has_ended() {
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
    /// A batch stands here once for each of its jobs.
    batches: Mutex<(VecDeque<Arc<Batch>>, bool)>,
    filled: Condvar,
}

/// Starts its threads when it is first used.
pub struct Pool {
    name: &'static str,
    size: usize,
    queue: Arc<Queue>,
    threads: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
    meter: Arc<Mutex<Meter>>,
}

impl Pool {
    pub fn new(name: &'static str, size: usize) -> Self {
        Self { name, size, queue: Arc::default(), threads: Mutex::default(), meter: Arc::default() }
    }

    /// Queues `jobs`, and `last` to follow them. With `metered`, they count as reads of that many bytes.
    pub fn submit(
        &self,
        mut jobs: Vec<Job>,
        mut last: Option<Job>,
        urgent: bool,
        metered: Option<usize>,
    ) -> Arc<Batch> {
        if jobs.is_empty() {
            jobs.extend(last.take());
        }
        let count = jobs.len();
        let batch = Arc::new(Batch {
            state: Mutex::new(Progress { waiting: jobs.into(), running: 0, last, error: None, times: None }),
            finished: Condvar::new(),
            succeeded: AtomicBool::new(count == 0),
            meter: metered.map(|bytes| (self.meter.clone(), bytes as u64)),
        });
        self.start();
        let mut queue = self.queue.batches.lock();
        for _ in 0..count {
            if urgent {
                queue.0.push_front(batch.clone())
            } else {
                queue.0.push_back(batch.clone())
            }
            self.queue.filled.notify_one();
        }
        batch
    }

    /// Runs `jobs` before all others, and waits for them.
    pub fn run(&self, mut jobs: Vec<Job>) -> Result<()> {
        if jobs.len() > 1 { self.submit(jobs, None, true, None).wait() } else { jobs.pop().map_or(Ok(()), |job| job()) }
    }

    /// The metered bytes and seconds since the last call.
    pub fn take_meter(&self) -> (u64, f64) {
        let mut meter = self.meter.lock();
        meter.change(0);
        (std::mem::take(&mut meter.bytes), std::mem::take(&mut meter.seconds))
    }

    fn start(&self) {
        let mut threads = self.threads.lock();
        for _ in threads.len()..self.size {
            let queue = self.queue.clone();
            // A pool without threads still works, since those who wait run the jobs.
            threads.extend(crate::sync::spawn(self.name, move || queue.serve()));
        }
    }
}

impl Queue {
    fn serve(&self) {
        loop {
            let mut batches = self.batches.lock();
            self.filled.wait_while(&mut batches, |(batches, closed)| batches.is_empty() && !*closed);
            let Some(batch) = batches.0.pop_front() else { return };
            drop(batches);
            batch.run_one();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let left = std::mem::replace(&mut *self.queue.batches.lock(), (VecDeque::new(), true)).0;
        self.queue.filled.notify_all();
        left.iter().for_each(|batch| batch.abandon());
        self.threads.get_mut().drain(..).for_each(|join| join());
    }
}
