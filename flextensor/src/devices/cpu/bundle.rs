//! Tiny weights travel in bundles: whatever is asked for while one bundle is being read joins the next.

use crate::devices::{Stamp, Transfer};
use crate::error::Result;
use crate::sources::{self, Batch, Cargo, Pool, Span, Turn};
use crate::sync::Mutex;
use std::sync::Arc;

/// The first weight of a bundle waits for all the others.
const MOST_WEIGHTS: usize = 256;

type Weights = Vec<(Arc<Cargo>, Span)>;

pub struct Bundle {
    /// `None` once the reading has begun.
    weights: Arc<Mutex<Option<Weights>>>,
    batch: Arc<Batch>,
}

pub struct Bundler {
    pool: Pool,
    newest: Mutex<Option<Arc<Bundle>>>,
}

impl Bundler {
    pub fn new() -> Self {
        Self { pool: Pool::new("flextensor-tiny", 1), newest: Mutex::default() }
    }

    /// # Safety
    ///
    /// `into` is host memory that is left to the bundle until that has been waited for or abandoned.
    pub unsafe fn add(&self, cargo: &Arc<Cargo>, into: Span) -> Arc<Bundle> {
        let (weight, mut newest) = ((cargo.clone(), into), self.newest.lock());
        if let Some(bundle) = &*newest
            && let Some(weights) = bundle.weights.lock().as_mut().filter(|weights| weights.len() < MOST_WEIGHTS)
        {
            weights.push(weight);
            return bundle.clone();
        }
        let weights = Arc::new(Mutex::new(Some(vec![weight])));
        let shared = weights.clone();
        let job = move || {
            let weights = shared.lock().take();
            // SAFETY: by the contract.
            unsafe { sources::read_bundle(&weights.unwrap_or_default()) }
        };
        let batch = self.pool.submit(vec![Box::new(job)], None, Turn::InOrder, 0);
        newest.insert(Arc::new(Bundle { weights, batch })).clone()
    }
}

impl Transfer for Bundle {
    fn wait(&self) -> Result<()> {
        self.batch.wait()
    }

    fn has_arrived(&self) -> bool {
        self.batch.has_succeeded()
    }

    /// The other weights are still wanted.
    fn abandon(&self) {
        let _ = self.batch.wait();
    }

    fn times(&self) -> Option<[Stamp; 2]> {
        self.batch.times().map(|times| times.map(Stamp::Host))
    }
}
