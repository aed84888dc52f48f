//! Packed weights give the same bits. Slow reads make the planner choose them.

use flextensor::report::Memory;
use flextensor::{Budget, Config, Offloaded};
use flextensor_tests::*;
use std::fs;
use std::time::{Duration, Instant};
use tch::{Device, Kind, Tensor, nn};

type Matrices = Vec<Tensor>;

const SIDE: i64 = 384;

fn matrices(kind: Kind, precision: Kind) -> impl Fn(&nn::Path) -> Matrices {
    move |vs| {
        let options = (precision, vs.device());
        (0..40)
            .map(|index| vs.add(&index.to_string(), (Tensor::randn([SIDE, SIDE], options) * 0.04).to_kind(kind), false))
            .collect()
    }
}

fn forward(model: &Matrices) -> Tensor {
    let x = Tensor::ones([1, model[0].size()[0]], (model[0].kind(), model[0].device()));
    model.iter().fold(x, |x, matrix| x.linear(matrix, None::<Tensor>).sin())
}

fn slow(device: Device, share: f64) -> Config {
    Config::new()
        .device(device)
        .budget(Budget::OfWeights(share))
        .host_budget(Budget::Bytes(0))
        .max_read_rate(100_000_000)
}

/// Runs passes, all of them right, until the plan is as wanted.
fn run_until(model: &Offloaded<Matrices>, expected: &Tensor, is_wanted: impl Fn(Memory) -> bool) {
    let began = Instant::now();
    while !is_wanted(model.runtime().report().memory) {
        assert!(began.elapsed() < Duration::from_secs(40), "it never packed:\n{}", model.runtime().report());
        assert_same(&forward(model), expected);
    }
}

/// The same until the plan packs, and then some more.
fn run_until_packed(model: &Offloaded<Matrices>, plain: &Matrices) {
    let expected = forward(plain);
    run_until(model, &expected, |memory| memory.packed_weight_bytes > 0);
    (0..3).for_each(|_| assert_same(&forward(model), &expected));
    assert_streamed(model.runtime());
}

on_each_device!(every_float_type_packs_and_gives_the_same_bits);
fn every_float_type_packs_and_gives_the_same_bits(device: Device) {
    let (brain, half, single) = (Kind::BFloat16, Kind::Half, Kind::Float);
    for (kind, precision, share) in
        [(brain, brain, 0.8), (half, half, 0.95), (single, single, 0.92), (single, brain, 0.5)]
    {
        let fixture = Fixture::new(device, matrices(kind, precision));
        run_until_packed(&fixture.load_with(slow(device, share)).unwrap(), &fixture.plain);
        assert_eq!(fs::read_dir(fixture.folder.path()).unwrap().count(), 1);
    }
}

on_each_device!(a_packed_weight_can_be_written_saved_and_released);
fn a_packed_weight_can_be_written_saved_and_released(device: Device) {
    let fixture = Fixture::new(device, matrices(Kind::BFloat16, Kind::BFloat16));
    let (twin, vars) = fixture.twin();
    let mut model = flextensor::Runtime::new(slow(device, 0.78)).unwrap().offload_with(twin, &vars).unwrap();
    run_until_packed(&model, &fixture.plain);
    for index in [3, 4, 20] {
        [&*model, &fixture.plain].iter().for_each(|model| drop(model[index].get(5).neg_()));
        assert_same(&forward(&model), &forward(&fixture.plain));
    }
    assert_same(&(&model[7] + &model[8]), &(&fixture.plain[7] + &fixture.plain[8]));
    model.save(fixture.path()).unwrap();
    assert_streamed(model.runtime());
    model.release(device).unwrap();
    [&model, &fixture.load(u64::MAX)].iter().for_each(|model| assert_same(&forward(model), &forward(&fixture.plain)));
}

