//! Fetches ahead along the predicted order, as far as the ring has room.

use super::order::{Evidence, Order};
use super::store::Store;
use std::collections::VecDeque;

/// How many uses ahead it looks.
const REACH: usize = 256;

/// The predicted uses that have been dealt with. Their weights are marked as wanted.
#[derive(Default)]
pub struct Window {
    ahead: VecDeque<Option<usize>>,
    /// The next weight found no room, and no slot has come free since.
    pub is_blocked: bool,
}

impl Window {
    /// The first predicted use has come.
    pub fn advance(&mut self, store: &mut Store) {
        match self.ahead.pop_front() {
            Some(id) => unmark(store, id),
            None => self.is_blocked = false,
        }
    }

    /// The prediction has changed. What was fetched stays until its room is needed.
    pub fn reset(&mut self, store: &mut Store) {
        self.ahead.drain(..).for_each(|id| unmark(store, id));
        self.is_blocked = false;
    }

    pub fn fill(&mut self, store: &mut Store, order: &Order) {
        while !self.is_blocked
            && self.ahead.len() < REACH
            && let Some((id, evidence)) = order.upcoming(self.ahead.len())
        {
            let weight = store.weights.get(id).filter(|weight| match evidence {
                Evidence::Announced => true,
                Evidence::Repeated => !weight.label.on_demand && !weight.label.is_dormant,
                Evidence::Doubted => false,
            });
            let marked = weight.map(|_| id);
            // A failure here will come again, and be reported, if an operator does need the weight.
            if weight.is_some_and(|weight| weight.spot.is_none() && weight.holds == 0)
                && !store.fetch(id, false).unwrap_or(false)
            {
                self.is_blocked = true;
                return;
            }
            marked.iter().for_each(|&id| store.weights[id].wanted += 1);
            self.ahead.push_back(marked);
        }
    }
}

fn unmark(store: &mut Store, id: Option<usize>) {
    if let Some(weight) = id.and_then(|id| store.weights.get_mut(id)) {
        weight.wanted = weight.wanted.saturating_sub(1);
    }
}
