//! Callers that run the same weights share one stream, as the scans of a table do in a database.
//!
//! Each caller's window covers what the others have fetched, so a range stays until all have passed it. One that misses a
//! range which another is running through does not fetch it, but queues until the stream brings it. So a newcomer waits at
//! most one pass, and the fastest waits for the slowest. A caller that stays away drops out.

use super::{Caller, Callers};
use crate::engine::catalog::Catalog;
use crate::residency::{BufferPool, RangeId};
use std::time::{Duration, Instant};

/// How long a convoy may always wait for a caller whose thread is running: within a pass, and between two.
const LEAST_PATIENCE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_millis(25));
/// A thread may block for this long within a pass, as for a lock, before it is looked at.
const BRIEF: Duration = Duration::from_millis(5);
/// How often a queued caller looks at the others: while they are within passes, and while one may have finished.
const INTERVALS: (Duration, Duration) = (Duration::from_millis(3), Duration::from_micros(200));

#[derive(Default, Clone, Copy, PartialEq)]
pub(super) enum Status {
    /// Nothing is kept for it.
    #[default]
    Resting,
    /// Between two operators.
    Idle,
    /// In the engine, or in an operator.
    Busy,
    /// Waiting for others to fetch its ranges.
    Queued,
}

#[derive(Default)]
pub(super) struct Member {
    pub status: Status,
    /// The ranges that it has queued for. They are wanted until it has pinned them.
    awaited: Vec<RangeId>,
    /// When its latest operator ended, if there were other callers then.
    left: Option<Instant>,
    /// How long its latest whole pass took.
    pass: Duration,
    /// It took long to begin its latest pass, so nobody waits for it to begin the next.
    is_slow_to_return: bool,
}

/// A caller that has been idle since its operator with this number.
pub struct Suspect {
    at: usize,
    last_seen: u64,
    pub thread: i32,
}

impl Caller {
    fn is_running(&self) -> bool {
        matches!(self.member.status, Status::Idle | Status::Busy) && !self.thread.has_ended()
    }

    /// Whether a convoy should wait for it, if it is between passes.
    pub(super) fn is_expected_back(&self) -> bool {
        !self.member.is_slow_to_return
    }

    pub(super) fn stop_awaiting(&mut self, pool: &mut BufferPool) {
        while let Some(id) = self.member.awaited.pop() {
            pool.unwant(id);
        }
    }
}

impl Callers {
    pub fn are_several(&self) -> bool {
        self.all.len() > 1
    }

    /// Whether nothing is fetched for this caller, or by it for others.
    #[inline]
    pub fn is_at_rest(&self, at: usize, pool: &BufferPool) -> bool {
        self.all[at].is_at_rest(pool)
    }

    #[inline]
    pub fn arrive(&mut self, at: usize) {
        let caller = &mut self.all[at];
        caller.member.status = Status::Busy;
        if let Some(left) = caller.member.left.take()
            && caller.is_between_passes()
        {
            let member = &mut caller.member;
            member.pass = left.saturating_duration_since(caller.recorder.began());
            member.is_slow_to_return = left.elapsed() > member.pass / 4 + Duration::from_millis(1);
        }
    }

    /// Says whether queued callers should look at it now.
    #[inline]
    pub fn depart(&mut self, at: usize, pool: &mut BufferPool) -> bool {
        let (has_company, caller) = (self.are_several() && pool.ring_bytes() > 0, &mut self.all[at]);
        if caller.depths == [0, 0] {
            (caller.member.status, caller.member.left) = (Status::Idle, has_company.then(Instant::now));
            caller.stop_awaiting(pool);
        }
        has_company && caller.is_between_passes()
    }

    /// Fetches ahead for one caller, and keeps what it fetches for the others. Says whether a queued one may go on.
    #[inline]
    pub fn prefetch(&mut self, at: usize, catalog: &Catalog, pool: &mut BufferPool) -> bool {
        self.all[at].prefetch(catalog, pool, true);
        let mut has_admitted = false;
        for (_, other) in self.all.iter_mut().enumerate().filter(|(other, _)| *other != at) {
            if other.member.status == Status::Queued && !other.member.awaited.iter().any(|&id| pool.is_away(id)) {
                (other.member.status, has_admitted) = (Status::Busy, true);
            }
            if other.is_running() {
                other.prefetch(catalog, pool, false);
            }
        }
        has_admitted
    }

    /// The other callers that will come to all of these ranges.
    fn leaders(&self, at: usize, ids: &[RangeId]) -> impl Iterator<Item = &Caller> {
        let others = self.all.iter().enumerate().filter(move |(other, _)| *other != at).map(|(_, other)| other);
        others.filter(|other| other.is_running() && ids.iter().all(|&id| other.recorder.has_used_lately(id)))
    }

    /// Queues a caller for ranges that are away, if others will fetch them. Says whether it did.
    pub fn queue(&mut self, at: usize, away: Vec<RangeId>, pool: &mut BufferPool) -> bool {
        if self.leaders(at, &away).next().is_none() {
            return false;
        }
        let caller = &mut self.all[at];
        caller.window.reset(pool);
        caller.stop_awaiting(pool);
        away.iter().for_each(|&id| pool.want(id));
        (caller.member.status, caller.member.awaited) = (Status::Queued, away);
        true
    }

    /// When a queued caller should look at the others again. `None` takes it out of the queue.
    pub fn next_look(&mut self, at: usize) -> Option<Duration> {
        let member = &self.all[at].member;
        let interval = |leader: &Caller| if leader.is_between_passes() { INTERVALS.1 } else { INTERVALS.0 };
        let next = self.leaders(at, &member.awaited).map(interval).min().filter(|_| member.status == Status::Queued);
        self.all[at].member.status = if next.is_some() { Status::Queued } else { Status::Busy };
        next
    }

    /// Drops the callers that have been idle for too long. Returns those that should be dropped if their threads are blocked.
    pub fn drop_overdue(&mut self, pool: &mut BufferPool) -> Vec<Suspect> {
        let mut suspects = Vec::new();
        for (at, caller) in self.all.iter_mut().enumerate().filter(|(_, it)| it.member.status == Status::Idle) {
            let (idle, pass) = (caller.member.left.get_or_insert_with(Instant::now).elapsed(), caller.member.pass);
            let patience = match caller.is_between_passes() {
                false => (pass / 2).max(LEAST_PATIENCE.0),
                true => (pass / 4).max(LEAST_PATIENCE.1) * u32::from(caller.is_expected_back()),
            };
            if idle >= patience || caller.thread.has_ended() {
                caller.rest(pool);
            } else if idle >= BRIEF || caller.is_between_passes() {
                suspects.push(Suspect { at, last_seen: caller.last_seen, thread: caller.thread.id() });
            }
        }
        suspects
    }

    pub fn drop_blocked(&mut self, Suspect { at, last_seen, .. }: Suspect, pool: &mut BufferPool) {
        if self.all[at].member.status == Status::Idle && self.all[at].last_seen == last_seen {
            self.all[at].rest(pool);
        }
    }
}
