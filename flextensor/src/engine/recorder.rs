//! Cuts the stream of uses into passes, and times some of them on the device's clock.

use crate::devices::Stamp;
use crate::profile::{Pass, Use};
use std::collections::VecDeque;
use std::time::Instant;

/// A pass also ends when one weight has been used this often, in case the weight that began it never comes again.
const MOST_REPEATS: u32 = 32;
/// Timed passes that the device may be behind by.
const MOST_UNRESOLVED: usize = 4;

/// The moments of one operator.
pub struct Times {
    pub asked: Stamp,
    /// When unpacking began, if anything was unpacked.
    pub arrived: Option<Stamp>,
    pub began: Stamp,
    pub ended: Option<Stamp>,
    pub unpacked_bytes: u64,
}

struct Visit {
    id: usize,
    /// Set on the last of an operator's weights.
    times: Option<Times>,
    transfer: Option<[Stamp; 2]>,
    fetched_bytes: u64,
}

/// A pass that has just ended.
pub struct Ended {
    /// Equal for passes with the same order.
    pub order: u64,
    pub seconds: f64,
}

pub struct Recorder {
    /// The weight whose next use begins a new pass, and its model.
    anchor: Option<(usize, Option<usize>)>,
    pub is_timing: bool,
    visits: Vec<Visit>,
    order: u64,
    /// For each weight, the pass in which it was last used and how often.
    repeats: Vec<(u64, u32)>,
    pub passes: u64,
    origin: Instant,
    began: Instant,
    unresolved: VecDeque<(f64, u64, Vec<Visit>)>,
}

impl Recorder {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            anchor: None,
            is_timing: false,
            visits: Vec::new(),
            order: 0,
            repeats: Vec::new(),
            passes: 0,
            origin: now,
            began: now,
            unresolved: VecDeque::new(),
        }
    }

    /// Forgets the pass under way and those that wait for the device, whose ids may come to mean other weights.
    pub fn restart(&mut self) {
        if self.anchor.take().is_some() {
            self.visits.clear();
            self.unresolved.clear();
            self.repeats.clear();
        }
    }

    /// Leaves the pass under way untimed.
    pub fn stop_timing(&mut self) {
        self.is_timing = false;
        self.visits.clear();
    }

    /// Notes a use, and returns the pass that it ends, if any. A loose tensor has no model.
    pub fn observe(&mut self, id: usize, model: Option<usize>) -> Option<Ended> {
        if id >= self.repeats.len() {
            self.repeats.resize(id + 1, (0, 0));
        }
        let earlier = if self.repeats[id].0 == self.passes { self.repeats[id].1 } else { 0 };
        // A repeat in another model than the anchor's means that a pipeline has moved on to its next stage.
        let begins = self.anchor.is_none_or(|(anchor, anchor_model)| {
            id == anchor || earlier >= if model.is_none() || model == anchor_model { MOST_REPEATS } else { 1 }
        });
        let ended = begins.then(|| self.begin(id, model)).flatten();
        self.repeats[id] = (self.passes, if begins { 1 } else { earlier + 1 });
        self.order = (self.order.rotate_left(5) ^ id as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ended
    }

    fn begin(&mut self, id: usize, model: Option<usize>) -> Option<Ended> {
        let began = std::mem::replace(&mut self.began, Instant::now());
        let order = std::mem::replace(&mut self.order, 1);
        self.anchor.replace((id, model))?;
        self.passes += 1;
        let visits = std::mem::take(&mut self.visits);
        if !visits.is_empty() && self.unresolved.len() < MOST_UNRESOLVED {
            self.unresolved.push_back(((began - self.origin).as_secs_f64(), order, visits));
        }
        Some(Ended { order, seconds: (self.began - began).as_secs_f64() })
    }

    /// Notes one of an operator's weights in a timed pass.
    pub fn visit(&mut self, id: usize, fetched_bytes: u64, transfer: Option<[Stamp; 2]>) {
        self.visits.push(Visit { id, times: None, transfer, fetched_bytes });
    }

    /// Notes the moments of the operator whose weights were just visited.
    pub fn set_times(&mut self, times: Times) {
        if let Some(visit) = self.visits.last_mut() {
            visit.times = Some(times);
        }
    }

    /// Notes the end of the last operator, if it is the one that used `id`.
    pub fn end(&mut self, id: usize, stamp: impl FnOnce() -> Stamp) {
        if let Some(times) =
            self.visits.last_mut().filter(|visit| visit.id == id).and_then(|visit| visit.times.as_mut())
        {
            times.ended = Some(stamp());
        }
    }

    /// The oldest timed pass that the device has finished.
    pub fn take_resolved(&mut self) -> Option<Pass> {
        let (start, order, visits) = self.unresolved.front()?;
        resolve(*start, *order, visits).inspect(|_| drop(self.unresolved.pop_front()))
    }

    /// The pass under way, as far as it has come.
    pub fn current(&self) -> Option<Pass> {
        resolve((self.began - self.origin).as_secs_f64(), self.order, &self.visits).filter(|pass| !pass.uses.is_empty())
    }
}

fn resolve(start: f64, order: u64, visits: &[Visit]) -> Option<Pass> {
    let mut pass = Pass { start, order, uses: Vec::with_capacity(visits.len()), unpacked_bytes: 0 };
    let Some(origin) = visits.iter().find_map(|visit| Some(&visit.times.as_ref()?.asked)) else { return Some(pass) };
    // Backwards, since compute lasts until the next operator asks. What follows the last one may be idle time.
    let mut next_asked = None;
    for visit in visits.iter().rev() {
        let mut used = Use { id: visit.id, fetched_bytes: visit.fetched_bytes, ..Use::default() };
        if let Some([began, ended]) = &visit.transfer {
            used.transfer = Some([began.seconds_since(origin)?, ended.seconds_since(origin)?].map(|at| at as f32));
        }
        if let Some(times) = &visit.times {
            let (asked, began) = (times.asked.seconds_since(origin)?, times.began.seconds_since(origin)?);
            let arrived = times.arrived.as_ref().map_or(Some(began), |arrived| arrived.seconds_since(origin))?;
            let ended = match next_asked.replace(asked) {
                Some(next) => next,
                None => times.ended.as_ref().unwrap_or(&times.began).seconds_since(origin)?,
            };
            used.asked = asked;
            pass.unpacked_bytes += times.unpacked_bytes;
            [used.wait, used.unpack, used.compute] =
                [arrived - asked, began - arrived, ended - began].map(|span| span.max(0.0));
        }
        pass.uses.push(used);
    }
    pass.uses.reverse();
    Some(pass)
}
