//! The ring's bookkeeping: which weight lies where. A slot stays until another needs its bytes.

use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Default)]
pub struct Ring {
    pub len: usize,
    /// Where the newest slot ends.
    cursor: usize,
    /// Length and weight, by offset.
    slots: BTreeMap<usize, (usize, usize)>,
}

impl Ring {
    pub fn new(len: usize) -> Self {
        Self { len, ..Self::default() }
    }

    /// The next place for `len` bytes where every weight in the way may go, and those weights.
    pub fn find(&self, len: usize, may_go: impl Fn(usize) -> bool) -> Option<(usize, SmallVec<usize, 4>)> {
        [self.cursor, 0].into_iter().find_map(|mut start| {
            let mut in_the_way = SmallVec::new();
            for (&offset, &(slot, id)) in self.slots.range(start..) {
                if offset >= start + len {
                    break;
                } else if may_go(id) {
                    in_the_way.push(id);
                } else {
                    in_the_way.clear();
                    start = offset + slot;
                }
            }
            (start + len <= self.len).then_some((start, in_the_way))
        })
    }

    /// The slots that reach into a range, with their weights.
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        let slots = self.slots.range(..range.end).rev().map(|(&offset, &(len, id))| (offset..offset + len, id));
        slots.take_while(move |(slot, _)| slot.end > range.start)
    }

    /// If `len` bytes fit on neither side of the newest slot: their offset at the end that has more room.
    pub fn end_for(&self, len: usize) -> Option<usize> {
        let (newest, _) = self.within(self.cursor.checked_sub(1)?..self.cursor).next()?;
        let (before, after) = (newest.start, self.len - newest.end);
        (before.max(after) < len && len <= self.len).then(|| if before >= after { 0 } else { self.len - len })
    }

    pub fn insert(&mut self, offset: usize, len: usize, id: usize) {
        self.slots.insert(offset, (len, id));
        self.cursor = offset + len;
    }

    /// Returns the slot's length.
    pub fn remove(&mut self, offset: usize) -> usize {
        let len = self.slots.remove(&offset).map_or(0, |(len, _)| len);
        if self.slots.is_empty() {
            self.cursor = 0;
        }
        len
    }

    pub fn weights(&self) -> Vec<usize> {
        self.slots.values().map(|&(_, id)| id).collect()
    }
}
