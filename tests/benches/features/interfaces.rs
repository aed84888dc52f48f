//! One model, small and large, through each interface.

use crate::disk;
use crate::models::{Chain, bare};
use crate::race::{self, Race, config};
use flextensor::memory::Chunks;
use flextensor::{Budget, Config, Offloaded, Opaque, Runtime};
use flextensor_tests::{Fixture, median_seconds, medians};
use tch::kind::FLOAT_CPU;
use tch::{Device, Kind, Tensor, nn};

pub fn run() {
    race::header();
    let _no_grad = tch::no_grad_guard();
    let savings = [[640; 41], [2048; 41]].map(|widths| {
        let mut fixture = Fixture::new(Device::Cpu, Chain::of(&widths));
        fixture.vars.freeze();
        each_interface(&fixture, &widths);
        let saving = race::is_wanted("Saving").then(|| saving(&fixture));
        packing(fixture);
        saving.unwrap_or_default()
    });
    println!("\n{}", savings.join("\n"));
}

type Layers<F> = Fixture<Chain, F>;

fn load(fixture: &Layers<impl Fn(&nn::Path) -> Chain>, config: Config) -> Offloaded<Chain> {
    let mut model = fixture.load_with(config).unwrap();
    model.var_store_mut().freeze();
    model
}

fn each_interface(fixture: &Layers<impl Fn(&nn::Path) -> Chain>, widths: &[i64]) {
    let (path, plain, x) = (fixture.path(), &fixture.plain, Tensor::ones([1, widths[0]], FLOAT_CPU));
    let time = |name: &str, runtime: &Runtime, uses, ours: &dyn Fn() -> Tensor, resident: &dyn Fn() -> Tensor| {
        let peer = (name == "`load`, derived").then_some("chain:1");
        Race { name, checkpoint: &path, runtime, uses, peer }.run(|_| ours(), |_| resident());
    };
    let case = |name, run: &dyn Fn(&str)| race::is_wanted(name).then(|| run(name));
    let (quarter, resident) = (|| Runtime::new(config(0.25)).unwrap(), &|| plain.forward(1));
    let time_forward =
        |name: &str, model: Offloaded<Chain>| time(name, model.runtime(), 1.0, &|| model.forward(1), resident);

    case("`load`, derived", &|name| time_forward(name, load(fixture, config(0.25))));
    case("`load`, from a file that `save` aligned", &|name| {
        let aligned = fixture.folder.path().join("aligned.safetensors");
        load(fixture, config(0.25)).save(&aligned).unwrap();
        time_forward(name, quarter().load(&aligned, Chain::of(widths)).unwrap());
    });
    case("`load`, unannotated", &|name| {
        let model = quarter().load(&path, |vs| Opaque(Chain::of(widths)(vs).0)).unwrap();
        time(name, model.runtime(), 1.0, &|| bare(&model, &x), resident);
    });
    case("Manual blocks", &|name| {
        let model = load(fixture, config(0.25));
        let manual = || model.0.chunks(4).fold(x.copy(), |x, four| flextensor::block("four", four, || bare(four, &x)));
        time(name, model.runtime(), 1.0, &manual, resident);
    });
    case("`offload`", &|name| time_forward(name, quarter().offload(fixture.twin().0).unwrap()));
    case("Stored profile", &|name| {
        let profiled = || load(fixture, config(0.25).profile_storage_dir(fixture.folder.path().join("profiles")));
        drop([profiled()].map(|model| [(); 4].map(|()| model.forward(1))));
        time_forward(name, profiled());
    });
    case("Shared, as a follower", &|name| {
        let [_first, follower] = [(); 2].map(|()| load(fixture, config(0.25).shm_enabled(true)));
        time_forward(name, follower);
    });
    case("Managed tensors", &|name| {
        let runtime = Runtime::new(config(1.0).budget(Budget::Bytes(fixture.weight_bytes() / 4))).unwrap();
        let twin = fixture.twin().0;
        twin.0.iter().for_each(|layer| runtime.manage(&layer.ws).unwrap());
        time(name, &runtime, 1.0, &|| bare(&twin.0, &x), resident);
    });
    case("8 chunks of 32 rows", &|name| {
        let (model, rows) = (load(fixture, config(0.25)), Tensor::ones([256, widths[0]], FLOAT_CPU));
        let chunked = |model: &Chain| {
            model.0.chunks(2).fold(rows.copy(), |x, two| Chunks::count(8).run([&x], |[x]| bare(two, x)))
        };
        time(name, model.runtime(), 1.0, &|| chunked(&model), &|| chunked(plain));
    });
    case("Forward and backward, 32 rows", &|name| {
        let (model, rows) =
            (load(fixture, config(0.25)), Tensor::ones([32, widths[0]], FLOAT_CPU).set_requires_grad(true));
        let step = |model: &Chain| {
            tch::with_grad(|| {
                Tensor::run_backward(&[bare(&model.0, &rows).sum(None)], &[&rows], false, false).remove(0)
            })
        };
        time(name, model.runtime(), 2.0, &|| step(&model), &|| step(plain));
    });
}

fn saving(fixture: &Layers<impl Fn(&nn::Path) -> Chain>) -> String {
    let (model, copy) = (load(fixture, config(0.25)), fixture.folder.path().join("copy.safetensors"));
    let bytes = std::fs::read(fixture.path()).unwrap();
    let write = || std::fs::write(&copy, &bytes).and_then(|()| std::fs::File::open(&copy)?.sync_all()).unwrap();
    let round = |_| {
        [&|| model.save(&copy).unwrap(), &write as &dyn Fn()].map(|work| {
            let milliseconds = 1e3 * median_seconds(1, work);
            std::fs::remove_file(&copy).unwrap();
            milliseconds
        })
    };
    let [saving, writing] = medians((0..5).map(round));
    let (megabytes, reading) = (bytes.len() / 1_000_000, 1e3 * bytes.len() as f64 / disk::rate(&fixture.path()));
    format!(
        "- Saving {megabytes} MB: {saving:.0} ms. Reading as much takes {reading:.0} ms, and writing it from RAM {writing:.0}."
    )
}

fn packing(mut fixture: Layers<impl Fn(&nn::Path) -> Chain>) {
    let name = "bf16, packing with a cache";
    if !race::is_wanted(name) {
        return;
    }
    fixture.vars.set_kind(Kind::BFloat16);
    fixture.save();
    let model = fixture.load_with(config(0.25).cache_dir(fixture.folder.path().join("cache"))).unwrap();
    let race = Race { name, checkpoint: &fixture.path(), runtime: model.runtime(), uses: 1.0, peer: None };
    race.run(|_| model.forward(1), |_| fixture.plain.forward(1));
}
