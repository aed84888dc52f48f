//! The ring buffer's map: which range lies at which offset. A slot stays until another range needs its bytes.

use super::RangeId;
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::ops::Range;

pub type Victims = SmallVec<RangeId, 4>;

#[derive(Default)]
pub struct Ring {
    len: usize,
    /// Where the newest slot ends.
    cursor: usize,
    /// Each slot's end and occupant, by its start.
    slots: BTreeMap<usize, (usize, RangeId)>,
}

impl Ring {
    pub fn new(len: usize) -> Self {
        Self { len, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The next offset with room for `len` bytes once its occupants are evicted, and those occupants.
    pub fn find(&self, len: usize, is_evictable: impl Fn(RangeId) -> bool) -> Option<(usize, Victims)> {
        [self.cursor, 0].into_iter().find_map(|mut start| {
            let mut victims = Victims::new();
            for (&offset, &(end, id)) in self.slots.range(start..) {
                if offset >= start + len {
                    break;
                } else if is_evictable(id) {
                    victims.push(id);
                } else {
                    victims.clear();
                    start = end;
                }
            }
            (start + len <= self.len).then_some((start, victims))
        })
    }

    /// The slots that overlap `bytes`, the last first.
    pub fn within(&self, bytes: Range<usize>) -> impl Iterator<Item = (Range<usize>, RangeId)> {
        let slots = self.slots.range(..bytes.end).rev().map(|(&start, &(end, id))| (start..end, id));
        slots.take_while(move |(slot, _)| slot.end > bytes.start)
    }

    /// If `len` bytes fit on neither side of the newest slot: their offset at the end of the ring that has more room.
    pub fn end_for(&self, len: usize) -> Option<usize> {
        let (newest, _) = self.within(self.cursor.checked_sub(1)?..self.cursor).next()?;
        let (before, after) = (newest.start, self.len - newest.end);
        (before.max(after) < len && len <= self.len).then(|| if before >= after { 0 } else { self.len - len })
    }

    /// An empty slot is not recorded, since it may have the offset of another.
    pub fn insert(&mut self, slot: Range<usize>, id: RangeId) {
        if !slot.is_empty() {
            let displaced = self.slots.insert(slot.start, (slot.end, id));
            assert!(displaced.is_none(), "a slot is given out once");
            self.cursor = slot.end;
        }
    }

    pub fn remove(&mut self, offset: usize, id: RangeId) {
        if self.slots.get(&offset).is_some_and(|(_, occupant)| *occupant == id) {
            self.slots.remove(&offset);
        }
        if self.slots.is_empty() {
            self.cursor = 0;
        }
    }
}
