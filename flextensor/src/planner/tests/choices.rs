//! Single decisions of the planner, on workloads small enough to work out by hand.

use super::super::search::Judge;
use super::*;

const MIB: u64 = 1 << 20;

/// Weights of these mebibytes, each used once for so many seconds, on a link of a mebibyte a second.
fn chain(mebibytes: &[u64], compute: f64) -> Workload {
    let items = mebibytes.iter().map(|len| Item { size: size(len * MIB), ..Item::default() }).collect();
    let mut workload = workload(items, (0..mebibytes.len()).map(|item| Step { item, compute }).collect(), MIB as f64);
    workload.link.latency = 0.0;
    workload
}

fn packed(mut workload: Workload, streams: bool) -> Workload {
    workload.items.iter_mut().for_each(|item| item.packed = Some(Packed { size: size(item.size.moved / 2), streams }));
    workload
}

#[test]
fn only_the_largest_weights_stay_in_place_and_only_if_the_budget_has_no_room_for_them() {
    let mut workload = chain(&[8, 400, 1, 200, 200], 1e-3);
    workload.items.iter_mut().for_each(|item| item.may_stay_in_place = item.size.moved > MIB);
    for (budget, in_place, most_held) in [
        (400, vec![], 400),
        (399, vec![1], 383),
        (199, vec![1, 3, 4], 183),
        (8, vec![0, 1, 3, 4], 7),
        (1, vec![0, 1, 3, 4], 1),
    ] {
        let plan = fastest(&workload, budget * MIB).unwrap();
        assert!(plan.in_place == in_place && in_place.iter().all(|&item| !plan.choices[item].resident));
        let resident = workload.items.iter().zip(&plan.choices).filter(|(_, choice)| choice.resident);
        let held = plan.ring + resident.map(|(item, _)| item.size.kept).sum::<u64>();
        assert!(held <= most_held * MIB && plan.peak <= budget * MIB);
    }
    assert!(smallest_budget_in_place(&workload) == MIB && fastest(&workload, MIB - 1).is_none());
    workload.items[0].fixed = Some(Placement::Resident);
    workload.items[1].is_cold = true;
    assert_eq!(
        (smallest_budget_in_place(&workload), fastest(&workload, 9 * MIB).unwrap().in_place),
        (9 * MIB, vec![3, 4])
    );
    workload.items.truncate(2);
    workload.items[1].is_cold = false;
    workload.loops[0].steps.truncate(2);
    assert_eq!(smallest_budget_in_place(&workload), 8 * MIB + (256 << 10));
}

#[test]
fn a_cost_has_the_links_latency_the_unpacking_and_each_run_of_a_loop() {
    let mut workload = packed(chain(&[4, 4], 1.0), true);
    (workload.unpacking, workload.loops[0].count) = (Unpacking { rate: 2.0 * MIB as f64, latency: 0.5 }, 3);
    let cost = simulate(&workload, &[Choice { resident: true, packed: true }; 2], 0);
    assert_eq!((workload.compute_seconds(), cost.seconds, cost.streamed_bytes), (6.0, 21.0, 0));
    let link = Link { latency: 3.0, bundled_rate: 4.0 * MIB as f64, ..workload.link };
    assert_eq!([2, 40].map(|len| link.seconds(len * MIB)), [2.5, 43.0]);
}

#[test]
fn a_long_period_is_sampled_and_costs_what_a_short_one_does_for_each_step() {
    for (steps, count) in [(8, 1), (600, 1), (10_000, 1), (10_000, 3)] {
        let mut workload = chain(&vec![1; steps], 0.5);
        workload.loops[0].count = count;
        // One half streams, and has to wait.
        let choices = Vec::from_iter((0..steps).map(|at| Choice { resident: at < steps / 2, packed: false }));
        let (cost, half) = (simulate(&workload, &choices, MIB), (steps as u32 * count / 2) as f64);
        assert!(
            (cost.seconds / half - 2.0).abs() < 0.3
                && (cost.streamed_bytes as f64 / MIB as f64 / half - 1.0).abs() < 0.15,
            "{steps}: {cost:?}"
        );
    }
}

#[test]
fn transfers_slow_compute_may_start_late_and_never_outrun_the_link() {
    let seconds = |change: fn(&mut Workload), ring: u64| {
        let mut workload = chain(&[4; 4], 8.0);
        change(&mut workload);
        simulate(&workload, &[Choice::default(); 4], ring * MIB).seconds
    };
    assert_eq!([seconds(|_| (), 8), seconds(|_| (), 4)], [32.0, 48.0]);
    assert_eq!([seconds(|it| it.interference = 0.25, 8), seconds(|it| it.link.slack = 1.0, 4)], [36.0, 52.0]);
    assert_eq!(seconds(|it| it.loops[0].steps.iter_mut().for_each(|step| step.compute = 0.0), 12), 16.0);
    // Half of each slot is free early, and half of that is counted on.
    assert_eq!(seconds(|it| it.link.smallest_partial = Some(1), 6), 44.0);
}

