//! One model from each format, by turns.

use crate::models::{Chain, bare};
use crate::race::config;
use flextensor::{Opaque, Runtime};
use flextensor_tests::{Fixture, assert_same, median_seconds, medians};
use std::path::PathBuf;
use tch::{CModule, Device, Tensor, nn};

type Pass = Box<dyn Fn(&Tensor) -> Tensor>;

pub fn run() {
    let _no_grad = tch::no_grad_guard();
    println!(
        "| Weights, MB | Format | Load, ms | To the first result, over safetensors | Pass, over safetensors |\n|---|---|---|---|---|"
    );
    for widths in [&[768; 41][..], &[2048; 41]] {
        let (mut fixture, x) =
            (Fixture::new(Device::Cpu, Chain::of(widths)), Tensor::ones([1, widths[0]], tch::kind::FLOAT_CPU));
        let paths = [fixture.path(), fixture.folder.path().join("model.ot"), trace(&mut fixture, &x)];
        fixture.vars.save(&paths[1]).unwrap();
        paths.iter().for_each(|path| std::fs::File::open(path).unwrap().sync_all().unwrap());
        let load = |at: usize, runtime: &Runtime| -> Pass {
            let model = match at {
                0 | 1 => runtime.load(&paths[at], |vs| Opaque(Chain::of(widths)(vs))),
                2 => {
                    let module = runtime.load_module(&paths[2]).unwrap();
                    return Box::new(move |x| module.forward_ts(&[x]).unwrap());
                }
                _ => runtime.take_over(|| {
                    let mut vars = nn::VarStore::new(Device::Cpu);
                    let model = Chain::of(widths)(&vars.root());
                    vars.load(&paths[1]).map(|()| model)
                }),
            };
            let model = model.unwrap();
            Box::new(move |x| bare(&model.0.0, x))
        };
        let expected = bare(&fixture.plain.0, &x);
        let time = |at: usize| {
            let (runtime, mut model) = (Runtime::new(config(0.25).packing(false)).unwrap(), None);
            let loading = median_seconds(1, || model = Some(load(at, &runtime)));
            let pass = || assert_same(&model.as_ref().unwrap()(&x), &expected);
            [loading, loading + median_seconds(1, pass), (median_seconds(4, pass), median_seconds(5, pass)).1]
        };
        let rounds = [(); 5].map(|()| [0, 1, 2, 3].map(time));
        let figures = [0, 1, 2, 3].map(|at| medians(rounds.iter().map(|round| round[at])));
        let names = ["safetensors", "zip archive (`.ot`)", "TorchScript", "`take_over` of a `.ot`"];
        for (name, [loading, first, pass]) in names.into_iter().zip(figures) {
            let (megabytes, [_, usual_first, usual_pass]) = (fixture.weight_bytes() / 1_000_000, figures[0]);
            println!(
                "| {megabytes} | {name} | {:.1} | {:.2}× | {:.2}× |",
                1e3 * loading,
                first / usual_first,
                pass / usual_pass
            );
        }
    }
    let (mut tiny, x) =
        (Fixture::new(Device::Cpu, Chain::of(&[16; 41])), [Tensor::ones([1, 16], tch::kind::FLOAT_CPU)]);
    let path = trace(&mut tiny, &x[0]);
    let compiling = median_seconds(5, || drop(CModule::load(&path).unwrap().forward_ts(&x).unwrap()));
    println!(
        "\nPlain tch takes {:.1} ms to the first result of the same TorchScript code on tiny weights.",
        1e3 * compiling
    );
}

/// Returns the path of a module that has the weights as constants.
fn trace(fixture: &mut Fixture<Chain, impl Fn(&nn::Path) -> Chain>, x: &Tensor) -> PathBuf {
    let path = fixture.folder.path().join("traced.pt");
    fixture.vars.freeze();
    let forward = &mut |inputs: &[Tensor]| vec![bare(&fixture.plain.0, &inputs[0])];
    CModule::create_by_tracing("Chain", "forward", &[x.copy()], forward).unwrap().save(&path).unwrap();
    path
}
