//! Cuts one caller's uses into passes, and times some of them on the device's clock.

use crate::devices::Stamp;
use crate::engine::catalog::ModelId;
use crate::engine::transfers::Preparation;
use crate::profile::{Order, Pass, Use};
use crate::residency::RangeId;
use slotmap::{Key, SecondaryMap};
use smallvec::SmallVec;
use std::time::Instant;

/// A pass also ends when one weight has been used this often, in case the weight that began it never comes again.
const MOST_REPEATS: u32 = 32;

/// The moments of one operator.
#[derive(Clone)]
struct Times {
    asked: Stamp,
    /// When unpacking began, and its bytes. Most operators unpack nothing.
    unpacking: Option<Box<(Stamp, u64)>>,
    began: Stamp,
}

#[derive(Clone)]
struct Visit {
    id: RangeId,
    /// Set on the last of an operator's weights.
    times: Option<Times>,
    transfer: Option<[Stamp; 2]>,
    fetched_bytes: u64,
}

/// A timed pass, which the device may not have finished.
#[derive(Clone)]
pub struct Trace {
    began: Instant,
    order: Order,
    visits: Vec<Visit>,
    /// When its latest operator ended.
    ended: Option<Stamp>,
}

/// A pass that has just ended.
pub struct Ended {
    pub order: Order,
    pub seconds: f64,
    pub trace: Option<Trace>,
    /// It loaded weights for a new plan, so its time says nothing.
    pub is_disturbed: bool,
    /// It led from one loop into another, so it says nothing of the passes to come.
    pub is_transition: bool,
}

#[derive(Default)]
pub struct Recorder {
    /// The weight whose next use begins a new pass, and its model.
    anchor: Option<(RangeId, Option<ModelId>)>,
    trace: Trace,
    is_timing: bool,
    is_disturbed: bool,
    /// The models of the pass under way, and the hash of those of the last.
    models: SmallVec<ModelId, 2>,
    last_models: u64,
    /// For each weight, the pass in which it was last used and how often.
    repeats: SecondaryMap<RangeId, (u32, u32)>,
    pass: u32,
}

impl Recorder {
    pub fn is_timing(&self) -> bool {
        self.is_timing
    }

    /// Whether the pass that has just begun is timed.
    pub fn set_timing(&mut self, is_timing: bool) {
        self.is_timing = is_timing;
    }

    pub fn anchor(&self) -> Option<RangeId> {
        self.anchor.map(|(id, _)| id)
    }

    /// When the pass under way began.
    pub fn began(&self) -> Instant {
        self.trace.began
    }

    /// Whether this pass or the one before has used a weight.
    pub fn has_used_lately(&self, id: RangeId) -> bool {
        self.repeats.get(id).is_some_and(|(pass, _)| self.pass.wrapping_sub(*pass) <= 1)
    }

    /// The next use begins a pass, and the one under way is forgotten.
    pub fn restart(&mut self) {
        (self.anchor, self.is_timing, self.trace.visits) = (None, false, Vec::new());
    }

    pub fn disturb(&mut self) {
        (self.is_disturbed, self.is_timing, self.trace.visits) = (true, false, Vec::new());
    }

    /// Notes a use. If that begins a pass, `boundary` is set to the one that has ended, if any.
    #[inline]
    pub fn observe(&mut self, id: RangeId, model: Option<ModelId>, boundary: &mut Option<Option<Ended>>) {
        if self.would_begin_pass(id, model) {
            *boundary = Some(self.begin(id, model));
        }
        self.count(id, model);
    }

    /// Whether a use of this weight would begin a pass.
    #[inline]
    pub fn would_begin_pass(&self, id: RangeId, model: Option<ModelId>) -> bool {
        // A repeat in another model than the anchor's means that a pipeline has moved on to its next stage.
        self.anchor.is_none_or(|(anchor, anchor_model)| {
            id == anchor || self.uses_of(id) >= if model.is_none() || model == anchor_model { MOST_REPEATS } else { 1 }
        })
    }

    #[inline]
    fn uses_of(&self, id: RangeId) -> u32 {
        self.repeats.get(id).filter(|(pass, _)| *pass == self.pass).map_or(0, |(_, uses)| *uses)
    }

