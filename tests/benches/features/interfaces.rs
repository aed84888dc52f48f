//! One model, small and large, through each interface.

use crate::models::Chain;
use crate::race::{self, Race, config};
use flextensor::memory::Chunks;
use flextensor::{Opaque, Runtime};
use flextensor_tests::{Fixture, median_seconds};
use tch::kind::FLOAT_CPU;
use tch::{Device, Kind, Tensor, nn};

pub fn run() {
    race::header();
    let savings = [[640; 41], [2048; 41]].map(|widths| each_interface(&widths));
    println!("\n{}", savings.join("\n"));
}

fn each_interface(widths: &[i64]) -> String {
    let (mut fixture, _no_grad) = (Fixture::new(Device::Cpu, Chain::of(widths)), tch::no_grad_guard());
    fixture.vars.freeze();
    let (path, plain, x) = (fixture.path(), &fixture.plain, Tensor::ones([1, widths[0]], FLOAT_CPU));
    let time = |name, runtime: &Runtime, uses, ours: &dyn Fn() -> Tensor, resident: &dyn Fn() -> Tensor| {
        let peer = (name == "`load`, derived").then_some("chain:1");
        Race { name, checkpoint: &path, runtime, uses, peer }.run(|_| ours(), |_| resident());
    };
    let load = |config| {
        let mut model = fixture.load_with(config).unwrap();
        model.var_store_mut().freeze();
        model
    };
    let (quarter, resident) = (|| Runtime::new(config(0.25)).unwrap(), &|| plain.forward(1));
    let bare =
        |layers: &[nn::Linear], x: &Tensor| layers.iter().fold(x.shallow_clone(), |x, layer| x.apply(layer).cos());

    let model = load(config(0.25));
    time("`load`, derived", model.runtime(), 1.0, &|| model.forward(1), resident);
    let model = quarter().load(&path, |vs| Opaque(Chain::of(widths)(vs).0)).unwrap();
    time("`load`, unannotated", model.runtime(), 1.0, &|| bare(&model, &x), resident);
    let model = load(config(0.25));
    let manual = || model.0.chunks(4).fold(x.copy(), |x, four| flextensor::block("four", four, || bare(four, &x)));
    time("Manual blocks", model.runtime(), 1.0, &manual, resident);
    let model = quarter().offload(fixture.twin().0).unwrap();
    time("`offload`", model.runtime(), 1.0, &|| model.forward(1), resident);

    let profiled = || load(config(0.25).profile_storage_dir(fixture.folder.path().join("profiles")));
    drop([profiled()].map(|model| [(); 4].map(|()| model.forward(1))));
    let model = profiled();
    time("Stored profile", model.runtime(), 1.0, &|| model.forward(1), resident);
    let [_first, model] = [(); 2].map(|()| load(config(0.25).shm_enabled(true)));
    time("Shared, as a follower", model.runtime(), 1.0, &|| model.forward(1), resident);

    let (runtime, twin) = (
        Runtime::new(config(1.0).budget(flextensor::Budget::Bytes(fixture.weight_bytes() / 4))).unwrap(),
        fixture.twin().0,
    );
    twin.0.iter().for_each(|layer| runtime.manage(&layer.ws).unwrap());
    time("Managed tensors", &runtime, 1.0, &|| bare(&twin.0, &x), resident);

    let rows = Tensor::ones([256, widths[0]], FLOAT_CPU);
    let chunked =
        |model: &Chain| model.0.chunks(2).fold(rows.copy(), |x, two| Chunks::count(8).run([&x], |[x]| bare(two, x)));
    let model = load(config(0.25));
    time("8 chunks of 32 rows", model.runtime(), 1.0, &|| chunked(&model), &|| chunked(plain));
    let rows = Tensor::ones([32, widths[0]], FLOAT_CPU).set_requires_grad(true);
    let step = |model: &Chain| {
        tch::with_grad(|| Tensor::run_backward(&[bare(&model.0, &rows).sum(None)], &[&rows], false, false).remove(0))
    };
    let model = load(config(0.25));
    time("Forward and backward, 32 rows", model.runtime(), 2.0, &|| step(&model), &|| step(plain));

    let copy = fixture.folder.path().join("copy.safetensors");
    let saving = median_seconds(3, || model.save(&copy).unwrap());
    let bytes = std::fs::read(&copy).unwrap();
    let writing = median_seconds(3, || {
        std::fs::write(&copy, &bytes).and_then(|()| std::fs::File::open(&copy)?.sync_all()).unwrap()
    });

    let mut brain = Fixture::new(Device::Cpu, Chain::of(widths));
    brain.vars.set_kind(Kind::BFloat16);
    brain.save();
    let model = brain.load_with(config(0.25).cache_dir(brain.folder.path().join("cache"))).unwrap();
    let race = Race {
        name: "bf16, packing with a cache",
        checkpoint: &brain.path(),
        runtime: model.runtime(),
        uses: 1.0,
        peer: None,
    };
    race.run(|_| model.forward(1), |_| brain.plain.forward(1));
    format!(
        "- Saving {} MB: {:.0} ms; writing as much from RAM: {:.0} ms.",
        bytes.len() / 1_000_000,
        saving * 1e3,
        writing * 1e3
    )
}
