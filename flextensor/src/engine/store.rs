//! The device's memory: resident weights, the ring and scratch. It follows the plan that it is given.

use super::head_start::HeadStart;
use super::ring::Ring;
use super::slabs::Part;
use super::weight::{Contents, Place, Spot, Weight, Weights};
use crate::devices::{Buffer, Device, Fence, Fetch};
use crate::error::Result;
use crate::planner::Plan;
use crate::report::Counters;
use crate::sources::{Span, Turn};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::sync::Arc;

/// A read may always begin while this many bytes are under way, which keeps a disk busy with small weights.
const LEAST_UNDER_WAY: usize = 1 << 20;

/// Where packed weights are unpacked, for one operator at a time.
#[derive(Default)]
pub struct Scratch {
    pub len: usize,
    buffer: Option<Box<dyn Buffer>>,
    /// The weights that it holds, with their addresses.
    pub contents: SmallVec<(usize, usize), 2>,
    /// After the last operator that read it.
    pub fence: Fence,
}

pub struct Store {
    pub device: Arc<dyn Device>,
    pub weights: Weights,
    pub ring: Ring,
    pub(super) head_start: Option<HeadStart>,
    /// The latest fetch took one over.
    had_head_start: bool,
    ring_buffer: Option<Box<dyn Buffer>>,
    pub scratch: Scratch,
    /// Places in slabs whose weights have not been fetched yet.
    pub(super) unfilled: FxHashMap<usize, Part>,
    /// What is held in slabs for weights that have left them.
    pub(super) slab_holes: u64,
    /// A transfer into a resident weight may be under way.
    pub(super) is_loading: bool,
    /// Bytes on the device now, and the most there have been.
    pub held: u64,
    pub peak_held: u64,
    pub counters: Counters,
    /// A streamed weight has turned out to be trained since the last review.
    pub streams_trained: bool,
}

