//! Decides where each weight lives, from sizes, timings and a budget. Deterministic; touches no tensor, file or device.
#![forbid(unsafe_code)]

mod choices;
mod in_place;
mod packing;
mod refine;
mod search;
mod simulate;
#[cfg(test)]
mod tests;

pub use choices::{holds_out, with_ring_for_choices};
pub use in_place::{fastest, smallest_budget_in_place};
pub use refine::refine;
pub use search::smallest_budget;
pub use simulate::simulate;

use crate::residency::{Choice, Size};
use rustc_hash::FxHashMap;
use serde::Serialize;

/// Where a weight lives between its uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    /// On the device.
    Resident,
    /// One tier down, and fetched for each use.
    Streamed,
}

/// A weight's packed form.
#[derive(Debug, Clone, Copy)]
pub struct Packed {
    pub size: Size,
    /// Whether the tier below holds this form too, so that it can be streamed.
    pub streams: bool,
}

/// A weight.
#[derive(Debug, Clone, Default)]
pub struct Item {
    pub size: Size,
    pub packed: Option<Packed>,
    pub fixed: Option<Placement>,
    /// No operator needs all of it, so the ring need not have room for it.
    pub is_cold: bool,
    /// If the budget has no room for it, operators may use it where it lies in the tier below.
    pub may_stay_in_place: bool,
    /// Set if it is chosen at run time. Its copy cannot begin before the first of a run of steps with the same number.
    pub chosen_with: Option<usize>,
    /// Operators write it, so streaming it costs a copy back too.
    pub is_written: bool,
    /// What the plan in force says. A change costs a load, so a plan that keeps to it is preferred.
    pub current: Option<Choice>,
}

/// One use of a weight, and the seconds of compute until the next use of any.
#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub item: usize,
    pub compute: f64,
}

/// Steps that are run so many times in a row.
#[derive(Debug, Clone)]
pub struct Loop {
    pub steps: Vec<Step>,
    pub count: u32,
}

/// The way from the tier below to the device.
#[derive(Debug, Clone, Copy)]
pub struct Link {
    /// Bytes a second.
    pub rate: f64,
    /// Seconds that each copy occupies the link beyond its bytes.
    pub latency: f64,
    /// Tiny copies that are made together pay a second of latency for this many bytes; 0 if each pays in full.
    pub bundled_rate: f64,
    /// Seconds by which a copy may start late. The ring is made large enough to hide them.
    pub slack: f64,
    /// The smallest slot that can be filled in parts, as they come free, if any can.
    pub smallest_partial: Option<usize>,
}

/// What unpacking costs.
#[derive(Debug, Clone, Copy)]
pub struct Unpacking {
    /// Bytes of output a second.
    pub rate: f64,
    /// Seconds for each weight beyond its bytes.
    pub latency: f64,
}

/// Everything that the planner knows.
#[derive(Debug, Clone)]
pub struct Workload {
    pub items: Vec<Item>,
    /// One period of the order of use. It repeats.
    pub loops: Vec<Loop>,
    /// Items that one operator needs together.
    pub groups: Vec<Vec<usize>>,
    /// Every slot is a multiple of this many bytes, and so must the ring be.
    pub granule: u64,
    /// Bytes of the budget that the device's allocator takes for itself.
    pub overhead: u64,
    pub link: Link,
    pub unpacking: Unpacking,
    /// Seconds of compute lost for each second that the link is busy, where the two share memory or cores.
    pub interference: f64,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    pub choices: Vec<Choice>,
    /// The items for which the budget has no room.
    pub in_place: Vec<usize>,
    /// Bytes for streamed weights.
    pub ring: u64,
    /// Bytes into which packed weights are unpacked.
    pub scratch: u64,
    /// Residents, ring, scratch and overhead together.
    pub peak: u64,
    pub cost: Cost,
}

/// What one period takes, in the steady state.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cost {
    pub seconds: f64,
    pub streamed_bytes: u64,
}

impl Item {
    pub fn size(&self, packed: bool) -> Size {
        self.packed.filter(|_| packed).map_or(self.size, |form| form.size)
    }
}

impl Link {
    fn seconds(&self, bytes: u64) -> f64 {
        self.latency.min(bytes as f64 / self.bundled_rate) + bytes as f64 / self.rate
    }
}

impl Unpacking {
    fn seconds(&self, item: &Item) -> f64 {
        self.latency + item.size.moved as f64 / self.rate
    }
}

impl Workload {
    pub fn compute_seconds(&self) -> f64 {
        self.steps().map(|(step, count)| step.compute * count).sum()
    }

    /// Each step of each loop once, with how often a period runs it.
    pub fn steps(&self) -> impl Iterator<Item = (&Step, f64)> {
        self.loops.iter().flat_map(|it| it.steps.iter().map(|step| (step, f64::from(it.count))))
    }

    /// The most that one operator's weights come to.
    fn largest_operator(&self, bytes: impl Fn(usize) -> u64) -> u64 {
        let groups = self.groups.iter().map(|group| group.iter().map(|&item| bytes(item)).sum());
        (0..self.items.len()).map(&bytes).chain(groups).max().unwrap_or(0)
    }

    /// The ring that has room for all the weights that are chosen together at run time, if a budget can spare that, or else 0.
    /// Choices that have yet to be seen will stream, even if all that have been seen can be resident.
    fn ring_for_choices(&self, budget: u64) -> u64 {
        let mut choices = FxHashMap::<_, u64>::default();
        for item in self.items.iter().filter(|item| !item.is_cold) {
            item.chosen_with.into_iter().for_each(|choice| *choices.entry(choice).or_default() += item.size.slot);
        }
        choices.into_values().max().filter(|bytes| *bytes <= budget / 8).unwrap_or(0)
    }

    /// The budget at which everything that may be resident is.
    pub fn ample_budget(&self) -> u64 {
        let cost = |item: &Item| match item.fixed {
            Some(Placement::Streamed) => item.size.slot * u64::from(!item.is_cold),
            _ => item.size.kept,
        };
        self.items.iter().map(cost).sum::<u64>() + self.overhead
    }
}

/// The plan with the least memory that takes at most `1 + slowdown` times the compute; or, if `budget` allows none
/// that fast, the fastest. `None` if the budget is too small for any plan.
pub fn leanest(workload: &Workload, budget: u64, slowdown: f64) -> Option<Plan> {
    let allowed = workload.compute_seconds() * (1.0 + slowdown);
    let mut best = fastest(workload, budget)?;
    let (mut low, mut high) = (smallest_budget(workload), best.peak);
    while best.cost.seconds <= allowed && high.saturating_sub(low) > high / 256 {
        let middle = low + (high - low) / 2;
        match fastest(workload, middle) {
            Some(plan) if plan.cost.seconds <= allowed => (high, best) = (plan.peak, plan),
            _ => low = middle + 1,
        }
    }
    Some(best)
}
