//! Callers that run the same weights share one stream, and models from one checkpoint share their weights.

use flextensor::{Budget, Runtime};
use flextensor_tests::*;
use std::sync::{Barrier, Mutex};
use tch::Device;

const PASSES: u64 = 20;

/// The bytes that stream for one pass, while so many workers each load the checkpoint and run it through `serve`.
fn bytes_a_pass(device: Device, workers: u64, serve: impl Fn(u64, &dyn Fn()) + Sync) -> u64 {
    let (fixture, runtime) = (Fixture::new(device, Stack::of(48)), &runtime(device, 12 * MATRIX));
    let (path, start, serve) = (&fixture.path(), &Barrier::new(workers as usize), &serve);
    std::thread::scope(|scope| {
        for worker in 0..workers {
            let x = input(device);
            let expected = fixture.plain.forward(&x);
            scope.spawn(move || {
                let (_no_grad, _) = (tch::no_grad_guard(), with_one_thread(device));
                let model = runtime.load(path, Stack::of(48)).unwrap();
                start.wait();
                (0..PASSES).for_each(|_| serve(worker, &|| assert_same(&model.forward(&x), &expected)));
                assert_eq!(runtime.report().memory.weight_bytes / MATRIX, 48);
                start.wait();
            });
        }
    });
    assert_streamed(runtime);
    runtime.report().counters.streamed_bytes / workers / PASSES
}

on_each_device!(eight_workers_move_a_quarter_of_the_bytes_for_each_pass);
fn eight_workers_move_a_quarter_of_the_bytes_for_each_pass(device: Device) {
    alone(|| {
        let [one, eight] = [1, 8].map(|workers| bytes_a_pass(device, workers, |_, pass| pass()));
        assert!(eight <= one / 4, "{eight} bytes, against {one}");
    });
}

on_each_device!(workers_that_take_turns_move_no_more_than_one);
fn workers_that_take_turns_move_no_more_than_one(device: Device) {
    let turn = Mutex::new(());
    let [one, three] =
        [1, 3].map(|workers| bytes_a_pass(device, workers, |_, pass| drop(turn.lock().inspect(|_| pass()))));
    assert!(three <= one + one / 8, "{three} bytes, against {one}");
}

on_each_device!(a_caller_that_stops_in_the_middle_of_a_pass_drops_out);
fn a_caller_that_stops_in_the_middle_of_a_pass_drops_out(device: Device) {
    let (fixture, runtime, x) = (Fixture::new(device, Stack::of(24)), runtime(device, 6 * MATRIX), input(device));
    let [first, second] = [(); 2].map(|()| runtime.load(fixture.path(), Stack::of(24)).unwrap().into_parts().0);
    let (expected, halfway, is_done) = (fixture.plain.forward(&x), &Barrier::new(2), &Barrier::new(2));
    std::thread::scope(|scope| {
        let (own, same) = (x.copy(), expected.copy());
        scope.spawn(move || {
            with_one_thread(device);
            drop(first.forward(&own));
            let half = first.run(&own, 0..12);
            halfway.wait();
            is_done.wait();
            assert_same(&first.run(&half, 12..24), &same);
        });
        halfway.wait();
        (0..3).for_each(|_| assert_same(&second.forward(&x), &expected));
        is_done.wait();
    });
}

on_each_device!(a_write_reaches_only_its_own_copy_and_either_may_go_first);
fn a_write_reaches_only_its_own_copy_and_either_may_go_first(device: Device) {
    let (fixture, x, _no_grad) = (Fixture::new(device, Stack::of(8)), input(device), tch::no_grad_guard());
    let write = |stack: &Stack| drop(stack.layers[3].ws.shallow_clone().cos_());
    let written = fixture.twin().0;
    write(&written);
    for (writer, share) in (0..3).flat_map(|writer| [(writer, 0.5), (writer, 1.0)]) {
        let runtime = Runtime::new(config(device, 0).budget(Budget::OfWeights(share))).unwrap();
        let mut models: Vec<_> = (0..3).map(|at| (at, runtime.load(fixture.path(), Stack::of(8)).unwrap())).collect();
        models.iter().for_each(|(_, model)| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
        assert!(runtime.report().counters.loaded_bytes <= fixture.weight_bytes() && runtime.report().models.len() == 1);
        write(&models[writer].1);
        assert_eq!(runtime.report().memory.weight_bytes, fixture.weight_bytes() + MATRIX);
        while !models.is_empty() {
            for (at, model) in &models {
                assert_same(&model.forward(&x), &if *at == writer { &written } else { &fixture.plain }.forward(&x));
            }
            models.remove(0);
        }
        assert_eq!(runtime.report().memory.held_bytes, 0);
    }
}

on_each_device!(a_write_that_would_need_a_second_resident_copy_fails_and_changes_nothing);
fn a_write_that_would_need_a_second_resident_copy_fails_and_changes_nothing(device: Device) {
    let (fixture, x, _no_grad) = (Fixture::new(device, Stack::of(4)), input(device), tch::no_grad_guard());
    let runtime = runtime(device, MATRIX * 5 / 2);
    let models = [(); 2].map(|()| fixture.load_into(&runtime).unwrap());
    let _guards = models.each_ref().map(|model| runtime.keep_resident(&model.layers[1].ws).unwrap());
    for model in &models {
        assert_fails(model.layers[1].ws.shallow_clone().f_neg_(), &["must stay resident"]);
        assert_same(&model.forward(&x), &fixture.plain.forward(&x));
    }
    runtime.set_budget(Budget::Bytes(4 * MATRIX)).unwrap();
    drop(models[0].layers[1].ws.shallow_clone().neg_());
    assert_same(&models[1].forward(&x), &fixture.plain.forward(&x));
}
