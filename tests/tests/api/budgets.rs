//! Budgets: too small, ample, automatic, shared and changed.

use flextensor::{Budget, Config, Error, Runtime};
use flextensor_tests::*;
use std::sync::{Arc, Mutex};
use tch::{Device, nn};

on_each_device!(the_smallest_budget_that_an_error_names_works_and_one_byte_less_does_not);
fn the_smallest_budget_that_an_error_names_works_and_one_byte_less_does_not(device: Device) {
    let construct = |vs: &nn::Path| (Stack::of(4)(vs), nn::linear(vs / "wide", WIDTH, 10 * WIDTH, Default::default()));
    let (fixture, x) = (Fixture::new(device, construct), input(device));
    let Err(Error::BudgetTooSmall { smallest, .. }) = fixture.load_with(config(device, 1)) else { panic!("it fitted") };
    // The wide layer may stay in place, so a square one sets the least.
    for budget in [1, MATRIX, smallest - 1] {
        assert_fails(
            fixture.load_with(config(device, budget)),
            &["`0.layers.3.weight` and 1 more", &smallest.to_string()],
        );
    }
    for budget in [smallest, 10 * MATRIX, 11 * MATRIX, 12 * MATRIX, 13 * MATRIX] {
        fixture.assert_same_under(budget, |(stack, wide)| stack.forward(&x).apply(wide));
    }
}

on_each_device!(a_model_that_fits_streams_nothing);
fn a_model_that_fits_streams_nothing(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    for budget in [Budget::OfWeights(1.0), Budget::Auto, Budget::OfDevice(0.5)] {
        let model = fixture.load_with(Config::new().device(device).budget(budget)).unwrap();
        (0..3).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
        let report = model.runtime().report();
        assert_eq!((report.counters.streamed_bytes, report.counters.loaded_bytes), (0, fixture.weight_bytes()));
        assert!(report.verdict.contains("Every weight is resident"));
    }
}

on_each_device!(a_live_models_budget_can_change_and_a_refused_change_changes_nothing);
fn a_live_models_budget_can_change_and_a_refused_change_changes_nothing(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    for model in fixture.both_ways(9 * MATRIX) {
        for matrices in [9, 2, 6, 3, 9] {
            model.runtime().set_budget(Budget::Bytes(matrices * MATRIX)).unwrap();
            assert_fails(model.runtime().set_budget(Budget::Bytes(100)), &["too small"]);
            (0..2).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
            let memory = model.runtime().report().memory;
            assert!(memory.budget_bytes == matrices * MATRIX && memory.peak_held_bytes <= memory.budget_bytes);
            assert_eq!(memory.resident_weight_bytes == memory.weight_bytes, matrices == 9);
        }
    }
}

on_each_device!(the_stages_of_a_pipeline_take_turns_in_one_budget);
fn the_stages_of_a_pipeline_take_turns_in_one_budget(device: Device) {
    let (fixtures, x) = ([0, 1].map(|_| Fixture::new(device, Stack::of(6))), input(device));
    let shared = runtime(device, 8 * MATRIX);
    let models = fixtures.each_ref().map(|fixture| shared.load(fixture.path(), Stack::of(6)).unwrap());
    // A stage that ran as long as the last time would rightly end by fetching for the next.
    for (stage, passes) in [(0, 200), (1, 200), (0, 150)] {
        let expected = fixtures[stage].plain.forward(&x);
        let streamed_after = |passes| {
            (0..passes).for_each(|_| assert_same(&models[stage].forward(&x), &expected));
            shared.report().counters.streamed_bytes
        };
        assert_eq!(
            streamed_after(passes),
            streamed_after(10),
            "stage {stage} never became resident:\n{}",
            shared.report()
        );
    }
    assert_streamed(&shared);
}

#[test]
fn models_in_one_runtime_may_have_their_own_patterns() {
    let fixture = Fixture::new(Device::Cpu, Stack::of(4));
    let shared = Runtime::new(config(Device::Cpu, 5 * MATRIX).exclude(["layers.0"])).unwrap();
    let _first = shared.load(fixture.path(), Stack::of(4)).unwrap();
    assert_fails(shared.offload(fixture.twin().0.layers), &["`layers.0` matches no weight"]);
    let _second = shared.with_patterns(&[], &["0"]).offload(fixture.twin().0.layers).unwrap();
    assert_eq!(shared.report().memory.weight_bytes, 2 * fixture.weight_bytes());
}

