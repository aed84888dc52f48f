//! Plans are judged by an event simulation that shares no code with the planner's own estimate.

mod choices;

use super::*;
use proptest::prelude::*;
use serde_json::Value;
use std::collections::VecDeque;

const COPY_LATENCY: f64 = 10e-6;

fn size(bytes: u64) -> Size {
    Size { moved: bytes, kept: bytes.next_multiple_of(512), slot: bytes.next_multiple_of(512) }
}

fn workload(items: Vec<Item>, steps: Vec<Step>, rate: f64) -> Workload {
    let link = Link { rate, latency: COPY_LATENCY, bundled_rate: 0.0, slack: 0.0, smallest_partial: None };
    let unpacking = Unpacking { rate: 1e12, latency: 5e-6 };
    Workload {
        items,
        loops: vec![Loop { steps, count: 1 }],
        groups: Vec::new(),
        granule: 512,
        overhead: 0,
        link,
        unpacking,
        interference: 0.0,
    }
}

struct Case {
    name: String,
    workload: Workload,
    budget: u64,
    weights: u64,
    floor: f64,
    peer_seconds: f64,
    peer_peak: u64,
}

/// FlexTensor's plans. A block's time is split among its tensors by bytes.
fn cases(packed_ratio: Option<f64>) -> Vec<Case> {
    let data: Value = serde_json::from_str(include_str!("../../../../tests/data/plans.json")).unwrap();
    let number = |value: &Value| value.as_f64().unwrap();
    let case = |case: &Value| {
        let (model, mut items, mut steps) = (case["model"].as_str().unwrap(), Vec::new(), Vec::new());
        for block in data["models"][model].as_array().unwrap() {
            let tensors: Vec<_> = block["tensors"].as_array().unwrap().iter().map(|pair| number(&pair[1])).collect();
            for &bytes in &tensors {
                let compute = number(&block["compute_ms"]) / 1e3 * bytes / tensors.iter().sum::<f64>();
                steps.push(Step { item: items.len(), compute });
                let packed = |ratio: f64| Packed { size: size((bytes * ratio) as u64), streams: true };
                let packed = packed_ratio.filter(|_| bytes >= 131_072.0).map(packed);
                items.push(Item { size: size(bytes as u64), packed, ..Item::default() });
            }
        }
        let (budget, weights, rate) = (&case["budget_bytes"], &case["weight_bytes"], &case["link_gb_per_s"]);
        Case {
            name: format!("{model} at {:.0}% and {rate} GB/s", 100.0 * number(budget) / number(weights)),
            workload: workload(items, steps, number(rate) * 1e9),
            budget: number(budget) as u64,
            weights: number(weights) as u64,
            floor: number(&case["floor_pass_ms"]) / 1e3,
            peer_seconds: number(&case["flextensor"]["pass_ms"]) / 1e3,
            peer_peak: number(&case["flextensor"]["peak_bytes"]) as u64,
        }
    };
    data["cases"].as_array().unwrap().iter().map(case).collect()
}

/// Steps a link and a processor from event to event, with real addresses in the ring. Returns the mean time of a pass
/// after the first few, and the memory that the plan takes.
fn replay(workload: &Workload, plan: &Plan) -> (f64, u64) {
    const WARM: usize = 4;
    const TIMED: usize = 8;
    let period = workload.loops[0].steps.len();
    let at = |position: usize| {
        let step = workload.loops[0].steps[position % period];
        (step, &workload.items[step.item], plan.choices[step.item])
    };
    let streams = (0..period).any(|position| !at(position).2.resident);
    let next_streamed = |from: usize| (from..).find(|&position| !at(position).2.resident).unwrap();
    let (mut slots, mut cursor) = (VecDeque::<std::ops::Range<u64>>::new(), 0);
    let (mut to_copy, mut arrived, mut to_run) = (0, 0, 0);
    let (mut copy_ends, mut run_ends, mut now, mut began) = (None, None, 0.0, 0.0);
    while to_run < (WARM + TIMED) * period {
        if streams && copy_ends.is_none() {
            to_copy = next_streamed(to_copy);
            let (_, item, choice) = at(to_copy);
            let Size { moved, slot, .. } = item.size(choice.packed);
            let start = if cursor + slot > plan.ring { 0 } else { cursor };
            assert!(slot <= plan.ring);
            if slots.iter().all(|taken| taken.end <= start || start + slot <= taken.start) {
                cursor = start + slot;
                slots.push_back(start..cursor);
                copy_ends = Some(now + COPY_LATENCY + moved as f64 / workload.link.rate);
            }
        }
        let (step, item, choice) = at(to_run);
        if run_ends.is_none() && (choice.resident || to_run < arrived) {
            assert!(!choice.packed || item.size.slot <= plan.scratch);
            let unpacking = workload.unpacking.latency + item.size.moved as f64 / workload.unpacking.rate;
            run_ends = Some(now + step.compute + if choice.packed { unpacking } else { 0.0 });
        }
        now = copy_ends.into_iter().chain(run_ends).min_by(f64::total_cmp).expect("a deadlock");
        if copy_ends.take_if(|ends| *ends == now).is_some() {
            to_copy += 1;
            arrived = to_copy;
        }
        if run_ends.take_if(|ends| *ends == now).is_some() {
            if !choice.resident {
                slots.pop_front();
            }
            to_run += 1;
            began = if to_run == WARM * period { now } else { began };
        }
    }
    let resident = workload.items.iter().zip(&plan.choices).filter(|(_, choice)| choice.resident);
    let kept: u64 = resident.map(|(item, choice)| item.size(choice.packed).kept).sum();
    ((now - began) / TIMED as f64, kept + plan.ring + plan.scratch)
}

