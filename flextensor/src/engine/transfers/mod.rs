//! Carries out the buffer pool's commands on a device, and gives operators the addresses of what has arrived. It decides
//! nothing, and lets go of the engine's lock for all that may be slow.

mod extracts;
mod memory;
mod operands;
mod pointers;
mod slabs;
#[cfg(test)]
mod tests;

pub use memory::Meter;
pub use operands::{Preparation, Readiness};

use super::catalog::{ALIGNMENT, Catalog};
use crate::devices::{self, Begun, Buffer, Device, Fetch, Mark, Queue, Transfer, Wanted};
use crate::error::{Error, Result};
use crate::report::Counters;
use crate::residency::{Command, RangeId, Size, Urgency};
use crate::sources::{Form, Span, Turn};
use memory::Allocation;
use operands::Scratch;
use pointers::Direct;
use slabs::Slabs;
use slotmap::SecondaryMap;
use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

/// A read may always begin while this many bytes are under way, which keeps a disk busy with small weights.
const LEAST_UNDER_WAY: usize = 1 << 20;

/// The engine's lock, held.
pub trait Locked {
    fn parts(&mut self) -> (&mut Transfers, &mut Catalog);
    fn unlocked<T>(&mut self, work: impl FnOnce(&dyn Device) -> T) -> T;
}

/// A range's bytes on the device.
struct Copy {
    place: Place,
    address: usize,
    is_packed: bool,
    /// Set until the bytes are known to have arrived, or if the fetch could not begin.
    transfer: Option<Result<Arc<dyn Transfer>, Box<crate::Error>>>,
    /// No operator has waited for the transfer yet.
    is_fresh: bool,
}

enum Place {
    Own(Arc<Allocation>),
    /// A slot's offsets, and a mark after the last operator that used it.
    Ring(Range<usize>, Option<Mark>),
    /// The weight's home, with what keeps that within the device's reach.
    Home(#[expect(dead_code, reason = "held only to be dropped")] Option<Box<dyn Any + Send>>),
}

pub struct Transfers {
    device: Arc<dyn Device>,
    copies: SecondaryMap<RangeId, Copy>,
    direct: SecondaryMap<RangeId, Direct>,
    meter: Arc<Meter>,
    ring: Arc<Allocation>,
    scratch: Scratch,
    slabs: Slabs,
    /// A fetch that has filled part of a slot, with that slot's offset.
    partial: Option<(Arc<Form>, usize, Begun)>,
    /// A transfer into a resident weight may be under way.
    is_loading: bool,
    counters: Counters,
}

impl Transfers {
    pub fn new(device: Arc<dyn Device>, meter: Arc<Meter>) -> Self {
        let (ring, scratch) = (Allocation::new(&meter, 0, 0, false), Scratch::new(&meter, 0));
        let (copies, direct, slabs, counters) = Default::default();
        Self { device, copies, direct, meter, ring, scratch, slabs, partial: None, is_loading: false, counters }
    }

    /// The counts of bytes and fetches.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub fn count_lookup(&mut self) {
        self.counters.row_lookups += 1;
    }

    pub fn slabs(&self) -> &Slabs {
        &self.slabs
    }

    /// Gives resident ranges that are about to be loaded their places in slabs.
    pub fn assign_slabs(&mut self, ranges: &[(RangeId, Size)], most: usize) {
        self.slabs.assign(&self.meter, ranges, most);
    }

    /// Takes over bytes that are on the device already. They count against the budget once `keep` is called.
    pub fn adopt(&mut self, id: RangeId, buffer: Box<dyn Buffer>) {
        let Span { address, len } = buffer.span();
        let memory = Allocation::new(&self.meter, len, (self.device.traits().size)(len).kept, true);
        memory.swap(Some(self.device.allocate(Wanted::Adopted(buffer)).expect("adopting allocates nothing")));
        let place = Place::Own(memory);
        self.copies.insert(id, Copy { place, address, is_packed: false, transfer: None, is_fresh: false });
    }