    /// Notes a use within the pass under way.
    #[inline(always)]
    pub fn count(&mut self, id: RangeId, model: Option<ModelId>) {
        let repeats = (self.pass, self.uses_of(id) + 1);
        match self.repeats.get_mut(id) {
            Some(known) => *known = repeats,
            None => drop(self.repeats.insert(id, repeats)),
        }
        let order = &mut self.trace.order;
        order.uses = (order.uses.rotate_left(5) ^ id.data().as_ffi()).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        if let Some(model) = model.filter(|model| !self.models.contains(model)) {
            self.models.push(model);
            order.models =
                order.models.wrapping_add(model.data().as_ffi().wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32));
        }
    }

    fn begin(&mut self, id: RangeId, model: Option<ModelId>) -> Option<Ended> {
        let (trace, is_disturbed) = (std::mem::take(&mut self.trace), std::mem::take(&mut self.is_disturbed));
        let has_other_stages =
            std::mem::replace(&mut self.last_models, trace.order.models) != trace.order.models && self.models.len() > 1;
        (self.pass, self.models) = (self.pass.wrapping_add(1), SmallVec::new());
        let (anchor, _) = self.anchor.replace((id, model))?;
        let (order, seconds) = (trace.order, (self.trace.began - trace.began).as_secs_f64());
        let trace = Some(trace).filter(|trace| !trace.visits.is_empty());
        Some(Ended { order, seconds, trace, is_disturbed, is_transition: anchor != id || has_other_stages })
    }

    /// Notes the weights and the moments of an operator that is about to run in a timed pass.
    pub fn record(&mut self, ids: &[RangeId], prepared: Preparation, asked: Stamp, began: Stamp) {
        self.trace.visits.extend(ids.iter().map(|&id| {
            let first_use = prepared.transfers.iter().find(|(fetched, _, bytes)| *fetched == id && *bytes > 0);
            let (transfer, fetched_bytes) =
                first_use.map_or((None, 0), |(_, transfer, bytes)| (transfer.times(), *bytes));
            Visit { id, times: None, transfer, fetched_bytes }
        }));
        let Preparation { unpacking_began, unpacked_bytes, .. } = prepared;
        let times =
            Some(Times { asked, unpacking: unpacking_began.map(|began| Box::new((began, unpacked_bytes))), began });
        self.trace.visits.last_mut().zip(times).into_iter().for_each(|(visit, times)| visit.times = Some(times));
        self.trace.ended = None;
    }

    /// The operator that was last recorded has ended, unless that is known already.
    pub fn end_operator(&mut self, stamp: impl FnOnce() -> Stamp) {
        self.trace.ended.get_or_insert_with(stamp);
    }

    /// The pass under way, as far as it has come.
    pub fn current(&self) -> Option<Trace> {
        (!self.trace.visits.is_empty()).then(|| self.trace.clone())
    }
}

impl Default for Trace {
    fn default() -> Self {
        Self { began: Instant::now(), order: Order::default(), visits: Vec::new(), ended: None }
    }
}

impl Trace {
    /// `None` until the device has finished it. Its start counts from `epoch`.
    pub fn resolve(&self, epoch: Instant) -> Option<Pass> {
        let (start, uses) = ((self.began - epoch).as_secs_f64(), Vec::with_capacity(self.visits.len()));
        let mut pass = Pass { start, order: self.order, uses, unpacked_bytes: 0 };
        let origin = self.visits.iter().find_map(|visit| Some(&visit.times.as_ref()?.asked))?;
        // Backwards, since compute lasts until the next operator asks. What follows the last one may be idle time.
        let mut next_asked = self.ended.as_ref().map_or(Some(None), |ended| ended.seconds_since(origin).map(Some))?;
        for visit in self.visits.iter().rev() {
            let mut used = Use { id: visit.id, fetched_bytes: visit.fetched_bytes, ..Use::default() };
            if let Some([began, ended]) = &visit.transfer {
                used.transfer = Some([began.seconds_since(origin)?, ended.seconds_since(origin)?].map(|at| at as f32));
            }
            if let Some(times) = &visit.times {
                let (asked, began) = (times.asked.seconds_since(origin)?, times.began.seconds_since(origin)?);
                let arrived = times.unpacking.as_ref().map_or(Some(began), |it| it.0.seconds_since(origin))?;
                let ended = next_asked.replace(asked).unwrap_or(began);
                pass.unpacked_bytes += times.unpacking.as_ref().map_or(0, |it| it.1);
                [used.asked, used.wait, used.unpack, used.compute] =
                    [asked, arrived - asked, began - arrived, ended - began].map(|span| span.max(0.0));
            }
            pass.uses.push(used);
        }
        pass.uses.reverse();
        Some(pass)
    }
}
