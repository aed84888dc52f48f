//! Feeds the copy stream: from page-locked mirrors where the host has room for them, and else through staging buffers.

use super::driver::{CopyStream, Event, Pinned};
use crate::devices::{Fetch, Stamp, Statistics, Transfer};
use crate::error::Result;
use crate::sources::{Batch, Form, Home, HostBytes, Job, Pool, STRETCH, Span, Supply};
use crate::sync::{Condvar, Mutex};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

/// How many copies may be timed at once.
const MOST_TIMED: usize = 64;
/// Shorter copies say more about latency than about the link's rate.
const SHORTEST_TIMED: usize = 1 << 20;

pub struct Feed {
    pool: Pool,
    shared: Arc<Shared>,
    /// The most host memory for mirrors.
    mirror_budget: u64,
}

/// What the pool's jobs need.
struct Shared {
    stream: CopyStream,
    may_lock: AtomicBool,
    notes: Mutex<Vec<String>>,
    staging: Mutex<Staging>,
    returned: Condvar,
    timed: Mutex<Timed>,
}

#[derive(Default)]
struct Timed {
    /// Copies that have not been added up yet, with their bytes.
    copies: VecDeque<(usize, [Arc<Event>; 2])>,
    bytes: u64,
    seconds: f64,
}

struct Staging {
    /// Buffers with the end of their last copy, the oldest first.
    idle: VecDeque<(Pinned, Option<Event>)>,
    unmade: usize,
    made_bytes: u64,
}

/// The events around a copy. Only some copies are timed.
pub struct Copied {
    began: Option<Arc<Event>>,
    ended: Arc<Event>,
}

/// A copy that has been queued, or that workers will queue.
pub struct Upload {
    pub batch: Option<Arc<Batch>>,
    pub events: Arc<OnceLock<Copied>>,
    pub compute: Arc<dyn super::Compute>,
}

impl Transfer for Upload {
    fn wait(&self) -> Result<()> {
        self.batch.as_ref().map_or(Ok(()), Batch::wait)?;
        self.events.get().map_or(Ok(()), |copied| copied.ended.hold_back(self.compute.stream()?))
    }

    fn has_arrived(&self) -> bool {
        self.events.get().is_some_and(|copied| copied.ended.has_happened())
    }

    /// What is already queued precedes any later fetch on the one copy stream.
    fn abandon(&self) {
        self.batch.iter().for_each(|batch| batch.abandon());
    }

    fn times(&self) -> Option<[Stamp; 2]> {
        let Copied { began, ended } = self.events.get()?;
        Some([began.clone()?, ended.clone()].map(Stamp::Stream))
    }
}

impl Feed {
    pub fn new(stream: CopyStream, host_budget: u64, may_lock: bool) -> Self {
        let workers = std::thread::available_parallelism().map_or(2, |cores| cores.get() * 3 / 4).clamp(2, 12);
        let buffers = ((host_budget / 4) as usize / STRETCH).clamp(2, 2 * workers);
        let staging = Staging { idle: VecDeque::new(), unmade: buffers, made_bytes: 0 };
        let shared = Shared {
            stream,
            may_lock: AtomicBool::new(may_lock),
            notes: Mutex::default(),
            staging: Mutex::new(staging),
            returned: Condvar::new(),
            timed: Mutex::default(),
        };
        let mirror_budget = host_budget.saturating_sub((buffers * STRETCH) as u64);
        Self { pool: Pool::new("flextensor-feed", workers), shared: Arc::new(shared), mirror_budget }
    }

    pub fn stream(&self) -> &CopyStream {
        &self.shared.stream
    }

    fn has_room(&self, len: usize) -> bool {
        let staged = self.shared.staging.lock().made_bytes;
        let mirrored = (self.stream().context.host_bytes.load(Ordering::Relaxed) + len as u64).saturating_sub(staged);
        self.shared.may_lock.load(Ordering::Relaxed) && mirrored <= self.mirror_budget
    }

