//! What happens on entering and leaving a block.

use super::order::{Hint, MOST_HINTS};
use super::{Engine, State};
use std::sync::Arc;
use std::sync::atomic::Ordering;

impl Engine {
    pub fn wants_hints(&self) -> bool {
        self.wants_hints.load(Ordering::Relaxed)
    }

    /// A block is about to use `ids`, in this order, and will choose among `on_demand`. Returns what to pass to
    /// `leave_block`, if anything.
    pub fn enter_block(&self, name: &str, ids: &[usize], on_demand: &[usize]) -> Option<u64> {
        let state = &mut *self.lock().ok()?;
        // A tensor behind a lock may have been dropped since the block saw it.
        if ids.iter().chain(on_demand).any(|&id| state.store.weights.get(id).is_none()) {
            return None;
        }
        if on_demand.iter().any(|&id| !state.store.weights[id].label.on_demand) {
            on_demand.iter().for_each(|&id| state.store.weights[id].label.on_demand = true);
            state.has_on_demand = true;
            state.order.withdraw(|hint| state.store.weights.get(hint.id).is_some_and(|weight| weight.label.on_demand));
            state.reset_window();
        }
        // Only the block of a chosen module has nothing but such weights. Any other has yet to choose.
        let is_chosen = ids.iter().all(|&id| state.store.weights[id].label.on_demand);
        if is_chosen {
            ids.iter().for_each(|&id| state.store.weights[id].chosen_with = Some(ids[0] as u32));
            state.window.note_choice(&state.store, ids);
        }
        state.block_entries += 1;
        let (entry, is_sure) = (state.block_entries, state.order.history.is_sure());
        if ids.iter().any(|&id| state.store.weights[id].block.as_ref().is_none_or(|block| block.1 > ids.len())) {
            state.name_block(name, ids);
        }
        let mut seen = rustc_hash::FxHashSet::default();
        let hint = |&id: &usize| {
            let label = &state.store.weights[id].label;
            (!label.is_dormant && (if label.on_demand { is_chosen } else { !is_sure }) && seen.insert(id))
                .then_some(Hint { id, entry, on_demand: label.on_demand })
        };
        let hints: Vec<_> = ids.iter().filter_map(hint).take(MOST_HINTS).collect();
        if hints.is_empty() {
            return None;
        }
        state.order.announce(&hints);
        state.reset_window();
        state.prefetch();
        Some(entry)
    }

    pub fn leave_block(&self, entry: u64) {
        let Ok(state) = &mut self.lock() else { return };
        if state.order.withdraw(|hint| hint.entry == entry) {
            state.reset_window();
            state.prefetch();
        }
    }
}

impl State {
    /// Files weights under a block, which goes by the path that they share.
    fn name_block(&mut self, name: &str, ids: &[usize]) {
        let mut paths = ids.iter().map(|&id| self.store.weights[id].label.name.split('.'));
        let mut shared: Vec<_> = paths.next().into_iter().flatten().collect();
        shared.pop();
        for path in paths {
            shared.truncate(path.zip(&shared).take_while(|(segment, shared)| segment == *shared).count());
        }
        let path = shared.join(".");
        let block = Arc::new((if path.is_empty() { name.into() } else { format!("{path}: {name}") }, ids.len()));
        for &id in ids {
            let known = &mut self.store.weights[id].block;
            *known = known.take().filter(|known| known.1 <= ids.len()).or_else(|| Some(block.clone()));
        }
    }
}
