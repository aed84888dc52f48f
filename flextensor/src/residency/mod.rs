//! The buffer pool: which byte ranges are in which device memory, and in what state.
//!
//! A range is *resident*, in memory of its own, or *streamed* through a ring buffer. An operator *pins* its ranges, so that
//! they cannot be evicted. A *dirty* range has bytes that its home lacks, and is *spilled* before it is evicted.
//!
//! This is a deterministic state machine. Each method is an event, and may queue [`Command`]s. Whoever drives it carries
//! those out in order, and reports each with [`BufferPool::finish`]. The runtime does so on a device, and the planner in a
//! simulation.
#![forbid(unsafe_code)]

mod prefetch;
mod region;
mod ring;
#[cfg(test)]
mod tests;

pub use prefetch::{Expected, Window};
pub use region::Region;

use prefetch::Partial;
use ring::{Ring, Victims};
use slotmap::SecondaryMap;
use smallvec::SmallVec;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

slotmap::new_key_type! {
    /// Bytes of a weight that move as one. An id is never given out twice.
    pub struct RangeId;
}

/// What a plan decides for one range.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Choice {
    pub resident: bool,
    pub packed: bool,
}

/// The bytes that one form of a range takes.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Size {
    /// On the link.
    pub moved: u64,
    /// In memory of its own.
    pub kept: u64,
    /// In the ring.
    pub slot: u64,
}

/// How soon a fetch is needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// An operator is waiting.
    Demand,
    /// An operator is about to wait, so it should have the link to itself.
    Next,
    Later,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Command {
    /// Copy a range to the device: into this slot of the ring, or else into memory of its own.
    Fetch { id: RangeId, slot: Option<Range<usize>>, is_packed: bool, urgency: Urgency },
    /// Fill only the `free` part of a slot. A later command for the same range and slot goes on from there; any other fetch
    /// into the ring cancels it.
    FetchPart { id: RangeId, slot: Range<usize>, free: Range<usize> },
    /// Bring a range's home up to date with these bytes, or with all.
    Spill { id: RangeId, bytes: Option<Region> },
    /// Free a range's memory. `is_unused` if no operator has read it since it was fetched.
    Evict { id: RangeId, is_unused: bool },
}

/// The outcome of an attempt to pin.
#[derive(Debug, PartialEq, Eq)]
pub enum Pinning {
    Pinned,
    /// Try again after the queued commands, or after another operator has unpinned.
    Blocked,
    /// The ring is too small for these ranges together.
    NoRoom,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Absent,
    Own,
    Ring(usize),
}

#[derive(Default)]
struct Frame {
    choice: Choice,
    size: Size,
    place: Place,
    pins: u32,
    /// How many predictions count on it. Only a demand load may evict it meanwhile.
    wanted: u32,
    /// Its commands that have not finished.
    queued: u32,
    is_dirty: bool,
    is_unused: bool,
    /// If it is an extract: the range of which it has some bytes, and whether it will change them.
    extract_of: Option<(RangeId, bool)>,
    /// An extract that is changing some of its bytes. Until that has been evicted, its home is not to be fetched from.
    writer: Option<RangeId>,
}

#[derive(Default)]
pub struct BufferPool {
    frames: SecondaryMap<RangeId, Frame>,
    ring: Ring,
    commands: SmallVec<Command, 4>,
    partial: Option<Partial>,
    /// The smallest slot that may be filled in parts, if any may.
    smallest_partial: Option<usize>,
    /// The latest fetch finished a partial one.
    was_partial: bool,
    /// What resident ranges take once they are all loaded.
    resident_bytes: u64,
    /// Ranges that became resident outside the plan, the oldest first. Some may have left since.
    unplanned: VecDeque<RangeId>,
    /// Pins and unfinished commands, over all frames.
    pins: u32,
    queued: u32,
    /// Bytes of the ring that a prefetch may not take.
    taken_bytes: usize,
    /// How often a range has been fetched or become evictable, and how often a wanted one was evicted. Windows watch both.
    changes: u64,
    displacements: u64,
}

impl Frame {
    /// Whether its memory could be had now, or after a spill.
    fn is_unpinned(&self) -> bool {
        self.pins + self.queued == 0
    }

    fn is_idle(&self) -> bool {
        self.is_unpinned() && self.wanted == 0
    }

    fn slot_bytes(&self) -> usize {
        if self.choice.resident { 0 } else { self.size.slot as usize }
    }

    fn taken_bytes(&self) -> usize {
        if matches!(self.place, Place::Ring(_)) && !self.is_idle() { self.size.slot as usize } else { 0 }
    }

