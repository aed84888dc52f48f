//! Tensors and modules that join a runtime at any time.

use flextensor::{Budget, Runtime};
use flextensor_tests::*;
use tch::{Device, Kind, Tensor, nn};

fn matrix(device: Device) -> Tensor {
    Tensor::randn([WIDTH, WIDTH], (Kind::Float, device))
}

on_each_device!(managed_tensors_move_out_and_back_with_their_writes);
fn managed_tensors_move_out_and_back_with_their_writes(device: Device) {
    let (runtime, plain) = (runtime(device, 4 * MATRIX), [(); 12].map(|()| matrix(device)));
    let managed = plain.each_ref().map(Tensor::copy);
    managed.iter().for_each(|tensor| runtime.manage(tensor).unwrap());
    for round in 0..8 {
        for at in (0..12).map(|step| step * 5 % 12) {
            for tensors in [&plain, &managed] {
                drop(tensors[at].get(round).g_add_(&tensors[(at + 1) % 12].get(0)));
            }
        }
    }
    managed.iter().zip(&plain).for_each(|(managed, plain)| assert_same(managed, plain));
    assert_streamed(&runtime);
    runtime.release(&managed[0]).unwrap();
    assert_eq!(Vec::<f32>::try_from(managed[0].to(Device::Cpu).view(-1)).unwrap().len(), 65536);
    drop(managed);
    assert_eq!(runtime.report().memory.held_bytes, 0);
}

on_each_device!(a_growing_cache_shares_the_budget_with_a_model_without_a_plan_for_each_step);
fn a_growing_cache_shares_the_budget_with_a_model_without_a_plan_for_each_step(device: Device) {
    let (fixture, _no_grad) = (Fixture::new(device, Stack::of(8)), tch::no_grad_guard());
    let (model, x) = (fixture.load(5 * MATRIX), input(device));
    let generate = |model: &Stack, runtime: Option<&Runtime>| {
        let mut caches = [(); 8].map(|()| x.copy());
        (0..40).fold(x.copy(), |x, _| {
            caches.iter_mut().zip(&model.layers).fold(x, |x, (cache, layer)| {
                *cache = Tensor::cat(&[&*cache, &x.apply(layer)], 0);
                runtime.iter().for_each(|runtime| runtime.manage(cache).unwrap());
                x.matmul(&cache.tr()).softmax(-1, None).matmul(cache).tanh()
            })
        })
    };
    assert_same(&generate(&model, Some(model.runtime())), &generate(&fixture.plain, None));
    assert_streamed(model.runtime());
    let counters = model.runtime().report().counters;
    assert!(counters.spilled_bytes > 0 && counters.passes == 39 && counters.plans < 20, "{counters:?}");
}

on_each_device!(a_module_added_later_is_managed_too);
fn a_module_added_later_is_managed_too(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(9)), input(device));
    let (mut twin, _) = fixture.twin();
    let later = twin.layers.split_off(4);
    let mut model = runtime(device, 3 * MATRIX).offload(twin).unwrap();
    drop(model.forward(&x));
    model.layers.extend(later);
    model.runtime().manage(&model).unwrap();
    (0..8).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
    assert_eq!(model.runtime().report().memory.weight_bytes, fixture.weight_bytes());
    assert_streamed(model.runtime());
}

on_each_device!(what_cannot_be_managed_is_refused_and_left_whole);
fn what_cannot_be_managed_is_refused_and_left_whole(device: Device) {
    let (runtime, large) = (runtime(device, MATRIX / 2), matrix(device));
    let (before, halves) = (large.copy(), large.copy().chunk(2, 0));
    assert_fails(runtime.manage(&large), &["too small", "one operator needs"]);
    assert_fails(runtime.manage(&halves[0]), &["shares its memory"]);
    assert_same(&large, &before);
    runtime.set_budget(Budget::Bytes(MATRIX)).unwrap();
    runtime.manage(&halves).unwrap();
    assert_same(&Tensor::cat(&halves, 0), &before);
}

