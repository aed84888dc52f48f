//! A weight that does not fit into the ring beside the one before it would have to be read while nothing runs. So it is
//! given one end of the ring, and what is free there is filled early.

use super::store::Store;
use crate::devices::Begun;
use crate::error::Result;
use crate::sources::Cargo;
use std::sync::Arc;

/// A smaller weight is read in one go about as soon.
const SMALLEST: usize = 256 << 10;
/// The free part must grow by this share of the slot before more is read.
const LEAST_STEP: usize = 8;

/// The ring knows nothing of it, so it must be dropped before any other weight is given room.
pub struct HeadStart {
    cargo: Arc<Cargo>,
    /// Of the whole slot.
    pub offset: usize,
    free_bytes: usize,
    begun: Option<Begun>,
}

impl Drop for HeadStart {
    fn drop(&mut self) {
        self.begun.iter().for_each(|begun| begun.transfer.abandon());
    }
}

impl Store {
    /// Reads as much as is free of a weight that has just found no room, if it is such a one.
    pub fn give_head_start(&mut self, id: usize) -> Result<()> {
        self.drop_head_start_unless_for(id);
        let (weight, len) = (&self.weights[id], self.slot_bytes(id));
        let Some(cargo) =
            weight.cargo().filter(|cargo| cargo.len >= SMALLEST && self.device.traits().link.has_head_starts).cloned()
        else {
            return Ok(());
        };
        let new = || Some(HeadStart { offset: self.ring.end_for(len)?, cargo, free_bytes: 0, begun: None });
        let Some(mut start) = self.head_start.take().or_else(new) else { return Ok(()) };
        let slot = start.offset..start.offset + len;
        let needed = || self.ring.within(slot.clone()).filter(|&(_, id)| !self.weights[id].is_idle());
        let free = match start.offset {
            0 => 0..needed().map(|(taken, _)| taken.start).fold(slot.end, usize::min),
            _ => needed().map(|(taken, _)| taken.end).fold(slot.start, usize::max)..slot.end,
        };
        if free.len() >= start.free_bytes + len / LEAST_STEP {
            let idle: Vec<_> = self.ring.within(free.clone()).map(|(_, id)| id).collect();
            idle.into_iter().try_for_each(|id| self.evict(id))?;
            let ring = self.ring_span()?;
            let [into, part] = [slot, free].map(|range| ring.part(range.start, range.len()));
            // SAFETY: no weight lies in the part, and none is given room until this is dropped or taken.
            start.begun = unsafe { self.device.begin_fetch(&start.cargo, into, part, start.begun.take()) };
            start.free_bytes = part.len;
        }
        self.head_start = Some(start);
        Ok(())
    }

    pub(super) fn drop_head_start_unless_for(&mut self, id: usize) {
        let is_its = |start: &HeadStart| self.weights[id].cargo().is_some_and(|cargo| Arc::ptr_eq(cargo, &start.cargo));
        self.head_start = self.head_start.take().filter(is_its);
    }

    /// Ends the head start. If it was made for this offset, the fetch takes it over.
    pub(super) fn take_head_start(&mut self, offset: usize) -> Option<Begun> {
        self.head_start.take().filter(|start| start.offset == offset)?.begun.take()
    }
}

#[cfg(test)]
mod tests {
    use super::super::weight::{Contents, Label, Weight};
    use super::*;
    use crate::devices::{Cpu, poison_evicted_memory};
    use crate::planner::Plan;
    use crate::sources::{Caching, DataFile, Extent, Home, Span, Spill};

    const UNIT: usize = 100_000;

    #[test]
    fn a_slot_is_filled_from_either_end_as_it_comes_free_and_leaves_the_others_whole() {
        poison_evicted_memory();
        let (file, bytes) =
            (tempfile::NamedTempFile::new().unwrap(), Vec::from_iter((0..40 * UNIT).map(|at| (at % 251) as u8)));
        std::fs::write(&file, &bytes).unwrap();
        let data = Arc::new(DataFile::open(file.path(), Caching::Bypass, None).unwrap());
        let offset = |id: usize| id * 7 * UNIT + 4 * id;
        // The last is the one that fits beside none of the others. With `is_displaced`, another comes in its place.
        for (units, is_displaced) in
            [&[6, 7][..], &[3, 3, 3, 8]].into_iter().flat_map(|units| [(units, false), (units, true)])
        {
            let mut store = Store::new(Arc::new(Cpu::new(Arc::new(Spill::new(None, None)))));
            for (id, units) in units.iter().chain(&[3]).enumerate() {
                let label = Label { len: units * UNIT, ..Label::default() };
                store.insert(
                    Weight::new(label, 0),
                    Contents::Stored(Home::File(Extent::new(data.clone(), offset(id) as u64))),
                );
            }
            store
                .follow(
                    &Plan {
                        ring: 10 * UNIT as u64,
                        choices: vec![Default::default(); units.len() + 1],
                        ..Plan::default()
                    },
                    |_, _| {},
                )
                .unwrap();
            let check = |store: &Store, id: usize| {
                let (spot, len) = (store.weights[id].spot.as_ref().unwrap(), store.weights[id].label.len);
                spot.transfer.as_ref().unwrap().wait().unwrap();
                // SAFETY: the weight has arrived, and stays until the store is next used.
                assert!(unsafe { Span { address: spot.address, len }.as_ref() } == &bytes[offset(id)..][..len]);
            };
            let (last, mut filled) = (units.len() - 1, Vec::new());
            for id in 0..last {
                assert!(store.fetch(id, false).unwrap());
                store.weights[id].wanted = 1;
            }
            for id in 0..last {
                assert!(!store.fetch(last, false).unwrap());
                store.give_head_start(last).unwrap();
                let begun = store.head_start.as_ref().and_then(|start| start.begun.as_ref());
                begun.inspect(|begun| begun.transfer.wait().unwrap());
                filled.push(begun.map_or(0, |begun| begun.part.len / UNIT));
                check(&store, id);
                store.weights[id].wanted = 0;
            }
            assert_eq!(filled, if last == 1 { &[3][..] } else { &[0, 3, 6] });
            for id in is_displaced.then_some(last + 1).into_iter().chain([last]) {
                assert!(store.fetch(id, false).unwrap() && store.head_start.is_none());
                check(&store, id);
            }
        }
    }
}
