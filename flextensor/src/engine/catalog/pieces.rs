//! A weight that operators read part by part is cut into pieces, which are planned, prefetched and packed as weights are.
//!
//! Pieces are never written. They are copies of the weight's home, so a read of the whole may go on beside them.

use super::{Catalog, LASTING_USES, Label, Role, Weight};
use crate::residency::RangeId;
use std::ops::Range;

/// A view must be this long to get a piece.
pub const SMALLEST_PIECE: usize = 64 << 10;
const MOST_EQUAL_PIECES: usize = 4096;
/// Pieces start on multiples of this, so that a view's address is aligned as it is in the whole, on any device.
pub const ALIGNMENT: usize = 512;
/// This many equal pieces are taken for a stack, among which a model chooses.
const SMALLEST_STACK: usize = 4;
/// Uses of views that lie across pieces, after which a weight is put together for good, unless those are the exception.
const MOST_MISFITS: u32 = 8;
/// How often one stack must have followed another, with the same choice, before that is expected.
const FOLLOWS: u8 = 2;

#[derive(Default)]
pub struct Pieces {
    /// Each with the first byte that it is responsible for, in order. Empty if the weight is whole.
    all: Vec<(usize, RangeId)>,
    /// Views that fitted a piece, and views that did not.
    fits: u32,
    misfits: u32,
    is_whole_for_good: bool,
    /// The position of the latest piece that was used, and how many in a row have been next to the one before.
    latest: usize,
    in_order: usize,
    /// The stack that was used after this one, and how often in a row at the same place.
    follower: Option<(RangeId, u8)>,
}

impl Pieces {
    pub const NONE: Self =
        Self { all: Vec::new(), fits: 0, misfits: 0, is_whole_for_good: false, latest: 0, in_order: 0, follower: None };

    pub fn ids(&self) -> impl Iterator<Item = RangeId> {
        self.all.iter().map(|(_, id)| *id)
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Whether the weight's views have too often lain across its pieces.
    pub fn are_in_the_way(&self) -> bool {
        self.is_whole_for_good || (self.misfits >= MOST_MISFITS && self.misfits >= self.fits / 4)
    }

    pub fn may_change(&self) -> bool {
        !self.is_whole_for_good && self.misfits < MOST_MISFITS
    }

    fn position(&self, byte: usize) -> usize {
        self.all.partition_point(|(start, _)| *start <= byte).saturating_sub(1)
    }

    /// The piece that is responsible for a byte.
    pub fn at(&self, byte: usize) -> Option<RangeId> {
        self.all.get(self.position(byte)).map(|(_, id)| *id)
    }
}

impl Catalog {
    /// The piece that has all of these bytes, if there is one.
    pub fn piece_with(&self, weight: RangeId, bytes: &Range<usize>) -> Option<RangeId> {
        let piece = self.weights[weight].relatives().pieces.at(bytes.start)?;
        (bytes.end <= self.weights[piece].start() + self.weights[piece].label.len).then_some(piece)
    }

    /// Counts a view of a weight that is in pieces.
    pub fn note_view(&mut self, weight: RangeId, fits: bool) {
        let pieces = &mut self.weights[weight].relatives_mut().pieces;
        let count = if fits { &mut pieces.fits } else { &mut pieces.misfits };
        *count = count.saturating_add(1);
    }

    /// Cuts a weight that has a home so that `view` is one piece. Returns the new pieces, and those that they replace, which
    /// are left to be removed.
    pub fn cut(&mut self, id: RangeId, view: Range<usize>) -> [Vec<RangeId>; 2] {
        let (Weight { label, model, raw, .. }, pieces) = (&self.weights[id], &self.weights[id].relatives().pieces);
        let replaced = pieces.position(view.start)..(pieces.position(view.end - 1) + 1).min(pieces.all.len());
        let start = pieces.all.get(replaced.start).map_or(0, |(start, _)| *start);
        let end = pieces.all.get(replaced.end).map_or(label.len, |(start, _)| *start);
        let is_equal_part = [view.start, end].iter().all(|at| (at - start).is_multiple_of(view.len()))
            && replaced.len() <= 1
            && (end - start) / view.len() <= MOST_EQUAL_PIECES;
        let mut cuts: Vec<_> = match is_equal_part {
            true => (start..=end).step_by(view.len()).collect(),
            false => vec![start, view.start, view.end, end],
        };
        cuts.dedup();
        let home = raw.as_ref().expect("a weight that is cut has a home").raw_home();
        let (model, mut label) =
            (*model, Label { is_cold: false, is_used_in_part: false, group: None, ..label.clone() });
        label.on_demand |= is_equal_part && cuts.len() > SMALLEST_STACK;
        let mut add = |&[first, end]: &[usize; 2]| {
            let bytes = first / ALIGNMENT * ALIGNMENT..end.next_multiple_of(ALIGNMENT).min(label.len);
            let layout = label.layout.filter(|_| Label::is_worth_packing(bytes.len()));
            let piece =
                self.add(Label { len: bytes.len(), layout, ..label.clone() }, model, Some(home.part(bytes.clone())));
            // A managed tensor that is cut has lasted already.
            (self.weights[piece].role, self.weights[piece].uses) =
                (Role::Piece { of: id, start: bytes.start }, LASTING_USES);
            (first, piece)
        };
        let new: Vec<_> = cuts.array_windows().map(&mut add).collect();
        let (weight, added) = (&mut self.weights[id], new.iter().map(|(_, id)| *id).collect());
        (weight.label.is_cold, self.generation) = (true, self.generation + 1);
        [added, weight.relatives_mut().pieces.all.splice(replaced, new).map(|(_, id)| id).collect()]
    }

