//! Times an offloaded model beside its floor and accelerate, and prints a row of a table.

use crate::disk;
use flextensor::{Budget, Config, Runtime};
use flextensor_tests::{assert_same, medians};

use std::path::Path;
use std::process::Command;
use std::time::Instant;
use tch::{Device, Tensor};

const WARM_UP: usize = 12;
const ROUNDS: usize = 9;

pub fn config(share: f64) -> Config {
    Config::new().device(Device::Cpu).budget(Budget::OfWeights(share))
}

/// `BENCH_CASES` may give parts of the names of the cases to time, separated by `|`.
pub fn is_wanted(name: &str) -> bool {
    std::env::var("BENCH_CASES").ok().is_none_or(|cases| cases.split('|').any(|case| name.contains(case)))
}

pub fn header() {
    println!(
        "| Case | Weights, MB | Budget | First pass, ms | Pass, ms | Floor, ms | Over floor | Over floor in use | Over compute beside reads | accelerate, ms |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|");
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
        if !is_wanted(self.name) {
            return;
        }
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
        let figures = medians((WARM_UP..).step_by(2).take(ROUNDS).map(|number| {
            let compute = timed(&mut resident, number).1;
            drop(offloaded(number));
            self.beside_floors(timed(&mut offloaded, number + 1).1, compute, || drop(resident(number)))
        }));
        self.print(first, figures);
    }

    /// A pass's time, its floor, and its ratios: to that floor, to the one for the disk's rate in use, and to a
    /// `resident` pass during which the disk reads as much.
    pub fn beside_floors(&self, seconds: f64, compute: f64, resident: impl FnOnce()) -> [f64; 5] {
        let memory = self.runtime.report().memory;
        let bytes = self.uses * memory.weight_bytes.saturating_sub(memory.budget_bytes) as f64;
        let in_use = disk::rate_in_use(self.checkpoint, memory.ring_bytes as usize);
        let [floor, in_use] = [disk::rate(self.checkpoint), in_use].map(|rate| compute.max(bytes / rate));
        let beside = disk::seconds_beside(self.checkpoint, bytes as usize, resident);
        [seconds, floor, seconds / floor, seconds / in_use, seconds / beside]
    }

    pub fn print(&self, first: f64, [ours, floor, ratios @ ..]: [f64; 5]) {
        let report = self.runtime.report();
        let (weights, budget) = (report.memory.weight_bytes as f64, report.memory.budget_bytes as f64);
        assert!(report.memory.peak_held_bytes as f64 <= budget);

        let peer = self.peer.and_then(|kind| accelerate(kind, self.checkpoint, budget / weights)).unwrap_or_default();
        let (share, over) =
            (100.0 * budget / weights, ratios.map(|it| format!("{:+.0}%", 100.0 * (it - 1.0))).join(" | "));
        let [first, ours, floor] = [first, ours, floor].map(|seconds| seconds * 1e3);
        println!(
            "| {} | {:.0} | {share:.0}% | {first:.1} | {ours:.1} | {floor:.1} | {over} | {peer} |",
            self.name,
            weights / 1e6
        );
        if std::env::var_os("BENCH_REPORTS").is_some() {
            eprintln!("{report}\n{:?}", report.counters);
        }
    }
}
