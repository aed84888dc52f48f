//! What only a GPU has: a host tier, and models that start on the CPU.

use flextensor::Budget;
use flextensor_tests::*;
use tch::{Device, Kind, Tensor, nn};

#[test]
#[ignore = "needs a GPU"]
fn a_model_on_the_cpu_moves_to_the_gpu_with_its_constants() {
    let device = Device::Cuda(0);
    let construct = |vs: &nn::Path| (Stack::of(8)(vs), Tensor::ones([WIDTH], tch::kind::FLOAT_CPU).cumsum(0, None));
    let (mut fixture, x) = (Fixture::new(Device::Cpu, construct), input(device));
    let (twin, vars) = fixture.twin();
    let models = [runtime(device, 3 * MATRIX).offload_with(twin, &vars), fixture.load_with(config(device, 3 * MATRIX))];
    fixture.vars.set_device(device);
    for model in models.map(Result::unwrap) {
        (0..3).for_each(|_| {
            assert_same(&(model.0.forward(&x) + &model.1), &(fixture.plain.0.forward(&x) + fixture.plain.1.to(device)))
        });
        assert_streamed(model.runtime());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_short_host_budget_streams_from_disk_and_spills_there() {
    let device = Device::Cuda(0);
    let construct = |vs: &nn::Path| -> Vec<_> {
        (0..8).map(|index| nn::linear(vs / index, 3000, 3000, Default::default())).collect()
    };
    let (fixture, x) = (Fixture::new(device, construct), Tensor::randn([512, 3000], (Kind::Float, device)));
    let run =
        |layers: &Vec<nn::Linear>| tch::no_grad(|| layers.iter().fold(x.copy(), |x, layer| x.apply(layer).tanh()));
    for (host, pinned) in [(16 << 20, true), (100 << 20, true), (1 << 30, false)] {
        let model =
            fixture.load_with(config(device, 80 << 20).host_budget(Budget::Bytes(host)).pinned_memory(pinned)).unwrap();
        (0..5).for_each(|_| assert_same(&run(&model), &run(&fixture.plain)));
        [&*model, &fixture.plain].iter().for_each(|layers| tch::no_grad(|| drop(layers[2].ws.shallow_clone().neg_())));
        (0..2).for_each(|_| assert_same(&run(&model), &run(&fixture.plain)));
        tch::no_grad(|| drop(fixture.plain[2].ws.shallow_clone().neg_()));
        assert!(model.runtime().report().memory.host_bytes <= host);
        assert_streamed(model.runtime());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn tchs_own_autocast_may_use_its_cached_casts_again() {
    let device = Device::Cuda(0);
    let (fixture, x) = (Fixture::new(device, Stack::of(6)), input(device));
    fixture.assert_same_under(3 * MATRIX, |model| tch::autocast(true, || model.forward(&model.forward(&x))));
}