on_each_device!(forecasts_fall_with_the_budget_and_run_nothing);
fn forecasts_fall_with_the_budget_and_run_nothing(device: Device) {
    let fixture = Fixture::new(device, Stack::of(16));
    let model = fixture.load(4 * MATRIX);
    let forecasts = [2, 8, 17].map(|matrices| model.runtime().forecast(matrices * MATRIX).unwrap());
    assert!(forecasts.windows(2).all(|pair| pair[0].pass_seconds > pair[1].pass_seconds), "{forecasts:?}");
    assert!(forecasts.iter().all(|forecast| forecast.held_bytes <= forecast.budget_bytes && !forecast.is_measured));
    assert_eq!((forecasts[2].streamed_bytes, model.runtime().report().memory.peak_held_bytes), (0, 0));
    assert_fails(model.runtime().forecast(100), &["smallest that works"]);
}

on_each_device!(a_generous_slowdown_buys_memory);
fn a_generous_slowdown_buys_memory(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(16)), input(device));
    let model = fixture.load_with(config(device, 32 * MATRIX).max_slowdown(1e5)).unwrap();
    (0..4).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
    assert!(model.runtime().report().memory.peak_held_bytes < 3 * MATRIX);
}

on_each_device!(a_progress_callback_follows_a_load_to_its_end);
fn a_progress_callback_follows_a_load_to_its_end(device: Device) {
    let (fixture, seen) = (Fixture::new(device, Stack::of(8)), Arc::new(Mutex::new(Vec::new())));
    let log = seen.clone();
    let model =
        fixture.load_with(config(device, 9 * MATRIX).on_progress(move |progress| log.lock().unwrap().push(progress)));
    let (seen, total) = (seen.lock().unwrap(), fixture.weight_bytes());
    assert!(seen.is_sorted_by_key(|progress| progress.done_bytes) && seen.len() == 16);
    assert_eq!((seen[15].done_bytes, seen[15].total_bytes), (total, total));
    assert_eq!(model.unwrap().runtime().report().memory.held_bytes, total);
}

on_each_device!(a_budget_that_is_raised_while_idle_is_filled_before_the_next_pass);
fn a_budget_that_is_raised_while_idle_is_filled_before_the_next_pass(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(16)), input(device));
    let model = fixture.load(4 * MATRIX);
    let moved_after = |passes| {
        (0..passes).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
        let counters = model.runtime().report().counters;
        counters.streamed_bytes + counters.loaded_bytes
    };
    let before = moved_after(3);
    model.runtime().set_budget(Budget::OfWeights(1.0)).unwrap();
    assert!(moved_after(0) > before && moved_after(0) == moved_after(2));
}

on_each_device!(after_a_warm_up_a_pass_loads_nothing_and_waits_for_no_guess);
fn after_a_warm_up_a_pass_loads_nothing_and_waits_for_no_guess(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(40)), input(device));
    let (model, order) = (fixture.load(26 * MATRIX), || (0..30).rev());
    model.runtime().warm_up(|| model.run(&x, order())).unwrap();
    model.runtime().pause_profiling();
    let before = model.runtime().report().counters;
    assert_same(&model.run(&x, order()), &fixture.plain.run(&x, order()));
    let after = model.runtime().report().counters;
    assert_eq!((after.loaded_bytes, after.demand_loads), (before.loaded_bytes, before.demand_loads));

    let whole = fixture.load(41 * MATRIX);
    whole.runtime().warm_up(|| ()).unwrap();
    assert_eq!(whole.runtime().report().counters.loaded_bytes, fixture.weight_bytes());
}

#[test]
fn a_library_can_leave_out_the_variables() {
    alone(|| {
        // SAFETY: this process runs only this test.
        unsafe { std::env::set_var("FT_BUDGET", "nonsense") };
        assert_fails(Runtime::new(Config::new().device(Device::Cpu)), &["FT_BUDGET"]);
        assert!(Runtime::new(Config::new().device(Device::Cpu).ignore_environment()).is_ok());
    });
}

on_each_device!(a_model_that_has_come_to_rest_still_counts_passes_and_follows_writes_and_budgets);
fn a_model_that_has_come_to_rest_still_counts_passes_and_follows_writes_and_budgets(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    for model in fixture.both_ways(fixture.weight_bytes()) {
        let twin = fixture.twin().0;
        let run = |passes| (0..passes).for_each(|_| assert_same(&model.forward(&x), &twin.forward(&x)));
        run(21);
        assert_eq!(model.runtime().counters().passes, 20);
        tch::no_grad(|| drop([&*model, &twin].map(|it| it.layers[3].ws.get(1).cos_())));
        run(2);
        for bytes in [3 * MATRIX, fixture.weight_bytes()] {
            model.runtime().set_budget(Budget::Bytes(bytes)).unwrap();
            run(12);
            assert!(model.runtime().report().memory.peak_held_bytes <= bytes);
        }
    }
}
