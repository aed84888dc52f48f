//! Times an offloaded model beside its floor and accelerate, and prints a row of a table.

use flextensor::{Budget, Config, Runtime};
use flextensor_tests::{assert_same, median_seconds};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;
use std::time::Instant;
use tch::{Device, Tensor};

const WARM_UP: usize = 12;
const ROUNDS: usize = 9;

pub fn config(share: f64) -> Config {
    Config::new().device(Device::Cpu).budget(Budget::OfWeights(share))
}

pub fn header() {
    println!("| Case | Weights, MB | Budget | First pass, ms | Pass, ms | Floor, ms | Over floor | accelerate, ms |");
    println!("|---|---|---|---|---|---|---|---|");
}

/// Bytes a second of direct reads of 8 MiB into huge pages, by four threads.
pub fn read_rate(path: &Path) -> f64 {
    const PIECE: usize = 8 << 20;
    let direct = rustix::fs::OFlags::DIRECT.bits() as i32;
    let file = std::fs::File::options().read(true).custom_flags(direct).open(path).unwrap();
    let len = file.metadata().unwrap().len().min(8 << 30);
    let mut buffers = [(); 4].map(|()| memmap2::MmapMut::map_anon(PIECE).unwrap());
    buffers.iter().for_each(|buffer| drop(buffer.advise(memmap2::Advice::HugePage)));
    let seconds = median_seconds(3, || {
        std::thread::scope(|scope| {
            for (first, buffer) in buffers.iter_mut().enumerate() {
                let (file, offsets) = (&file, ((first * PIECE) as u64..len).step_by(4 * PIECE));
                scope.spawn(move || offsets.for_each(|offset| assert!(file.read_at(buffer, offset).unwrap() > 0)));
            }
        })
    });
    len as f64 / seconds
}

/// What `scripts/bench_peer.py` measures, if `PEER_PYTHON` names an interpreter with accelerate.
fn accelerate(kind: &str, path: &Path, share: f64) -> Option<String> {
    let mut command = Command::new(std::env::var_os("PEER_PYTHON")?);
    command
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/bench_peer.py"))
        .arg(kind)
        .arg(path)
        .arg(share.to_string());
    let output = command.env_remove("LD_LIBRARY_PATH").output().ok().filter(|output| output.status.success());
    Some(output.map_or("fails".into(), |output| String::from_utf8_lossy(&output.stdout).trim().to_owned()))
}

pub struct Race<'a> {
    pub name: &'a str,
    pub checkpoint: &'a Path,
    pub runtime: &'a Runtime,
    /// How often a pass uses a weight, on average.
    pub uses: f64,
    /// The model's name in the peer's script.
    pub peer: Option<&'a str>,
}

impl Race<'_> {
    /// Each function is given the number of its pass. `resident` gives the compute floor and the right bits.
    pub fn run(&self, mut offloaded: impl FnMut(usize) -> Tensor, mut resident: impl FnMut(usize) -> Tensor) {
        std::fs::File::open(self.checkpoint).and_then(|file| file.sync_all()).unwrap();
        let timed = |work: &mut dyn FnMut(usize) -> Tensor, pass| {
            let began = Instant::now();
            (work(pass), began.elapsed().as_secs_f64())
        };
        let mut pass = |pass| {
            let [(expected, compute), (found, ours)] = [timed(&mut resident, pass), timed(&mut offloaded, pass)];
            assert_same(&found, &expected);
            [compute, ours]
        };
        let first = (0..WARM_UP).map(&mut pass).collect::<Vec<_>>()[0][1];
        // The disk's speed drifts, so each round measures it. Prefetching runs ahead for free while the others are
        // timed, so the pass that counts follows another.
        let mut rounds: Vec<_> = (WARM_UP..)
            .step_by(2)
            .take(ROUNDS)
            .map(|number| {
                let (rate, compute) = (read_rate(self.checkpoint), timed(&mut resident, number).1);
                drop(offloaded(number));
                [rate, compute, timed(&mut offloaded, number + 1).1]
            })
            .collect();
        let [rate, compute, ours] =
            [0, 1, 2].map(|at| rounds.select_nth_unstable_by(ROUNDS / 2, |a, b| a[at].total_cmp(&b[at])).1[at]);
        self.print(first, ours, compute, rate);
    }

    pub fn print(&self, first: f64, ours: f64, compute: f64, rate: f64) {
        let report = self.runtime.report();
        let (weights, budget) = (report.memory.weight_bytes as f64, report.memory.budget_bytes as f64);
        assert!(report.memory.peak_held_bytes as f64 <= budget);
        let floor = compute.max(self.uses * (weights - budget) / rate);
        let peer = self.peer.and_then(|kind| accelerate(kind, self.checkpoint, budget / weights)).unwrap_or_default();
        let (share, over) = (100.0 * budget / weights, 100.0 * (ours / floor - 1.0));
        let [first, ours, floor] = [first, ours, floor].map(|seconds| seconds * 1e3);
        println!(
            "| {} | {:.0} | {share:.0}% | {first:.1} | {ours:.1} | {floor:.1} | {over:+.0}% | {peer} |",
            self.name,
            weights / 1e6
        );
        if std::env::var_os("BENCH_REPORTS").is_some() {
            eprintln!("{report}\n{:?}; resident compute {:.1} ms", report.counters, compute * 1e3);
        }
    }
}
