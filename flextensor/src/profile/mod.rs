//! Measurements of a running model, and the workload that they describe. Touches no tensor or device.
#![forbid(unsafe_code)]

mod period;
mod stored;
#[cfg(test)]
mod tests;

pub use period::Period;
pub use stored::Stored;

use crate::residency::RangeId;
use period::Part;
use std::collections::VecDeque;
use std::sync::Arc;

/// How many timed passes are kept, and how many uses in all.
const MOST_PASSES: usize = 16;
const MOST_USES: usize = 250_000;
/// A request has at most this many runs of passes.
const MOST_RUNS: usize = 16;
/// A run of more passes than this is a workload of its own, unless an earlier request had one about as long.
pub const LONGEST_LOOP: u32 = 100;
/// From this many passes on, a loop may be worth a plan of its own.
const LONG_LOOP: u32 = 8;
/// A pipeline that has served a few requests is expected to serve this many more.
const REQUESTS_TO_COME: f64 = 16.0;
/// Times that differ by more than this factor belong to different workloads.
pub const DIFFERENT: f64 = 1.3;

/// One use of a weight. Times are in seconds, and moments count from the start of the pass.
#[derive(Debug, Clone, Default)]
pub struct Use {
    pub id: RangeId,
    pub asked: f64,
    pub wait: f64,
    pub unpack: f64,
    /// Until the next use of any weight.
    pub compute: f64,
    pub fetched_bytes: u64,
    /// Only timelines show it, so it need not be exact.
    pub transfer: Option<[f32; 2]>,
}

/// Hashes of a pass's sequence of uses, and of the set of its models.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Order {
    pub uses: u64,
    pub models: u64,
}

/// A timed pass.
#[derive(Debug, Clone)]
pub struct Pass {
    /// Seconds since the runtime was made.
    pub start: f64,
    pub order: Order,
    pub uses: Vec<Use>,
    pub unpacked_bytes: u64,
}

impl Pass {
    pub fn total(&self, part: impl Fn(&Use) -> f64) -> f64 {
        self.uses.iter().map(part).sum()
    }

    /// Whether it unpacked weights, and was busy for longer than it waited.
    pub fn is_bound_by_unpacking(&self) -> bool {
        self.unpacked_bytes > 0 && self.total(|used| used.wait) < self.total(|used| used.unpack + used.compute)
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

    /// Says whether the sample was large enough to count.
    pub fn add(&mut self, bytes: u64, seconds: f64) -> bool {
        (bytes >= Self::FEWEST_BYTES && seconds > 0.0).then(|| self.set(bytes as f64 / seconds)).is_some()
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
    passes: VecDeque<Arc<Pass>>,
    /// The latest runs of passes with one order, timed or not, and their lengths.
    runs: VecDeque<(Order, u32)>,
    pub link: Rate,
    pub unpacking: Rate,
}

impl Profile {
    /// Counts a pass that has ended, and returns how many in a row have had its order.
    pub fn count(&mut self, order: Order) -> u32 {
        let count = self.runs.pop_back_if(|(last, _)| *last == order).map_or(1, |(_, count)| count.saturating_add(1));
        self.runs.drain(..self.runs.len().saturating_sub(MOST_RUNS));
        self.runs.push_back((order, count));
        count
    }

    /// Adds a timed pass, and says whether it begins another workload.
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
        self.passes.push_back(Arc::new(pass));
        let too_many =
            |passes: &VecDeque<Arc<Pass>>| passes.iter().map(|pass| pass.uses.len()).sum::<usize>() > MOST_USES;
        while self.passes.len() > MOST_PASSES || (self.passes.len() > 2 && too_many(&self.passes)) {
            // A long loop must not push out the only passes of a pipeline's other stages.
            let is_common = |pass: &Arc<Pass>| self.passes.iter().filter(|other| other.order == pass.order).count() > 3;
            let surplus = self.request().and_then(|_| self.passes.iter().position(is_common));
            self.passes.remove(surplus.unwrap_or(0));
        }
        is_new
    }

    pub fn passes(&self) -> Vec<Arc<Pass>> {
        self.passes.iter().cloned().collect()
    }

    pub fn has_passes(&self) -> bool {
        !self.passes.is_empty()
    }

    /// The runs of the latest request, if different models take turns; and whether it has been seen to come round.
    fn request(&self) -> Option<(Vec<(Order, u32)>, bool)> {
        let &(order, count) = self.runs.back()?;
        let previous = self.runs.range(..self.runs.len() - 1).rposition(|(earlier, _)| *earlier == order);
        let usual = previous.map_or(0, |at| self.runs[at].1);
        let mut runs: Vec<_> = self.runs.range(previous.map_or(0, |at| at + 1)..).copied().collect();
        runs.last_mut()?.1 = count.max(usual);
        let is_mixed = runs.iter().any(|(other, _)| other.models != order.models);
        (is_mixed && count <= LONGEST_LOOP.max(usual.saturating_mul(2))).then_some((runs, previous.is_some()))
    }

    pub fn knows_request(&self) -> bool {
        self.request().is_some_and(|(_, has_recurred)| has_recurred)
    }

    fn period_of(&self, runs: Vec<(Order, u32)>) -> Period {
        let part = |(order, count)| {
            let passes: Vec<_> = self.passes.iter().rev().filter(|pass| pass.order == order).cloned().collect();
            (!passes.is_empty()).then_some(Part { passes, count })
        };
        Period { parts: runs.into_iter().filter_map(part).collect(), passes: 1, is_request: true, lifetime: None }
    }

    /// The passes that are like the last; or all of them, each by itself, if the last two ran the same models in
    /// different orders.
    fn latest_passes(&self) -> Period {
        let mut latest = self.passes.iter().rev();
        let parts: Vec<_> = match (latest.next(), latest.next()) {
            (Some(last), Some(before)) if last.order != before.order && last.order.models == before.order.models => {
                self.passes.iter().map(|pass| Part { passes: vec![pass.clone()], count: 1 }).collect()
            }
            (last, _) => {
                let alike = |last: &Arc<Pass>| {
                    self.passes.iter().rev().take_while(|pass| last.is_like(pass)).cloned().collect()
                };
                last.map(|last| Part { passes: alike(last), count: 1 }).into_iter().collect()
            }
        };
        Period { passes: parts.len().max(1), parts, ..Period::default() }
    }

    /// What the next plan should be made for. A request with several long loops gets a plan for each as it comes, to which
    /// the others' weights cost one load, as if they were used once.
    pub fn to_plan(&self) -> Period {
        let Some((mut runs, true)) = self.request() else { return self.latest_passes() };
        let long: Vec<_> = (0..runs.len()).filter(|&at| runs[at].1 >= LONG_LOOP).collect();
        let due = long.iter().find(|&&at| at == runs.len() - 1).or(long.first());
        long.iter().filter(|at| Some(*at) != due).for_each(|&at| runs[at].1 = 1);
        Period { lifetime: Some(if long.len() > 1 { 1.0 } else { REQUESTS_TO_COME }), ..self.period_of(runs) }
    }

    /// What users are told of. The pass `under_way` counts if it is the first, or the last of a first request.
    pub fn to_report(&self, under_way: Option<Pass>) -> Period {
        let (mut period, is_whole) = match self.request() {
            Some((runs, has_recurred)) => (self.period_of(runs), has_recurred),
            None => (self.latest_passes(), self.has_passes()),
        };
        period
            .parts
            .extend(under_way.filter(|_| !is_whole).map(|pass| Part { passes: vec![Arc::new(pass)], count: 1 }));
        period
    }
}
