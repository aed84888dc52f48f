//! TorchScript modules, and pipelines that load their own weights.

use crate::formats::archive;
use flextensor::{Config, Runtime};
use flextensor_tests::*;
use std::path::Path;
use tch::{CModule, Device, Kind, TchError, Tensor, nn};

/// Hides its weights, as those of rust-bert do.
struct Pipeline {
    stack: Stack,
    positions: Tensor,
    _vars: nn::VarStore,
}

impl Pipeline {
    fn new(path: &Path, device: Device, construct: impl Fn(&nn::Path) -> Stack, kind: Kind) -> Result<Self, TchError> {
        let mut vars = nn::VarStore::new(device);
        let (stack, positions) = (construct(&vars.root()), Tensor::ones([WIDTH], (kind, device)).cumsum(0, kind).sin());
        vars.load(path)?;
        vars.set_kind(kind);
        Ok(Self { stack, positions, _vars: vars })
    }

    fn run(&self, x: &Tensor) -> Tensor {
        self.stack.run(&(x.to_kind(self.positions.kind()) + &self.positions), 0..self.stack.layers.len())
    }
}

fn trace(stack: &Stack, vars: &mut nn::VarStore, path: &Path) {
    vars.freeze();
    let x = Tensor::ones([3, stack.layers[0].ws.size()[1]], (Kind::Float, vars.device()));
    let forward = &mut |inputs: &[Tensor]| vec![stack.run(&inputs[0], 0..stack.layers.len())];
    CModule::create_by_tracing("Stack", "forward", &[x], forward).unwrap().save(path).unwrap();
}

on_each_device!(a_pipeline_that_loads_itself_is_taken_over_with_the_same_bits);
fn a_pipeline_that_loads_itself_is_taken_over_with_the_same_bits(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    let archive = fixture.folder.path().join("rust_model.ot");
    fixture.vars.save(&archive).unwrap();
    for (path, kind) in [(&archive, Kind::Float), (&archive, Kind::BFloat16), (&fixture.path(), Kind::Float)] {
        let new = || Pipeline::new(path, device, Stack::of(8), kind);
        let (plain, mut pipeline) = (new().unwrap(), runtime(device, 2 * MATRIX).take_over(new).unwrap());
        (0..3).for_each(|_| assert_same(&pipeline.run(&x), &plain.run(&x)));
        assert_streamed(pipeline.runtime());
        assert_eq!(pipeline.var_store().len(), 17);
        for it in [&plain, &pipeline] {
            tch::no_grad(|| drop(it.stack.layers[2].ws.shallow_clone().cos_()));
        }
        pipeline.release(device).unwrap();
        assert_same(&pipeline.run(&x), &plain.run(&x));
    }
    let failed = runtime(device, MATRIX).take_over(|| Pipeline::new(&archive, device, Stack::of(9), Kind::Float));
    assert!(format!("{:?}", failed.unwrap_err()).contains("layers.8"));
    assert_fails(runtime(device, MATRIX).take_over(|| "4".parse::<u8>()), &["no tensors"]);
}

on_each_device!(torchscript_modules_run_with_the_same_bits_whether_traced_scripted_or_frozen);
fn torchscript_modules_run_with_the_same_bits_whether_traced_scripted_or_frozen(device: Device) {
    let mut fixture = Fixture::new(device, Stack::of(8));
    let traced = fixture.folder.path().join("traced.pt");
    trace(&fixture.plain, &mut fixture.vars, &traced);
    for (path, width, budget) in
        [(traced, WIDTH, 3 * MATRIX), (archive("scripted.pt"), 16, 4000), (archive("frozen.pt"), 16, 4000)]
    {
        let (plain, module) =
            (CModule::load_on_device(&path, device).unwrap(), runtime(device, budget).load_module(&path).unwrap());
        let disabled = Runtime::new(Config::new().device(device).enabled(false)).unwrap().load_module(&path).unwrap();
        // The executor optimises a graph after a few runs.
        for x in (0..6).map(|_| Tensor::randn([3, width], (Kind::Float, device))) {
            let [expected, found, other] =
                [&plain, &module, &disabled].map(|it: &CModule| it.forward_ts(&[&x]).unwrap());
            [found, other].iter().for_each(|found| assert_same(found, &expected));
        }
        assert_streamed(module.runtime());
        assert_eq!(module.runtime().report().counters.spilled_bytes, 0);
    }
    let named = runtime(device, 4000).with_patterns(&[], &["layers.3"]).load_module(archive("scripted.pt")).unwrap();
    assert!(named.runtime().report().memory.resident_bytes >= 1024);
    for weights in [fixture.path(), archive("views.pt")] {
        assert_fails(runtime(device, MATRIX).load_module(weights), &["no TorchScript module"]);
    }
}

