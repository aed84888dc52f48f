//! Threads, panics, and things that are dropped in any order.

use flextensor::{Config, Runtime};
use flextensor_tests::*;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use tch::{Device, Tensor, nn};

on_each_device!(a_model_may_be_built_run_and_dropped_on_different_threads);
fn a_model_may_be_built_run_and_dropped_on_different_threads(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    let (path, expected) = (fixture.path(), fixture.plain.forward(&x));
    let model = thread::spawn(move || runtime(device, 2 * MATRIX).load(path, Stack::of(8)).unwrap()).join().unwrap();
    let (model, output) =
        thread::spawn(move || (model.forward(&x), model)).join().map(|(y, model)| (model, y)).unwrap();
    assert_streamed(model.runtime());
    thread::spawn(move || drop(model)).join().unwrap();
    assert_same(&output, &expected);
}

on_each_device!(two_threads_with_two_models_share_one_budget);
fn two_threads_with_two_models_share_one_budget(device: Device) {
    for budget in [MATRIX + 10_240, 5 * MATRIX] {
        let shared = runtime(device, budget);
        let work = || {
            let (fixture, x) = (Fixture::new(device, Stack::of(6)), input(device));
            let (model, expected) = (shared.load(fixture.path(), Stack::of(6)).unwrap(), fixture.plain.forward(&x));
            (0..100).for_each(|_| assert_same(&model.forward(&x), &expected));
        };
        thread::scope(|scope| drop([scope.spawn(work), scope.spawn(work)]));
        assert_streamed(&shared);
        assert_eq!(shared.report().memory.held_bytes, 0);
    }
}

on_each_device!(a_panic_inside_a_block_leaks_nothing);
fn a_panic_inside_a_block_leaks_nothing(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    let model = fixture.load(MATRIX + 10_240);
    let misshapen =
        || flextensor::block("third", &*model, || model.run(&x, 0..3).narrow(1, 0, 5).apply(&model.layers[3]));
    assert!(catch_unwind(AssertUnwindSafe(misshapen)).is_err());
    assert_same(&model.forward(&x), &fixture.plain.forward(&x));
    // This waits for every hold to end.
    model.runtime().set_budget(flextensor::Budget::Bytes(3 * MATRIX)).unwrap();
}

#[test]
fn a_panic_in_a_constructor_leaves_the_thread_usable() {
    let fixture = Fixture::new(Device::Cpu, Stack::of(2));
    let load = || runtime(Device::Cpu, 9 * MATRIX).load(fixture.path(), |_| -> Stack { panic!("no such layer") });
    assert!(catch_unwind(AssertUnwindSafe(load)).is_err());
    assert_eq!(Vec::<f32>::try_from(tch::Tensor::ones([2], tch::kind::FLOAT_CPU)).unwrap(), [1.0, 1.0]);
}

on_each_device!(a_tensor_outlives_its_model_and_runtime);
fn a_tensor_outlives_its_model_and_runtime(device: Device) {
    let fixture = Fixture::new(device, Stack::of(8));
    for model in fixture.both_ways(2 * MATRIX) {
        let kept = model.layers[4].ws.get(9);
        drop(model);
        assert_same(&kept, &fixture.plain.layers[4].ws.get(9));
    }
}

on_each_device!(offloading_twice_is_refused_until_the_model_is_released);
fn offloading_twice_is_refused_until_the_model_is_released(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(6)), input(device));
    let (model, vars) = fixture.twin();
    for _ in 0..2 {
        let mut offloaded = flextensor::offload(&vars, config(device, 2 * MATRIX)).unwrap();
        assert_fails(
            flextensor::offload(&model, config(device, 2 * MATRIX)),
            &["layers.0.weight", "offloaded already"],
        );
        assert_same(&model.forward(&x), &fixture.plain.forward(&x));
        assert_streamed(offloaded.runtime());
        offloaded.release(device).unwrap();
        assert_eq!(offloaded.runtime().report().memory.held_bytes, 0);
        assert_fails(flextensor::offload(&vars, config(device, 1000)), &["too small"]);
        assert!(Vec::<f32>::try_from(model.layers[1].ws.view(-1)).is_ok());
    }
    assert_same(&model.forward(&x), &fixture.plain.forward(&x));
}

