//! Plans for budgets that have no room for the largest weights. Operators use those where they lie in the tier below.

use super::{Item, Placement, Plan, Workload, packing, smallest_budget};

/// The room in the ring for parts of such a weight: at least, and at most.
const PART_BYTES: (u64, u64) = (256 << 10, 16 << 20);

/// The fastest plan within `budget`. `None` if the budget is too small for any.
pub fn fastest(workload: &Workload, budget: u64) -> Option<Plan> {
    packing::fastest(workload, budget).or_else(|| {
        // As much again is set aside for the pages that a kernel has just touched, if the budget can spare it.
        let generous = (budget / 8).clamp(PART_BYTES.0, PART_BYTES.1).next_multiple_of(workload.granule);
        plan(workload, budget, generous, generous).or_else(|| plan(workload, budget, PART_BYTES.0, 0))
    })
}

/// The least budget for which `fastest` has a plan.
pub fn smallest_budget_in_place(workload: &Workload) -> u64 {
    smallest_budget(&leave_in_place(workload, 0, PART_BYTES.0, 0).0).min(smallest_budget(workload))
}

/// Leaves as few of the largest weights in place as it can.
fn plan(workload: &Workload, budget: u64, part: u64, spare: u64) -> Option<Plan> {
    let mut slots: Vec<_> = workload.items.iter().filter(|item| may_stay(item)).map(|item| item.size.slot).collect();
    slots.sort_unstable_by(|a, b| b.cmp(a));
    slots.dedup();
    let leaving = |least: &u64| leave_in_place(workload, *least, part, spare);
    let (rest, in_place) =
        leaving(slots.get(slots.partition_point(|least| smallest_budget(&leaving(least).0) > budget))?);
    packing::fastest(&rest, budget).map(|plan| Plan { in_place, ..plan })
}

fn may_stay(item: &Item) -> bool {
    item.may_stay_in_place && !item.is_cold && item.fixed != Some(Placement::Resident)
}

/// The workload that is left once the items with slots of at least so many bytes stay in place, and those items.
fn leave_in_place(workload: &Workload, least: u64, part: u64, spare: u64) -> (Workload, Vec<usize>) {
    let (mut rest, mut in_place) = (Workload { overhead: workload.overhead + spare, ..workload.clone() }, Vec::new());
    let stays = |item: &Item| may_stay(item) && item.size.slot >= least;
    // Those that one operator uses share the room, since their parts can stay in place as well.
    let staying = |group: &Vec<usize>| group.iter().filter(|&&at| stays(&workload.items[at])).count();
    let sharers = workload.groups.iter().map(staying).max().unwrap_or(0).max(1) as u64;
    let part = (part / sharers / workload.granule).max(1) * workload.granule;
    for (at, item) in rest.items.iter_mut().enumerate().filter(|(_, item)| stays(item)) {
        (item.fixed, item.packed, item.size.slot) = (Some(Placement::Streamed), None, item.size.slot.min(part));
        in_place.push(at);
    }
    (rest, in_place)
}
