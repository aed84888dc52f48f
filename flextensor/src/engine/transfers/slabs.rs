//! Allocates small resident weights together, on a device whose allocator would waste memory on each.
//!
//! A slab is freed only as a whole. So when the plan changes, the weights that share one with a leaving weight leave too,
//! and come back in new slabs without holes.

use super::memory::{Allocation, Meter};
use crate::residency::{RangeId, Size};
use rustc_hash::FxHashMap;
use slotmap::SparseSecondaryMap;
use std::sync::Arc;

struct Member {
    slab: Arc<Allocation>,
    offset: usize,
    cost: u64,
    /// The slab had no room for the next weight.
    is_slab_full: bool,
}

#[derive(Default)]
pub struct Slabs {
    members: SparseSecondaryMap<RangeId, Member>,
    /// What each slab's members that are left would take alone, by the slab's address.
    used: FxHashMap<usize, u64>,
    /// What slabs hold for members that have left.
    holes: u64,
}

impl Slabs {
    pub fn holes(&self) -> u64 {
        self.holes
    }

    pub fn place_of(&self, id: RangeId) -> Option<(Arc<Allocation>, usize)> {
        self.members.get(id).map(|member| (member.slab.clone(), member.offset))
    }

    /// Lays weights out in new slabs of at most `most` bytes, which none exceeds alone.
    pub fn assign(&mut self, meter: &Arc<Meter>, mut weights: &[(RangeId, Size)], most: usize) {
        while !weights.is_empty() {
            let mut len = 0;
            let fits = |(_, size): &&(_, Size)| (len + size.slot <= most as u64).then(|| len += size.slot).is_some();
            let members;
            (members, weights) = weights.split_at(weights.iter().take_while(fits).count());
            let cost = members.iter().map(|(_, size)| size.kept).sum();
            let (slab, mut offset) = (Allocation::new(meter, len as usize, cost, false), 0);
            self.used.insert(Arc::as_ptr(&slab).addr(), cost);
            for &(id, size) in members {
                let is_slab_full = !weights.is_empty();
                self.members.insert(id, Member { slab: slab.clone(), offset, cost: size.kept, is_slab_full });
                offset += size.slot as usize;
            }
        }
    }

    /// Returns the slab, which may be slow to drop.
    pub fn remove(&mut self, id: RangeId) -> Option<Arc<Allocation>> {
        let Member { slab, cost, .. } = self.members.remove(id)?;
        let key = Arc::as_ptr(&slab).addr();
        self.holes += cost;
        self.used.entry(key).and_modify(|used| *used -= cost);
        if self.used[&key] == 0 {
            self.used.remove(&key);
            self.holes -= slab.cost();
        }
        Some(slab)
    }

    /// The members of slabs that have holes, that a member `leaves`, or that could take some of the weights to come.
    pub fn wasteful(&self, leaves: impl Fn(RangeId) -> bool, more_will_come: bool) -> Vec<RangeId> {
        let key = |member: &Member| Arc::as_ptr(&member.slab).addr();
        let is_wasteful = |&(id, member): &(RangeId, &Member)| {
            leaves(id) || self.used[&key(member)] < member.slab.cost() || (more_will_come && !member.is_slab_full)
        };
        let broken: rustc_hash::FxHashSet<_> = self.members.iter().filter(is_wasteful).map(|(_, it)| key(it)).collect();
        self.members.iter().filter(|(_, member)| broken.contains(&key(member))).map(|(id, _)| id).collect()
    }
}
