//! The budget in force: a fixed one, or one that follows what is free on the device.

use crate::devices::Capacity;
use crate::planner::{self, Workload};

/// An automatic budget leaves a tenth of the device, within these bounds, to memory that nobody has asked for yet.
const MARGIN: (u64, u64) = (128 << 20, 4 << 30);

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Limit {
    #[default]
    Auto,
    Bytes(u64),
    /// A share of all the weights that the engine has.
    Share(f64),
}

#[derive(Clone, Copy, Default)]
pub struct Budget {
    limit: Limit,
    bytes: u64,
    /// The most memory that the process has been seen to use on the device besides weights.
    working_bytes: u64,
    /// The device's peak when the runtime was made, which says nothing about this model.
    peak_before: u64,
    /// `working_bytes` before the latest allocation that failed.
    before_giving_way: u64,
}

impl Budget {
    pub fn new(limit: Limit, capacity: Capacity) -> Self {
        Self { peak_before: capacity.peak, ..Self::default() }.with(limit, capacity, 0, 0)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn working_bytes(&self) -> u64 {
        self.working_bytes
    }

    pub fn limit(&self) -> Limit {
        self.limit
    }

    /// The budget that `limit` comes to, with so many bytes held and so many of weights.
    pub fn with(mut self, limit: Limit, capacity: Capacity, held: u64, weights: u64) -> Self {
        self.limit = limit;
        self.bytes = match self.limit {
            Limit::Auto => self.available(capacity, held),
            Limit::Bytes(bytes) => bytes,
            Limit::Share(share) => (weights as f64 * share) as u64,
        };
        self
    }

    /// An automatic budget is never too small.
    pub fn stretch_to(&mut self, workload: &Workload) {
        if self.limit == Limit::Auto {
            self.bytes = self.bytes.max(planner::smallest_budget(workload));
        }
    }

    pub fn measure(&mut self, capacity: Capacity, held: u64, peak_held: u64) {
        let peak = if capacity.peak > self.peak_before { capacity.peak.saturating_sub(peak_held) } else { 0 };
        self.working_bytes = self.working_bytes.max(peak).max(capacity.used.saturating_sub(held));
    }

    /// Weights that were loaded in memory have counted as working memory until now.
    pub fn forget_working_memory(&mut self, capacity: Capacity) {
        (self.working_bytes, self.peak_before) = (0, capacity.peak);
    }

    /// What is held has been reset, so the device's peak so far can no longer be set against it.
    pub fn forget_peak(&mut self, capacity: Capacity) {
        self.peak_before = capacity.peak;
    }

    /// An allocation has failed, so working memory needs more than all that is free. It gets a quarter of what is held.
    pub fn give_way(&mut self, capacity: Capacity, held: u64, is_first_attempt: bool) {
        if is_first_attempt {
            self.before_giving_way = self.working_bytes;
        }
        let in_use = capacity.used.saturating_sub(held);
        self.working_bytes = self.working_bytes.max(in_use + capacity.free + held / 4);
        self.bytes = self.available(capacity, held).min(self.bytes - self.bytes / 4);
    }

    /// No budget would have let the allocation succeed, so it says nothing of later passes.
    pub fn undo_giving_way(&mut self) {
        self.working_bytes = self.before_giving_way;
    }

    fn margin(capacity: Capacity) -> u64 {
        (capacity.total / 10).clamp(MARGIN.0, MARGIN.1)
    }

    fn available(&self, capacity: Capacity, held: u64) -> u64 {
        let may_return = self.working_bytes.saturating_sub(capacity.used.saturating_sub(held));
        (capacity.free + held).saturating_sub(Self::margin(capacity) + may_return)
    }

    /// Follows what is free. Says whether that has changed by enough to plan again, for a plan that takes `planned`.
    pub fn follow(&mut self, capacity: Capacity, held: u64, planned: u64) -> bool {
        let (available, step) = (self.available(capacity, held), Self::margin(capacity) / 4);
        let has_changed = available + step < planned || available > self.bytes + 4 * step;
        if has_changed || (planned..self.bytes).contains(&available) {
            self.bytes = available;
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn device(ours: u64, others: u64) -> Capacity {
        Capacity { total: 20 * GIB, free: 20 * GIB - ours - others, used: ours, reserved: ours, peak: ours }
    }

    #[test]
    fn an_automatic_budget_gives_way_to_working_memory_and_other_processes() {
        let mut budget = Budget::new(Limit::Auto, device(0, 4 * GIB));
        assert_eq!(budget.bytes, 14 * GIB);
        // Activations of 1.5 GiB came and went. Room is kept for their return.
        let after = Capacity { peak: 31 * GIB / 2, ..device(14 * GIB, 4 * GIB) };
        budget.measure(after, 14 * GIB, 14 * GIB);
        assert!(budget.follow(after, 14 * GIB, 14 * GIB));
        assert_eq!(budget.bytes, 25 * GIB / 2);
        assert!(!budget.follow(device(12 * GIB, 4 * GIB), 12 * GIB, 12 * GIB));
        assert!(budget.follow(device(12 * GIB, 0), 12 * GIB, 12 * GIB));
        assert_eq!(budget.bytes, 33 * GIB / 2);
    }
}
