//! Workers that each load one checkpoint into a runtime, side by side and behind a `Mutex`.

use crate::models::Chain;
use crate::race::config;
use flextensor::Runtime;
use flextensor_tests::{Fixture, assert_same, medians};
use std::path::Path;
use std::sync::{Barrier, Mutex};
use std::time::Instant;
use tch::{Device, Tensor};

const PASSES: usize = 6;

/// Passes a second and bytes a pass: side by side, and by turns.
fn serve(runtime: &Runtime, path: &Path, widths: &[i64], expected: &Tensor, workers: usize) -> [f64; 4] {
    // The first round warms up.
    let (rounds, gate, turn) = ([[false, true]; 4], &Barrier::new(workers + 1), &Mutex::new(()));
    std::thread::scope(|scope| {
        for expected in (0..workers).map(|_| expected.copy()) {
            scope.spawn(move || {
                let (_no_grad, model) = (tch::no_grad_guard(), runtime.load(path, Chain::of(widths)).unwrap());
                for takes_turns in rounds.into_iter().flatten() {
                    gate.wait();
                    for _ in 0..PASSES {
                        let _turn = takes_turns.then(|| turn.lock().unwrap());
                        assert_same(&model.forward(1), &expected);
                    }
                    gate.wait();
                }
                gate.wait();
            });
        }
        let time = |_| {
            let before = runtime.report().counters.streamed_bytes;
            let (_, began, _) = (gate.wait(), Instant::now(), gate.wait());
            let (seconds, passes) = (began.elapsed().as_secs_f64(), (workers * PASSES) as f64);
            [passes / seconds, (runtime.report().counters.streamed_bytes - before) as f64 / passes]
        };
        let figures = rounds.map(|round| round.map(time)).map(|[[a, b], [c, d]]| [a, b, c, d]);
        gate.wait();
        medians(figures.into_iter().skip(1))
    })
}

pub fn run() {
    println!(
        "| Weights, MB | Disk | Callers | Passes a second | Over one caller | Over a `Mutex` | Bytes a pass, against one caller |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (width, rate) in [(256, None), (1280, None), (1280, Some(1_500_000_000))] {
        let widths = &[width; 41];
        let fixture = Fixture::new(Device::Cpu, Chain::of(widths));
        let (expected, mut alone) = (tch::no_grad(|| fixture.plain.forward(1)), None);
        for workers in [1, 3, 8] {
            let config = rate.into_iter().fold(config(0.25).packing(false), flextensor::Config::max_read_rate);
            let [speed, bytes, by_turns, _] =
                serve(&Runtime::new(config).unwrap(), &fixture.path(), widths, &expected, workers);
            let (one_speed, one_bytes) = *alone.get_or_insert((speed, bytes));
            let (disk, megabytes) =
                (rate.map_or("real", |_| "1.5 GB/s, simulated"), fixture.weight_bytes() / 1_000_000);
            let ratios = format!("{:.1}× | {:.1}× | {:.2}", speed / one_speed, speed / by_turns, bytes / one_bytes);
            println!("| {megabytes} | {disk} | {workers} | {speed:.0} | {ratios} |");
        }
    }
}
