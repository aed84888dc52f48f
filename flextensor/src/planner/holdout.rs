//! Tells a popular expert from one that happened to be chosen. A plan for the choices that were seen always moves fewer of
//! their bytes, even if later choices have nothing to do with them.

use super::{Plan, Workload, fastest, simulate};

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