#[test]
fn plans_keep_the_budget_beat_flextensors_and_come_near_the_floor() {
    for Case { name, workload, budget, weights, floor, peer_seconds, .. } in cases(None) {
        let plan = fastest(&workload, budget).unwrap();
        let (seconds, peak) = replay(&workload, &plan);
        println!("{name}: {:.3} of the floor, {:.3}× FlexTensor's plan", seconds / floor, peer_seconds / seconds);
        assert!(peak == plan.peak && peak <= budget, "{name}");
        assert!(seconds <= peer_seconds + 1e-9, "{name}: {seconds} against {peer_seconds}");
        assert!(budget < weights / 4 || seconds <= 1.05 * floor, "{name}: {seconds} against {floor}");
        assert!(
            (plan.cost.seconds / seconds - 1.0).abs() < 0.03,
            "{name}: predicted {}, not {seconds}",
            plan.cost.seconds
        );
        assert_eq!(fastest(&workload, budget), Some(plan));
    }
}

#[test]
fn the_leanest_plan_needs_little_where_copies_can_be_hidden() {
    let hidden = cases(None).into_iter().filter(|case| case.floor <= case.workload.compute_seconds() * 1.0001);
    let hidden: Vec<_> = hidden.collect();
    assert_eq!(hidden.len(), 3);
    for Case { name, mut workload, budget, weights, peer_peak, .. } in hidden {
        println!("{name}: {} bytes with the embedding moved whole", leanest(&workload, budget, 0.01).unwrap().peak);
        // As the runtime runs a Llama. Whole, its embedding and head would be half of FlexTensor's peak by themselves.
        if name.starts_with("llama") {
            workload.items[workload.loops[0].steps.remove(0).item].is_cold = true;
        }
        let (seconds, peak) = replay(&workload, &leanest(&workload, budget, 0.01).unwrap());
        let bound = weights as f64 * 1.05 - (workload.link.rate * workload.compute_seconds()).min(weights as f64);
        let allowed = (peer_peak as f64 / 2.0).max(bound);
        println!("{name}: {peak} bytes, against FlexTensor's {peer_peak} and a target of {allowed:.0}");
        assert!(seconds <= workload.compute_seconds() * 1.01, "{name}: {seconds}");
        assert!(peak as f64 <= allowed, "{name}");
    }
}

#[test]
fn packing_doubles_and_triples_flextensors_speed_in_decoding_and_never_loses() {
    for (case, raw) in cases(Some(0.705)).into_iter().zip(cases(None)) {
        let Case { name, workload, budget, weights, peer_seconds, .. } = case;
        let (seconds, peak) = replay(&workload, &fastest(&workload, budget).unwrap());
        println!("{name}, packed: {:.2}× FlexTensor's plan", peer_seconds / seconds);
        assert!(peak <= budget && seconds <= replay(&raw.workload, &fastest(&raw.workload, budget).unwrap()).0);
        let target = if budget > weights / 2 { 3.0 } else { 2.0 };
        assert!(!name.contains("decode") || peer_seconds / seconds >= target, "{name}");
    }
}