    fn resident_bytes(&self) -> u64 {
        if self.choice.resident { self.size.kept } else { 0 }
    }
}

impl BufferPool {
    pub fn new(smallest_partial: Option<usize>) -> Self {
        Self { smallest_partial, ..Self::default() }
    }

    /// Adds a streamed range. One that `is_present` comes in memory of its own, and has no home yet.
    pub fn add(&mut self, id: RangeId, size: Size, is_present: bool) {
        let place = if is_present { Place::Own } else { Place::Absent };
        self.frames.insert(id, Frame { size, place, is_dirty: is_present, ..Frame::default() });
    }

    /// Adds some bytes of the range `of` as a range of their own, or puts them in the place of an absent one. Without a
    /// slot they take no memory.
    pub fn add_extract(&mut self, id: RangeId, of: RangeId, slot: Option<u64>, is_written: bool) {
        let choice = Choice { resident: slot.is_none(), packed: false };
        let size = Size { slot: slot.unwrap_or(0), ..Size::default() };
        self.frames.insert(id, Frame { choice, size, extract_of: Some((of, is_written)), ..Frame::default() });
    }

    pub fn remove(&mut self, id: RangeId) {
        self.discard(id);
        self.resident_bytes -= self.frames.remove(id).map_or(0, |frame| frame.resident_bytes());
        self.partial.take_if(|partial| partial.id == id);
    }

    /// `None` for a range that has been removed.
    pub fn choice(&self, id: RangeId) -> Option<Choice> {
        self.frames.get(id).map(|frame| frame.choice)
    }

    pub fn is_present(&self, id: RangeId) -> bool {
        self.frames.get(id).is_some_and(|frame| frame.place != Place::Absent)
    }

    /// Whether it is neither resident nor, for the moment, in the ring.
    pub fn is_away(&self, id: RangeId) -> bool {
        self.frames.get(id).is_some_and(|frame| frame.place == Place::Absent && !frame.choice.resident)
    }

    pub fn is_pinned(&self, id: RangeId) -> bool {
        self.frames.get(id).is_some_and(|frame| frame.pins > 0)
    }

    /// Whether an extract has bytes that the range's home may lack.
    pub fn has_writer(&self, id: RangeId) -> bool {
        self.frames.get(id).is_some_and(|frame| frame.writer.is_some())
    }

    /// Whether all of its commands have finished.
    pub fn is_settled(&self, id: RangeId) -> bool {
        self.frames.get(id).is_none_or(|frame| frame.queued == 0)
    }

    pub fn has_unfinished(&self) -> bool {
        self.queued > 0
    }

    pub fn ring_bytes(&self) -> usize {
        self.ring.len()
    }

    pub fn resident_bytes(&self) -> u64 {
        self.resident_bytes
    }

    pub fn take_commands(&mut self) -> SmallVec<Command, 4> {
        std::mem::take(&mut self.commands)
    }

    pub fn has_commands(&self) -> bool {
        !self.commands.is_empty()
    }

    /// Every change that can make a slot evictable, or keep it from being so, goes through here.
    #[inline(always)]
    fn update<T>(&mut self, id: RangeId, change: impl FnOnce(&mut Frame) -> T) -> Option<T> {
        let frame = self.frames.get_mut(id)?;
        if self.ring.len() == 0 {
            return Some(change(frame));
        }
        let (before, outcome, after) = (frame.taken_bytes(), change(frame), frame.taken_bytes());
        self.taken_bytes = self.taken_bytes + after - before;
        self.changes += u64::from(after < before);
        Some(outcome)
    }

    /// A command has been carried out. A range whose spill has failed stays dirty.
    pub fn finish(&mut self, command: &Command, has_succeeded: bool) {
        self.queued -= 1;
        self.update(command.id(), |frame| {
            frame.queued -= 1;
            frame.is_dirty = if matches!(command, Command::Spill { .. }) { !has_succeeded } else { frame.is_dirty };
        });
    }

    fn queue(&mut self, command: Command) {
        self.update(command.id(), |frame| frame.queued += 1);
        self.queued += 1;
        self.commands.push(command);
    }

