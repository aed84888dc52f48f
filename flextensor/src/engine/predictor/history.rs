//! Predicts uses from earlier ones: the future repeats the history from `lag` uses ago or, in a first backward pass,
//! retraces it.

use crate::residency::RangeId;
use rustc_hash::FxHashMap;
use slotmap::SecondaryMap;
use std::collections::VecDeque;

/// A weight that failed to come this often, more than it came, is not fetched on a guess.
const DOUBTED: u8 = 3;
/// A backward pass may skip this many uses of the forward pass, such as those of biases.
const MOST_SKIPPED: usize = 8;
/// At least this many uses are remembered, and eight for each weight.
const LEAST_REMEMBERED: usize = 1 << 16;

/// Positions count from the very first use, and stand for the moment after one.
#[derive(Default, Clone, Copy)]
struct Record {
    /// The positions of its last use, and of the one before that.
    last: Option<usize>,
    before: Option<usize>,
    /// It has been used, and not only declared.
    is_seen: bool,
    doubt: u8,
    /// The weight that came after it last.
    next: RangeId,
}

#[derive(Default, Clone)]
pub struct History {
    uses: VecDeque<RangeId>,
    /// Uses that have left the front.
    forgotten: usize,
    lag: usize,
    records: SecondaryMap<RangeId, Record>,
    /// The position of the last use of one weight right after another.
    pairs: FxHashMap<(RangeId, RangeId), usize>,
    /// The position of the use that has just been retraced.
    retraced: Option<usize>,
    /// Right predictions in a row, and whether a wrong one came before them.
    streak: usize,
    has_erred: bool,
}

impl History {
    /// Expects these weights next, in this order.
    pub fn declare(&mut self, ids: impl Iterator<Item = RangeId>) {
        let before = self.uses.len();
        for id in ids {
            self.uses.push_back(id);
            self.records.insert(id, Record { last: Some(self.position()), ..Record::default() });
        }
        (self.lag, self.streak, self.retraced, self.has_erred) = (self.uses.len() - before, 0, None, false);
    }

    /// Whether a whole period has gone as predicted.
    pub fn is_sure(&self) -> bool {
        self.lag > 0 && self.streak >= self.lag && self.retraced.is_none()
    }

    /// How far ahead it may be trusted. Wrong guesses take the link from right ones, so trust is regained step by step.
    pub fn distance(&self) -> usize {
        if self.has_erred { 2 + 4 * self.streak } else { usize::MAX }
    }

    pub fn is_doubted(&self, id: RangeId) -> bool {
        self.records.get(id).is_some_and(|record| record.doubt >= DOUBTED)
    }

    /// The weight that will come after `ahead` others.
    pub fn upcoming(&self, ahead: usize) -> Option<RangeId> {
        if let Some(retraced) = self.retraced {
            return retraced.checked_sub(self.forgotten + ahead + 2).map(|at| self.uses[at]);
        }
        (self.lag > 0).then(|| self.uses[self.uses.len() - self.lag + ahead % self.lag])
    }

    /// Notes a use of one of so many weights. Says whether the prediction only moved on by one.
    pub fn observe(&mut self, id: RangeId, is_announced: bool, weights: usize) -> bool {
        let (expected, previous) = (self.upcoming(0), self.uses.back().copied());
        let record = self.records.get(id).copied().unwrap_or_default();
        previous.and_then(|previous| self.records.get_mut(previous)).into_iter().for_each(|record| record.next = id);
        let (is_expected, lag, retraced) = (expected == Some(id), self.lag, self.retraced);
        // Once the order is sure, the pairs that are known serve as well as newer ones.
        let pair = previous.filter(|_| !(self.is_sure() && is_expected)).map(|previous| (previous, id));

        self.uses.push_back(id);
        let (position, before) = (self.position(), record.last.filter(|_| record.is_seen));
        self.records.insert(id, Record { last: Some(position), before, is_seen: true, ..record });
        let same_pair = pair.and_then(|pair| self.pairs.insert(pair, position));
        // A retracing goes on, or begins with a surprise, if this weight's last use came just before the previous one's.
        let from = retraced.or_else(|| self.records.get(previous.filter(|_| !is_expected)?)?.before);
        let is_just_before =
            |last: &usize| from.is_some_and(|from| (1..=MOST_SKIPPED).contains(&from.wrapping_sub(*last)));
        self.retraced = record.last.filter(is_just_before).filter(|_| same_pair.is_none());

        if is_expected {
            self.streak += 1;
            self.records[id].doubt = record.doubt.saturating_sub(1);
            // A retracing that meets a known pair has become a repetition.
            self.repeat_from([same_pair.filter(|_| retraced.is_some())]);
        } else {
            self.streak = 0;
            // A block that knew better than the declared order has only rearranged its own weights.
            if record.is_seen || !is_announced {
                self.has_erred = record.is_seen && self.retraced.is_none();
                if let Some(expected) = expected.filter(|_| record.is_seen).and_then(|id| self.records.get_mut(id)) {
                    expected.doubt = (expected.doubt + 2).min(2 * DOUBTED);
                }
                self.repeat_from([same_pair, record.last]);
                if record.last.is_some_and(|last| last <= self.forgotten) {
                    self.recall(record.next, weights);
                }
            }
        }
        self.forget_oldest(weights);
        lag == self.lag && retraced.is_some() == self.retraced.is_some() && (is_expected || is_announced)
    }

    fn position(&self) -> usize {
        self.forgotten + self.uses.len()
    }

    /// Expects the chain of weights that followed each other from `first` on, before the oldest use that is remembered.
    fn recall(&mut self, first: RangeId, weights: usize) {
        let old = |id: RangeId| self.records.get(id).filter(|it| it.last.is_some_and(|last| last <= self.forgotten));
        let chain = std::iter::successors(Some(first), |&id| Some(old(id)?.next)).take_while(|&id| old(id).is_some());
        let chain: Vec<_> = chain.take(weights).collect();
        if !chain.is_empty() {
            self.declare(chain.into_iter());
        }
    }

    /// Expects what followed the first of these positions that is still remembered.
    fn repeat_from(&mut self, positions: impl IntoIterator<Item = Option<usize>>) {
        if let Some(earlier) = positions.into_iter().flatten().find(|earlier| *earlier > self.forgotten) {
            self.lag = self.position() - earlier;
        }
    }

    fn forget_oldest(&mut self, weights: usize) {
        if self.uses.len() > (8 * weights).max(LEAST_REMEMBERED).max(self.lag) {
            self.uses.pop_front();
            self.forgotten += 1;
        }
        if self.pairs.len() > 4 * self.uses.len() {
            self.pairs.clear();
        }
    }
}