    pub fn keep(&self, id: RangeId) {
        if let Some(Copy { place: Place::Own(memory), transfer: None, .. }) = self.copies.get(id) {
            // It is allocated, so this only counts it.
            let _ = memory.span(&*self.device);
        }
    }

    /// The transfer that a range may still be waiting for.
    pub fn transfer(&self, id: RangeId) -> Option<Result<Arc<dyn Transfer>>> {
        Some(self.copies.get(id)?.transfer.clone()?.map_err(|error| *error))
    }

    /// Commands must be run one at a time, in their order. A fetch that fails says so to the operator that waits for it.
    pub fn run(lock: &mut impl Locked, command: &Command) -> Result<()> {
        let extract = lock.parts().1.extract(command.id()).copied();
        match *command {
            Command::Fetch { id, ref slot, .. } if let Some(extract) = extract => {
                extracts::fetch(lock, id, extract, slot.clone())
            }
            Command::Spill { id, .. } if let Some(extract) = extract => {
                return extracts::spill(lock, id, extract).inspect_err(|_| lock.parts().0.withdraw_pointer(extract.of));
            }
            Command::Fetch { id, ref slot, is_packed, urgency } => fetch(lock, id, slot.clone(), is_packed, urgency),
            Command::FetchPart { id, ref slot, ref free } => fetch_part(lock, id, slot, free),
            Command::Spill { id, bytes } => return Self::spill(lock, id, bytes),
            Command::Evict { id, is_unused } => return evict(lock, id, is_unused),
        }
        Ok(())
    }

    /// Frees the ring or the scratch if its size changes, and the places in slabs of these absent ranges.
    pub fn resize(lock: &mut impl Locked, ring: usize, scratch: usize, leaving: &[RangeId]) {
        drop(take_ring(lock, None));
        let (this, _) = lock.parts();
        let mut freed: Vec<_> = leaving.iter().filter_map(|&id| this.slabs.remove(id)).collect();
        if ring != this.ring.len() {
            freed.push(std::mem::replace(&mut this.ring, Allocation::new(&this.meter, ring, ring as u64, false)));
        }
        let scratch = (scratch != this.scratch_bytes())
            .then(|| std::mem::replace(&mut this.scratch, Scratch::new(&this.meter, scratch)));
        lock.unlocked(|_| drop((freed, scratch)));
    }

    /// Forgets an absent range. Returns what may be slow to drop.
    pub fn remove(&mut self, id: RangeId) -> impl Sized + use<> {
        (self.direct.remove(id), self.slabs.remove(id))
    }
}

/// Every fetch into the ring gets its memory here. The partial fetch comes with it if that is of the `resumed` form and
/// offset. Any other is abandoned, since its bytes may lie in the new slot.
fn take_ring(lock: &mut impl Locked, resumed: Option<(&Arc<Form>, usize)>) -> (Arc<Allocation>, Option<Begun>) {
    let (this, _) = lock.parts();
    let is_resumed = |form, at| resumed.is_some_and(|(wanted, offset)| Arc::ptr_eq(wanted, form) && offset == at);
    let ring = this.ring.clone();
    match this.partial.take() {
        Some((ref form, at, begun)) if is_resumed(form, at) => (ring, Some(begun)),
        Some((.., other)) => (ring, lock.unlocked(|_| (other.transfer.abandon(), None).1)),
        None => (ring, None),
    }
}

