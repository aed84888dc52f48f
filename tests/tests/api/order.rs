//! Results do not depend on the order in which weights are used.

use flextensor::{Placement, WeightInfo};
use flextensor_tests::*;
use tch::{Device, Kind, Tensor, nn};

on_each_device!(a_slot_is_not_refilled_while_queued_kernels_read_it);
fn a_slot_is_not_refilled_while_queued_kernels_read_it(device: Device) {
    let fixture = Fixture::new(device, Stack::of(8));
    let x = Tensor::randn([if device.is_cuda() { 16_384 } else { 4 }, WIDTH], (Kind::Float, device));
    let run = |model: &Stack| tch::no_grad(|| model.run(&x, (0..8).flat_map(|index| [index; 6])));
    let (expected, model) = (run(&fixture.plain), fixture.load(2 * MATRIX + MATRIX / 4));
    let outputs: Vec<_> = (0..100).map(|_| run(&model)).collect();
    outputs.iter().for_each(|output| assert!(output.equal(&expected)));
    assert_streamed(model.runtime());
}

on_each_device!(the_ring_wraps_at_every_depth);
fn the_ring_wraps_at_every_depth(device: Device) {
    for blocks in 1..=9 {
        let (fixture, x) = (Fixture::new(device, Stack::of(blocks)), input(device));
        for depth in 1..=4 {
            let stream_all = |_: &WeightInfo| Some(Placement::Streamed);
            let model = fixture.load_with(config(device, depth * (MATRIX + 10_240)).strategy(stream_all)).unwrap();
            (0..3).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
            assert_streamed(model.runtime());
        }
    }
}

on_each_device!(an_undeclared_order_is_right_at_once_and_prefetched_once_learnt);
fn an_undeclared_order_is_right_at_once_and_prefetched_once_learnt(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(9)), input(device));
    let (model, order) = (fixture.load(4 * MATRIX), [8, 2, 5, 0, 7, 3, 1, 6, 4]);
    model.runtime().pause_profiling();
    let pass = || {
        assert_same(&model.run(&x, order), &fixture.plain.run(&x, order));
        model.runtime().report().counters.demand_loads
    };
    let demand_loads: Vec<_> = (0..8).map(|_| pass()).collect();
    assert!(demand_loads[0] > 0 && demand_loads[7] == demand_loads[3], "{demand_loads:?}");
    assert_streamed(model.runtime());
}

on_each_device!(skipped_layers_and_early_returns_leak_no_slot);
fn skipped_layers_and_early_returns_leak_no_slot(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(10)), input(device));
    let orders = [(0..10).collect(), vec![0, 1, 8, 9], (0..5).collect::<Vec<_>>()];
    let (model, expected) = (fixture.load(3 * MATRIX), orders.clone().map(|order| fixture.plain.run(&x, order)));
    for pass in 0..1000 {
        let which = if pass == 500 { 2 } else { pass % 2 };
        let output = flextensor::block("all", &*model, || model.run(&x, orders[which].clone()));
        assert_same(&output, &expected[which]);
    }
    assert_streamed(model.runtime());
}

on_each_device!(one_layer_may_be_entered_many_times_and_inside_itself);
fn one_layer_may_be_entered_many_times_and_inside_itself(device: Device) {
    let x = input(device);
    Fixture::new(device, Stack::of(6)).assert_same_under(2 * MATRIX, |model| {
        let _outer = flextensor::Block::enter("shared", &model.layers[3]);
        let x = model.run(&x, 0..3);
        let x = (0..12).fold(x, |x, _| flextensor::block("shared", &model.layers[3], || model.run(&x, [3])));
        model.run(&x, 4..6)
    });
}

on_each_device!(experts_chosen_by_the_input_are_right_and_the_popular_ones_stay);
fn experts_chosen_by_the_input_are_right_and_the_popular_ones_stay(device: Device) {
    let fixture = Fixture::new(device, Stack::of(9));
    let model = fixture.load(4 * MATRIX + MATRIX / 4);
    let pass = |index: usize| {
        // Expert 7 is always chosen, and one other at random.
        let (x, order) = (input(device), [0, 7, [1, 2, 3, 4, 5, 6, 8][(index * index + index / 3) % 7]]);
        assert_same(&model.run(&x, order), &fixture.plain.run(&x, order));
    };
    (0..300).for_each(pass);
    let before = model.runtime().report().counters;
    (300..400).for_each(pass);
    let after = model.runtime().report().counters;
    assert!(after.demand_loads > 0);
    assert!(after.streamed_bytes - before.streamed_bytes < 170 * MATRIX, "{}", model.runtime().report());
    assert_streamed(model.runtime());
}

on_each_device!(neighbours_that_do_not_fit_together_are_right_in_any_budget);
fn neighbours_that_do_not_fit_together_are_right_in_any_budget(device: Device) {
    const WIDTHS: [i64; 8] = [WIDTH, 300, 411, 777, 600, 129, 900, WIDTH];
    let layer = |vs: &nn::Path, at: usize| nn::linear(vs / at, WIDTHS[at], WIDTHS[at + 1], Default::default());
    flextensor::__private::poison_evicted_memory();
    let fixture = Fixture::new(device, |vs: &nn::Path| (0..7).map(|at| layer(vs, at)).collect::<Vec<_>>());
    let x = input(device);
    for budget in (1_900_000..3_300_000).step_by(100_000) {
        fixture.assert_same_under(budget, |layers| layers.iter().fold(x.copy(), |x, layer| x.apply(layer).tanh()));
    }
}

on_each_device!(a_first_backward_pass_is_prefetched_in_reverse);
fn a_first_backward_pass_is_prefetched_in_reverse(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(30)), input(device).set_requires_grad(true));
    let model = fixture.load(6 * MATRIX);
    let gradient = |model: &Stack| Tensor::run_backward(&[model.forward(&x).sum(None)], &[&x], false, false).remove(0);
    (0..3).for_each(|_| assert_same(&gradient(&model), &gradient(&fixture.plain)));
    let counters = model.runtime().report().counters;
    assert!(counters.demand_loads < 12 && counters.streamed_bytes < 7 * fixture.weight_bytes(), "{counters:?}");
}

on_each_device!(a_weight_that_two_operators_in_a_row_use_moves_once);
fn a_weight_that_two_operators_in_a_row_use_moves_once(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(24)), input(device));
    let [once, twice] = [1, 2].map(|uses| {
        let stream_all = |_: &WeightInfo| Some(Placement::Streamed);
        let model = fixture.load_with(config(device, 3 * (MATRIX + 10_240)).strategy(stream_all)).unwrap();
        // Every third weight is also read by itself, just before its layer.
        let step = |x: Tensor, (at, layer): (usize, &nn::Linear)| {
            (if uses == 2 && at % 3 == 0 { x * layer.ws.mean(None) } else { x }).apply(layer).tanh()
        };
        let run = |stack: &Stack| stack.layers.iter().enumerate().fold(x.copy(), step);
        let after = |passes| {
            (0..passes).for_each(|_| assert_same(&run(&model), &run(&fixture.plain)));
            let counters = model.runtime().report().counters;
            [counters.streamed_bytes, counters.unused_prefetches + counters.demand_loads]
        };
        let (before, after) = (after(4), after(10));
        [0, 1].map(|at| after[at] - before[at])
    });
    assert!(twice[0] <= once[0] + MATRIX && twice[1] == 0, "{twice:?} against {once:?}");
}
