//! Allocates small resident weights together, on a device whose allocator would waste memory on each.
//!
//! A slab is freed only as a whole. So when the plan changes, the weights that share one with a leaving weight leave too,
//! and come back in new slabs without holes.

use super::store::Store;
use super::weight::{Place, Weight};
use crate::devices::Buffer;
use crate::error::Result;
use crate::planner::{Plan, Size};
use crate::sources::Span;
use crate::sync::Mutex;
use rustc_hash::FxHashSet;
use std::any::Any;
use std::sync::Arc;

struct Slab {
    #[expect(dead_code, reason = "owns the memory")]
    buffer: Mutex<Box<dyn Buffer>>,
    members: usize,
    /// What its members count for in the budget.
    cost: u64,
    is_full: bool,
}

/// One weight's place in a slab.
pub struct Part {
    slab: Arc<Slab>,
    span: Span,
    cost: u64,
}

impl Buffer for Part {
    fn span(&self) -> Span {
        self.span
    }
}

fn part_in(buffer: &dyn Buffer) -> Option<&Part> {
    (buffer as &dyn Any).downcast_ref()
}

fn slab_of(weight: &Weight) -> Option<&Arc<Slab>> {
    match &weight.spot.as_ref()?.place {
        Place::Own(buffer) => part_in(&**buffer).map(|part| &part.slab),
        Place::Ring(_) => None,
    }
}

impl Store {
    /// Tensors outside any model come and go one by one, so they would leave holes.
    fn belongs_in_slab(&self, weight: &Weight) -> bool {
        self.device.traits().slabs.is_some_and(|slabs| weight.cargo_len() < slabs.below) && !weight.label.is_loose
    }

    /// Memory for a resident weight, counted as held.
    pub(super) fn allocate_resident(&mut self, id: usize) -> Result<Box<dyn Buffer>> {
        let len = self.weights[id].cargo_len();
        let Some(slabs) = self.device.traits().slabs.filter(|_| self.belongs_in_slab(&self.weights[id])) else {
            return self.device.allocate_resident(len).inspect(|_| self.count_as_held(self.device.size(len).kept));
        };
        if !self.unfilled.contains_key(&id) {
            let is_due = |(other, weight): &(usize, &Weight)| {
                let is_absent = weight.spot.is_none() && !self.unfilled.contains_key(other);
                weight.choice.resident && is_absent && self.belongs_in_slab(weight)
            };
            let others = self.weights.iter().filter(is_due).map(|(other, _)| other).filter(|other| *other != id);
            let (mut members, mut end, mut cost, mut is_full) = (Vec::new(), 0, 0, false);
            for member in [id].into_iter().chain(others) {
                let size = self.device.size(self.weights[member].cargo_len());
                is_full = end + size.slot as usize > slabs.most;
                if is_full {
                    break;
                }
                members.push((member, end, size));
                (end, cost) = (end + size.slot as usize, cost + size.kept);
            }
            let buffer = self.device.allocate(end)?;
            let whole = buffer.span();
            let slab = Arc::new(Slab { buffer: Mutex::new(buffer), members: members.len(), cost, is_full });
            let part = |(member, start, size): (_, _, Size)| {
                (member, Part { slab: slab.clone(), span: whole.part(start, size.slot as usize), cost: size.kept })
            };
            self.unfilled.extend(members.into_iter().map(part));
            self.count_as_held(cost);
        }
        Ok(Box::new(self.unfilled.remove(&id).expect("it has just been given a place")))
    }

    pub(super) fn free_resident(&mut self, buffer: Box<dyn Buffer>) {
        let Some(Part { slab, cost, .. }) = part_in(&*buffer) else {
            return self.held -= self.device.size(buffer.span().len).kept;
        };
        self.slab_holes += cost;
        if Arc::strong_count(slab) == 1 {
            (self.held, self.slab_holes) = (self.held - slab.cost, self.slab_holes - slab.cost);
        }
    }

    /// Gives up the places of weights that have not been fetched yet: one's, or all.
    pub(super) fn free_unfilled(&mut self, only: Option<usize>) {
        let ids: Vec<_> = only.map_or_else(|| self.unfilled.keys().copied().collect(), |id| vec![id]);
        for id in ids {
            self.unfilled.remove(&id).into_iter().for_each(|part| self.free_resident(Box::new(part)));
        }
    }

    /// The resident weights that must leave besides those that `plan` moves, so that no slab wastes memory.
    pub(super) fn displaced_by(&self, plan: &Plan, leaves: impl Fn(usize, &Weight) -> bool) -> FxHashSet<usize> {
        let small = || self.weights.iter().filter(|(_, weight)| self.belongs_in_slab(weight));
        let has_newcomers = small().any(|(id, weight)| plan.choices[id].resident && !weight.choice.resident);
        let is_wasteful = |(id, weight): &(usize, &Weight), slab: &Arc<Slab>| {
            leaves(*id, weight) || Arc::strong_count(slab) < slab.members || (has_newcomers && !slab.is_full)
        };
        let slabs = self.weights.iter().filter_map(|found| slab_of(found.1).filter(|slab| is_wasteful(&found, slab)));
        let broken: FxHashSet<_> = slabs.map(Arc::as_ptr).collect();
        let must_go = |weight: &Weight| match slab_of(weight) {
            Some(slab) => broken.contains(&Arc::as_ptr(slab)),
            // One that came in libtorch's own memory lies among the holes that streamed weights have left.
            None => plan.ring > 0 && weight.spot.as_ref().is_some_and(|spot| matches!(spot.place, Place::Own(_))),
        };
        small().filter(|(_, weight)| must_go(weight)).map(|(id, _)| id).collect()
    }
}