    /// Pins all of these ranges or none, and fetches those that are absent.
    #[inline]
    pub fn pin(&mut self, ids: impl Iterator<Item = RangeId> + Clone) -> Pinning {
        let (is_alone, mut is_absent) = (self.pins + self.queued == 0, false);
        for id in ids.clone() {
            is_absent |= !self.pin_only(id);
        }
        if !is_absent {
            return Pinning::Pinned;
        }
        // A range comes twice if the operator reads it through two models.
        let fit = |ids: &mut dyn Iterator<Item = RangeId>| {
            ids.map(|id| self.frames[id].slot_bytes()).sum::<usize>() <= self.ring.len()
        };
        let fits = fit(&mut ids.clone()) || fit(&mut ids.clone().collect::<BTreeSet<_>>().into_iter());
        if fits && ids.clone().all(|id| self.fetch(id, Urgency::Demand)) {
            return Pinning::Pinned;
        }
        for id in ids {
            self.update(id, |frame| frame.pins -= 1);
            self.pins -= 1;
        }
        // With nothing else in the way, they are lying in each other's.
        if fits && is_alone && self.commands.is_empty() {
            self.evict_all(self.ring.within(0..self.ring.len()).map(|(_, id)| id).collect());
        }
        if fits { Pinning::Blocked } else { Pinning::NoRoom }
    }

    /// Pins one range, and fetches nothing. Says whether it is present.
    #[inline(always)]
    pub fn pin_only(&mut self, id: RangeId) -> bool {
        self.pins += 1;
        self.update(id, |frame| (frame.pins += 1, frame.place).1) != Some(Place::Absent)
    }

    /// An operator has let go of a range.
    #[inline]
    pub fn unpin(&mut self, id: RangeId) {
        self.update(id, |frame| (frame.pins, frame.is_unused) = (frame.pins - 1, false));
        self.pins -= 1;
    }

    /// The device has the only current copy of a pinned range.
    pub fn mark_dirty(&mut self, id: RangeId) {
        self.frames[id].is_dirty = true;
    }

    /// Passes some bytes of a range on to its home; or all of them, if it is dirty.
    pub fn spill(&mut self, id: RangeId, bytes: Option<Region>) {
        if self.frames.get(id).is_some_and(|frame| frame.is_dirty || bytes.is_some()) {
            self.queue(Command::Spill { id, bytes });
        }
    }

    /// Takes a range off the device, or spills it if that must come first. Says whether it is off.
    pub fn evict(&mut self, id: RangeId) -> bool {
        self.frames.get(id).is_none_or(|frame| frame.pins == 0) && self.evict_all([id].into_iter().collect())
    }

    /// Evicts all of these if none is dirty, and else spills those that are.
    fn evict_all(&mut self, victims: Victims) -> bool {
        let are_clean = !victims.iter().any(|&id| self.frames.get(id).is_some_and(|frame| frame.is_dirty));
        victims.into_iter().for_each(|id| if are_clean { self.discard(id) } else { self.spill(id, None) });
        are_clean
    }

    /// Frees a range's memory, whatever that holds.
    fn discard(&mut self, id: RangeId) {
        let Some(&Frame { place, wanted, is_unused, extract_of, .. }) = self.frames.get(id) else { return };
        match place {
            Place::Absent => return,
            Place::Own => {}
            Place::Ring(offset) => self.ring.remove(offset, id),
        }
        self.update(id, |frame| frame.place = Place::Absent);
        self.displacements += u64::from(wanted > 0);
        if let Some((whole, true)) = extract_of {
            (self.frames[whole].writer, self.changes) = (None, self.changes + 1);
        }
        self.queue(Command::Evict { id, is_unused });
    }

    /// Brings a range in, unless it is there. `false` if the ring has no room for it now, or its home is being written.
    pub fn fetch(&mut self, id: RangeId, mut urgency: Urgency) -> bool {
        let Some(frame) = self.frames.get(id).filter(|frame| frame.place == Place::Absent) else { return true };
        let (choice, len, extract_of) = (frame.choice, frame.slot_bytes(), frame.extract_of);
        let writer = extract_of.map_or(frame.writer, |(whole, _)| self.frames[whole].writer);
        if writer.is_some_and(|writer| urgency != Urgency::Demand || !self.evict(writer)) {
            return false;
        }
        let mut slot = None;
        if !choice.resident {
            let Some((offset, victims)) = self.find_slot(id, len, urgency) else { return false };
            if !self.evict_all(victims) {
                return false;
            }
            let is_partial = self.partial.take().is_some_and(|partial| partial.id == id);
            if std::mem::replace(&mut self.was_partial, is_partial) && urgency == Urgency::Later {
                urgency = Urgency::Next;
            }
            self.ring.insert(slot.insert(offset..offset + len).clone(), id);
        }
        let place = slot.as_ref().map_or(Place::Own, |slot| Place::Ring(slot.start));
        self.update(id, |frame| (frame.place, frame.is_unused) = (place, true));
        self.changes += 1;
        if let Some((whole, true)) = extract_of {
            (self.frames[whole].writer, self.partial) = (Some(id), None);
        }
        self.queue(Command::Fetch { id, slot, is_packed: choice.packed, urgency });
        true
    }

