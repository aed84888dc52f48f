//! Commands on the CPU, with no pool and no lock.

use super::*;
use crate::devices::{Cpu, poison_evicted_memory};
use crate::engine::catalog::Label;
use crate::sources::{Caching, DataFile, Extent, Home, Spill};
use crate::torch::Access;

const LEN: usize = 700_000;
const SLOT: usize = 720_000;

struct Rig(Transfers, Catalog, Vec<(RangeId, Vec<u8>)>);

impl Locked for Rig {
    fn parts(&mut self) -> (&mut Transfers, &mut Catalog) {
        (&mut self.0, &mut self.1)
    }

    fn unlocked<T>(&mut self, work: impl FnOnce(&dyn Device) -> T) -> T {
        work(&*self.0.device)
    }
}

impl Rig {
    /// Two weights at odd offsets in a file, and a ring for one and a half.
    fn new() -> Self {
        poison_evicted_memory();
        let (file, bytes) =
            (tempfile::NamedTempFile::new().unwrap(), Vec::from_iter((0..3 * LEN).map(|at| (at % 251) as u8)));
        std::fs::write(&file, &bytes).unwrap();
        let (data, mut catalog) =
            (Arc::new(DataFile::open(file.path(), Caching::Bypass, None).unwrap()), Catalog::default());
        let weights = [4, LEN + 12].map(|offset| {
            let home = Home::File(Extent::new(data.clone(), offset as u64));
            (catalog.add(Label { len: LEN, ..Label::default() }, None, Some(home)), bytes[offset..][..LEN].to_vec())
        });
        let transfers = Transfers::new(Arc::new(Cpu::new(Arc::new(Spill::new(None, None)))), Arc::default());
        let mut rig = Self(transfers, catalog, weights.into());
        Transfers::resize(&mut rig, SLOT * 3 / 2, 0, &[]);
        rig
    }

    fn fetch(&mut self, at: usize, offset: Option<usize>) {
        let (id, slot) = (self.2[at].0, offset.map(|offset| offset..offset + SLOT));
        Transfers::run(self, &Command::Fetch { id, slot, is_packed: false, urgency: Urgency::Later }).unwrap();
    }

    fn evict(&mut self, at: usize) {
        Transfers::run(self, &Command::Evict { id: self.2[at].0, is_unused: false }).unwrap();
    }

    /// Checks a weight's bytes on the device, and returns where they are.
    #[track_caller]
    fn check(&mut self, at: usize) -> Span {
        let accesses = &mut [Access { id: self.2[at].0, ..Access::default() }];
        if let Readiness::Unprepared = self.0.bind(accesses, false) {
            Transfers::prepare(self, accesses, None).unwrap();
        }
        let span = Span { address: accesses[0].address, len: LEN };
        // SAFETY: the weight has arrived, and stays until the next command.
        assert!(unsafe { span.as_ref() } == self.2[at].1 && span.address.is_multiple_of(ALIGNMENT));
        self.0.end_use(accesses).map(|()| span).unwrap()
    }
}

#[test]
fn memory_counts_from_its_first_use_until_it_is_freed() {
    let mut rig = Rig::new();
    assert_eq!(rig.0.meter.held(), 0);
    rig.fetch(0, Some(0));
    rig.fetch(1, None);
    assert_eq!([0, 1].map(|at| (rig.check(at), rig.0.meter.held()).1), [(SLOT * 3 / 2 + LEN) as u64; 2]);
    (0..2).for_each(|at| rig.evict(at));
    Transfers::resize(&mut rig, 0, 0, &[]);
    assert_eq!((rig.0.meter.held(), rig.0.meter.peak()), (0, (SLOT * 3 / 2 + LEN) as u64));
    assert_eq!((rig.0.counters().streamed_bytes, rig.0.counters().loaded_bytes), (LEN as u64, LEN as u64));
}

#[test]
fn a_slot_is_filled_in_parts_beside_a_weight_in_use_and_may_go_to_another_after_all() {
    for next in [1, 0] {
        let mut rig = Rig::new();
        rig.fetch(0, Some(0));
        for start in [SLOT + 200_000, SLOT] {
            let (id, slot) = (rig.2[1].0, SLOT / 2..SLOT * 3 / 2);
            Transfers::run(&mut rig, &Command::FetchPart { id, free: start..slot.end, slot }).unwrap();
            rig.0.partial.as_ref().unwrap().2.transfer.wait().unwrap();
            rig.check(0);
        }
        rig.evict(0);
        rig.fetch(next, Some(SLOT / 2));
        rig.check(next);
    }
}

#[test]
fn a_spill_makes_a_home_and_later_ones_write_only_their_bytes() {
    let mut rig = Rig::new();
    rig.fetch(0, Some(0));
    for bytes in [0..10, 5000..5100] {
        // SAFETY: nothing else uses the slot.
        unsafe { rig.check(0).as_mut()[bytes.clone()].fill(7) };
        rig.2[0].1[bytes.clone()].fill(7);
        let id = rig.2[0].0;
        Transfers::run(&mut rig, &Command::Spill { id, bytes: Some(bytes.into()) }).unwrap();
    }
    rig.evict(0);
    rig.fetch(0, Some(SLOT / 2));
    rig.check(0);
    assert_eq!(rig.0.counters().spilled_bytes, LEN as u64 + 100);
}

#[test]
fn a_slab_is_wasteful_once_a_member_leaves_and_is_freed_with_the_last() {
    let (mut slabs, mut keys) = (Slabs::default(), slotmap::SlotMap::with_key());
    let weights = [40, 40, 40].map(|slot| (keys.insert(()), Size { moved: slot, kept: slot, slot }));
    let ids: [RangeId; 3] = weights.map(|(id, _)| id);
    slabs.assign(&Arc::default(), &weights, 100);
    assert_eq!(
        ids.map(|id| slabs.place_of(id).map(|(slab, offset)| (slab.len(), offset))),
        [(80, 0), (80, 40), (40, 0)].map(Some)
    );
    assert_eq!((slabs.wasteful(|_| false, false), slabs.wasteful(|_| false, true)), (vec![], vec![ids[2]]));
    slabs.remove(ids[0]);
    assert_eq!((slabs.holes(), slabs.wasteful(|_| false, false)), (40, vec![ids[1]]));
    assert_eq!((slabs.remove(ids[1]).map(|slab| Arc::strong_count(&slab)), slabs.holes()), (Some(1), 0));
}
