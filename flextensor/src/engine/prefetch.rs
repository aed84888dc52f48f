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
    /// The most room in the ring that one choice at run time has taken.
    choice_bytes: usize,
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

    /// Notes weights that have been chosen together.
    pub fn note_choice(&mut self, store: &Store, ids: &[usize]) {
        self.choice_bytes = self.choice_bytes.max(ids.iter().map(|&id| store.slot_bytes(id)).sum());
    }

    /// Whether a choice that comes before this weight would push it out of the ring again.
    fn would_be_displaced(&self, store: &Store, id: usize) -> bool {
        let ids = self.ahead.iter().flatten().copied().chain([id]);
        let beyond = ids.skip_while(|&id| store.weights.get(id).is_none_or(|weight| !weight.follows_choice));
        let bytes: usize = beyond.map(|id| store.slot_bytes(id)).sum();
        bytes > 0 && bytes + self.choice_bytes > store.ring.len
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
            let is_absent = weight.is_some_and(|weight| weight.spot.is_none() && weight.holds == 0);
            if is_absent && self.choice_bytes > 0 && self.would_be_displaced(store, id) {
                return;
            }
            // A failure here will come again, and be reported, if an operator does need the weight.
            if is_absent && !store.fetch(id, false).unwrap_or(false) {
                let _ = store.give_head_start(id);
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