on_each_device!(parts_of_packed_weights_can_be_read_and_written);
fn parts_of_packed_weights_can_be_read_and_written(device: Device) {
    // These are large enough for an operator to get only a part.
    let matrix = |vs: &nn::Path, at: usize| {
        vs.add(&at.to_string(), Tensor::randn([640, 640], (Kind::BFloat16, device)) / 25, false)
    };
    let fixture = Fixture::new(device, |vs| Vec::from_iter((0..12).map(|at| matrix(vs, at))));
    let rows = Tensor::from_slice(&[600_i64, 3]).to_device(device);
    let uses: [&dyn Fn(&Tensor) -> Tensor; 6] = [
        &|it| it.get(5).neg_(),
        &|it| it.narrow(1, 7, 20).neg_(),
        &|it| it.narrow(0, 160, 160).neg(),
        &|it| it.narrow(0, 160, 160).neg_(),
        &|it| it.index_select(0, &rows),
        &|it| it.view([16, -1]).narrow(1, 0, 100).neg(),
    ];
    for work in uses {
        // The ring has room for a packed weight, but not for a raw one.
        let config = slow(device, 0.15).cache_dir(fixture.folder.path().join("cache"));
        let (model, plain) = (fixture.load_with(config).unwrap(), fixture.twin().0);
        model.runtime().warm_up(|| forward(&model)).unwrap();
        run_until(&model, &forward(&plain), |memory| memory.packed_weight_bytes > memory.weight_bytes * 3 / 4);
        // The ring has those at both ends.
        for at in 5..9 {
            assert_same(&work(&model[at]), &work(&plain[at]));
            assert_same(&model[at].neg(), &plain[at].neg());
        }
        assert_same(&forward(&model), &forward(&plain));
    }
}

#[test]
fn the_cache_is_used_again_and_rebuilt_when_damaged_stale_or_gone() {
    let mut fixture = Fixture::new(Device::Cpu, matrices(Kind::BFloat16, Kind::BFloat16));
    let cache = fixture.folder.path().join("cache");
    let config = || slow(Device::Cpu, 0.3).cache_dir(&cache);
    let files = || {
        let mut files: Vec<_> = fs::read_dir(&cache).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.sort();
        files
            .into_iter()
            .map(|path| (fs::metadata(&path).unwrap().modified().unwrap(), fs::read(&path).unwrap(), path))
            .collect::<Vec<_>>()
    };
    // Two runtimes fill it at once.
    std::thread::scope(|scope| {
        for _ in 0..2 {
            let (model, plain) = (fixture.load_with(config()).unwrap(), fixture.twin().0);
            scope.spawn(move || run_until_packed(&model, &plain));
        }
    });
    let built = files();
    assert_eq!(built.len(), 40);

    let mut flipped = built[0].1.clone();
    flipped[1000] ^= 1;
    fs::write(&built[0].2, flipped).unwrap();
    fs::write(&built[1].2, &built[1].1[..500]).unwrap();
    run_until_packed(&fixture.load_with(config()).unwrap(), &fixture.plain);
    assert!(
        files()
            .iter()
            .zip(&built)
            .enumerate()
            .all(|(at, (now, before))| now.1 == before.1 && (now.0 == before.0) == (at > 1))
    );

    fixture.plain.iter_mut().for_each(|matrix| drop(matrix.neg_()));
    fixture.save();
    let model = fixture.load_with(config()).unwrap();
    run_until_packed(&model, &fixture.plain);
    fs::remove_dir_all(&cache).unwrap();
    (0..2).for_each(|_| assert_same(&forward(&model), &forward(&fixture.plain)));
}

#[test]
fn with_packing_off_or_weights_that_do_not_shrink_nothing_is_packed() {
    let mut fixture = Fixture::new(Device::Cpu, matrices(Kind::BFloat16, Kind::BFloat16));
    // A warm-up returns only once all that is worth packing has been packed.
    let packed = |config: Config, fixture: &Fixture<Matrices, _>| {
        let model = fixture.load_with(config).unwrap();
        model.runtime().warm_up(|| assert_same(&forward(&model), &forward(&fixture.plain))).unwrap();
        model.runtime().report().memory.packed_weight_bytes
    };
    assert!(packed(slow(Device::Cpu, 0.8), &fixture) > 0);
    assert_eq!(packed(slow(Device::Cpu, 0.8).packing(false), &fixture), 0);
    fixture.plain.iter_mut().for_each(|matrix| drop(matrix.view_dtype(Kind::Int16).random_from_(0, 0x3f00)));
    fixture.save();
    assert_eq!(packed(slow(Device::Cpu, 0.8), &fixture), 0);
}

#[test]
fn a_cache_is_not_taken_for_other_weights_with_the_same_size_and_time() {
    let mut fixture = Fixture::new(Device::Cpu, matrices(Kind::BFloat16, Kind::BFloat16));
    let config = slow(Device::Cpu, 0.3).cache_dir(fixture.folder.path().join("cache"));
    run_until_packed(&fixture.load_with(config.clone()).unwrap(), &fixture.plain);
    fixture.plain.iter_mut().for_each(|matrix| drop(matrix.neg_()));
    keeping_the_time(&fixture.path(), || fixture.save());
    run_until_packed(&fixture.load_with(config).unwrap(), &fixture.plain);
}

