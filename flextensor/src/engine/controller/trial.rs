//! Measures what a change of plan gave, so that one that lost can be taken back.

use crate::planner::Plan;
use crate::profile::{DIFFERENT, Order, Pass, Period, Use};
use crate::residency::RangeId;

/// Passes that are timed under a new plan. The first does not count, since it may still load weights.
pub const TRIAL_PASSES: u32 = 4;
/// A plan has lost if each of its passes takes this many times as long as passes did before.
const LOSS: f64 = 1.02;

pub struct Trial {
    /// The plan before, and the weights that it was for.
    pub before: (Vec<RangeId>, Plan),
    /// The share of the time that the new plan was to save.
    pub promise: f64,
    /// Seconds since the runtime was made.
    began: f64,
    order: Order,
    /// The seconds of a pass and of its compute: before, and in each pass since.
    usual: [f64; 2],
    passes: Vec<[f64; 2]>,
}

fn seconds(used: &Use) -> f64 {
    used.wait + used.unpack + used.compute
}

impl Trial {
    /// `None` unless the period is one pass, which later ones can be compared with.
    pub fn new(before: (Vec<RangeId>, Plan), period: &Period, promise: f64, began: f64) -> Option<Self> {
        let [part] = &period.parts[..] else { return None };
        let usual = [period.total(seconds), period.total(|used| used.compute)];
        (!period.is_request).then(|| Self {
            before,
            promise,
            began,
            order: part.passes[0].order,
            usual,
            passes: Vec::new(),
        })
    }

    pub fn add(&mut self, pass: &Pass) {
        if pass.start >= self.began {
            let compute = if pass.order == self.order { pass.total(|used| used.compute) } else { f64::INFINITY };
            self.passes.push([pass.total(seconds), compute]);
        }
    }

    /// `None` until enough passes have been timed. Passes with another order or more compute are of another workload, and prove nothing.
    pub fn has_lost(&self) -> Option<bool> {
        let is_worse =
            |&[seconds, compute]: &[f64; 2]| seconds > LOSS * self.usual[0] && compute <= DIFFERENT * self.usual[1];
        self.passes.get(1..TRIAL_PASSES as usize).map(|passes| passes.iter().all(is_worse))
    }
}

#[cfg(test)]
mod tests {
    use crate::devices::Cpu;
    use crate::engine::{Contents, Controller, Label, Limit, Settings};
    use crate::profile::{Order, Pass, Use};
    use crate::sources::{Home, Memory, Spill};
    use std::sync::Arc;

    /// Says whether a plan that streams other weights is kept, if its passes wait and compute for these seconds.
    fn keeps(passes: [(f64, f64); 4]) -> bool {
        let settings = Settings { budget: Limit::Bytes(40_000_000), profiling_iters: 4, ..Settings::default() };
        let controller = Controller::new(Arc::new(Cpu::new(Arc::new(Spill::new(None, None)))), settings).unwrap();
        let home = || Contents::Stored(Home::Memory(Arc::new(Memory::sparse(10_000_000).unwrap())));
        let weights = (0..8).map(|_| (Label { len: 10_000_000, ..Label::default() }, home())).collect();
        let (ids, planning) = (controller.register("model", weights, None).unwrap().0, controller.planning.lock());
        let choices = || controller.snapshot_to_plan().choices();
        let first = choices();
        let streamed = ids.iter().zip(&first).filter(|(_, choice)| !choice.resident).map(|(id, _)| *id).take(3);
        let pass = |(wait, compute): (f64, f64)| {
            let uses = streamed.clone().map(|id| Use { id, wait, compute: compute * 1e-6, ..Use::default() }).collect();
            Pass { start: f64::MAX, order: Order::default(), uses, unpacked_bytes: 0 }
        };
        controller.knowledge.lock().profile.add(pass((1.0, 1.0)));
        controller.review(&planning, Some(1e6)).unwrap();
        assert_ne!(choices(), first);
        for times in passes {
            assert_ne!(choices(), first);
            controller.knowledge.lock().trial.as_mut().unwrap().add(&pass(times));
            controller.end_trial(&planning).unwrap();
        }
        let is_kept = choices() != first;
        controller.review(&planning, Some(1e6)).unwrap();
        assert_eq!(choices() != first, is_kept, "a plan that has lost is not tried again");
        assert_eq!(controller.knowledge.lock().reverted_plans, u64::from(!is_kept));
        is_kept
    }

    #[test]
    fn a_plan_is_taken_back_only_if_each_of_its_passes_is_slower_at_the_same_work() {
        assert!(!keeps([(0.5, 1.0), (1.1, 1.0), (1.2, 1.0), (1.1, 1.0)]));
        assert!(keeps([(3.0, 1.0), (1.1, 1.0), (0.9, 1.0), (1.1, 1.0)]));
        assert!(keeps([(2.0, 5.0); 4]));
        assert!(!keeps([(2.0, 0.5); 4]));
    }
}