#[test]
fn an_ample_budget_has_slots_for_what_must_stream_and_the_allocators_overhead() {
    let mut workload = Workload { overhead: 7, ..chain(&[1, 2, 4], 1.0) };
    (workload.items[1].fixed, workload.items[1].size.slot) = (Some(Placement::Streamed), 3 * MIB);
    (workload.items[2].fixed, workload.items[2].is_cold) = (Some(Placement::Streamed), true);
    assert_eq!(workload.ample_budget(), 4 * MIB + 7);
}

#[test]
fn just_enough_is_packed_to_fit_and_the_scratch_counts_towards_the_peak() {
    let workload = packed(chain(&[2; 40], 1e-3), false);
    let plan = fastest(&workload, 72 * MIB).unwrap();
    assert_eq!(
        (plan.choices.iter().filter(|it| it.packed).count(), plan.ring, plan.scratch, plan.peak),
        (10, 0, 2 * MIB, 72 * MIB)
    );
    assert!(plan.choices.chunks(10).all(|quarter| (2..=3).contains(&quarter.iter().filter(|it| it.packed).count())));
}

#[test]
fn an_outsized_or_cold_weight_is_not_packed_and_one_that_streams_is_if_it_can_be() {
    let mut workload = packed(chain(&[[30].as_slice(), &[2; 40]].concat(), 1e-3), true);
    workload.items[1].is_cold = true;
    let plan = fastest(&workload, 60 * MIB).unwrap();
    assert!(plan.scratch == 2 * MIB && !plan.choices[0].packed && !plan.choices[1].packed);
    assert!(plan.choices[2..].iter().all(|choice| choice.packed) && plan.cost.streamed_bytes > 0);
}

#[test]
fn a_score_is_the_seconds_with_a_little_for_bytes_for_upheaval_and_for_a_requests_needless_bytes() {
    let mut workload = chain(&[1; 4], 1.0);
    let score = |workload: &Workload, mebibytes: u64| {
        let choices = [true, true, false, false].map(|resident| Choice { resident, packed: false }).into();
        let plan = Plan { choices, cost: Cost { seconds: 10.0, streamed_bytes: mebibytes * MIB }, ..Plan::default() };
        (Judge::new(workload, 3 * MIB).score(&plan) * 1e3).round()
    };
    assert_eq!(score(&workload, 100), 11_000.0);
    workload.items[0].current = Some(Choice::default());
    assert_eq!(score(&workload, 0), 10_200.0);
    workload.items[0].current = None;
    // At best the two weights of the loop stay, and the others move once.
    workload.loops = workload.loops[0]
        .steps
        .chunks(2)
        .zip([1, 10])
        .map(|(steps, count)| Loop { steps: steps.into(), count })
        .collect();
    assert_eq!([2, 3].map(|mebibytes| score(&workload, mebibytes)), [10_020.0, 12_036.0]);
}

#[test]
fn a_ring_of_tiny_weights_is_large_enough_to_hide_late_copies() {
    let items = vec![Item { size: size(4096), ..Item::default() }; 4000];
    let mut workload = workload(items, (0..4000).map(|item| Step { item, compute: 1e-6 }).collect(), 4e9);
    (workload.link.latency, workload.link.slack) = (0.0, 1e-3);
    assert!(fastest(&workload, 10 * MIB).unwrap().ring >= 2 * MIB);
}

#[test]
fn refining_finds_a_better_plan_within_the_budget_unless_it_is_stopped() {
    let mut workload = Workload { overhead: MIB, ..unet(&[(320, 0), (640, 0), (1280, 0), (1280, 0)], 128, 25e9) };
    workload.link.latency = 0.0;
    let budget = workload.ample_budget() / 2;
    let rough = fastest(&workload, budget).unwrap();
    let refined = refine(&workload, rough.clone(), budget, &|| false);
    assert!(refined.cost.seconds < 0.995 * rough.cost.seconds, "{:?} after {:?}", refined.cost, rough.cost);
    assert!(refined.peak <= budget && replay(&workload, &refined).1 + MIB == refined.peak);
    assert_eq!(refine(&workload, rough.clone(), budget, &|| true), rough);
}

#[test]
fn a_plan_for_favourite_experts_holds_out_and_one_for_chance_choices_does_not() {
    let holds = |choose: fn(usize) -> usize| {
        let mut workload = chain(&[1; 64], 1e-3);
        let now = fastest(&workload, 16 * MIB).unwrap();
        let streamed: Vec<_> = (0..64).filter(|&item| !now.choices[item].resident).collect();
        for (at, item) in workload.items.iter_mut().enumerate() {
            (item.chosen_with, item.current) = (Some(at), Some(now.choices[at]));
        }
        workload.loops[0].steps = (0..24).map(|turn| Step { item: streamed[choose(turn)], compute: 1e-3 }).collect();
        let before = simulate(&workload, &now.choices, now.ring).streamed_bytes;
        let saved = before - fastest(&workload, 16 * MIB).unwrap().cost.streamed_bytes;
        assert!(saved >= 12 * MIB);
        holds_out(&workload, 16 * MIB, &now, saved as f64)
    };
    assert!(holds(|turn| turn % 12) && !holds(|turn| turn));
}