#[test]
fn a_cache_that_is_changed_during_a_run_is_no_longer_read() {
    let fixture = Fixture::new(Device::Cpu, matrices(Kind::BFloat16, Kind::BFloat16));
    let cache = fixture.folder.path().join("cache");
    let model = fixture.load_with(slow(Device::Cpu, 0.3).max_read_rate(30_000_000).cache_dir(&cache)).unwrap();
    // Some packed weights then stream, which they can do only from the cache.
    run_until(&model, &forward(&fixture.plain), |memory| memory.packed_weight_bytes > memory.resident_weight_bytes);
    for path in fs::read_dir(&cache).unwrap().map(|entry| entry.unwrap().path()) {
        let mut bytes = fs::read(&path).unwrap();
        bytes[1000] ^= 0x40;
        keeping_the_time(&path, || fs::write(&path, bytes).unwrap());
    }
    (0..3).for_each(|_| assert_same(&forward(&model), &forward(&fixture.plain)));
}

#[test]
fn a_cache_of_format_1_is_made_again() {
    let fixture = Fixture::new(Device::Cpu, matrices(Kind::BFloat16, Kind::BFloat16));
    let cache = fixture.folder.path().join("cache");
    let run =
        || run_until_packed(&fixture.load_with(slow(Device::Cpu, 0.3).cache_dir(&cache)).unwrap(), &fixture.plain);
    run();
    let path = fs::read_dir(&cache).unwrap().next().unwrap().unwrap().path();
    let current = fs::read(&path).unwrap();
    // That format's label did not have the checkpoint's time of change.
    let (rest, len) = current.split_last_chunk::<8>().unwrap();
    let (packed, label) = rest.split_at(rest.len() - u64::from_le_bytes(*len) as usize);
    let mut label: serde_json::Value = serde_json::from_slice(label).unwrap();
    label["format"] = 1.into();
    label["source"].as_array_mut().unwrap().truncate(5);
    let label = label.to_string();
    fs::write(&path, [packed, label.as_bytes(), &(label.len() as u64).to_le_bytes()].concat()).unwrap();
    run();
    assert!(fs::read(&path).unwrap() == current);
}

#[test]
fn misaligned_weights_that_keep_streaming_get_aligned_copies_and_still_follow_writes() {
    let fixture = Fixture::new(Device::Cpu, matrices(Kind::Float, Kind::Float));
    let names: Vec<_> = (0..40).map(|at| at.to_string()).collect();
    let tensors = names.iter().zip(&fixture.plain).map(|(name, it)| (name.as_str(), "F32", it.size(), bytes_of(it)));
    let (tensors, expected) = (tensors.collect::<Vec<_>>(), forward(&fixture.plain));
    // From a slow disk, shifting would be too small a share of a pass.
    let (folder, config) = (tempfile::tempdir_in("/dev/shm").unwrap(), Config::new().budget(Budget::OfWeights(0.25)));
    let [misaligned, aligned] = ["misaligned", "aligned"].map(|name| folder.path().join(name));
    write_raw(&misaligned, 4, &tensors);
    let load = |path: &std::path::Path, packing| {
        let runtime = flextensor::Runtime::new(config.clone().device(with_one_thread(Device::Cpu)).packing(packing));
        let model = runtime.unwrap().load(path, matrices(Kind::Float, Kind::Float)).unwrap();
        model.runtime().warm_up(|| assert_same(&forward(&model), &expected)).unwrap();
        model
    };
    let (model, off) = (load(&misaligned, true), load(&misaligned, false));
    off.save(&aligned).unwrap();
    assert_eq!([off, load(&aligned, true)].map(|it| it.runtime().report().memory.realigned_weight_bytes), [0, 0]);
    run_until(&model, &expected, |memory| memory.realigned_weight_bytes > fixture.weight_bytes() / 2);
    (0..3).for_each(|_| assert_same(&forward(&model), &expected));
    let twin = fixture.twin().0;
    model.iter().chain(&twin).for_each(|matrix| drop(matrix.get(7).sin_()));
    assert_same(&forward(&model), &forward(&twin));
    model.revert().unwrap();
    assert_same(&forward(&model), &expected);
}
