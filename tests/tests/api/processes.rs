//! What can be seen only of a whole process: its memory, its limits, and its death.

use crate::sharing::{segments, shared, unique};
use flextensor::memory::Usage;
use flextensor::{Config, Runtime};
use flextensor_tests::*;
use rustix::process::{Resource, Rlimit, setrlimit};
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};
use tch::{Device, Kind, Tensor, nn};

/// Memory on the host and the device, threads, and descriptors.
fn holdings(device: Device) -> [u64; 4] {
    let [host, on_device] = [Device::Cpu, device].map(|device| Usage::of(device).unwrap().allocated_bytes);
    let [threads, descriptors] =
        ["task", "fd"].map(|name| std::fs::read_dir(format!("/proc/self/{name}")).unwrap().count() as u64);
    [host, on_device, threads, descriptors]
}

#[track_caller]
fn assert_flat(device: Device, warm_up: usize, rounds: usize, mut round: impl FnMut(usize)) {
    // Other tests run meanwhile, and libtorch's threads spin while they wait for one that has no core.
    tch::set_num_threads(1);
    (0..warm_up).for_each(&mut round);
    let before = holdings(device);
    (0..rounds).for_each(round);
    let (after, slack) = (holdings(device), [4 << 20, 4 << 20, 0, 0]);
    assert!((0..4).all(|at| after[at] <= before[at] + slack[at]), "from {before:?} to {after:?}");
}

on_each_device!(ten_thousand_passes_leave_everything_flat);
fn ten_thousand_passes_leave_everything_flat(device: Device) {
    alone(|| {
        let (fixture, x, _no_grad) = (Fixture::new(device, Stack::of(3)), input(device), tch::no_grad_guard());
        let model = fixture.load(2 * MATRIX);
        assert_flat(device, 1000, 10_000, |_| model.runtime().manage(&model.forward(&x)).unwrap());
        assert_streamed(model.runtime());
    });
}

on_each_device!(loading_and_dropping_gives_everything_back_even_with_a_prefetch_under_way);
fn loading_and_dropping_gives_everything_back_even_with_a_prefetch_under_way(device: Device) {
    alone(|| {
        let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
        assert_flat(device, 20, 200, |round| {
            let model = fixture.load_with(config(device, 4 * MATRIX).shm_enabled(round % 5 == 0)).unwrap();
            tch::no_grad(|| drop(model.layers[3].ws.get(0).zero_()));
            drop(model.run(&x, 0..round % 9));
        });
    });
}

on_each_device!(host_memory_holds_the_weights_once);
fn host_memory_holds_the_weights_once(device: Device) {
    alone(|| {
        let len = 65 << 20;
        drop(Tensor::ones([1], (Kind::Uint8, device)).max());
        let before = Usage::of(Device::Cpu).unwrap();
        let tensors: Vec<_> = (0..16).map(|value| Tensor::full([len], value, (Kind::Uint8, Device::Cpu))).collect();
        let model = runtime(device, 4 * len as u64).offload(tensors).unwrap();
        for _ in 0..2 {
            assert!(model.iter().zip(0..).all(|(tensor, value)| tensor.max().int64_value(&[]) == value));
        }
        assert_streamed(model.runtime());
        // A GPU's staging buffers, and a few weights on their way to being page-locked.
        let overhead = if device.is_cuda() { 600 << 20 } else { 64 << 20 };
        let peak = Usage::of(Device::Cpu).unwrap().peak_bytes;
        assert!(
            peak <= (before.allocated_bytes + 16 * len as u64 + overhead).max(before.peak_bytes),
            "{peak} after {before}"
        );
    });
}

