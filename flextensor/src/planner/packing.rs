//! Decides which weights to pack, by searching a few mixtures of forms.

use super::search::{Forms, Search};
use super::{Plan, Workload};

/// Shares of the resident bytes to try packed.
const SHARES: [f64; 5] = [0.0, 0.25, 0.5, 0.75, 1.0];
/// Packing must be predicted to save this share of the time. Predictions are not exact, and packing must never lose.
const LEAST_GAIN: f64 = 0.05;

/// The fastest plan within `budget`. `None` if the budget is too small for any.
pub fn fastest(workload: &Workload, budget: u64) -> Option<Plan> {
    let (raw, raw_score) = Search::new(workload, &Forms::raw(workload)).best(budget)?;
    let mut best = (raw, raw_score * (1.0 - LEAST_GAIN));
    if best.1 <= workload.compute_seconds() {
        return Some(best.0);
    }
    for eligible in eligible_sets(workload) {
        let scratch = workload.largest_operator(|item| if eligible[item] { workload.items[item].size.slot } else { 0 });
        let Some(room) = budget.checked_sub(scratch) else { continue };
        let streams = |(item, is): (&super::Item, &bool)| *is && item.packed.is_some_and(|form| form.streams);
        let streamed: Vec<_> = workload.items.iter().zip(&eligible).map(streams).collect();
        let savings: Vec<_> = (workload.items.iter().zip(&eligible))
            .map(|(item, &is)| item.size.kept.saturating_sub(item.size(is).kept))
            .collect();
        let to_fit = workload.ample_budget().saturating_sub(room) as f64 / savings.iter().sum::<u64>().max(1) as f64;
        let can_stream = streamed.contains(&true);
        let shares = SHARES.into_iter().filter(|&share| share < to_fit && (share > 0.0 || can_stream));
        for share in shares.chain((to_fit <= 1.0).then_some(to_fit)) {
            let forms = Forms { resident: evenly(&savings, share), streamed: streamed.clone() };
            if let Some((plan, score)) = Search::new(workload, &forms).best(room)
                && score < best.1
            {
                best = (Plan { scratch, peak: plan.peak + scratch, ..plan }, score);
            }
        }
    }
    Some(best.0)
}

/// Scratch is as large as the largest packed weight, so packing a few outsized ones may cost more than it saves.
fn eligible_sets(workload: &Workload) -> Vec<Vec<bool>> {
    let packable = || workload.items.iter().filter(|item| item.packed.is_some() && !item.is_cold);
    let mut sizes: Vec<_> = packable().map(|item| item.size.slot).collect();
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    sizes.dedup_by(|smaller, larger| *smaller > *larger / 2);
    let pays = |cap: &u64| {
        let saved = packable().filter(|item| (cap / 2 + 1..=*cap).contains(&item.size.slot));
        saved.map(|item| item.size.kept.saturating_sub(item.size(true).kept)).sum::<u64>() > *cap
    };
    let set =
        |cap| workload.items.iter().map(move |item| item.packed.is_some() && !item.is_cold && item.size.slot <= cap);
    sizes.into_iter().filter(pays).take(2).map(|cap| set(cap).collect()).collect()
}

/// Marks weights all along the model until at least `share` of the savings is reached. A larger share marks the same
/// weights and more, so that a change of plan repacks few.
fn evenly(savings: &[u64], share: f64) -> Vec<bool> {
    let mut order: Vec<_> = (0..savings.len()).filter(|&item| savings[item] > 0).enumerate().collect();
    // Multiples of the golden ratio fill any stretch evenly.
    order.sort_unstable_by_key(|&(rank, _)| (rank as u32).wrapping_mul(0x9e37_79b9));
    let (mut marked, mut wanted) = (vec![false; savings.len()], savings.iter().sum::<u64>() as f64 * share);
    for (_, item) in order {
        marked[item] = wanted > 0.0;
        wanted -= savings[item] as f64;
    }
    marked
}