#[test]
fn copies_of_weights_chosen_at_run_time_hide_only_behind_their_own_module() {
    // Four experts of two weights. A copy takes half as long as an operator.
    let seconds = |chosen_with: fn(usize) -> Option<usize>| {
        let item = |at| Item { size: size(1 << 20), chosen_with: chosen_with(at), ..Item::default() };
        let steps = (0..8).map(|item| Step { item, compute: 2.0 }).collect();
        let workload = workload((0..8).map(item).collect(), steps, f64::from(1 << 20));
        simulate(&workload, &[Choice::default(); 8], 4 << 20).seconds.round()
    };
    assert_eq!([seconds(|_| None), seconds(|at| Some(at / 2)), seconds(Some)], [16.0, 20.0, 24.0]);
}

fn any_workload() -> impl Strategy<Value = Workload> {
    let fixed = prop::option::weighted(0.1, prop_oneof![Just(Placement::Resident), Just(Placement::Streamed)]);
    let item = (6..27_u32, 1.0..2.0, prop::option::of((0.3..0.95, any::<bool>())), fixed, any::<Option<bool>>())
        .prop_map(|(power, factor, packed, fixed, resident): (u32, f64, Option<(f64, bool)>, _, Option<bool>)| {
            let bytes = f64::from(1 << power) * factor;
            let packed = packed.map(|(ratio, streams)| Packed { size: size((bytes * ratio) as u64), streams });
            Item {
                size: size(bytes as u64),
                packed,
                fixed,
                current: resident.map(|resident| Choice { resident, packed: false }),
                ..Item::default()
            }
        });
    prop::collection::vec(item, 1..40).prop_flat_map(|items| {
        let step = (0..items.len(), 0.0..1e-3).prop_map(|(item, compute)| Step { item, compute });
        let group = prop::collection::btree_set(0..items.len(), 1..3).prop_map(Vec::from_iter);
        (prop::collection::vec(step, 1..80), prop::collection::vec(group, 0..4), 1e8..1e11)
            .prop_map(move |(steps, groups, rate)| Workload { groups, ..workload(items.clone(), steps, rate) })
    })
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn any_plan_keeps_its_budget_and_has_room_for_every_operator(
        workload in any_workload(),
        share in 0.0..1.2,
        slowdown in prop::option::of(0.0..0.5),
    ) {
        let least = smallest_budget(&workload);
        prop_assert!(fastest(&workload, least).is_some() && fastest(&workload, least - 1).is_none());
        let budget = least + (workload.ample_budget() as f64 * share) as u64;
        let plan = slowdown.map_or_else(|| fastest(&workload, budget), |slowdown| leanest(&workload, budget, slowdown));
        let plan = if budget.is_multiple_of(8) { refine(&workload, plan.unwrap(), budget, &|| false) } else { plan.unwrap() };
        prop_assert!(replay(&workload, &plan).1 <= budget && plan.ring % 512 == 0);
        for (item, choice) in workload.items.iter().zip(&plan.choices) {
            prop_assert!(item.fixed.is_none_or(|fixed| choice.resident == (fixed == Placement::Resident)));
            prop_assert!(!choice.packed || item.packed.is_some_and(|form| choice.resident || form.streams));
        }
        for group in &workload.groups {
            let parts = || group.iter().map(|&item| (&workload.items[item], plan.choices[item]));
            let ring = parts().filter(|(_, choice)| !choice.resident).map(|(item, choice)| item.size(choice.packed).slot);
            let scratch = parts().filter(|(_, choice)| choice.packed).map(|(item, _)| item.size.slot);
            prop_assert!(ring.sum::<u64>() <= plan.ring && scratch.sum::<u64>() <= plan.scratch);
        }
    }
}

/// No plan has a shorter period. Whichever weight is the largest that it streams, its ring holds that one.
fn lower_bound(workload: &Workload, budget: u64) -> f64 {
    let sizes: std::collections::BTreeSet<_> = workload.items.iter().map(|item| item.size.moved).collect();
    sizes.into_iter().filter_map(|largest| relaxed(workload, budget, largest)).fold(f64::INFINITY, f64::min)
}

