//! Predicts which weights come next: from what blocks announce, and from the order of earlier uses.

use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;

/// How many announced weights are remembered.
pub const MOST_HINTS: usize = 1024;
/// A weight that failed to come this often, more than it came, is not fetched on a guess.
const DOUBTED: u8 = 3;
/// A backward pass may skip this many uses of the forward pass, such as those of biases.
const MOST_SKIPPED: usize = 8;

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

#[derive(Default, Clone, Copy)]
struct Record {
    /// The position after its last use.
    last: Option<usize>,
    /// The same for the use before that.
    before: Option<usize>,
    /// It has been used, and not only declared.
    is_seen: bool,
    doubt: u8,
}

/// The future is taken to repeat the history from `lag` uses ago or, in a first backward pass, to retrace it.
#[derive(Default)]
pub struct Order {
    history: VecDeque<usize>,
    /// Uses that have left the front of the history. Positions count from the very first.
    forgotten: usize,
    lag: usize,
    records: Vec<Record>,
    /// The position after the last use of one weight right after another.
    pairs: FxHashMap<(usize, usize), usize>,
    /// The position after the use that has just been retraced.
    retraced: Option<usize>,
    /// Right predictions in a row, and whether a wrong one came before them.
    streak: usize,
    has_erred: bool,
    hints: VecDeque<Hint>,
    on_demand_hints: usize,
}

impl Order {
    /// Expects these weights next, in this order.
    pub fn declare(&mut self, ids: impl Iterator<Item = usize>) {
        let before = self.history.len();
        for id in ids {
            self.history.push_back(id);
            *self.record(id) = Record { last: Some(self.forgotten + self.history.len()), ..Record::default() };
        }
        (self.lag, self.streak, self.retraced, self.has_erred) = (self.history.len() - before, 0, None, false);
    }

    fn record(&mut self, id: usize) -> &mut Record {
        if id >= self.records.len() {
            self.records.resize(id + 1, Record::default());
        }
        &mut self.records[id]
    }

    /// Whether a whole period has gone as predicted, so that hints add nothing.
    pub fn is_sure(&self) -> bool {
        self.lag > 0 && self.streak >= self.lag && self.retraced.is_none()
    }

    fn repeated(&self, ahead: usize) -> Option<usize> {
        if let Some(retraced) = self.retraced {
            return retraced.checked_sub(self.forgotten + ahead + 2).map(|at| self.history[at]);
        }
        (self.lag > 0).then(|| self.history[self.history.len() - self.lag + ahead % self.lag])
    }

    /// The weight that will come after `ahead` others.
    pub fn upcoming(&self, ahead: usize) -> Option<(usize, Evidence)> {
        match self.hints.get(ahead) {
            Some(hint) => Some((hint.id, Evidence::Announced)),
            // Wrong guesses take the link from right ones, so trust is regained step by step.
            None if self.has_erred && ahead >= self.hints.len() + 2 + 4 * self.streak => None,
            None => self
                .repeated(ahead - self.on_demand_hints)
                .map(|id| (id, if self.records[id].doubt < DOUBTED { Evidence::Repeated } else { Evidence::Doubted })),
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
        let hints_agree = hinted == Some(0) || (hinted.is_none() && self.hints.is_empty());
        if on_demand {
            return hinted == Some(0);
        }

        let (expected, previous) = (self.repeated(0), self.history.back().copied());
        self.history.push_back(id);
        let position = self.forgotten + self.history.len();
        let record = *self.record(id);
        self.records[id] = Record {
            last: Some(position),
            before: record.last.filter(|_| record.is_seen),
            is_seen: true,
            doubt: record.doubt,
        };
        // Once the order is sure, the pairs that are known serve as well as newer ones.
        let pair = previous.filter(|_| !(self.is_sure() && expected == Some(id)));
        let after_pair = pair.and_then(|previous| self.pairs.insert((previous, id), position));
        let (lag, was_retracing) = (self.lag, self.retraced.is_some());
        let from = self
            .retraced
            .take()
            .or(previous.map(|previous| self.records[previous].before).filter(|_| expected != Some(id)).flatten());
        let is_retracing = |(from, last): &(usize, usize)| (1..=MOST_SKIPPED).contains(&from.wrapping_sub(*last));
        self.retraced =
            from.zip(record.last).filter(is_retracing).filter(|_| after_pair.is_none()).map(|(_, last)| last);
        if expected == Some(id) {
            // A retracing that meets a known pair has become a repetition.
            self.lag = after_pair
                .filter(|earlier| was_retracing && *earlier > self.forgotten)
                .map_or(lag, |earlier| position - earlier);
            self.records[id].doubt = record.doubt.saturating_sub(1);
            self.streak += 1;
        } else {
            self.streak = 0;
            // A block that knew better than the declared order has only rearranged its own weights.
            if record.is_seen || hinted.is_none() {
                self.has_erred = record.is_seen && self.retraced.is_none();
                if let Some(expected) = expected.filter(|_| record.is_seen) {
                    self.records[expected].doubt = (self.records[expected].doubt + 2).min(2 * DOUBTED);
                }
                let is_kept = |earlier: &usize| *earlier > self.forgotten;
                self.lag = after_pair
                    .filter(is_kept)
                    .or(record.last.filter(is_kept))
                    .map_or(lag, |earlier| position - earlier);
            }
        }
        if self.history.len() > (8 * weights).max(4096).max(self.lag) {
            self.history.pop_front();
            self.forgotten += 1;
        }
        if self.pairs.len() > 4 * self.history.len() {
            self.pairs.clear();
        }
        hints_agree
            && lag == self.lag
            && was_retracing == self.retraced.is_some()
            && (expected == Some(id) || hinted.is_some())
    }
}
