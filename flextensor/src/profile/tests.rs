//! Which passes make up the workload. A pass is written as its order, and the order's tens stand for its models.

use super::*;

fn profile(runs: &[(u64, u32)]) -> Profile {
    let mut profile = Profile::default();
    for &(uses, count) in runs {
        let order = Order { uses, models: uses / 10 };
        for _ in 0..count {
            profile.count(order);
            profile.add(Pass {
                start: 0.0,
                order,
                uses: vec![Use { compute: 1.0, ..Use::default() }],
                unpacked_bytes: 0,
            });
        }
    }
    profile
}

fn runs(period: Period) -> Vec<(u64, u32)> {
    period.parts.iter().map(|part| (part.passes[0].order.uses, part.count)).collect()
}

#[test]
fn one_model_has_its_latest_order_or_all_of_its_irregular_ones() {
    assert_eq!(runs(profile(&[(1, 5), (2, 1), (1, 4), (2, 3)]).to_plan()), [(2, 1)]);
    let irregular = profile(&[(1, 1), (2, 1), (3, 1)]).to_plan();
    assert_eq!((irregular.passes, irregular.total(|used| used.compute)), (3, 3.0));
}

#[test]
fn a_request_is_planned_for_once_it_has_come_round_and_outlasts_its_long_loop() {
    let first = profile(&[(10, 1), (20, 18)]);
    assert_eq!((runs(first.to_plan()), runs(first.to_report(None))), (vec![(20, 1)], vec![(10, 1), (20, 18)]));
    let later = profile(&[(10, 1), (20, 90), (30, 1), (20, 60)]);
    assert_eq!(
        (runs(later.to_plan()), later.to_report(None).total(|used| used.compute)),
        (vec![(30, 1), (20, 90)], 91.0)
    );
    assert!(!profile(&[(20, 19), (30, 1), (20, 101)]).knows_request());
}

#[test]
fn of_two_long_loops_the_one_that_is_due_gets_the_plan() {
    let request = [(10, 19), (30, 1), (20, 19), (40, 1), (10, 19), (30, 1)];
    let period = profile(&request).to_plan();
    assert_eq!((period.lifetime, runs(period)), (Some(1.0), vec![(20, 19), (40, 1), (10, 1), (30, 1)]));
}
