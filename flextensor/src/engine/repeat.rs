//! Keeps the weights of an operation in the ring while it is repeated on chunk after chunk.

use super::Engine;
use crate::torch::Access;
use std::cell::RefCell;
use std::sync::Arc;

/// A weight may be released or dropped meanwhile, so the id is good only while it is marked.
type Kept = (Arc<Engine>, usize);

thread_local!(static KEPT: RefCell<Option<Vec<Kept>>> = const { RefCell::new(None) });

/// While it lives, weights that this thread uses are not evicted for a prefetch, and count as used once.
pub struct Repeat {
    is_outermost: bool,
}

impl Repeat {
    pub fn begin() -> Self {
        let is_outermost = KEPT.with_borrow(Option::is_none);
        if is_outermost {
            KEPT.set(Some(Vec::new()));
        }
        Self { is_outermost }
    }

    /// Makes room for all the weights so far together, if some have had to leave and the budget allows it.
    pub fn settle(&self) {
        KEPT.with_borrow(|kept| {
            for kept in kept.iter().flat_map(|kept| kept.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0))) {
                kept[0].0.fit_together(kept.iter().map(|(_, id)| *id).collect());
            }
        });
    }
}

impl Drop for Repeat {
    fn drop(&mut self) {
        for (engine, id) in self.is_outermost.then(|| KEPT.take()).flatten().into_iter().flatten() {
            let Ok(state) = &mut engine.lock() else { continue };
            state.store.weights.get_mut(id).into_iter().for_each(|weight| weight.is_repeated = false);
            state.window.is_blocked = false;
        }
    }
}

impl Engine {
    /// Notes weights that an operator has just acquired.
    pub(super) fn note_repeat(&self, uses: &[Access]) {
        let _ = KEPT.try_with(|kept| {
            let Some(kept) = &mut *kept.borrow_mut() else { return };
            let state = &mut *self.state.lock();
            for Access { id, .. } in uses {
                let weight = &mut state.store.weights[*id];
                if !weight.label.is_loose && !weight.label.is_dormant && !weight.is_repeated {
                    weight.is_repeated = true;
                    kept.push((self.share(), *id));
                }
            }
        });
    }

    fn fit_together(&self, mut group: Vec<usize>) {
        let Ok(state) = &mut self.idle() else { return };
        group.retain(|&id| state.store.weights.get(id).is_some_and(|weight| weight.is_repeated));
        if group.iter().all(|&id| state.store.weights[id].spot.is_some()) {
            return;
        }
        // The largest counts twice, for the gap that it may leave at the ring's end.
        group.extend(group.iter().copied().max_by_key(|&id| state.store.weights[id].label.len));
        let is_tried = |group: &Vec<usize>| state.steering.knowledge.groups.contains(group);
        let tight = group[..group.len() - 1].to_vec();
        if !is_tried(&group) && !is_tried(&tight) && state.plan_for(group).or_else(|_| state.plan_for(tight)).is_err() {
            state
                .steering
                .note("the weights of a chunked operation do not fit together, so each chunk moves them".into());
        }
    }
}