    /// Queues the copy, or the jobs that will. `events` is set once it is queued.
    ///
    /// # Safety
    ///
    /// As for `Device::fetch`.
    pub unsafe fn start(&self, fetch: Fetch, events: &Arc<OnceLock<Copied>>) -> Result<Option<Arc<Batch>>> {
        let Fetch { form, into, turn, recurs, .. } = fetch;
        let turn = turn.for_busy_jobs();
        let (shared, events, len) = (self.shared.clone(), events.clone(), form.len);
        let mirror = form.mirror.lock().clone();
        if let Some(mirror) = mirror {
            // SAFETY: a mirror waits for the GPU before it is freed; `into` is the caller's to give.
            let _ = events.set(unsafe { shared.copy_whole(mirror.span(), into.address)? });
            return Ok(None);
        }
        let supply = form.supply();
        if recurs && self.has_room(len) {
            let (jobs, finish) = self.mirror_jobs(form, &supply)?;
            let last = move || {
                // SAFETY: as above.
                let _ = events.set(unsafe { shared.copy_whole(finish().span(), into.address)? });
                Ok(())
            };
            return Ok(Some(self.pool.submit(jobs, Some(Box::new(last)), turn, 0)));
        }
        let job = |part| -> Job {
            let (shared, supply) = (shared.clone(), supply.clone());
            Box::new(move || {
                // SAFETY: the parts of `into` are disjoint, and the caller leaves them to us.
                supply
                    .produce(len, part, &mut |at, len, fill| unsafe { shared.stage(into.part(at, len), fill, !recurs) })
            })
        };
        let jobs = (0..supply.parts(len)).map(job).collect();
        let last = move || {
            let _ = events.set(Copied { began: None, ended: Arc::new(shared.stream.record(false)?) });
            Ok(())
        };
        Ok(Some(self.pool.submit(jobs, Some(Box::new(last)), turn, if recurs { len } else { 0 })))
    }

    /// Jobs that fill a mirror, and what makes it the form's once they have.
    fn mirror_jobs(
        &self,
        form: &Arc<Form>,
        supply: &Supply,
    ) -> Result<(Vec<Job>, impl FnOnce() -> Arc<Pinned> + use<>)> {
        let mirror = Arc::new(Pinned::new(&self.stream().context, form.len)?);
        let keep_alive = |job: Job| -> Job {
            let mirror = mirror.clone();
            Box::new(move || job().inspect(|()| drop(mirror)))
        };
        // SAFETY: the mirror is new, and each job owns a reference to it.
        let jobs = unsafe { supply.jobs(mirror.span()) }.into_iter().map(keep_alive).collect();
        let (shared, form) = (self.shared.clone(), form.clone());
        Ok((jobs, move || {
            shared.lock(&mirror);
            form.set_mirror(mirror.clone());
            mirror
        }))
    }

    /// The address at which kernels can read a table in host memory, if it can have one.
    pub fn mapped(&self, table: &Arc<Form>) -> Result<Option<usize>> {
        if table.mirror.lock().is_none() && self.has_room(table.len) {
            let (jobs, finish) = self.mirror_jobs(table, &table.supply())?;
            self.pool.run(jobs)?;
            finish();
        }
        let mirror = table.mirror.lock().clone();
        Ok(mirror.and_then(|mirror| mirror.mapped()))
    }

    /// Page-locks shared memory where it lies.
    pub fn lock_in_place(&self, segment: Arc<dyn HostBytes>) -> Pinned {
        let pinned = Pinned::over(&self.stream().context, segment, true);
        // Some systems cannot lock memory that is read-only, but can lock any other.
        if self.shared.may_lock.load(Ordering::Relaxed)
            && let Err(error) = pinned.lock()
        {
            self.shared.note(format!("{error}; shared weights are copied from ordinary memory, which is slower"));
        }
        pinned
    }