impl Store {
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self {
            device,
            weights: Weights::default(),
            ring: Ring::default(),
            head_start: None,
            had_head_start: false,
            ring_buffer: None,
            scratch: Scratch::default(),
            unfilled: FxHashMap::default(),
            slab_holes: 0,
            is_loading: false,
            held: 0,
            peak_held: 0,
            counters: Counters::default(),
            streams_trained: false,
        }
    }

    pub(super) fn count_as_held(&mut self, bytes: u64) {
        self.held += bytes;
        self.peak_held = self.peak_held.max(self.held);
    }

    /// For the ring and the scratch.
    fn allocate(&mut self, len: usize) -> Result<Box<dyn Buffer>> {
        self.device.allocate(len).inspect(|buffer| self.count_as_held(buffer.span().len as u64))
    }

    fn free(&mut self, buffer: Option<Box<dyn Buffer>>) {
        self.held -= buffer.map_or(0, |buffer| buffer.span().len as u64);
    }

    /// What the models' weights would take if they were resident, and how much of that is the allocator's overhead.
    pub fn weight_bytes_with_overhead(&self) -> (u64, u64) {
        let labels = self.weights.iter().map(|(_, weight)| &weight.label);
        let kept = labels.filter(|label| !label.is_loose).map(|label| self.device.size(label.len).kept).sum();
        (kept + self.device.overhead(kept), self.device.overhead(kept))
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weight_bytes_with_overhead().0
    }

    /// The room that a weight takes in the ring, if it streams.
    pub fn slot_bytes(&self, id: usize) -> usize {
        let streamed = self.weights.get(id).filter(|weight| !weight.choice.resident);
        streamed.map_or(0, |weight| self.device.size(weight.cargo_len()).slot as usize)
    }

    pub fn insert(&mut self, weight: Weight, contents: Contents) -> usize {
        let id = self.weights.insert(weight);
        match contents {
            Contents::Stored(home) => self.weights[id].set_home(home),
            Contents::OnDevice(buffer) => self.adopt(id, buffer),
        }
        id
    }

    /// Brings in those of these resident weights that are absent, and waits for them.
    pub fn load(&mut self, ids: &[usize], progress: impl Fn(u64, u64)) -> Result<()> {
        let due: Vec<_> = ids.iter().copied().filter(|&id| self.weights[id].spot.is_none()).collect();
        let (mut done, total) = (0, due.iter().map(|&id| self.weights[id].label.len as u64).sum());
        due.iter().try_for_each(|&id| self.fetch(id, false).map(drop))?;
        for weight in due.iter().map(|&id| &self.weights[id]) {
            weight.spot.iter().filter_map(|spot| spot.transfer.as_ref()).try_for_each(|transfer| transfer.wait())?;
            done += weight.label.len as u64;
            progress(done, total);
        }
        Ok(())
    }

    /// Takes over bytes that are already on the device.
    pub fn adopt(&mut self, id: usize, buffer: Box<dyn Buffer>) {
        self.held += self.device.size(buffer.span().len).kept;
        let (address, place) = (buffer.span().address, Place::Own(self.device.adopt(buffer)));
        self.weights[id].spot =
            Some(Spot { place, address, packed: None, transfer: None, fence: None, is_fresh: false });
    }

    /// Starts to fetch a weight that has no spot. `false` if the ring has no room for it.
    ///
    /// An urgent fetch may evict what was fetched for later.
    pub fn fetch(&mut self, id: usize, urgent: bool) -> Result<bool> {
        let weight = &self.weights[id];
        let cargo = weight.cargo().expect("a weight that is not on the device has a home").clone();
        let alignment = weight.alignment();
        let (recurs, packed) = (!weight.choice.resident, weight.choice.packed.then(|| cargo.clone()));
        if let Some(pages) = (!recurs).then(|| self.device.shared_pages(&cargo)).flatten() {
            self.adopt(id, pages);
            self.peak_held = self.peak_held.max(self.held);
            return Ok(true);
        }
        // Chosen weights and the rest of a head start are awaited at once, so they get the link to themselves. Others may
        // share it, but a ring that is filled in one go gives operators nothing meanwhile.
        let turn = match (urgent, weight.label.on_demand || self.had_head_start) {
            (true, _) => Turn::First,
            (false, true) => Turn::Behind(LEAST_UNDER_WAY),
            (false, false) => Turn::Behind(LEAST_UNDER_WAY.max(self.ring.len / 4)),
        };
        let (place, into, begun) = if recurs {
            let Some(offset) = self.make_room(id, urgent)? else { return Ok(false) };
            (Place::Ring(offset), self.ring_span()?.part(offset, self.slot_bytes(id)), self.take_head_start(offset))
        } else {
            let buffer = self.allocate_resident(id)?;
            let into = buffer.span();
            self.is_loading = true;
            (Place::Own(buffer), into, None)
        };
        self.had_head_start = begun.is_some();
        // SAFETY: the memory is new or was just evicted, and `discard` abandons the transfer before it is used again.
        let started = unsafe { self.device.fetch(Fetch { cargo: &cargo, into, alignment, turn, recurs, begun }) };
        if let Place::Ring(offset) = place {
            self.ring.insert(offset, into.len, id);
        }
        let spot = Spot { place, address: 0, packed, transfer: None, fence: None, is_fresh: true };
        match started {
            Ok((address, transfer)) => self.weights[id].spot = Some(Spot { address, transfer: Some(transfer), ..spot }),
            Err(error) => {
                self.weights[id].spot = Some(spot);
                return self.discard(id).and(Err(error));
            }
        }
        *if recurs { &mut self.counters.streamed_bytes } else { &mut self.counters.loaded_bytes } += cargo.len as u64;
        *if urgent { &mut self.counters.demand_loads } else { &mut self.counters.prefetches } += 1;
        Ok(true)
    }

    /// Returns the offset of a slot that has been emptied.
    fn make_room(&mut self, id: usize, urgent: bool) -> Result<Option<usize>> {
        self.drop_head_start_unless_for(id);
        let (head_start, len) = (self.head_start.as_ref().map(|start| start.offset), self.slot_bytes(id));
        let weights = &self.weights;
        let evicting = |may_go: fn(&Weight) -> bool| self.ring.find(len, |id| may_go(&weights[id]));
        let may_go: fn(&Weight) -> bool = if urgent { |weight| weight.holds == 0 } else { Weight::is_idle };
        let begun =
            head_start.map(|offset| (offset, self.ring.within(offset..offset + len).map(|(_, id)| id).collect()));
        // A chosen weight goes ahead of those that were fetched for later, but they are still coming.
        let is_spent = |weight: &Weight| weight.is_idle() && weight.spot.as_ref().is_some_and(|spot| !spot.is_fresh);
        let found = (begun.filter(|(_, ids): &(_, SmallVec<_, 4>)| ids.iter().all(|&id| may_go(&weights[id]))))
            .or_else(|| weights[id].label.on_demand.then(|| evicting(is_spent))?)
            .or_else(|| evicting(Weight::is_idle))
            .or_else(|| urgent.then(|| evicting(may_go))?);
        let Some((offset, in_the_way)) = found else { return Ok(None) };
        in_the_way.into_iter().try_for_each(|id| self.evict(id))?;
        Ok(Some(offset))
    }

    pub(super) fn ring_span(&mut self) -> Result<Span> {
        let ring = match self.ring_buffer.take() {
            Some(ring) => ring,
            None => self.allocate(self.ring.len)?,
        };
        Ok(self.ring_buffer.insert(ring).span())
    }

    pub fn scratch(&mut self) -> Result<Span> {
        let scratch = match self.scratch.buffer.take() {
            Some(scratch) => scratch,
            None => self.allocate(self.scratch.len)?,
        };
        Ok(self.scratch.buffer.insert(scratch).span())
    }

    /// Takes a weight that no operator holds off the device. If its bytes cannot be kept, it stays.
    pub fn evict(&mut self, id: usize) -> Result<()> {
        self.write_back(id)?;
        self.discard(id)
    }

    /// Frees a weight's spot, whatever it holds.
    pub fn discard(&mut self, id: usize) -> Result<()> {
        self.scratch.contents.retain(|(unpacked, _)| *unpacked != id);
        let Some(spot) = self.weights[id].spot.take() else { return Ok(()) };
        spot.transfer.iter().for_each(|transfer| transfer.abandon());
        self.counters.unused_prefetches += u64::from(spot.is_fresh);
        match spot.place {
            Place::Own(buffer) => self.free_resident(buffer),
            Place::Ring(offset) => {
                let len = self.ring.remove(offset);
                // SAFETY: the slot's transfer has been abandoned, and no operator holds it.
                self.ring_buffer.iter().for_each(|ring| unsafe { self.device.poison(ring.span().part(offset, len)) });
            }
        }
        self.device.reuse_after(&spot.fence)
    }

    pub fn remove(&mut self, id: usize) -> Option<Weight> {
        // A device that cannot order its streams any more fails the next fetch too.
        let _ = self.discard(id);
        self.free_unfilled(Some(id));
        self.head_start = None;
        let weight = self.weights.remove(id);
        if self.weights.count() == 0 {
            self.resize(0, 0);
            self.device.trim();
        }
        weight
    }

    pub fn empty_ring(&mut self) -> Result<()> {
        self.ring.weights().into_iter().try_for_each(|id| self.evict(id))
    }

    /// Frees what does not fit `plan`; the rest follows as weights are fetched. No operator may hold anything.
    /// After an error the old plan stands. `progress` is told the bytes of each weight that was written back.
    pub fn follow(&mut self, plan: &Plan, mut progress: impl FnMut(u64, u64)) -> Result<()> {
        let keeps_ring = plan.ring as usize == self.ring.len;
        let leaves = |id: usize, weight: &Weight| {
            let choice = plan.choices[id];
            weight.spot.as_ref().is_some_and(|spot| {
                let stays =
                    if matches!(spot.place, Place::Own(_)) { choice.resident } else { !choice.resident && keeps_ring };
                !stays || spot.packed.is_some() != choice.packed
            })
        };
        let held = self.held;
        if self.weights.iter().any(|(id, weight)| weight.choice != plan.choices[id]) {
            self.free_unfilled(None);
        }
        let displaced = self.displaced_by(plan, leaves);
        let is_misplaced = |(id, weight): &(usize, &Weight)| leaves(*id, weight) || displaced.contains(id);
        let homeless = |weight: &Weight| if weight.raw.is_none() { weight.label.len as u64 } else { 0 };
        let misplaced: Vec<_> =
            self.weights.iter().filter(is_misplaced).map(|(id, weight)| (id, homeless(weight))).collect();
        let (mut done, total) = (0, misplaced.iter().map(|(_, bytes)| bytes).sum());
        for &(id, bytes) in misplaced.iter().filter(|(_, bytes)| *bytes > 0) {
            self.write_back(id)?;
            done += bytes;
            progress(done, total);
        }
        misplaced.into_iter().try_for_each(|(id, _)| self.discard(id))?;
        self.resize(plan.ring as usize, plan.scratch as usize);
        for (id, &choice) in plan.choices.iter().enumerate() {
            let Some(weight) = self.weights.get_mut(id) else { continue };
            weight.choice = choice;
            // A mirror of a form that no longer streams would only take host memory.
            for (cargo, packed) in [(&weight.raw, false), (&weight.packed, true)] {
                if let Some(cargo) = cargo.as_ref().filter(|_| choice.resident || choice.packed != packed) {
                    cargo.mirror.lock().take_if(|mirror| !mirror.is_shared());
                }
            }
        }
        if self.held < held {
            self.device.trim();
        }
        Ok(())
    }

    /// The ring must be empty if its length changes.
    fn resize(&mut self, ring: usize, scratch: usize) {
        self.head_start = None;
        if ring != self.ring.len {
            self.ring = Ring::new(ring);
            let buffer = self.ring_buffer.take();
            self.free(buffer);
        }
        if scratch != self.scratch.len {
            let old = std::mem::replace(&mut self.scratch, Scratch { len: scratch, ..Scratch::default() });
            self.free(old.buffer);
        }
    }
}

impl Drop for Store {
    /// No transfer may outlive its memory, even if a weight was never forgotten.
    fn drop(&mut self) {
        self.head_start = None;
        let spots = self.weights.iter().filter_map(|(_, weight)| weight.spot.as_ref());
        spots.filter_map(|spot| spot.transfer.as_ref()).for_each(|transfer| transfer.abandon());
    }
}
