//! The stretch of work that repeats, as timed passes stand for it.

use super::{Pass, Use, median};
use crate::residency::RangeId;
use std::sync::Arc;

/// The plan may have changed during passes before the latest few.
const LATEST: usize = 3;

/// One pass; or several, if their order is irregular; or one request of a pipeline.
#[derive(Default)]
pub struct Period {
    pub parts: Vec<Part>,
    /// What its totals are divided by to give those of a pass. A request counts as one.
    pub passes: usize,
    pub is_request: bool,
    /// How many periods a plan for it will last, if that is known.
    pub lifetime: Option<f64>,
}

/// Passes of one order, which the period runs `count` times in a row.
pub struct Part {
    /// The latest first.
    pub passes: Vec<Arc<Pass>>,
    pub count: u32,
}

impl Part {
    /// Each use, with its usual seconds of compute.
    pub fn typical_uses(&self) -> Vec<(RangeId, f64)> {
        let mut samples = Vec::new();
        let typical = |(at, used): (usize, &Use)| {
            samples.clear();
            samples.extend(self.passes.iter().filter_map(|pass| Some(-pass.uses.get(at)?.compute)));
            // Of two samples the shorter: noise only ever adds time.
            (used.id, -median(&mut samples).unwrap_or(0.0))
        };
        self.passes[0].uses.iter().enumerate().map(typical).collect()
    }

    fn latest(&self) -> &[Arc<Pass>] {
        &self.passes[..self.passes.len().min(LATEST)]
    }
}

impl Period {
    /// The sum of a quantity over its uses, by the medians of the latest passes.
    pub fn total(&self, quantity: impl Fn(&Use) -> f64) -> f64 {
        let typical =
            |part: &Part| median(&mut part.latest().iter().map(|pass| pass.total(&quantity)).collect::<Vec<_>>());
        self.parts.iter().map(|part| f64::from(part.count) * typical(part).unwrap_or(0.0)).sum()
    }

    /// The latest passes, each with its weight in the mean of a pass or request.
    pub fn samples(&self) -> impl Iterator<Item = (&Pass, f64)> {
        self.parts.iter().flat_map(|part| {
            let weight = f64::from(part.count) / (part.latest().len() * self.passes) as f64;
            part.latest().iter().map(move |pass| (&**pass, weight))
        })
    }
}