    /// Host memory for a weight that was written, if the host budget has room.
    pub fn home(&self, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Option<Home>> {
        if self.stream().context.host_bytes.load(Ordering::Relaxed) + len as u64 > self.mirror_budget {
            return Ok(None);
        }
        let memory = Pinned::new(&self.stream().context, len)?;
        // SAFETY: the memory is new.
        fill(unsafe { memory.span().as_mut() })?;
        self.shared.lock(&memory);
        Ok(Some(Home::Memory(Arc::new(memory))))
    }

    pub fn statistics(&self) -> Statistics {
        let ((bytes, seconds), mut timed) = (self.pool.meter(), self.shared.timed.lock());
        while let Some((len, [began, ended])) = timed.copies.front()
            && let Some(taken) = ended.seconds_since(began)
        {
            (timed.bytes, timed.seconds) = (timed.bytes + *len as u64, timed.seconds + taken);
            timed.copies.pop_front();
        }
        Statistics {
            host_bytes: self.stream().context.host_bytes.load(Ordering::Relaxed),
            host_budget: Some(self.mirror_budget),
            can_mirror: self.shared.may_lock.load(Ordering::Relaxed),
            link: (bytes + timed.bytes, seconds + timed.seconds),
            notes: self.shared.notes.lock().clone(),
        }
    }
}

impl Shared {
    /// Page-locks memory if it may. Copies from memory that is not locked are slower, but right.
    fn lock(&self, memory: &Pinned) {
        if self.may_lock.load(Ordering::Relaxed)
            && let Err(error) = memory.lock()
            && self.may_lock.swap(false, Ordering::Relaxed)
        {
            self.note(format!("{error}; the remaining weights are copied from ordinary memory, which is slower"));
        }
    }

    fn note(&self, note: String) {
        tracing::warn!("{note}");
        self.notes.lock().push(note);
    }

    /// # Safety
    ///
    /// As for `CopyStream::copy`.
    unsafe fn copy_whole(&self, from: Span, to: usize) -> Result<Copied> {
        // The lock also keeps other mirrors' copies from coming between the two events.
        let timed = &mut self.timed.lock().copies;
        let began = (timed.len() < MOST_TIMED && from.len >= SHORTEST_TIMED)
            .then(|| self.stream.record(true).map(Arc::new))
            .transpose()?;
        // SAFETY: by the contract.
        unsafe { self.stream.copy(from, to)? };
        let ended = Arc::new(self.stream.record(began.is_some())?);
        timed.extend(began.clone().map(|began| (from.len, [began, ended.clone()])));
        Ok(Copied { began, ended })
    }

    /// Fills a staging buffer and queues its copy. With `is_timed`, that copy is a sample of the link's rate.
    ///
    /// # Safety
    ///
    /// `to` is device memory that is left alone until the copy has ended.
    unsafe fn stage(&self, to: Span, fill: &mut dyn FnMut(&mut [u8]) -> Result<()>, is_timed: bool) -> Result<()> {
        if to.len == 0 {
            return Ok(());
        }
        let (buffer, mut last_copy) = self.take_staging()?;
        let mut refill = || {
            last_copy.as_ref().map_or(Ok(()), Event::synchronize)?;
            let from = buffer.span().part(0, to.len);
            // SAFETY: the buffer is ours, and its last copy has ended. It is not refilled until this one has.
            unsafe {
                fill(from.as_mut())?;
                if is_timed {
                    self.copy_whole(from, to.address).map(drop)?
                } else {
                    self.stream.copy(from, to.address)?
                }
            }
            last_copy = Some(self.stream.record(false)?);
            Ok(())
        };
        let result = refill();
        self.staging.lock().idle.push_back((buffer, last_copy));
        self.returned.notify_one();
        result
    }

    fn take_staging(&self) -> Result<(Pinned, Option<Event>)> {
        let mut staging = self.staging.lock();
        loop {
            let is_ready = |(_, copy): &mut (Pinned, Option<Event>)| copy.as_ref().is_none_or(Event::has_happened);
            let must_wait = staging.unmade == 0;
            if let Some(idle) = staging.idle.pop_front_if(|idle| must_wait || is_ready(idle)) {
                return Ok(idle);
            }
            if !must_wait {
                let buffer = Pinned::new(&self.stream.context, STRETCH)?;
                staging.unmade -= 1;
                staging.made_bytes += STRETCH as u64;
                drop(staging);
                self.lock(&buffer);
                return Ok((buffer, None));
            }
            self.returned.wait(&mut staging);
        }
    }
}
