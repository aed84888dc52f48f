//! Improves a plan by local search. The search for a plan spreads streamed weights evenly over the compute, which leaves
//! the link idle in a model whose large weights and heavy compute lie in different places.

use super::search::Judge;
use super::{Plan, Workload, simulate};
use crate::residency::Choice;
use xxhash_rust::xxh3::xxh3_64;

/// Steps that may be simulated in all, which takes some tens of milliseconds.
const EFFORT: usize = 200_000;
/// Trials for each weight after which a search that gains nothing ends.
const PATIENCE: usize = 4;
/// A plan this near to its compute has nothing to gain.
const GOOD_ENOUGH: f64 = 1.01;

/// Moves a few weights at a time between resident memory and the ring, and keeps each change that does no harm. It
/// returns what it has as soon as it `must_stop`.
pub fn refine(workload: &Workload, mut best: Plan, budget: u64, must_stop: &dyn Fn() -> bool) -> Plan {
    let mut free: Vec<_> = workload.steps().map(|(step, _)| step.item).collect();
    let trials = EFFORT / free.len().max(1);
    free.retain(|&item| workload.items[item].fixed.is_none() && !workload.items[item].is_written);
    let (judge, compute) = (Judge::new(workload, budget), workload.compute_seconds());
    let (mut score, mut last_gain) = (judge.score(&best), 0);
    // With fewer trials than weights it would hardly find anything.
    for trial in (0..trials).filter(|_| trials >= free.len()) {
        if best.cost.seconds <= GOOD_ENOUGH * compute || trial >= last_gain + PATIENCE * free.len() || must_stop() {
            break;
        }
        let mut choices = best.choices.clone();
        for flip in 0..=trial % 3 {
            let item = free[xxh3_64(&(3 * trial + flip).to_le_bytes()) as usize % free.len()];
            let Choice { resident, packed } = choices[item];
            let can_pack = !resident || workload.items[item].packed.is_some_and(|form| form.streams);
            choices[item] = Choice { resident: !resident, packed: packed && can_pack };
        }
        let Some(plan) = with_largest_ring(workload, choices, best.scratch, budget) else { continue };
        if judge.score(&plan) <= score {
            last_gain = if judge.score(&plan) < 0.999 * score { trial } else { last_gain };
            (score, best) = (judge.score(&plan), plan);
        }
    }
    best
}

/// `None` if what the resident weights leave of the budget is too little for some operator.
fn with_largest_ring(workload: &Workload, choices: Vec<Choice>, scratch: u64, budget: u64) -> Option<Plan> {
    let size = |item: usize| workload.items[item].size(choices[item].packed);
    let slot = |item: usize| if choices[item].resident || workload.items[item].is_cold { 0 } else { size(item).slot };
    let kept = (0..choices.len()).filter(|&item| choices[item].resident).map(|item| size(item).kept).sum::<u64>();
    let others = kept + scratch + workload.overhead;
    let ring =
        budget.checked_sub(others)?.min((0..choices.len()).map(slot).sum()) / workload.granule * workload.granule;
    (ring >= workload.largest_operator(slot)).then(|| {
        let cost = simulate(workload, &choices, ring);
        Plan { choices, in_place: Vec::new(), ring, scratch, peak: others + ring, cost }
    })
}