on_each_device!(keeping_resident_is_counted_and_reaches_all_of_a_module);
fn keeping_resident_is_counted_and_reaches_all_of_a_module(device: Device) {
    let fixture = Fixture::new(device, |vs: &nn::Path| [0, 1, 2, 3].map(|at| Stack::of(3)(&(vs / at))));
    let (model, x) = (fixture.load(5 * MATRIX), input(device));
    let runtime = model.runtime();
    let (first, second) = (runtime.keep_resident(&model[1]).unwrap(), runtime.keep_resident(&model[1]).unwrap());
    assert_fails(runtime.keep_resident(&model[2]), &["too small", "must stay resident"]);
    drop(first);
    for _ in 0..4 {
        model.iter().zip(&fixture.plain).for_each(|(stack, plain)| assert_same(&stack.forward(&x), &plain.forward(&x)));
    }
    let blocks = runtime.report().blocks;
    assert_eq!(blocks.iter().find(|block| block.name.starts_with("1.")).unwrap().streamed_bytes, 0);
    assert!(runtime.set_budget(Budget::Bytes(2 * MATRIX)).is_err());
    drop(second);
    runtime.set_budget(Budget::Bytes(2 * MATRIX)).unwrap();
    assert_streamed(runtime);
}

on_each_device!(a_stash_keeps_every_tensor_whatever_its_size_age_or_name);
fn a_stash_keeps_every_tensor_whatever_its_size_age_or_name(device: Device) {
    let runtime = runtime(device, MATRIX);
    let (mut stash, options) = (runtime.stash(), (Kind::Float, device));
    let mut tensors = vec![
        (String::new(), Tensor::randn([0], options)),
        ("../one".into(), Tensor::randn([], options)),
        ("over the budget".into(), Tensor::randn([4 * WIDTH, WIDTH], options).tr()),
    ];
    tensors.extend((0..300).map(|index| (index.to_string(), Tensor::randn([index], options))));
    tensors.iter().for_each(|(name, tensor)| stash.schedule(name, &tensor.copy()).unwrap());
    assert_fails(stash.schedule("7", &tensors[0].1), &["named `7`"]);
    assert_same(&stash.retrieve("299").unwrap(), &tensors.pop().unwrap().1);
    assert_eq!((stash.process().unwrap(), stash.process().unwrap()), (302, 0));
    assert_eq!(runtime.report().memory.held_bytes, 0);
    tensors.iter().for_each(|(name, tensor)| assert_same(&stash.retrieve(name).unwrap(), tensor));
    assert_fails(stash.retrieve("7"), &["no tensor named `7`"]);
}

on_each_device!(a_stashed_tensor_that_is_held_elsewhere_stays_ordinary);
fn a_stashed_tensor_that_is_held_elsewhere_stays_ordinary(device: Device) {
    let (mut stash, mut tensor) = (runtime(device, MATRIX).stash(), matrix(device));
    let before = tensor.copy();
    stash.schedule("a", &tensor).unwrap();
    stash.process().unwrap();
    drop(tensor.zero_());
    assert_same(&stash.retrieve("a").unwrap(), &before);
}

#[test]
#[ignore = "needs a GPU"]
fn a_cpu_input_follows_a_weight_to_the_gpu() {
    let device = Device::Cuda(0);
    let construct = |vs: &nn::Path| (nn::embedding(vs / "table", 900, WIDTH, Default::default()), Stack::of(6)(vs));
    let (fixture, x) = (Fixture::new(device, construct), input(Device::Cpu).set_requires_grad(true));
    let (model, plain, ids) = (fixture.load(3 * MATRIX), &fixture.plain, Tensor::from_slice(&[5_i64, 700]));
    assert_same(&ids.apply(&model.0), &ids.to(device).apply(&plain.0));
    let y = x.apply(&model.1.layers[0]);
    assert_same(&y, &x.to(device).apply(&plain.1.layers[0]));
    y.sum(None).backward();
    assert!(x.grad().defined() && model.1.layers[0].ws.type_as(&x).device() == Device::Cpu);
}

