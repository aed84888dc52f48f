//! Weights that are chosen at run time, as experts are. A plan for the choices that were seen always moves fewer of their
//! bytes, even if later choices have nothing to do with them.

use super::{Item, Plan, Workload, fastest, simulate};
use crate::residency::Choice;

/// Whether a change from the plan `now` to one that saves so many bytes would hold for choices that it has not seen. A plan
/// for the earlier half of them must save at least half its share on the later half.
pub fn holds_out(workload: &Workload, budget: u64, now: &Plan, saved: f64) -> bool {
    let is_chosen = |item: usize| workload.items[item].chosen_with.is_some();
    let choices = workload.steps().filter(|(step, _)| is_chosen(step.item)).count();
    if choices == 0 || saved <= 0.0 {
        return true;
    }
    let [earlier, later] = [true, false].map(|is_earlier| {
        let (mut half, mut seen) = (workload.clone(), 0);
        for steps in half.loops.iter_mut().map(|it| &mut it.steps) {
            steps.retain(|step| {
                seen += usize::from(is_chosen(step.item));
                !is_chosen(step.item) || (seen <= choices / 2) == is_earlier
            });
        }
        half
    });
    let bytes = |plan: &Plan| simulate(&later, &plan.choices, plan.ring).streamed_bytes as f64;
    fastest(&earlier, budget).is_none_or(|plan| bytes(now) - bytes(&plan) >= saved / 4.0)
}

/// The least change that gives a plan's ring room for all that is chosen together: the least used weights stream. `None` if it
/// has that room, or cannot get it.
pub fn with_ring_for_choices(workload: &Workload, mut plan: Plan, budget: u64) -> Option<Plan> {
    let ring = Some(workload.ring_for_choices(budget)).filter(|ring| (1..*ring).contains(&plan.ring))?;
    let mut uses = vec![0.0; workload.items.len()];
    workload.steps().for_each(|(step, count)| uses[step.item] += count);
    let may_stream = |&at: &usize| {
        let Item { fixed, size, is_written, .. } = workload.items[at];
        plan.choices[at] == Choice { resident: true, packed: false }
            && fixed.is_none()
            && size.slot <= ring
            && !is_written
    };
    let mut residents: Vec<_> = (0..uses.len()).filter(may_stream).collect();
    residents.sort_by(|&a, &b| uses[b].total_cmp(&uses[a]));
    (plan.peak, plan.ring) = (plan.peak - plan.ring + ring, ring);
    while plan.peak > budget {
        let least_used = residents.pop()?;
        plan.choices[least_used].resident = false;
        plan.peak -= workload.items[least_used].size.kept;
    }
    Some(plan)
}
