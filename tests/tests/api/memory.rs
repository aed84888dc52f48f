//! Devices' memory, and estimates of working memory.

use flextensor::memory::{Estimate, Usage, peak_bytes};
use flextensor::{Config, Runtime, parse_device};
use flextensor_tests::*;
use tch::nn::{self, ModuleT};
use tch::{Device, Kind, Tensor};

#[test]
fn devices_parse_and_fall_back_only_when_asked() {
    assert_eq!(parse_device(" CUDA:1").unwrap(), Device::Cuda(1));
    assert_eq!(parse_device("auto").unwrap(), Device::cuda_if_available());
    assert_fails(parse_device("gpu"), &["`gpu` is not a device"]);
    for device in [Device::Cuda(99), parse_device("mps").unwrap()] {
        assert!(Runtime::new(Config::new().device(device)).is_err() && Usage::of(device).is_err());
        let runtime = Runtime::new(Config::new().device(device).cpu_fallback(true)).unwrap();
        assert_eq!(runtime.device(), Device::Cpu);
        assert!(runtime.report().notes[0].starts_with("running on the CPU, since"));
    }
}

on_each_device!(usage_counts_a_tensor_and_prints);
fn usage_counts_a_tensor_and_prints(device: Device) {
    let _tensor = Tensor::ones([64 << 20], (Kind::Uint8, device));
    let usage = Usage::of(device).unwrap();
    assert!(64 << 20 <= usage.allocated_bytes && usage.allocated_bytes <= usage.reserved_bytes.min(usage.peak_bytes));
    assert!(0 < usage.free_bytes && usage.free_bytes < usage.total_bytes);
    assert!(
        usage.to_string().starts_with(&usage.device) && serde_json::to_value(&usage).unwrap()["peak_bytes"].is_u64()
    );
}

on_each_device!(a_peak_counts_tensors_and_backward_passes_but_not_managed_weights);
fn a_peak_counts_tensors_and_backward_passes_but_not_managed_weights(device: Device) {
    let new = |count| Tensor::ones([count, WIDTH, WIDTH], (Kind::Float, device));
    let (inner, outer) = peak_bytes(device, || {
        let _kept = new(1);
        peak_bytes(device, || (0..3).for_each(|_| drop(new(2)))).1
    });
    assert_eq!((inner, outer), (2 * MATRIX, 3 * MATRIX));
    let leaf = new(1).set_requires_grad(true);
    assert!(peak_bytes(device, || leaf.sum(None).backward()).1 >= MATRIX);
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    let (model, _) = (fixture.load(4 * MATRIX), fixture.plain.forward(&x));
    assert!(peak_bytes(device, || tch::no_grad(|| model.forward(&x))).1 < MATRIX / 4);
}

#[track_caller]
fn assert_within_a_tenth(device: Device, sizes: [usize; 2], size: usize, work: impl Fn(i64) -> Tensor) {
    let work = |size: usize| tch::no_grad(|| work(size as i64));
    let estimated = Estimate::probe(device, sizes, work).unwrap().bytes(size);
    let measured = peak_bytes(device, || work(size)).1;
    println!("{device:?}: {estimated} bytes estimated, {measured} measured");
    assert!((estimated as f64 / measured as f64 - 1.0).abs() < 0.1, "{estimated} estimated, {measured} measured");
}

on_each_device!(two_probes_predict_an_mlp_and_a_resnet);
fn two_probes_predict_an_mlp_and_a_resnet(device: Device) {
    let (vars, options) = (nn::VarStore::new(device), (Kind::Float, device));
    let (stack, resnet) = (Stack::of(4)(&vars.root()), tch::vision::resnet::resnet50(&vars.root(), 10));
    assert_within_a_tenth(device, [8, 16], 8192, |rows| stack.forward(&Tensor::ones([rows, WIDTH], options)));
    let images = |count| Tensor::ones([count, 3, 224, 224], options);
    let scale = if device.is_cuda() { 4 } else { 1 };
    assert_within_a_tenth(device, [2 * scale, 4 * scale], 24 * scale, |count| resnet.forward_t(&images(count), false));
}

on_each_device!(a_cost_that_is_not_linear_is_not_underestimated);
fn a_cost_that_is_not_linear_is_not_underestimated(device: Device) {
    let x = |tokens| Tensor::ones([tokens, 512], (Kind::Float, device));
    let attention = |x: Tensor| x.matmul(&x.tr()).softmax(-1, None).matmul(&x);
    assert_within_a_tenth(device, [32, 64], 3000, |tokens| attention(x(tokens)));
    // The pattern of allocations differs at every size.
    let rows = |tokens| (0..tokens).map(|_| x(tokens)).collect::<Vec<_>>();
    assert_within_a_tenth(device, [4, 8], 100, |tokens| rows(tokens).remove(0));
}

#[test]
fn a_formula_gives_what_remains_and_the_largest_batch() {
    let estimate = Estimate::formula(|rows| 1000 + 100 * rows as u64).safety_factor(1.5);
    assert_eq!(estimate.bytes(10), 3000);
    assert_eq!([3000, 2999, 10].map(|bytes| estimate.largest_size(bytes, usize::MAX >> 20)), [Some(10), Some(9), None]);
    assert!(
        estimate.remaining_bytes(Device::Cpu, 1).unwrap() > 0
            && estimate.remaining_bytes(Device::Cpu, 1 << 50).unwrap() < 0
    );
    assert_fails(Estimate::probe(Device::Cpu, [4, 4], drop), &["rising"]);
}