#[test]
fn a_spill_folder_that_is_missing_is_an_error_at_the_start_and_one_that_goes_missing_loses_nothing() {
    let (fixture, x) = (Fixture::new(Device::Cpu, Stack::of(6)), input(Device::Cpu));
    let ((model, _vars), folder) = (fixture.twin(), fixture.folder.path().join("absent"));
    let start = || Runtime::new(config(Device::Cpu, MATRIX + 10_240).spill_dir(&folder));
    assert_fails(start(), &["spill file", "absent"]);
    std::fs::create_dir(&folder).unwrap();
    let runtime = start().unwrap();
    std::fs::remove_dir(&folder).unwrap();
    assert_fails(runtime.offload(&model), &["spill file", "absent"]);
    assert_same(&model.forward(&x), &fixture.plain.forward(&x));

    let loaded = runtime.load(fixture.path(), Stack::of(6)).unwrap();
    [&model, &*loaded].iter().for_each(|stack| tch::no_grad(|| drop(stack.layers[0].ws.shallow_clone().neg_())));
    assert_fails(loaded.layers[1].ws.f_sum(None), &["spill file"]);
    assert_fails(Vec::<f32>::try_from(loaded.layers[0].ws.get(0)), &["tensor.copy()"]);
    std::fs::create_dir(&folder).unwrap();
    assert_same(&loaded.forward(&x), &model.forward(&x));
    assert!(read_directly(&loaded.layers[0].ws) == read_directly(&model.layers[0].ws));
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_cache_folder_that_cannot_be_written_is_noted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let notes = Runtime::new(config(Device::Cpu, MATRIX).cache_dir(file.path().join("cache"))).unwrap().report().notes;
    assert!(notes[0].contains("not cached") && notes[0].contains("/cache"), "{notes:?}");
}

on_each_device!(a_progress_callback_that_panics_leaves_nothing_in_the_runtime);
fn a_progress_callback_that_panics_leaves_nothing_in_the_runtime(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    let runtime = Runtime::new(config(device, 9 * MATRIX).on_progress(|_| panic!("on purpose"))).unwrap();
    // Its tensors have been released, so their storages are ones that the runtime empties in place.
    let mut released = fixture.load(5 * MATRIX);
    released.release(device).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| runtime.load(fixture.path(), Stack::of(8)).is_ok())).is_err());
    runtime.set_budget(flextensor::Budget::Bytes(3 * MATRIX)).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| runtime.offload(&*released).is_ok())).is_err());
    let memory = runtime.report().memory;
    assert_eq!((memory.weight_bytes, memory.held_bytes), (0, 0));
    assert_same(&released.forward(&x), &fixture.plain.forward(&x));
}

on_each_device!(releasing_and_running_operators_may_happen_at_once);
fn releasing_and_running_operators_may_happen_at_once(device: Device) {
    let (fixture, x, _no_grad) = (Fixture::new(device, Stack::of(6)), input(device), tch::no_grad_guard());
    for round in 0..30 {
        let model = fixture.load(3 * MATRIX);
        let layer = |it: &nn::Linear| nn::Linear { ws: it.ws.detach(), bs: it.bs.as_ref().map(Tensor::detach) };
        let (same, x) = (Stack { layers: model.layers.iter().map(layer).collect() }, x.copy());
        let expected = fixture.plain.forward(&x);
        thread::scope(|scope| {
            scope.spawn(move || (0..5).for_each(|_| assert_same(&same.forward(&x), &expected)));
            thread::sleep(std::time::Duration::from_micros(100 * round));
            model.runtime().release(&model).unwrap();
        });
        assert_eq!(model.runtime().report().memory.weight_bytes, 0);
    }
}

on_each_device!(with_offloading_off_tensors_are_ordinary);
fn with_offloading_off_tensors_are_ordinary(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(4)), input(device));
    let off = || Config::new().device(device).budget("1KB".parse().unwrap()).enabled(false);
    for model in [fixture.load_with(off()).unwrap(), flextensor::offload(fixture.twin().0, off()).unwrap()] {
        assert_same(&model.forward(&x), &fixture.plain.forward(&x));
        assert!(!model.layers[0].ws.data_ptr().is_null());
        assert_eq!(model.runtime().report().memory.weight_bytes, 0);
    }
}

on_each_device!(what_cannot_be_managed_is_reported);
fn what_cannot_be_managed_is_reported(device: Device) {
    let vars = nn::VarStore::new(device);
    let hidden = layer(vars.root() / "hidden");
    let model = (Stack::of(8)(&vars.root()), nn::func(move |x| x.apply(&hidden)));
    let outside = model.0.layers[1].ws.detach();
    let model = flextensor::offload(model, config(device, 2 * MATRIX)).unwrap();
    drop(model.0.forward(&input(device)).apply(&model.1));
    let report = model.runtime().report();
    let unmanaged: Vec<_> = report.unmanaged.iter().map(|tensor| (tensor.name.as_str(), tensor.bytes)).collect();
    assert_eq!(unmanaged, [("1", 0), ("0.layers.1.weight", MATRIX)]);
    assert!(report.to_string().contains("offload_with"));
    assert_streamed(model.runtime());
    assert_same(&outside, &model.0.layers[1].ws);
    assert_fails(flextensor::offload(nn::func(|x| x.relu()), config(device, MATRIX)), &["no tensors"]);
}
