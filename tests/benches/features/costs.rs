//! What the machinery itself costs.

use crate::models::{Chain, linear};
use crate::race::config;
use flextensor::memory::{Chunks, peak_bytes};
use flextensor::{Offloadable, Runtime, offload_block};
use flextensor_tests::{Fixture, median_seconds, write_raw};
use std::hint::black_box;
use tch::kind::FLOAT_CPU;
use tch::{Device, Tensor, nn};

#[derive(Offloadable)]
struct Pair(Tensor, Tensor);

impl Pair {
    #[offload_block(fields(0, 1))]
    fn nothing(&self) {}

    fn operators(&self, x: &Tensor) {
        drop(black_box((x + &self.0, x + &self.1)));
    }
}

/// The medians of two functions' times, taken by turns.
fn side_by_side(rounds: usize, first: impl Fn(), second: impl Fn()) -> [f64; 2] {
    let mut times: Vec<_> = (0..rounds).map(|_| [median_seconds(1, &first), median_seconds(1, &second)]).collect();
    [0, 1].map(|side| times.select_nth_unstable_by(rounds / 2, |a, b| a[side].total_cmp(&b[side])).1[side])
}

pub fn run() {
    let (_no_grad, vars) = (tch::no_grad_guard(), nn::VarStore::new(Device::Cpu));
    let pairs =
        || (0..50).map(|_| Pair(Tensor::ones([4], FLOAT_CPU), Tensor::ones([4], FLOAT_CPU))).collect::<Vec<_>>();
    let (plain, model, x) = (pairs(), flextensor::offload(pairs(), config(1.0)).unwrap(), Tensor::ones([4], FLOAT_CPU));
    let operators = |pairs: &[Pair]| (0..100).for_each(|_| pairs.iter().for_each(|pair| pair.operators(&x)));
    let [without, with] = side_by_side(41, || operators(&plain), || operators(&model));
    println!(
        "- An operator on a resident weight from `offload`: {:.0} ns more than the {:.0} of plain tch.",
        (with - without) * 1e5,
        without * 1e5
    );
    let fixture = Fixture::new(Device::Cpu, |vs: &nn::Path| -> Vec<_> {
        (0..50)
            .map(|at| Pair(vs.ones_no_train(&format!("a{at}"), &[4]), vs.ones_no_train(&format!("b{at}"), &[4])))
            .collect()
    });
    let loaded = fixture.load_with(config(1.0)).unwrap();
    let [without, with] = side_by_side(41, || operators(&fixture.plain), || operators(&loaded));
    println!(
        "- The same on one that `load` has brought in: {:.0} ns more than {:.0}.",
        (with - without) * 1e5,
        without * 1e5
    );
    let blocks = |pairs: &[Pair]| (0..200).for_each(|_| pairs.iter().for_each(|pair| black_box(pair).nothing()));
    let [without, with] = side_by_side(41, || blocks(&plain), || blocks(&model));
    println!("- A block: {:.0} ns when resident, and {:.0} when never offloaded.", with * 1e5, without * 1e5);

    for count in [300, 10_000, 100_000] {
        let (file, widths) = (tempfile::NamedTempFile::new().unwrap(), vec![4; count + 1]);
        let names: Vec<_> = (0..count).map(|at| format!("{at}.weight")).collect();
        write_raw(
            file.path(),
            0,
            &names.iter().map(|name| (name.as_str(), "F32", vec![4, 4], vec![0; 64])).collect::<Vec<_>>(),
        );
        let (runtime, mut models) = (|| Runtime::new(config(0.25)).unwrap(), Vec::new());
        let whole = || Runtime::new(config(1.0)).unwrap();
        let opening = median_seconds(3, || drop(whole().load(file.path(), |vs| linear(vs / 0, 4, 4)).unwrap()));
        let loading = median_seconds(3, || models.push(runtime().load(file.path(), Chain::of(&widths)).unwrap()));
        let plainly = median_seconds(3, || drop(Chain::of(&widths)(&nn::VarStore::new(Device::Cpu).root())));
        let planning = median_seconds(3, || assert!(models[0].runtime().forecast(32 * count as u64).is_ok()));
        let [opening, loading, plainly, planning] = [opening, loading, plainly, planning].map(|seconds| seconds * 1e3);
        println!(
            "- {count} tensors: {opening:.1} ms to open the checkpoint, {planning:.1} to plan, and {loading:.1} for all of `load`, where \
             plain tch takes {plainly:.1} to construct the model."
        );
    }

    let (up, down) = (linear(vars.root() / "up", 1024, 8192), linear(vars.root() / "down", 8192, 1024));
    let x = Tensor::ones([4096, 1024], FLOAT_CPU);
    let mlp = |chunks: Chunks| drop(chunks.run([&x], |[x]| x.apply(&up).gelu("none").apply(&down)));
    let [whole, eighths] = side_by_side(7, || mlp(Chunks::off()), || mlp(Chunks::count(8)));
    let [high, low] = [Chunks::off(), Chunks::count(8)].map(|chunks| peak_bytes(Device::Cpu, || mlp(chunks)).1 as f64);
    println!("- A wide MLP in 8 chunks: {:.1}× less working memory, in {:.2}× the time.", high / low, eighths / whole);
}