#[test]
fn parameters_that_share_a_storage_are_each_a_variable() {
    let (module, file) = (
        runtime(Device::Cpu, 4000).load_module(archive("sliced.pt")).unwrap(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    module.save(file.path()).unwrap();
    let mut saved = Tensor::read_safetensors(file.path()).unwrap();
    saved.sort_by(|a, b| a.0.cmp(&b.0));
    assert_eq!(Vec::from_iter(saved.iter().map(|(name, _)| name)), ["first", "second"]);
    assert_same(&saved[1].1, &Tensor::arange_start(48, 96, tch::kind::FLOAT_CPU).view([4, 12]));
}

#[test]
fn a_modules_constants_are_not_read_once_for_each_other() {
    alone(|| {
        let layer = |vs: nn::Path| nn::linear(vs, 512, 512, Default::default());
        let mut fixture = Fixture::new(Device::Cpu, |vs| Stack { layers: (0..24).map(|at| layer(vs / at)).collect() });
        let (traced, x) = (fixture.folder.path().join("traced.pt"), [Tensor::ones([3, 512], tch::kind::FLOAT_CPU)]);
        trace(&fixture.plain, &mut fixture.vars, &traced);
        let (before, module) = (bytes_read(), runtime(Device::Cpu, 6 * MIB).load_module(&traced).unwrap());
        assert!(bytes_read() - before < 4 * MIB);
        (0..4).for_each(|_| drop(module.forward_ts(&x).unwrap()));
        // Comparing each pair whole, even once, would read 552 MiB. A wrong guess at the order would waste prefetches.
        assert!(bytes_read() - before < 5 * 24 * MIB, "{} MiB", (bytes_read() - before) / MIB);
        assert!(module.runtime().report().counters.unused_prefetches < 8);
    });
}

#[test]
fn modules_and_pipelines_stay_within_the_budget_while_they_load() {
    alone(|| {
        let layer = |vs: nn::Path| nn::linear(vs, 1024, 1024, Default::default());
        let wide = |vs: &nn::Path| Stack { layers: (0..25).map(|at| layer(vs / at)).collect() };
        let (device, mut fixture) = (Device::Cpu, Fixture::new(Device::Cpu, wide));
        let [archive, traced] = ["model.ot", "traced.pt"].map(|name| fixture.folder.path().join(name));
        fixture.vars.save(&archive).unwrap();
        trace(&fixture.plain, &mut fixture.vars, &traced);
        let (x, runtime) = (Tensor::randn([3, 1024], tch::kind::FLOAT_CPU), || runtime(device, 12 * MIB));
        let expected = runtime().load_module(&traced).unwrap().forward_ts(&[&x]).unwrap();
        let ways: [&dyn Fn() -> Tensor; 2] =
            [&|| runtime().load_module(&traced).unwrap().forward_ts(&[&x]).unwrap(), &|| {
                runtime().take_over(|| Pipeline::new(&archive, device, wide, Kind::Float)).unwrap().stack.forward(&x)
            }];
        for (at, way) in ways.into_iter().enumerate() {
            let (found, growth) = rss_growth(|| tch::no_grad(way));
            assert!(
                found.allclose(&expected, 1e-4, 1e-4, false) && growth < 40 * MIB,
                "{at}: {} of 100 MiB",
                growth / MIB
            );
        }
    });
}