    /// Prefers the slot that a partial fetch has begun on, and then the victims that will be missed least.
    fn find_slot(&self, id: RangeId, len: usize, urgency: Urgency) -> Option<(usize, Victims)> {
        if urgency != Urgency::Demand && self.taken_bytes + len > self.ring.len() {
            return None;
        }
        let is_spent = |frame: &Frame| frame.is_idle() && !frame.is_unused;
        let tiers: &[fn(&Frame) -> bool] = match urgency {
            Urgency::Later => &[Frame::is_idle],
            Urgency::Next => &[is_spent, Frame::is_idle],
            Urgency::Demand => &[is_spent, Frame::is_idle, Frame::is_unpinned],
        };
        let begun = self.partial.as_ref().filter(|partial| partial.id == id).map(|partial| partial.offset);
        let begun = begun.map(|at| (at, self.ring.within(at..at + len).map(|(_, id)| id).collect::<Victims>()));
        (begun.filter(|(_, victims)| victims.iter().all(|&id| tiers[tiers.len() - 1](&self.frames[id]))))
            .or_else(|| tiers.iter().find_map(|may_go| self.ring.find(len, |id| may_go(&self.frames[id]))))
    }

    /// Keeps a range from being evicted for a prefetch, until as many calls of `unwant`.
    pub fn want(&mut self, id: RangeId) {
        self.update(id, |frame| frame.wanted += 1);
    }

    pub fn unwant(&mut self, id: RangeId) {
        self.update(id, |frame| frame.wanted -= 1);
    }

    /// Whether a range must be evicted before it can have `choice`, with a ring of `ring` bytes.
    pub fn is_misplaced(&self, id: RangeId, choice: Choice, ring: usize) -> bool {
        let frame = &self.frames[id];
        match frame.place {
            Place::Absent => false,
            Place::Own => !choice.resident || choice.packed != frame.choice.packed,
            Place::Ring(_) => choice != frame.choice || ring != self.ring.len(),
        }
    }

    /// Gives a range that is not misplaced another choice. `size` is that of the chosen form.
    pub fn assign(&mut self, id: RangeId, choice: Choice, size: Size) {
        let frame = &mut self.frames[id];
        self.resident_bytes -= frame.resident_bytes();
        (frame.choice, frame.size) = (choice, size);
        self.resident_bytes += frame.resident_bytes();
        self.displacements += 1;
        self.partial = None;
    }

    /// A ring whose size changes must be empty.
    pub fn resize_ring(&mut self, len: usize) {
        if len != self.ring.len() {
            (self.ring, self.partial) = (Ring::new(len), None);
        }
    }

    /// Makes a range resident without a plan. Such ranges give way to later ones, the oldest first.
    pub fn admit(&mut self, id: RangeId) {
        let frame = &mut self.frames[id];
        frame.choice.resident = true;
        self.resident_bytes += frame.size.kept;
        if self.unplanned.len() > 2 * self.frames.len() {
            self.unplanned.retain(|&id| self.frames.get(id).is_some_and(|frame| frame.choice.resident));
        }
        self.unplanned.push_back(id);
    }

    /// The oldest admitted ranges that would have to stream for `bytes` more to be resident within `limit`. `None` if there
    /// are not enough.
    pub fn make_room(&mut self, bytes: u64, limit: u64, may_stream: impl Fn(RangeId) -> bool) -> Option<Vec<RangeId>> {
        let resident = |id: RangeId| self.frames.get(id).filter(|frame| frame.choice.resident);
        while self.unplanned.pop_front_if(|id| resident(*id).is_none()).is_some() {}
        let (mut excess, mut victims) = ((self.resident_bytes + bytes).saturating_sub(limit), Vec::new());
        let mut oldest = self.unplanned.iter().filter_map(|&id| Some((id, resident(id)?.size)));
        while excess > 0 {
            let (id, size) = oldest.find(|(id, size)| size.slot <= self.ring.len() as u64 && may_stream(*id))?;
            excess = excess.saturating_sub(size.kept);
            victims.push(id);
        }
        Some(victims)
    }
}

impl Command {
    pub fn id(&self) -> RangeId {
        let (Self::Fetch { id, .. } | Self::FetchPart { id, .. } | Self::Spill { id, .. } | Self::Evict { id, .. }) =
            self;
        *id
    }
}
