//! Prepares the packed forms of weights in the background, and aligned copies.

use crate::codec::Layout;
use crate::engine::catalog::Prepared;
use crate::engine::state::Shared;
use crate::error::Result;
use crate::residency::RangeId;
use crate::sources::{self, Batch, Cache, Form, Job, Pool, Spill, Turn};
use crate::sync::Mutex;
use rustc_hash::FxHashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A weight, the raw form that was read, and what came of it.
type Outcomes = Arc<Mutex<Vec<(RangeId, Arc<Form>, Prepared)>>>;

pub struct Packer {
    pool: Pool,
    cache: Option<Cache>,
    /// Where aligned copies go, and packed forms without a cache, until writing there fails.
    spill: Arc<Mutex<Option<Arc<Spill>>>>,
    is_on: AtomicBool,
    /// The jobs under way, the passes after which they are waited for, and what they have found.
    running: Mutex<Option<(Arc<Batch>, u64, Outcomes)>>,
}

impl Packer {
    pub fn new(is_on: bool, cache: Option<Cache>, spill: Option<Arc<Spill>>) -> Self {
        let spill = Arc::new(Mutex::new(spill));
        let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get() / 2).clamp(2, 8);
        Self {
            pool: Pool::new("flextensor-pack", threads),
            cache,
            spill,
            is_on: is_on.into(),
            running: Mutex::default(),
        }
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub fn turn_off(&self) {
        self.is_on.store(false, Relaxed);
    }

    pub fn is_busy(&self) -> bool {
        self.running.lock().is_some()
    }

    /// Whether the spill file may take so many bytes of forms. They never take more than a quarter of what is free.
    pub fn can_store(&self, bytes: u64) -> bool {
        let spill = self.spill.lock().clone();
        spill.is_some_and(|spill| bytes == 0 || spill.free_bytes().is_ok_and(|free| bytes <= free / 4))
    }

    /// Starts on the weights that could be packed and have not been tried, or `only` on some, for at most `patience` passes.
    /// The forms of the weights in `stored` go to the spill file.
    pub fn start(&self, shared: &Shared, patience: u64, only: Option<FxHashSet<RangeId>>, stored: &FxHashSet<RangeId>) {
        let state = shared.lock();
        let wanted = state.catalog.iter().filter(|(id, _)| only.as_ref().is_none_or(|only| only.contains(id)));
        let tasks = wanted.filter_map(|(id, weight)| {
            let (is_stored, known) = (stored.contains(&id), weight.packed.clone());
            let (layout, raw) =
                weight.packable().or(weight.label.layout.zip(weight.raw.as_ref()).filter(|_| is_stored))?;
            let (cache, spill) = (self.cache.clone(), self.spill.clone());
            Some((id, raw.clone(), move |raw: &Arc<Form>| {
                // A weight that cannot be read stays raw, and the operator that needs it reports why.
                let mut packed = known.or_else(|| sources::pack(raw, layout, cache.as_ref()).ok().flatten());
                if let Some(shape) = packed.as_ref().and_then(|form| form.shape()).filter(|_| is_stored) {
                    packed = store(&spill, |file| sources::store_packed(raw, shape, file)).or(packed);
                }
                Some(packed.map_or(Prepared::Incompressible, Prepared::Packed))
            }))
        });
        let tasks = tasks.collect();
        drop(state);
        self.submit(tasks, patience);
    }

    /// Starts on aligned copies of these weights, in the same way.
    pub fn start_aligning(&self, weights: Vec<(RangeId, Arc<Form>)>, patience: u64) {
        let task = |(id, raw)| {
            let spill = self.spill.clone();
            (id, raw, move |raw: &Arc<Form>| store(&spill, |file| raw.aligned(file)).map(Prepared::Aligned))
        };
        self.submit(weights.into_iter().map(task).collect(), patience);
    }

    fn submit<F>(&self, tasks: Vec<(RangeId, Arc<Form>, F)>, patience: u64)
    where
        F: FnOnce(&Arc<Form>) -> Option<Prepared> + Send + 'static,
    {
        let outcomes = Outcomes::default();
        let job = |(id, raw, prepare): (_, _, F)| -> Job {
            let outcomes = outcomes.clone();
            Box::new(move || {
                prepare(&raw).into_iter().for_each(|prepared| outcomes.lock().push((id, raw.clone(), prepared)));
                Ok(())
            })
        };
        let batch = self.pool.submit(tasks.into_iter().map(job).collect(), None, Turn::InOrder, 0);
        *self.running.lock() = Some((batch, patience, outcomes));
    }

    pub fn wait(&self) {
        let batch = self.running.lock().as_ref().map(|(batch, ..)| batch.clone());
        batch.into_iter().for_each(|batch| drop(batch.wait()));
    }

    pub fn stop(&self) {
        let running = self.running.lock().take();
        running.into_iter().for_each(|(batch, ..)| batch.abandon());
    }

    /// Waits if its patience has run out. Says whether there are forms to collect.
    pub fn end_pass(&self, may_wait: bool) -> bool {
        let is_overdue = self.running.lock().as_mut().is_some_and(|(_, patience, _)| {
            *patience = patience.saturating_sub(1);
            *patience == 0
        });
        if may_wait && is_overdue {
            self.wait();
        }
        self.running.lock().as_ref().is_some_and(|(batch, ..)| batch.has_ended())
    }

    /// Hands the forms over once all are ready, so that the plan changes once. Says whether it did.
    pub fn collect(&self, shared: &Shared) -> bool {
        let Some((.., outcomes)) = self.running.lock().take_if(|(batch, ..)| batch.has_ended()) else { return false };
        outcomes.lock().iter().for_each(|(id, raw, form)| shared.lock().catalog.add_form(*id, raw, form.clone()));
        true
    }
}

/// Writes a form to the spill file, unless that has failed before.
fn store(spill: &Mutex<Option<Arc<Spill>>>, write: impl FnOnce(&Spill) -> Result<Arc<Form>>) -> Option<Arc<Form>> {
    let file = spill.lock().clone()?;
    write(&file).inspect_err(|_| *spill.lock() = None).ok()
}

/// f32 files often hold widened bf16, which packs far better. A sample of the largest weight speaks for all, until each has
/// been scanned.
pub fn detect_widened(shared: &Shared) {
    let state = shared.lock();
    let singles = state.catalog.iter().filter(|(_, weight)| weight.label.layout == Some(Layout::Single));
    let Some(largest) = singles.filter_map(|(_, weight)| weight.raw.clone()).max_by_key(|raw| raw.len) else { return };
    drop(state);
    let mut sample = vec![0; largest.len.min(4096)];
    if largest.raw_home().read(0, &mut sample).is_ok() && sample.chunks(4).all(|element| element[..2] == [0, 0]) {
        shared.lock().catalog.replace_layout(Layout::Single, Layout::Widened);
    }
}
