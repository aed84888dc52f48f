//! Tiny weights travel in bundles: whatever is asked for while one bundle is being read joins the next.

use crate::devices::{Stamp, Transfer};
use crate::error::{Error, Result};
use crate::sources::{self, Batch, Form, Pool, Span, Turn};
use crate::sync::Mutex;
use std::sync::{Arc, OnceLock};

/// The first weight of a bundle waits for all the others.
const MOST_WEIGHTS: usize = 256;

/// A weight that has been abandoned leaves a gap.
type Weights = Vec<Option<(Arc<Form>, Span)>>;

struct Contents {
    /// `None` once the reading has begun.
    weights: Mutex<Option<Weights>>,
    /// By position, if any weight failed.
    failures: OnceLock<Vec<Option<Error>>>,
}

/// One weight in a bundle.
#[derive(Clone)]
pub struct Member {
    contents: Arc<Contents>,
    batch: Arc<Batch>,
    position: usize,
}

pub struct Bundler {
    pool: Pool,
    /// The first member of the newest bundle.
    newest: Mutex<Option<Member>>,
}

impl Bundler {
    pub fn new() -> Self {
        Self { pool: Pool::of_readers("flextensor-tiny", 1), newest: Mutex::default() }
    }

    /// # Safety
    ///
    /// `into` is host memory that is left to the member until that has been waited for or abandoned.
    pub unsafe fn add(&self, form: &Arc<Form>, into: Span) -> Member {
        let (weight, mut newest) = (Some((form.clone(), into)), self.newest.lock());
        if let Some(first) = &*newest
            && let Some(weights) = first.contents.weights.lock().as_mut().filter(|weights| weights.len() < MOST_WEIGHTS)
        {
            weights.push(weight);
            return Member { position: weights.len() - 1, ..first.clone() };
        }
        let contents = Arc::new(Contents { weights: Mutex::new(Some(vec![weight])), failures: OnceLock::new() });
        let shared = contents.clone();
        let job = move || {
            // SAFETY: by the contract.
            unsafe { shared.read() };
            Ok(())
        };
        let batch = self.pool.submit(vec![Box::new(job)], None, Turn::InOrder, 0);
        newest.insert(Member { contents, batch, position: 0 }).clone()
    }
}

impl Contents {
    /// # Safety
    ///
    /// The spans are host memory that nothing else uses.
    unsafe fn read(&self) {
        let weights = self.weights.lock().take().unwrap_or_default();
        // SAFETY: by the contract.
        let read = |weights: &[Option<_>]| unsafe { sources::read_bundle(weights.iter().flatten()) };
        if read(&weights).is_err() {
            // The weights may be of several models, and one's damaged file must not fail the others.
            self.failures.get_or_init(|| weights.chunks(1).map(|weight| read(weight).err()).collect());
        }
    }
}

impl Member {
    fn failure(&self) -> Option<&Error> {
        self.contents.failures.get()?[self.position].as_ref()
    }
}

impl Transfer for Member {
    fn wait(&self) -> Result<()> {
        self.batch.wait()?;
        self.failure().cloned().map_or(Ok(()), Err)
    }

    fn has_arrived(&self) -> bool {
        self.batch.has_succeeded() && self.failure().is_none()
    }

    fn abandon(&self) {
        let has_left = self.contents.weights.lock().as_mut().map(|weights| weights[self.position] = None).is_some();
        if !has_left {
            let _ = self.batch.wait();
        }
    }

    fn times(&self) -> Option<[Stamp; 2]> {
        self.batch.times().map(|times| times.map(Stamp::Host))
    }
}
