//! Predicts what one caller will use next: from what its blocks announce, and from the order of its earlier uses. It moves
//! nothing.
#![forbid(unsafe_code)]

mod history;
#[cfg(test)]
mod tests;

use crate::residency::RangeId;
use history::History;
use rustc_hash::FxHashSet;
use std::collections::VecDeque;

/// How many announced weights are remembered.
const MOST_HINTS: usize = 1024;

#[derive(Clone, Copy)]
struct Hint {
    id: RangeId,
    /// The entry into a block that gave it.
    entry: u64,
    /// It has no place in the history.
    on_demand: bool,
}

/// Why a weight is predicted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    Announced,
    Repeated,
    /// The history has it next, but has too often been wrong about it.
    Doubted,
}

/// Announced weights come first, and then those that the history predicts.
#[derive(Default)]
pub struct Predictor {
    history: History,
    hints: VecDeque<Hint>,
    on_demand_hints: usize,
    entries: u64,
    /// Weights that two operators in a row have used. The history counts those as one use.
    reused: FxHashSet<RangeId>,
}

impl Predictor {
    /// Expects these weights next, in this order.
    pub fn declare(&mut self, ids: &[RangeId]) {
        self.history.declare(ids.iter().copied());
    }

    /// Whether a whole period has gone as predicted, so that only choices need announcing.
    pub fn is_sure(&self) -> bool {
        self.history.is_sure()
    }

    /// The weight that will come after `ahead` others.
    pub fn upcoming(&self, ahead: usize) -> Option<(RangeId, Evidence)> {
        match self.hints.get(ahead) {
            Some(hint) => Some((hint.id, Evidence::Announced)),
            None if ahead - self.hints.len() >= self.history.distance() => None,
            None => {
                let id = self.history.upcoming(ahead - self.on_demand_hints)?;
                Some((id, if self.history.is_doubted(id) { Evidence::Doubted } else { Evidence::Repeated }))
            }
        }
    }

    /// Puts a block's weights, each with whether it is on demand, ahead of what was announced before. Returns a number for
    /// `withdraw`, unless there are none.
    pub fn announce(&mut self, weights: impl Iterator<Item = (RangeId, bool)>) -> Option<u64> {
        let (mut seen, entry) = (FxHashSet::default(), self.entries + 1);
        let new = weights.filter(|(id, _)| seen.insert(*id)).take(MOST_HINTS);
        let new: Vec<_> = new.map(|(id, on_demand)| Hint { id, entry, on_demand }).collect();
        self.entries = new.first()?.entry;
        self.hints.retain(|hint| !seen.contains(&hint.id));
        new.into_iter().rev().for_each(|hint| self.hints.push_front(hint));
        self.hints.truncate(MOST_HINTS);
        self.withdraw(|_, _| false);
        Some(entry)
    }

    /// Drops announcements by their weight and number. Says whether there were any.
    pub fn withdraw(&mut self, is_void: impl Fn(RangeId, u64) -> bool) -> bool {
        let before = self.hints.len();
        self.hints.retain(|hint| !is_void(hint.id, hint.entry));
        self.on_demand_hints = self.hints.iter().filter(|hint| hint.on_demand).count();
        self.hints.len() != before
    }

    /// Notes a use of one of so many weights. Says whether the prediction only moved on by one.
    pub fn observe(&mut self, id: RangeId, on_demand: bool, weights: usize) -> bool {
        let hinted = self.hints.iter().position(|hint| hint.id == id);
        if let Some(position) = hinted {
            self.on_demand_hints -= self.hints.drain(..=position).filter(|hint| hint.on_demand).count();
        }
        if on_demand {
            return hinted == Some(0);
        }
        let hints_agree = hinted.map_or(self.hints.is_empty(), |position| position == 0);
        self.history.observe(id, hinted.is_some(), weights) && hints_agree
    }

    /// Whether the next operator will probably use this one of so many weights too. `is_repeat` says that the last one did.
    pub fn expects_reuse(&mut self, id: RangeId, is_repeat: bool, weights: usize) -> bool {
        // Dropped weights would add up.
        if is_repeat && self.reused.insert(id) && self.reused.len() > 2 * weights {
            self.reused.clear();
        }
        !self.reused.is_empty() && self.reused.contains(&id)
    }

    pub fn is_announced(&self, id: RangeId) -> bool {
        self.hints.iter().any(|hint| hint.id == id)
    }

    /// What another caller can learn from this one.
    pub fn for_newcomer(&self) -> Self {
        Self { history: self.history.clone(), reused: self.reused.clone(), ..Self::default() }
    }
}
