//! Prepares the packed forms of weights in the background.

use super::weight::Weights;
use crate::codec::Layout;
use crate::sources::{self, Batch, Cache, Cargo, Job, Pool, Turn};
use crate::sync::Mutex;
use std::sync::Arc;

/// A weight, the raw form that was surveyed, and its packed form if packing pays.
type Outcome = (usize, Arc<Cargo>, Option<Arc<Cargo>>);

pub struct Packer {
    pool: Pool,
    pub cache: Option<Cache>,
    batch: Option<Arc<Batch>>,
    /// Passes after which it is waited for.
    patience: u64,
    outcomes: Arc<Mutex<Vec<Outcome>>>,
}

impl Packer {
    pub fn new(cache: Option<Cache>) -> Self {
        let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get() / 2).clamp(2, 8);
        Self {
            pool: Pool::new("flextensor-pack", threads),
            cache,
            batch: None,
            patience: u64::MAX,
            outcomes: Arc::default(),
        }
    }

    pub fn is_busy(&self) -> bool {
        self.batch.is_some()
    }

    /// Starts on every weight that could be packed and has not been tried, for at most `patience` passes.
    pub fn start(&mut self, weights: &Weights, patience: u64) {
        self.patience = patience;
        let jobs = weights.iter().filter_map(|(id, weight)| {
            let (layout, raw) = weight.unsurveyed()?;
            let (raw, cache, outcomes) = (raw.clone(), self.cache.clone(), self.outcomes.clone());
            Some(Box::new(move || {
                // A weight that cannot be read stays raw, and the operator that needs it reports why.
                let packed = sources::pack(&raw, layout, cache.as_ref()).ok().flatten();
                outcomes.lock().push((id, raw, packed));
                Ok(())
            }) as Job)
        });
        self.batch = Some(self.pool.submit(jobs.collect(), None, Turn::InOrder, 0));
    }

    pub fn wait(&self) {
        self.batch.iter().for_each(|batch| drop(batch.wait()));
    }

    pub fn stop(&mut self) {
        self.batch.take().iter().for_each(|batch| batch.abandon());
        self.outcomes.lock().clear();
    }

    /// Waits if its patience has run out, and then collects.
    pub fn end_pass(&mut self, weights: &mut Weights) -> bool {
        self.patience = self.patience.saturating_sub(1);
        if self.patience == 0 {
            self.wait();
        }
        self.collect(weights)
    }

    /// Hands the forms over once all are ready, so that the plan changes once. Says whether it did.
    pub fn collect(&mut self, weights: &mut Weights) -> bool {
        if self.batch.take_if(|batch| batch.has_ended()).is_none() {
            return false;
        }
        for (id, raw, packed) in self.outcomes.lock().drain(..) {
            let is_current = |now: &Arc<Cargo>| Arc::ptr_eq(now, &raw);
            if let Some(weight) = weights.get_mut(id).filter(|weight| weight.raw.as_ref().is_some_and(is_current)) {
                weight.label.layout = weight.label.layout.filter(|_| packed.is_some());
                weight.packed = packed;
            }
        }
        true
    }
}

/// f32 files often hold widened bf16, which packs far better. A sample of the largest weight speaks for all, until the
/// survey has seen each.
pub fn spot_widened(weights: &mut Weights) {
    let singles = || weights.iter().filter(|(_, weight)| weight.label.layout == Some(Layout::Single));
    let Some(largest) = singles().filter_map(|(_, weight)| weight.raw.as_ref()).max_by_key(|raw| raw.len) else {
        return;
    };
    let mut sample = vec![0; largest.len.min(4096)];
    if largest.raw_home().read(0, &mut sample).is_ok() && sample.chunks(4).all(|element| element[..2] == [0, 0]) {
        let ids: Vec<_> = singles().map(|(id, _)| id).collect();
        ids.into_iter().for_each(|id| weights[id].label.layout = Some(Layout::Widened));
    }
}