fn fetch(lock: &mut impl Locked, id: RangeId, slot: Option<Range<usize>>, is_packed: bool, urgency: Urgency) {
    let (this, catalog) = lock.parts();
    let form = catalog[id].form(is_packed).expect("a range that is not on the device has a home").clone();
    let (traits, recurs) = (this.device.traits(), slot.is_some());
    if let Some(pages) = (!recurs && traits.is_host).then(|| form.shared_pages()).flatten() {
        this.adopt(id, Box::new(pages));
        return this.keep(id);
    }
    let alignment = if is_packed { ALIGNMENT } else { catalog[id].label.alignment() };
    // A ring that is filled in one go gives operators nothing meanwhile.
    let turn = match urgency {
        Urgency::Demand => Turn::First,
        Urgency::Next => Turn::Behind(LEAST_UNDER_WAY),
        Urgency::Later => Turn::Behind(LEAST_UNDER_WAY.max(this.ring.len() / 4)),
    };
    let size = (this.device.traits().size)(form.len);
    let ((memory, begun), offset, len) = match (&slot, this.slabs.place_of(id)) {
        (Some(slot), _) => (take_ring(lock, Some((&form, slot.start))), slot.start, slot.len()),
        (None, Some((slab, offset))) => ((slab, None), offset, form.len),
        (None, None) => ((Allocation::new(&this.meter, form.len, size.kept, true), None), 0, form.len),
    };
    let started = lock.unlocked(|device| {
        let into = memory.span(device)?.part(offset, len);
        // SAFETY: the memory is new or has been evicted, and `evict` abandons the transfer before it is used again.
        unsafe { device.fetch(Fetch { form: &form, into, free: None, alignment, turn, recurs, begun }) }
    });
    let (this, _) = lock.parts();
    let (address, transfer) =
        started.map_or_else(|error| (0, Err(error.into())), |it| (it.part.address, Ok(it.transfer)));
    let counters = &mut this.counters;
    *if recurs { &mut counters.streamed_bytes } else { &mut counters.loaded_bytes } += form.len as u64;
    *if urgency == Urgency::Demand { &mut counters.demand_loads } else { &mut counters.prefetches } += 1;
    this.is_loading |= !recurs;
    let place = slot.map_or(Place::Own(memory), |slot| Place::Ring(slot, None));
    this.copies.insert(id, Copy { place, address, is_packed, transfer: Some(transfer), is_fresh: true });
}

fn fetch_part(lock: &mut impl Locked, id: RangeId, slot: &Range<usize>, free: &Range<usize>) {
    let Some(form) = lock.parts().1[id].raw.clone() else { return };
    let (ring, begun) = take_ring(lock, Some((&form, slot.start)));
    let started = lock.unlocked(|device| {
        let ring = ring.span(device)?;
        let [into, free] = [slot, free].map(|bytes| ring.part(bytes.start, bytes.len()));
        let (free, turn) = (Some(free), Turn::Behind(0));
        // SAFETY: nothing lies in the free part, and the next fetch into the ring takes this one over or abandons it.
        unsafe { device.fetch(Fetch { form: &form, into, free, alignment: ALIGNMENT, turn, recurs: true, begun }) }
    });
    lock.parts().0.partial = started.ok().map(|begun| (form, slot.start, begun));
}

fn evict(lock: &mut impl Locked, id: RangeId, is_unused: bool) -> Result<()> {
    let (this, _) = lock.parts();
    this.scratch.forget(id);
    this.counters.unused_prefetches += u64::from(is_unused);
    let Some(Copy { place, transfer, address, .. }) = this.copies.remove(id) else { return Ok(()) };
    let ring = devices::poisons_evicted_memory().then(|| this.ring.clone()).filter(|_| address != 0);
    if let (Place::Ring(_, None), None) = (&place, &ring)
        && transfer.iter().flatten().all(|transfer| transfer.has_arrived())
    {
        return Ok(());
    }
    lock.unlocked(|device| {
        transfer.iter().flatten().for_each(|transfer| transfer.abandon());
        let Place::Ring(slot, last_use) = ({ place }) else { return Ok(()) };
        if let Some(ring) = ring.filter(|_| device.traits().is_host) {
            // SAFETY: the slot is host memory, its transfer has been abandoned, and no operator has it pinned.
            unsafe { ring.span(device)?.part(slot.start, slot.len()).as_mut() }.fill(0xff);
        }
        last_use.map_or(Ok::<_, Error>(()), |mark| device.wait(Queue::Fetches, &mark))
    })
}

impl Drop for Transfers {
    /// No transfer may outlive its memory, even if a weight was never forgotten.
    fn drop(&mut self) {
        let transfers = self.copies.values().filter_map(|copy| copy.transfer.as_ref()?.as_ref().ok());
        transfers.chain(self.partial.iter().map(|(.., begun)| &begun.transfer)).for_each(|transfer| transfer.abandon());
    }
}