#[test]
fn a_full_disk_is_an_error_with_the_tensor_intact_until_there_is_room() {
    alone(|| {
        let (fixture, x, _no_grad) =
            (Fixture::new(Device::Cpu, Stack::of(6)), input(Device::Cpu), tch::no_grad_guard());
        let (model, tensor) = (fixture.load(2 * MATRIX), fixture.plain.layers[0].ws.copy());
        let mut stash = model.runtime().stash();
        let limit = |current| setrlimit(Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
        limit(Some(MATRIX / 2));
        [&*model, &fixture.plain].iter().for_each(|stack| drop(stack.layers[2].ws.get(0).zero_()));
        let outcomes = model.layers.iter().map(|layer| x.f_linear(&layer.ws, layer.bs.as_ref()));
        assert_fails(outcomes.collect::<Result<Vec<_>, _>>(), &["cannot write", "spill file", "too large"]);
        assert_fails(model.runtime().manage(&tensor), &["cannot write"]);
        stash.schedule("a", &tensor).unwrap();
        assert_fails(stash.process(), &["cannot write"]);
        limit(None);
        assert_eq!(stash.process().unwrap(), 1);
        [stash.retrieve("a").unwrap(), tensor].iter().for_each(|found| assert_same(found, &fixture.plain.layers[0].ws));
        (0..2).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
    });
}

#[test]
fn a_part_that_cannot_be_written_back_is_never_read_as_it_was() {
    alone(|| {
        let (runtime, cache) = (runtime(Device::Cpu, 4 * MATRIX), Tensor::zeros([64, 32_768], tch::kind::FLOAT_CPU));
        runtime.manage(&cache).unwrap();
        drop(cache.get(0).fill_(1));
        let limit = |current| setrlimit(Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
        limit(Some(0));
        drop(cache.get(5).fill_(2));
        assert!(Vec::<f32>::try_from(cache.get(5)).ok().is_none_or(|row| row[0] == 2.0));
        limit(None);
        assert_eq!(cache.sum(None).double_value(&[]), 3.0 * 32_768.0);
        assert_eq!(Vec::<f32>::try_from(cache.get(5)).unwrap()[0], 2.0);
    });
}

/// Loads slowly enough to be killed at it, and checks its result against a plain model's.
fn replica(folder: &str, name: &str) {
    let (path, x) = (format!("{folder}/model.safetensors"), input(Device::Cpu));
    let mut vars = nn::VarStore::new(Device::Cpu);
    let plain = Stack::of(4)(&vars.root());
    vars.load(&path).unwrap();
    println!("started");
    let config: Config = shared(Device::Cpu, 9 * MATRIX, name).max_read_rate(30_000_000);
    let model = Runtime::new(config).unwrap().load(path, Stack::of(4)).unwrap();
    (0..20).for_each(|_| assert_same(&model.forward(&x), &plain.forward(&x)));
    assert!(model.runtime().report().memory.shared_weight_bytes > 4 * MATRIX);
}

/// `KILL_ROUNDS` sets the number of rounds.
#[test]
fn replicas_that_are_killed_at_any_moment_leave_no_hang_wrong_output_or_segment() {
    if let Some(role) = role() {
        let (folder, name) = role.rsplit_once(' ').unwrap();
        return replica(folder, name);
    }
    let (fixture, name) = (Fixture::new(Device::Cpu, Stack::of(4)), unique("killed"));
    let role = format!("{} {name}", fixture.folder.path().display());
    for round in 0..std::env::var("KILL_ROUNDS").map_or(3, |rounds| rounds.parse().unwrap()) {
        let mut random = (round + 1_u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes().into_iter().rev();
        let mut replicas = [(); 3].map(|()| spawn(&role));
        let mut lines = BufReader::new(replicas[0].stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("started")));
        for victim in replicas.iter_mut().take(1 + round as usize % 3) {
            std::thread::sleep(Duration::from_micros(200 * u64::from(random.next().unwrap())));
            victim.kill().unwrap();
        }
        let began = Instant::now();
        for replica in &mut replicas {
            while replica.try_wait().unwrap().is_none() {
                assert!(began.elapsed() < Duration::from_secs(60), "a replica hangs");
                std::thread::sleep(Duration::from_millis(5));
            }
            let status = replica.wait().unwrap();
            assert!(status.success() || std::os::unix::process::ExitStatusExt::signal(&status) == Some(9), "{status}");
        }
        // Any later run cleans up, whatever its own namespace.
        drop(fixture.load_with(shared(Device::Cpu, 9 * MATRIX, &unique("later"))).unwrap());
        assert!(segments(&name).is_empty());
    }
}
