//! Accumulation, mixed precision, and frozen weights that stream through both passes.

use flextensor::memory::{Estimate, peak_bytes};
use flextensor::training::{Accumulation, GradScaler, autocast};
use flextensor_tests::*;
use serde_json::Value;
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Tensor};

#[test]
fn micro_batches_add_up_to_any_batch_exactly_and_the_last_is_flushed() {
    for (batch, most, rows) in (1..=100).flat_map(|batch| [1, 5, 8, 32, 200].map(|most| (batch, most, 2 * batch + 7))) {
        let accumulation = Accumulation::new(batch, most).unwrap();
        let micro: Vec<_> = accumulation.micro_batches(rows).collect();
        assert!(micro.iter().all(|micro| (1..=most as i64).contains(&micro.rows)));
        assert!(micro.iter().flat_map(|micro| micro.start..micro.start + micro.rows).eq(0..rows as i64));
        assert!(micro.last().unwrap().ends_batch && micro[accumulation.steps() - 1].ends_batch);
        for (index, group) in micro.split_inclusive(|micro| micro.ends_batch).enumerate() {
            assert_eq!(group.iter().map(|micro| micro.rows as usize).sum::<usize>(), batch.min(rows - index * batch));
            assert!((group.iter().map(|micro| micro.weight).sum::<f64>() - 1.0).abs() < 1e-12);
        }
    }
}

#[test]
fn accumulated_gradients_are_those_of_the_whole_batch() {
    let (vars, x) = (nn::VarStore::new(Device::Cpu), Tensor::randn([13, WIDTH], tch::kind::FLOAT_CPU));
    let layer = layer(vars.root());
    let loss = |x: &Tensor| x.apply(&layer).square().mean(None);
    let expected = Tensor::run_backward(&[loss(&x)], &[&layer.ws], false, false);
    let step = Estimate::formula(|rows| 100 * rows as u64);
    let accumulation = Accumulation::within(13, &step, 550).unwrap();
    assert_eq!((accumulation.micro_batch(), accumulation.steps()), (5, 3));
    accumulation
        .micro_batches(13)
        .for_each(|micro| (loss(&x.narrow(0, micro.start, micro.rows)) * micro.weight).backward());
    assert!(layer.ws.grad().allclose(&expected[0], 1e-4, 1e-7, false));
    assert_fails(Accumulation::within(13, &step, 99), &["one row needs 100 B"]);
}

on_each_device!(autocast_takes_a_dtype_nests_and_ends_on_a_panic);
fn autocast_takes_a_dtype_nests_and_ends_on_a_panic(device: Device) {
    let x = input(device);
    let kind = || x.matmul(&x.tr()).kind();
    for outer in [Kind::Half, Kind::BFloat16] {
        let kinds = autocast(device, outer, || (autocast(device, Kind::Float, kind).unwrap(), kind()));
        assert_eq!(kinds.unwrap(), (Kind::Float, outer));
    }
    assert!(std::panic::catch_unwind(|| autocast(device, Kind::Half, || panic!("on purpose"))).is_err());
    assert_eq!(kind(), Kind::Float);
    assert_fails(autocast(device, Kind::Int, kind), &["not Int"]);
}

#[test]
fn the_scaler_matches_pytorchs_step_for_step() {
    let recorded: Value = serde_json::from_str(include_str!("../../data/scaler.json")).unwrap();
    let (number, mut skipped) = (|value: &Value| value.as_f64().unwrap(), 0);
    for run in recorded["runs"].as_array().unwrap() {
        let vars = nn::VarStore::new(Device::Cpu);
        let weight = vars.root().var_copy("weight", &Tensor::from_slice(&[0.5_f32, -1.25, 3.0]));
        let mut optimizer = nn::Sgd::default().build(&vars, 0.01).unwrap();
        let [scale, growth, backoff, interval] =
            ["scale", "growth", "backoff", "interval"].map(|key| number(&run[key]));
        let mut scaler = GradScaler::new(scale as f32, growth, backoff, interval as u32).unwrap();
        for step in run["steps"].as_array().unwrap() {
            optimizer.zero_grad();
            let loss = (weight.to_kind(Kind::Half) * number(&step["slope"])).to_kind(Kind::Float).square().sum(None);
            scaler.scale(&loss).backward();
            scaler.unscale(&optimizer).unwrap();
            skipped += u32::from(!scaler.step(&mut optimizer).unwrap());
            let expected: Vec<_> =
                step["weight"].as_array().unwrap().iter().map(|value| number(value) as f32).collect();
            assert_eq!((scaler.factor(), Vec::try_from(&weight).unwrap()), (number(&step["scale"]) as f32, expected));
            scaler = serde_json::from_str(&serde_json::to_string(&scaler).unwrap()).unwrap();
        }
    }
    assert!(skipped > 5);
}

