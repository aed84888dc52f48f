//! How far this machine is from the floor without the library: plain reads beside a resident model.

use crate::models::Chain;
use crate::race::read_rate;
use flextensor_tests::{Fixture, median_seconds};
use std::sync::atomic::{AtomicBool, Ordering};
use tch::Device;

pub fn run() {
    let (fixture, _no_grad) = (Fixture::new(Device::Cpu, Chain::of(&[2048; 41])), tch::no_grad_guard());
    let path = fixture.path();
    std::fs::File::open(&path).and_then(|file| file.sync_all()).unwrap();
    for rows in [1, 32] {
        let pass = || median_seconds(3, || drop(fixture.plain.forward(rows)));
        let round = |_| {
            let (alone, is_done) = ([pass(), read_rate(&path)], AtomicBool::new(false));
            std::thread::scope(|scope| {
                let reader = scope.spawn(|| {
                    let mut rates = vec![read_rate(&path)];
                    while !is_done.load(Ordering::Relaxed) {
                        rates.push(read_rate(&path));
                    }
                    rates[0]
                });
                let seconds = [(); 3].map(|()| pass())[1];
                is_done.store(true, Ordering::Relaxed);
                [seconds / alone[0], reader.join().unwrap() / alone[1]]
            })
        };
        let mut rounds: Vec<_> = (0..7).map(round).collect();
        let [time, rate] = [0, 1].map(|at| rounds.select_nth_unstable_by(3, |a, b| a[at].total_cmp(&b[at])).1[at]);
        println!(
            "- Side by side, {rows} rows: compute takes {time:.2}× its time alone, and reads reach {rate:.2}× their rate."
        );
    }
}
