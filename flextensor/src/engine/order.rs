//! Predicts which weights come next: from what blocks announce, and from the order of earlier uses.

use super::history::History;
use rustc_hash::FxHashSet;
use std::collections::VecDeque;

/// How many announced weights are remembered.
pub const MOST_HINTS: usize = 1024;

#[derive(Clone, Copy)]
pub struct Hint {
    pub id: usize,
    /// The entry into a block that gave it.
    pub entry: u64,
    /// It has no place in the history.
    pub on_demand: bool,
}

/// Why a weight is predicted.
#[derive(Clone, Copy)]
pub enum Evidence {
    Announced,
    Repeated,
    Doubted,
}

/// Announced weights come first, and then those that the history predicts.
#[derive(Default)]
pub struct Order {
    pub history: History,
    hints: VecDeque<Hint>,
    on_demand_hints: usize,
}

impl Order {
    /// The weight that will come after `ahead` others.
    pub fn upcoming(&self, ahead: usize) -> Option<(usize, Evidence)> {
        match self.hints.get(ahead) {
            Some(hint) => Some((hint.id, Evidence::Announced)),
            None if ahead - self.hints.len() >= self.history.reach() => None,
            None => {
                let id = self.history.upcoming(ahead - self.on_demand_hints)?;
                Some((id, if self.history.is_doubted(id) { Evidence::Doubted } else { Evidence::Repeated }))
            }
        }
    }

    /// Puts a block's weights ahead of what was announced before.
    pub fn announce(&mut self, hints: &[Hint]) {
        let ids: FxHashSet<_> = hints.iter().map(|hint| hint.id).collect();
        self.hints.retain(|hint| !ids.contains(&hint.id));
        hints.iter().rev().for_each(|hint| self.hints.push_front(*hint));
        self.hints.truncate(MOST_HINTS);
        self.count_hints();
    }

    /// Drops announcements that have not come true. Says whether there were any.
    pub fn withdraw(&mut self, is_void: impl Fn(&Hint) -> bool) -> bool {
        let before = self.hints.len();
        self.hints.retain(|hint| !is_void(hint));
        self.count_hints();
        self.hints.len() != before
    }

    fn count_hints(&mut self) {
        self.on_demand_hints = self.hints.iter().filter(|hint| hint.on_demand).count();
    }

    /// Notes a use. Says whether the prediction only moved on by one.
    pub fn observe(&mut self, id: usize, on_demand: bool, weights: usize) -> bool {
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
}
