//! Calls that change the plan get their turn beside busy threads, and callbacks may use the runtime.

use flextensor::{Budget, Runtime};
use flextensor_tests::*;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use tch::{Device, Tensor, nn};

on_each_device!(a_progress_callback_may_use_the_runtime_and_its_other_models);
fn a_progress_callback_may_use_the_runtime_and_its_other_models(device: Device) {
    let (fixture, calls) = (Fixture::new(device, Stack::of(6)), Arc::new(AtomicU64::new(0)));
    let (handle, counted) = (Arc::new(OnceLock::<Runtime>::new()), calls.clone());
    let known = Arc::downgrade(&handle);
    let on_progress = move |_| {
        let handle = known.upgrade().unwrap();
        let (runtime, tensor) = (handle.get().unwrap(), input(device));
        assert!(runtime.report().memory.weight_bytes > 0 && runtime.forecast(Budget::OfWeights(1.0)).is_ok());
        runtime.set_budget(Budget::Bytes(5 * MATRIX)).and_then(|()| runtime.manage(&tensor)).unwrap();
        counted.fetch_add(tensor.ones_like().max().int64_value(&[]) as u64, Relaxed);
    };
    let runtime = handle.get_or_init(|| Runtime::new(config(device, 5 * MATRIX).on_progress(on_progress)).unwrap());
    let (loaded, after_load) = (runtime.load(fixture.path(), Stack::of(6)).unwrap(), calls.load(Relaxed));
    let (offloaded, x) = (runtime.offload(fixture.twin().0).unwrap(), input(device));
    assert!(after_load > 0 && calls.load(Relaxed) > after_load);
    [loaded, offloaded].iter().for_each(|model| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
}

on_each_device!(calls_that_change_the_plan_return_within_a_few_passes_of_each_busy_thread);
fn calls_that_change_the_plan_return_within_a_few_passes_of_each_busy_thread(device: Device) {
    const THREADS: u64 = 16;
    let (fixture, _no_grad) = (Fixture::new(device, Stack::of(48)), tch::no_grad_guard());
    let (model, small) = (fixture.load(12 * MATRIX), Fixture::new(device, Stack::of(2)));
    let (runtime, passes, is_done) = (model.runtime(), &AtomicU64::new(0), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            let layer = |it: &nn::Linear| nn::Linear { ws: it.ws.detach(), bs: it.bs.as_ref().map(Tensor::detach) };
            let (same, x) = (Stack { layers: model.layers.iter().map(layer).collect() }, input(device));
            let expected = fixture.plain.forward(&x);
            scope.spawn(move || {
                with_one_thread(device);
                // A call that starves would otherwise never return.
                while !is_done.load(Relaxed) && passes.fetch_add(1, Relaxed) < 200 * THREADS {
                    assert_same(&same.forward(&x), &expected);
                }
            });
        }
        let calls: [(&str, &dyn Fn()); 5] = [
            ("set_budget", &|| runtime.set_budget(Budget::Bytes(10 * MATRIX)).unwrap()),
            ("keep_resident", &|| drop(runtime.keep_resident(&model.layers[1]).unwrap())),
            ("save", &|| model.save(fixture.folder.path().join("saved.safetensors")).unwrap()),
            ("load", &|| drop(runtime.load(small.path(), Stack::of(2)).unwrap())),
            ("manage", &|| runtime.manage(&small.plain.layers[0].ws.copy()).unwrap()),
        ];
        while passes.load(Relaxed) < 2 * THREADS {
            std::thread::yield_now();
        }
        let waits = calls.map(|(name, call)| {
            let before = passes.load(Relaxed);

            call();
            (name, (passes.load(Relaxed) - before) / THREADS)
        });
        is_done.store(true, Relaxed);
        assert!(passes.load(Relaxed) < 200 * THREADS && waits.iter().all(|(_, passes)| *passes <= 10), "{waits:?}");
        println!("{waits:?}");
    });
    assert_streamed(runtime);
}