#[test]
fn tensors_inherit_nothing_from_a_dropped_model() {
    let (fixture, x) = (Fixture::new(Device::Cpu, Stack::of(4)), input(Device::Cpu));
    let runtime = fixture.load(MATRIX * 3 / 2).runtime().clone();
    let tensors = [(); 8].map(|()| matrix(Device::Cpu));
    let expected = tensors.each_ref().map(|tensor| x.matmul(tensor));
    runtime.manage(&tensors).unwrap();
    tensors.iter().zip(expected).for_each(|(tensor, expected)| assert_same(&x.matmul(tensor), &expected));
}

#[test]
fn the_spill_file_takes_no_more_room_than_what_it_holds() {
    let folder = tempfile::tempdir().unwrap();
    let mut stash = Runtime::new(config(Device::Cpu, MATRIX).spill_dir(folder.path())).unwrap().stash();
    for rows in 1..=200 {
        drop(stash.retrieve("cache"));
        stash.schedule("cache", &Tensor::ones([rows, 1024], tch::kind::FLOAT_CPU)).unwrap();
        stash.process().unwrap();
    }
    let mut open = std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path());
    let spill = open.find(|path| path.read_link().is_ok_and(|target| target.starts_with(folder.path()))).unwrap();
    assert!(std::os::unix::fs::MetadataExt::blocks(&spill.metadata().unwrap()) * 512 < 3 * 200 * 4096);
}

on_each_device!(keeping_an_opaque_model_resident_reaches_its_variables_or_says_why_not);
fn keeping_an_opaque_model_resident_reaches_its_variables_or_says_why_not(device: Device) {
    let fixture = Fixture::new(device, |vs: &nn::Path| flextensor::Opaque(Stack::of(4)(vs)));
    let (kept, x) = (fixture.load(7 * MATRIX), input(device));
    let runtime = kept.runtime();
    let other = runtime.load(Fixture::new(device, Stack::of(4)).path(), Stack::of(4)).unwrap();
    let _resident = runtime.keep_resident(&kept).unwrap();
    assert!(runtime.report().memory.resident_weight_bytes >= fixture.weight_bytes());
    let streamed = [(); 2].map(|()| {
        (0..10).for_each(|_| assert_same(&kept.forward(&x), &fixture.plain.forward(&x)));
        runtime.report().counters.streamed_bytes
    });
    assert_eq!(streamed[0], streamed[1]);
    assert_fails(runtime.keep_resident(&other), &["too small"]);
    assert_fails(runtime.keep_resident(&*kept), &["hides its tensors", "`Offloaded`"]);
    assert_fails(runtime.release(&*kept), &["hides its tensors"]);
}

#[test]
fn writing_a_row_of_a_streamed_tensor_spills_only_that_row() {
    let runtime = runtime(Device::Cpu, MATRIX * 3 / 2);
    let (caches, plain) = ([(); 3].map(|()| Tensor::zeros([WIDTH, WIDTH], tch::kind::FLOAT_CPU)), matrix(Device::Cpu));
    runtime.manage(&caches).unwrap();
    let before = runtime.report().counters.spilled_bytes;
    (0..WIDTH).for_each(|row| caches.iter().for_each(|cache| cache.get(row).copy_(&plain.get(row))));
    caches.iter().for_each(|cache| assert!(read_directly(cache) == bytes_of(&plain) && cache.equal(&plain)));
    assert!(runtime.report().counters.spilled_bytes - before <= 6 * MATRIX);
    assert_streamed(&runtime);
}

on_each_device!(a_tensor_streams_again_if_its_guard_goes_right_after_it_has_grown);
fn a_tensor_streams_again_if_its_guard_goes_right_after_it_has_grown(device: Device) {
    let (runtime, mut tensor) =
        (runtime(device, 20 * MATRIX), Tensor::zeros([4 * WIDTH, WIDTH], (Kind::Float, device)));
    runtime.manage(&tensor).unwrap();
    let guard = runtime.keep_resident(&tensor).unwrap();
    drop((tensor.resize_([8 * WIDTH, WIDTH]), guard));
    drop(tensor.fill_(1));
    runtime.set_budget(flextensor::Budget::Bytes(3 * MATRIX)).unwrap();
    assert_same(&tensor.get(2000), &Tensor::ones([WIDTH], (Kind::Float, device)));
}
