//! Measurements of a running model, and the workload that they describe. Touches no tensor or device.
#![forbid(unsafe_code)]

mod stored;

pub use stored::Stored;

use crate::planner::Step;
use std::collections::VecDeque;

/// How many timed passes are kept, and how many uses in all.
const MOST_PASSES: usize = 16;
const MOST_USES: usize = 250_000;
/// Times that differ by more than this factor belong to different workloads.
const DIFFERENT: f64 = 1.3;

/// One use of a weight. Times are in seconds, and moments count from the start of the pass.
#[derive(Debug, Clone, Default)]
pub struct Use {
    pub id: usize,
    pub asked: f64,
    pub wait: f64,
    pub unpack: f64,
    /// Until the next use of any weight.
    pub compute: f64,
    pub fetched_bytes: u64,
    /// Only timelines show it, so it need not be exact.
    pub transfer: Option<[f32; 2]>,
}

/// A timed pass.
#[derive(Debug, Clone)]
pub struct Pass {
    /// Seconds since the runtime was made.
    pub start: f64,
    /// Equal for passes with the same order.
    pub order: u64,
    pub uses: Vec<Use>,
    pub unpacked_bytes: u64,
}

impl Pass {
    pub fn total(&self, part: impl Fn(&Use) -> f64) -> f64 {
        self.uses.iter().map(part).sum()
    }

    fn is_like(&self, other: &Self) -> bool {
        self.order == other.order && !differ(self.total(|used| used.compute), other.total(|used| used.compute))
    }
}

pub fn differ(a: f64, b: f64) -> bool {
    a > b * DIFFERENT || b > a * DIFFERENT
}

/// The median of the latest few samples of a rate.
#[derive(Debug, Default)]
pub struct Rate(VecDeque<f64>);

impl Rate {
    /// Samples of fewer bytes say more about latency than about the rate.
    const FEWEST_BYTES: u64 = 4 << 20;

    pub fn add(&mut self, bytes: u64, seconds: f64) {
        if bytes >= Self::FEWEST_BYTES && seconds > 0.0 {
            self.set(bytes as f64 / seconds);
        }
    }

    pub fn set(&mut self, rate: f64) {
        self.0.push_front(rate);
        self.0.truncate(5);
    }

    pub fn get(&self) -> Option<f64> {
        median(&mut Vec::from(self.0.clone()))
    }
}

/// Of an even number, the greater of the middle two.
pub fn median(values: &mut [f64]) -> Option<f64> {
    (!values.is_empty()).then(|| *values.select_nth_unstable_by(values.len() / 2, f64::total_cmp).1)
}

#[derive(Debug, Default)]
pub struct Profile {
    /// The latest timed passes, the oldest first.
    pub passes: VecDeque<Pass>,
    pub link: Rate,
    pub unpacking: Rate,
}

impl Profile {
    /// Adds a pass, and says whether it begins another workload.
    pub fn add(&mut self, pass: Pass) -> bool {
        self.unpacking.add(pass.unpacked_bytes, pass.total(|used| used.unpack));
        let mut earlier = self.passes.iter().rev();
        let is_new = match (earlier.next(), earlier.next()) {
            // One pass in another order may be one of many irregular ones. Two alike are a new order.
            (Some(last), before) if last.order == pass.order => {
                !last.is_like(&pass) || before.is_some_and(|before| before.order != pass.order)
            }
            (last, _) => last.is_none(),
        };
        self.passes.push_back(pass);
        let too_many = |passes: &VecDeque<Pass>| passes.iter().map(|pass| pass.uses.len()).sum::<usize>() > MOST_USES;
        while self.passes.len() > MOST_PASSES || (self.passes.len() > 2 && too_many(&self.passes)) {
            self.passes.pop_front();
        }
        is_new
    }

    /// Whether the last two passes differ in order.
    pub fn is_irregular(&self) -> bool {
        let mut latest = self.passes.iter().rev();
        latest.next().zip(latest.next()).is_some_and(|(last, before)| last.order != before.order)
    }

    /// The passes of the current workload, the latest first.
    pub fn current(&self) -> Vec<&Pass> {
        let (is_irregular, last) = (self.is_irregular(), self.passes.back());
        self.passes
            .iter()
            .rev()
            .take_while(|pass| is_irregular || last.is_some_and(|last| last.is_like(pass)))
            .collect()
    }

    /// One period of the current workload, and how many passes it spans.
    pub fn period(&self) -> (Vec<Step>, usize) {
        let passes = self.current();
        if self.is_irregular() {
            let uses = passes.iter().rev().flat_map(|pass| &pass.uses);
            return (uses.map(|used| Step { item: used.id, compute: used.compute }).collect(), passes.len());
        }
        let step = |(at, used): (usize, &Use)| {
            let mut samples: Vec<_> = passes.iter().filter_map(|pass| Some(-pass.uses.get(at)?.compute)).collect();
            // Of two samples the shorter: noise only ever adds time.
            Step { item: used.id, compute: -median(&mut samples).unwrap_or(0.0) }
        };
        (passes.first().map_or_else(Vec::new, |last| last.uses.iter().enumerate().map(step).collect()), 1)
    }
}