on_each_device!(frozen_weights_stream_through_backward_and_autocast_keeps_no_copies);
fn frozen_weights_stream_through_backward_and_autocast_keeps_no_copies(device: Device) {
    let mut fixture = Fixture::new(device, Stack::of(24));
    let (mut model, x) = (fixture.load(4 * MATRIX), input(device).set_requires_grad(true));
    fixture.vars.freeze();
    model.var_store_mut().freeze();
    for kind in [Kind::Float, Kind::BFloat16, Kind::Half] {
        let gradient = |model: &Stack| {
            let loss = autocast(device, kind, || model.forward(&x).square().sum(None)).unwrap();
            Tensor::run_backward(&[loss], &[&x], false, false).remove(0)
        };
        drop(gradient(&fixture.plain));
        let (expected, plain_peak) = peak_bytes(device, || gradient(&fixture.plain));
        let (found, peak) = peak_bytes(device, || gradient(&model));
        assert_same(&found, &expected);
        assert!(
            peak < 2 * MATRIX && (kind == Kind::Float || plain_peak > 12 * MATRIX),
            "{kind:?}: {peak}, {plain_peak}"
        );
    }
    assert_streamed(model.runtime());
}

on_each_device!(trained_weights_become_resident_and_learn_the_same_under_autocast);
fn trained_weights_become_resident_and_learn_the_same_under_autocast(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(12)), input(device));
    let model = fixture.load(5 * MATRIX);
    for (stack, vars) in [(&fixture.plain, &fixture.vars), (&model, model.var_store())] {
        let is_frozen = |name: &str| !name.starts_with("layers.5.");
        vars.variables()
            .iter()
            .filter(|(name, _)| is_frozen(name))
            .for_each(|(_, frozen)| drop(frozen.set_requires_grad(false)));
        let mut optimizer = nn::Adam::default().build(vars, 1e-3).unwrap();
        for _ in 0..8 {
            optimizer
                .backward_step(&autocast(device, Kind::BFloat16, || stack.forward(&x).square().mean(None)).unwrap());
        }
    }
    assert_same(&model.layers[5].ws, &fixture.plain.layers[5].ws);
    assert!(model.runtime().report().counters.spilled_bytes <= 2 * MATRIX, "{}", model.runtime().report());
    assert_streamed(model.runtime());
}

on_each_device!(a_backward_pass_uses_the_casts_of_its_own_forward_pass_whatever_has_happened_to_the_weights);
fn a_backward_pass_uses_the_casts_of_its_own_forward_pass_whatever_has_happened_to_the_weights(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(6)), input(device));
    let model = fixture.load(3 * MATRIX);
    let gradients = [(&fixture.plain, &fixture.vars), (&model, model.var_store())].map(|(stack, vars)| {
        let mut optimizer = nn::Sgd::default().build(vars, 0.1).unwrap();
        let loss = || autocast(device, Kind::BFloat16, || stack.forward(&x).square().mean(None)).unwrap();
        let [first, second] = [loss(), loss()];
        optimizer.backward_step(&first);
        optimizer.zero_grad();
        second.backward();
        let third = loss();
        model.runtime().release(&stack.layers[4]).unwrap();
        tch::no_grad(|| drop(stack.layers[4].ws.shallow_clone().neg_()));
        third.backward();
        stack.layers[0].ws.grad()
    });
    assert_same(&gradients[1], &gradients[0]);
    assert_streamed(model.runtime());
}