    /// Makes a weight whole. Returns its pieces, which are left to be removed.
    pub fn join(&mut self, id: RangeId) -> Vec<RangeId> {
        let weight = &mut self.weights[id];
        let pieces = std::mem::take(&mut weight.relatives_mut().pieces);
        weight.relatives_mut().pieces.is_whole_for_good = pieces.are_in_the_way();
        self.generation += 1;
        pieces.ids().collect()
    }

    /// Notes a use of a piece right after one of `previous`. Returns the pieces of other stacks that will probably come next.
    pub fn note_piece(&mut self, piece: RangeId, previous: Option<RangeId>) -> Vec<RangeId> {
        let Role::Piece { of, start } = self.weights[piece].role else { return Vec::new() };
        self.note_order(of, start);
        if let Some(&Weight { role: Role::Piece { of: earlier, .. }, chosen_with: leader, .. }) =
            previous.and_then(|it| self.weights.get(it))
            && earlier != of
            && self.weights.contains_key(earlier)
        {
            let is_same_place = previous.and_then(|previous| self.counterpart(previous, of)) == Some(piece);
            let follower = &mut self.weights[earlier].relatives_mut().pieces.follower;
            let times = follower.filter(|(known, _)| *known == of).map_or(0, |(_, times)| times);
            *follower = is_same_place.then_some((of, times.saturating_add(1)));
            // The first plan should have room for both, even if it is too early to fetch on that evidence.
            if is_same_place && self.weights[piece].label.on_demand {
                self.weights[piece].chosen_with = leader.or(self.weights[piece].chosen_with);
            }
        }
        let next = |&piece: &RangeId| {
            let Role::Piece { of, .. } = self.weights[piece].role else { return None };
            let (follower, _) = self.weights[of].relatives().pieces.follower.filter(|(_, times)| *times >= FOLLOWS)?;
            self.counterpart(piece, follower).filter(|&next| self.weights[next].label.on_demand)
        };
        std::iter::successors(next(&piece), next).take(SMALLEST_STACK).collect()
    }

    /// The piece that lies in another weight where this one lies in its own.
    fn counterpart(&self, piece: RangeId, other: RangeId) -> Option<RangeId> {
        let Weight { role: Role::Piece { of, start }, label, .. } = &self.weights[piece] else { return None };
        let (other, share) =
            (self.weights.get(other)?, (start + label.len / 2) as f64 / self.weights.get(*of)?.label.len as f64);
        other.relatives().pieces.at((share * other.label.len as f64) as usize)
    }

    /// A stack that has been gone through from end to end holds layers, whose order can be predicted, until a choice shows
    /// that it holds experts after all.
    fn note_order(&mut self, id: RangeId, start: usize) {
        let is_declared = self.weights[id].label.on_demand;
        let pieces = &mut self.weights[id].relatives_mut().pieces;
        let (at, count) = (pieces.position(start + ALIGNMENT - 1), pieces.all.len());
        let step = std::mem::replace(&mut pieces.latest, at).abs_diff(at);
        if is_declared || count < SMALLEST_STACK || step == 0 {
            return;
        }
        pieces.in_order = if step == 1 || step == count - 1 { pieces.in_order + 1 } else { 0 };
        let (on_demand, first) = (pieces.in_order < count - 1, pieces.all[0].1);
        if self.weights[first].label.on_demand != on_demand {
            for piece in self.weights[id].relatives().pieces.ids().collect::<Vec<_>>() {
                (self.weights[piece].label.on_demand, self.weights[piece].chosen_with) = (on_demand, None);
            }
            self.has_on_demand = true;
        }
    }
}
