//! Keeps the weights of an operation in the ring while it is repeated on chunk after chunk.

use super::Engine;
use super::state::State;
use std::cell::RefCell;
use std::sync::Arc;

// The engines that this thread has used since the outermost chunked operation began.
thread_local!(static ENGINES: RefCell<Option<Vec<Arc<Engine>>>> = const { RefCell::new(None) });

/// While it lives, weights that this thread uses are not evicted for a prefetch, and count as used once.
pub struct Repeat {
    is_outermost: bool,
}

/// Whether this thread is in a chunked operation. If so, the engine will be told of its end.
pub fn is_chunking(engine: &Engine) -> bool {
    let note = |engines: &mut Vec<Arc<Engine>>| {
        if !engines.iter().any(|known| std::ptr::eq(&**known, engine)) {
            engines.push(engine.share());
        }
    };
    ENGINES.try_with(|engines| engines.borrow_mut().as_mut().map(note).is_some()) == Ok(true)
}

impl Repeat {
    pub fn begin() -> Self {
        let is_outermost = ENGINES.with_borrow(Option::is_none);
        if is_outermost {
            ENGINES.set(Some(Vec::new()));
        }
        Self { is_outermost }
    }

    /// Makes room for all the weights so far together, if some have had to leave and the budget allows it.
    pub fn settle(&self) {
        for engine in ENGINES.with_borrow(Clone::clone).into_iter().flatten() {
            let Ok(mut state) = engine.lock() else { continue };
            let caller = state.callers.current();
            let ids: Vec<_> = state.callers[caller].chunked().filter(|&id| state.catalog.get(id).is_some()).collect();
            if !ids.iter().all(|&id| state.pool.is_present(id)) {
                drop(state);
                engine.controller.fit_together(ids);
            }
        }
    }
}

impl Drop for Repeat {
    fn drop(&mut self) {
        for engine in self.is_outermost.then(|| ENGINES.take()).flatten().into_iter().flatten() {
            let Ok(mut state) = engine.lock() else { continue };
            let (caller, State { callers, pool, .. }) = (state.callers.current(), &mut *state);
            callers[caller].end_chunks(pool);
        }
    }
}
