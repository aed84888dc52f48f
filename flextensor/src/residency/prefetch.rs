//! Fetches ahead along one caller's predicted order, as far as the ring has room.

use super::{BufferPool, Command, Place, RangeId, Urgency};
use std::collections::VecDeque;

/// How many uses ahead a window looks.
const PREFETCH_DISTANCE: usize = 512;
/// A partial fetch goes on when another such fraction of its slot has come free.
const PARTS: usize = 8;

/// One predicted use.
#[derive(Debug, Clone, Copy, Default)]
pub struct Expected {
    /// `None` if the use is too unsure to fetch anything for.
    pub id: Option<RangeId>,
    /// It has just been chosen at run time, as an expert is.
    pub is_chosen: bool,
    /// Some other range will be chosen at run time just before it.
    pub follows_choice: bool,
}

/// The predicted uses that have been fetched for. Their ranges are wanted until they leave it.
#[derive(Default)]
pub struct Window {
    /// With each one's bytes in the ring.
    ahead: VecDeque<(Expected, usize)>,
    /// The pool's count of changes when the next range found no room.
    blocked_at: Option<u64>,
    displacements: u64,
    /// The most room in the ring that one choice at run time has taken.
    choice_bytes: usize,
}

/// A range that does not fit into the ring beside the one before it would have to be read while nothing runs. So it is given
/// one end of the ring, and what is free there is filled early.
pub(super) struct Partial {
    pub id: RangeId,
    pub offset: usize,
    filled: usize,
}

impl Window {
    /// The first predicted use has come.
    pub fn advance(&mut self, pool: &mut BufferPool) {
        match self.ahead.pop_front() {
            Some((first, _)) => first.id.into_iter().for_each(|id| pool.unwant(id)),
            None => self.blocked_at = None,
        }
    }

    /// The prediction has changed. What was fetched stays until its room is needed.
    pub fn reset(&mut self, pool: &mut BufferPool) {
        self.ahead.drain(..).filter_map(|(expected, _)| expected.id).for_each(|id| pool.unwant(id));
        self.blocked_at = None;
    }

    /// Notes ranges that have been chosen together, so that later choices find room.
    pub fn note_choice(&mut self, pool: &BufferPool, ids: &[RangeId]) {
        let frames = ids.iter().filter_map(|&id| pool.frames.get(id));
        self.choice_bytes = self.choice_bytes.max(frames.map(|frame| frame.slot_bytes()).sum());
    }

    /// `upcoming` gives the use that will come after so many others, if any is predicted.
    pub fn fill(&mut self, pool: &mut BufferPool, upcoming: impl Fn(usize) -> Option<Expected>) {
        self.extend(pool, true, upcoming);
    }

    /// The same, but only over ranges that are there already, as those are that another caller has fetched.
    pub fn follow(&mut self, pool: &mut BufferPool, upcoming: impl Fn(usize) -> Option<Expected>) {
        self.extend(pool, false, upcoming);
    }

    #[inline]
    fn extend(&mut self, pool: &mut BufferPool, may_fetch: bool, upcoming: impl Fn(usize) -> Option<Expected>) {
        if std::mem::replace(&mut self.displacements, pool.displacements) != pool.displacements {
            self.reset(pool);
        }
        while self.blocked_at != Some(pool.changes)
            && self.ahead.len() < PREFETCH_DISTANCE
            && let Some(expected) = upcoming(self.ahead.len())
        {
            let frame = expected.id.and_then(|id| pool.frames.get(id));
            let entry = (expected, frame.map_or(0, |frame| frame.slot_bytes()));
            if let Some(id) = expected.id.filter(|_| frame.is_some_and(|frame| frame.place == Place::Absent)) {
                if !may_fetch || (self.choice_bytes > 0 && self.would_be_displaced(entry, pool.ring.len())) {
                    return;
                }
                if !pool.fetch(id, if expected.is_chosen { Urgency::Next } else { Urgency::Later }) {
                    pool.fetch_part(id);
                    self.blocked_at = Some(pool.changes);
                    return;
                }
            }
            expected.id.into_iter().for_each(|id| pool.want(id));
            self.ahead.push_back(entry);
        }
    }

    /// Whether a choice that comes before this use would push its range out of the ring again.
    fn would_be_displaced(&self, next: (Expected, usize), ring: usize) -> bool {
        let beyond = self.ahead.iter().chain([&next]).skip_while(|(expected, _)| !expected.follows_choice);
        let bytes: usize = beyond.map(|(_, bytes)| bytes).sum();
        bytes > 0 && bytes + self.choice_bytes > ring
    }
}

impl BufferPool {
    /// Fills as much as is free of the slot of a range that has just found no room, if it is such a one.
    fn fetch_part(&mut self, id: RangeId) {
        let (frame, known) = (&self.frames[id], self.partial.as_ref());
        let len = frame.slot_bytes();
        // Another caller's partial fetch is left alone, or the two would take turns to cancel each other's.
        if frame.choice.packed
            || frame.writer.is_some()
            || self.smallest_partial.is_none_or(|least| len < least)
            || known.is_some_and(|it| it.id != id)
        {
            return;
        }
        let known = known.map(|partial| (partial.offset, partial.filled));
        let Some((offset, mut filled)) = known.or_else(|| Some((self.ring.end_for(len)?, 0))) else { return };
        let slot = offset..offset + len;
        let needed = self.ring.within(slot.clone()).filter(|&(_, id)| !self.frames[id].is_idle());
        let free = match offset {
            0 => 0..needed.map(|(taken, _)| taken.start).fold(slot.end, usize::min),
            _ => needed.map(|(taken, _)| taken.end).fold(slot.start, usize::max)..slot.end,
        };
        if free.len() >= filled + len / PARTS
            && self.evict_all(self.ring.within(free.clone()).map(|(_, id)| id).collect())
        {
            filled = free.len();
            self.queue(Command::FetchPart { id, slot, free });
        }
        self.partial = Some(Partial { id, offset, filled });
    }
}
