//! Weights of which operators need only a part, and one that is larger than the budget, through each interface.

use crate::disk;
use crate::race::{self, Race};
use flextensor::{Offloadable, Runtime};
use flextensor_tests::{Fixture, assert_same, median_seconds, runtime};
use tch::kind::FLOAT_CPU;
use tch::{Device, Tensor, nn};

/// The model at a quarter of its size: loaded, offloaded, and as managed tensors.
fn each_way<M: Offloadable>(
    fixture: &Fixture<M, impl Fn(&nn::Path) -> M>,
    name: &str,
    run: impl Fn(&str, &M, &Runtime),
) {
    for way in ["`load`", "`offload`", "managed"] {
        let (name, runtime) = (format!("{name}, {way}"), runtime(Device::Cpu, fixture.weight_bytes() / 4));
        let model = match way {
            "`load`" => fixture.load_into(&runtime).unwrap().into_parts().0,
            "`offload`" => runtime.offload(fixture.twin().0).unwrap().into_parts().0,
            _ => Some(fixture.twin().0).inspect(|twin| runtime.manage(twin).unwrap()).unwrap(),
        };
        run(&name, &model, &runtime);
    }
}

fn random(vs: &nn::Path, at: usize, shape: &[i64]) -> Tensor {
    (vs / at).add("weight", Tensor::randn(shape, FLOAT_CPU) / 32.0, false)
}

/// Four layers, each of which runs a router and picks two of 32 experts. The picks are even, whatever the router says. Nothing
/// is annotated.
fn experts(width: i64) {
    let shapes = [&[32, 2 * width, width][..], &[32, width, 2 * width], &[32, width]];
    let weight = |vs: &nn::Path, at: usize| random(vs, at, shapes[at % 3]);
    let fixture = Fixture::new(Device::Cpu, |vs| Vec::from_iter((0..12).map(|at| weight(vs, at))));
    let forward = |weights: &[Tensor], pass: usize| {
        weights.chunks(3).enumerate().fold(Tensor::ones([1, width], FLOAT_CPU), |x, (at, layer)| {
            drop(x.linear(&layer[2], None::<Tensor>));
            (2 * at..2 * at + 2).fold(x, |x, turn| {
                let chosen = ((pass * 16 + turn + 1).pow(2) * 2_654_435_761 / 65_536 % 32) as i64;
                layer[..2].iter().fold(x, |x, stack| x.linear(&stack.get(chosen), None::<Tensor>).cos())
            })
        })
    };
    each_way(&fixture, "Stacked experts, 2 of 32", |name, model, runtime| {
        let race = Race {
            name,
            checkpoint: &fixture.path(),
            runtime,
            uses: 1.0 / 16.0,
            peer: name.ends_with("`load`").then_some("stacked:1"),
        };
        race.run(|pass| forward(model, pass), |pass| forward(&fixture.plain, pass));
    });
    // Three quarters of a pass's eight experts are read, each once it is chosen. Only its first matrix can be multiplied meanwhile.
    let (expert, mut passes) = (16 * width.pow(2) as usize, 0..);
    let reading = 6.0 * expert as f64 / disk::rate_in_turn(&fixture.path(), expert);
    let compute = median_seconds(9, || drop(forward(&fixture.plain, passes.next().unwrap())));
    println!(
        "| The same, with reads that wait for the choice | | | | | {:.1} | | | | |",
        1e3 * (reading + compute * 5.0 / 8.0)
    );
}

fn head(rows: i64) {
    let fixture = Fixture::new(Device::Cpu, |vs| random(vs, 0, &[rows, 1024]));
    let forward = |head: &Tensor| Tensor::ones([1, 1024], FLOAT_CPU).linear(head, None::<Tensor>);
    each_way(&fixture, "One weight", |name, model, runtime| {
        let race = Race { name, checkpoint: &fixture.path(), runtime, uses: 1.0, peer: None };
        race.run(|_| forward(model), |_| forward(&fixture.plain));
    });
}

/// Sixteen caches of eight heads, of which a tenth is in use. Each step writes a row, and reads the rows so far.
fn caches(rows: i64) {
    const STEPS: i64 = 9;
    let fixture = Fixture::new(Device::Cpu, |vs| Vec::from_iter((0..16).map(|at| random(vs, at, &[1, 8, rows, 128]))));
    let step = |caches: &[Tensor], row: i64| {
        caches.iter().fold(Tensor::ones([1, 8, 1, 128], FLOAT_CPU), |x, cache| {
            cache.narrow(2, row, 1).copy_(&x);
            cache.narrow(2, 0, row + 1).mean_dim(2, true, None) + x
        })
    };
    each_way(&fixture, "A static cache", |name, model, runtime| {
        let moved = || Some(runtime.report().counters).map_or(0, |it| it.streamed_bytes + it.spilled_bytes);
        let (plain, first) = (fixture.twin().0, rows / 10 - STEPS);
        (first - 3..first).for_each(|row| assert_same(&step(model, row), &step(&plain, row)));
        let (before, streamed) =
            (moved(), 1.0 - runtime.report().memory.resident_weight_bytes as f64 / fixture.weight_bytes() as f64);
        let [ours, resident] = [model, &plain].map(|caches| {
            let mut row = first..;
            1e3 * median_seconds(STEPS as usize, || drop(step(caches, row.next().unwrap())))
        });
        let used = (first..first + STEPS).map(|row| (row + 1) * 16 * 4096).sum::<i64>() as f64 * streamed;
        let (megabytes, ratio) = (fixture.weight_bytes() / 1_000_000, (moved() - before) as f64 / used);
        println!(
            "- {name}, {megabytes} MB: {ratio:.2}× the used bytes of those that stream; {ours:.1} ms a step, {resident:.1} resident."
        );
        assert_same(&step(model, rows / 10), &step(&plain, rows / 10));
    });
}

pub fn run() {
    race::header();
    [256, 768].into_iter().filter(|_| race::is_wanted("Stacked experts")).for_each(experts);
    [8192, 65_536].into_iter().filter(|_| race::is_wanted("One weight")).for_each(head);
    println!();
    [2048, 8192].into_iter().filter(|_| race::is_wanted("A static cache")).for_each(caches);
}