/// The least seconds of a period if any share of a weight up to `largest` could stream, and the ring never wasted a byte.
fn relaxed(workload: &Workload, budget: u64, largest: u64) -> Option<f64> {
    use microlp::{ComparisonOp::*, OptimizationDirection, Problem};
    // Bytes are counted in the milliseconds that they take on the link.
    let (steps, scale, mut problem) =
        (&workload.loops[0].steps, 1e3 / workload.link.rate, Problem::new(OptimizationDirection::Minimize));
    let size = |step: &Step| workload.items[step.item].size.moved as f64 * scale;
    let ring = problem.add_var(0.0, (largest as f64 * scale, f64::INFINITY));
    let may_stream = |step: &Step| if workload.items[step.item].size.moved <= largest { size(step) } else { 0.0 };
    // For each step: its streamed bytes, the wait before it, and the bytes in the ring when it begins and when it ends.
    let variables = steps.iter().map(|step| {
        [(0.0, may_stream(step)), (1.0, 1e9), (0.0, 1e9), (0.0, 1e9)]
            .map(|(cost, most)| problem.add_var(cost, (0.0, most)))
    });
    let variables: Vec<_> = variables.collect();
    for (at, &[streamed, _, begins, ends]) in variables.iter().enumerate() {
        let [_, wait, next, _] = variables[(at + 1) % steps.len()];
        problem.add_constraint([(begins, 1.0), (streamed, -1.0)], Ge, 0.0);
        problem.add_constraint([(ends, 1.0), (begins, -1.0)], Le, steps[at].compute * 1e3);
        problem.add_constraint([(next, 1.0), (ends, -1.0), (streamed, 1.0), (wait, -1.0)], Le, 0.0);
        [begins, ends].into_iter().for_each(|held| _ = problem.add_constraint([(held, 1.0), (ring, -1.0)], Le, 0.0));
    }
    let freed: Vec<_> = variables.iter().map(|[streamed, ..]| (*streamed, 1.0)).chain([(ring, -1.0)]).collect();
    problem.add_constraint(freed, Ge, steps.iter().map(size).sum::<f64>() - budget as f64 * scale);
    Some(workload.compute_seconds() + problem.solve().ok()?.into_solution().ok()?.objective() / 1e3)
}

/// A diffusion UNet in half precision at 40 TFLOP/s. Each level has a width, and so many transformer layers after each pair
/// of convolutions. Its weights are in the middle, and its compute at both ends.
fn unet(levels: &[(u64, usize)], side: u64, rate: f64) -> Workload {
    let down = (0..levels.len()).flat_map(|level| [(level, 1); 2]);
    let up = (0..levels.len()).rev().flat_map(|level| [(level, 2); 3]);
    // The sizes of a block's weights, in squares of its width.
    let block = |(level, inputs): (usize, u64)| {
        [vec![9 * inputs, 9], [3, 1, 1, 1, 8, 4].repeat(levels[level].1)]
            .concat()
            .into_iter()
            .map(move |it| (level, it))
    };
    let weight = |(item, (level, squares)): (usize, (usize, u64))| {
        let elements = squares * levels[level].0.pow(2);
        let compute = (2 * elements * (side >> level).pow(2)) as f64 / 40e12;
        (Item { size: size(2 * elements), ..Item::default() }, Step { item, compute })
    };
    let (items, steps) = down.chain(up).flat_map(block).enumerate().map(weight).unzip();
    workload(items, steps, rate)
}

#[test]
fn plans_for_uneven_models_come_near_a_linear_programs_bound() {
    // The shapes of Stable Diffusion 1.5 and XL, the second with fewer layers; and convolutions alone, of which one is a
    // twentieth of all the bytes. The bound lets a slot be filled byte by byte, which such large ones are far from.
    for (levels, side, most) in [
        (&[(320, 1), (640, 1), (1280, 1), (1280, 0)][..], 64, 1.04),
        (&[(320, 0), (640, 1), (1280, 4)], 128, 1.04),
        (&[(320, 0), (640, 0), (1280, 0), (1280, 0)], 128, 1.06),
    ] {
        for (share, rate) in [0.25, 0.5, 0.75].into_iter().flat_map(|share| [3e9, 12e9, 25e9].map(|rate| (share, rate)))
        {
            // The program knows no latency.
            let mut workload = unet(levels, side, rate);
            workload.link.latency = 0.0;
            let budget = (workload.ample_budget() as f64 * share) as u64;
            let (plan, bound) = (fastest(&workload, budget).unwrap(), lower_bound(&workload, budget));
            let [rough, refined] =
                [plan.clone(), refine(&workload, plan, budget, &|| false)].map(|plan| plan.cost.seconds / bound);
            println!(
                "UNet {levels:?} at {share} and {} GB/s: {rough:.3} of the bound, and {refined:.3} refined",
                rate / 1e9
            );
            assert!((0.999..most).contains(&refined));
        }
    }
}
