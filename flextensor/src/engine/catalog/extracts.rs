//! An extract is the part of a weight that one operator needs, such as the used rows of a cache. It is fetched for that
//! operator, and written back and evicted when that ends.

use super::pieces::ALIGNMENT;
use super::{Catalog, Label, Role};
use crate::residency::{RangeId, Region};
use crate::sources::PAGE;
use crate::torch::Access;
use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extract {
    pub of: RangeId,
    pub needed: Region,
    pub written: Option<Region>,
    /// The operator uses the bytes in the weight's home, so they need no slot.
    pub is_in_place: bool,
    pub is_lookup: bool,
    pub takes_any_alignment: bool,
    /// Of the whole weight.
    pub whole_len: usize,
}

impl Extract {
    pub fn new(of: RangeId, whole_len: usize, access: &Access, is_in_place: bool) -> Self {
        let &Access { needed, written, is_lookup, takes_any_alignment, .. } = access;
        Self { of, needed, written, is_in_place, is_lookup, takes_any_alignment, whole_len }
    }

    /// The bytes that are fetched. Writes go back in whole pages.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        self.needed.rounded_runs(if self.written.is_some() { PAGE } else { ALIGNMENT }, self.whole_len)
    }

    /// The bytes of the weight that its memory stands for.
    pub fn bytes(&self) -> Range<usize> {
        let hull = Self { needed: self.needed.hull().into(), ..*self }.runs().next();
        hull.filter(|_| !self.is_in_place).unwrap_or(0..self.whole_len)
    }
}

impl Catalog {
    /// An id for an extract: that of an earlier one which `is_free`, or else a new one. It is taken until `return_extract`.
    pub fn take_extract(&mut self, extract: Extract, is_free: impl Fn(RangeId) -> bool) -> RangeId {
        let extracts = &mut self.weights[extract.of].relatives_mut().extracts;
        let free =
            extracts.iter_mut().find(|(id, is_taken)| !is_taken && is_free(*id)).map(|free| (free.1 = true, free.0).1);
        let id = free.unwrap_or_else(|| {
            let id =
                self.add(Label { name: self.weights[extract.of].label.name.clone(), ..Label::default() }, None, None);
            self.weights[extract.of].relatives_mut().extracts.push((id, true));
            id
        });
        (self.weights[id].role, self.weights[id].label.len) = (Role::Extract(Box::new(extract)), extract.bytes().len());
        id
    }

    pub fn return_extract(&mut self, id: RangeId) {
        let Some(&Extract { of, .. }) = self.extract(id) else { return };
        let extracts = &mut self.weights[of].relatives_mut().extracts;
        extracts.iter_mut().filter(|(other, _)| *other == id).for_each(|(_, is_taken)| *is_taken = false);
    }

    /// `None` for any other range.
    pub fn extract(&self, id: RangeId) -> Option<&Extract> {
        if let Role::Extract(extract) = &self.weights.get(id)?.role { Some(extract) } else { None }
    }
}
