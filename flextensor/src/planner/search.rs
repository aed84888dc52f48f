//! Searches for the ring's size and the resident weights, given the form that each weight would take in either place.

use super::{Cost, Placement, Plan, Workload, simulate};
use crate::residency::Choice;

/// Ring sizes to try, in eighths of the largest streamed weight.
const RING_EIGHTHS: [u64; 11] = [8, 9, 12, 16, 24, 32, 48, 64, 96, 128, 256];
/// How many limits on the size of a streamed weight to try.
const MOST_CAPS: usize = 6;
/// Between plans that are equally fast, this prefers the one that leaves the link idler.
const LINK_PENALTY: f64 = 0.01;
/// How much more it costs to stream a weight that is written: the copy back is not hidden behind compute.
const WRITE_COST: f64 = 8.0;
/// A plan that moves every weight must be this much faster than one that moves none.
const UPHEAVAL_PENALTY: f64 = 0.08;
/// A request with loops may move this many times its least bytes. Each further percent must buy one of time.
const SPARE_BYTES: f64 = 1.08;

/// Which weights are packed if resident, and which if streamed.
pub struct Forms {
    pub resident: Vec<bool>,
    pub streamed: Vec<bool>,
}

/// Among weights that gain alike from being resident, those that are streamed first.
#[derive(Clone, Copy)]
enum First {
    Any,
    /// Those that stream now, so that little changes.
    Streaming,
    /// Those that fit into the ring beside the largest, and so keep the link busy while that is in use.
    UpTo(u64),
}

/// Ranks plans by their seconds, with a little added for what else they cost.
pub struct Judge<'a> {
    workload: &'a Workload,
    /// For a request with loops in it: the least bytes that it could move within the budget.
    least_bytes: Option<f64>,
}

impl<'a> Judge<'a> {
    pub fn new(workload: &'a Workload, budget: u64) -> Self {
        let least_bytes = (workload.loops.len() > 1 && workload.loops.iter().any(|it| it.count > 1)).then(|| {
            let mut weights: Vec<_> = workload.items.iter().map(|item| (0.0, item.size.moved)).collect();
            workload.steps().for_each(|(step, count)| weights[step.item].0 += count);
            weights.sort_by(|a, b| b.0.total_cmp(&a.0));
            let mut room = budget.saturating_sub(workload.largest_operator(|item| workload.items[item].size.slot));
            let streamed = |(uses, bytes): (f64, u64)| {
                let kept = bytes.min(room);
                room -= kept;
                uses * (bytes - kept) as f64
            };
            weights.into_iter().map(streamed).sum::<f64>().max(1.0)
        });
        Self { workload, least_bytes }
    }

    pub fn score(&self, plan: &Plan) -> f64 {
        let (mut moved, mut all, bytes) = (0, 1, plan.cost.streamed_bytes as f64);
        for (item, choice) in self.workload.items.iter().zip(&plan.choices) {
            all += item.size.moved;
            moved += item.size.moved * u64::from(item.current.is_some_and(|now| now.resident != choice.resident));
        }
        let excess = self.least_bytes.map_or(0.0, |least| (bytes / least - SPARE_BYTES).clamp(0.0, 0.2));
        let penalties = UPHEAVAL_PENALTY * moved as f64 / all as f64 + excess;
        (plan.cost.seconds + LINK_PENALTY * bytes / self.workload.link.rate) * (1.0 + penalties)
    }
}

/// What one weight costs in either place.
struct Price {
    kept: u64,
    /// The room that it needs in the ring.
    slot: u64,
    /// Seconds on the link in one period, and the bytes that it moves there.
    link: f64,
    moved: f64,
}

pub struct Search<'a> {
    workload: &'a Workload,
    forms: &'a Forms,
    costs: Vec<Price>,
    /// The seconds of compute in one period.
    compute: f64,
    /// Weights that may go either way, in classes of equal gain from being resident, the least gain first. Each class
    /// is in order of first use, with the share of the period's compute that is done by then.
    classes: Vec<Vec<(usize, f64)>>,
}

impl Forms {
    pub fn raw(workload: &Workload) -> Self {
        Self { resident: vec![false; workload.items.len()], streamed: vec![false; workload.items.len()] }
    }
}

/// The least budget for which there is a plan.
pub fn smallest_budget(workload: &Workload) -> u64 {
    let forms = Forms::raw(workload);
    let search = Search::new(workload, &forms);
    let needs = search.caps().into_iter().map(|cap| search.needs(cap)).map(|(forced, ring)| forced + ring);
    needs.min().unwrap_or(0) + workload.overhead
}

impl<'a> Search<'a> {
    pub fn new(workload: &'a Workload, forms: &'a Forms) -> Self {
        let count = workload.items.len();
        let (mut uses, mut first_uses, mut elapsed) = (vec![0.0; count], Vec::new(), 0.0);
        let total = workload.compute_seconds().max(f64::MIN_POSITIVE);
        for (step, count) in workload.steps() {
            elapsed += step.compute * count;
            if uses[step.item] == 0.0 {
                first_uses.push((step.item, elapsed / total));
            }
            uses[step.item] += count;
        }
        let unused = (0..count).filter(|&item| uses[item] == 0.0).map(|item| (item, 1.0));
        let costs: Vec<_> = (workload.items.iter().enumerate())
            .map(|(index, item)| {
                let streamed = item.size(forms.streamed[index]);
                Price {
                    kept: item.size(forms.resident[index]).kept,
                    slot: if item.is_cold { 0 } else { streamed.slot },
                    link: uses[index] * workload.link.seconds(streamed.moved),
                    moved: uses[index] * streamed.moved as f64,
                }
            })
            .collect();
        let mut classes = std::collections::BTreeMap::<i32, Vec<_>>::new();
        for (item, progress) in first_uses.into_iter().chain(unused) {
            let Price { kept, link, .. } = costs[item];
            if workload.items[item].fixed.is_none() && kept > 0 {
                let weight = if workload.items[item].is_written { WRITE_COST } else { 1.0 };
                let gain = (weight * link * workload.link.rate / kept as f64).log2() * 4.0;
                classes.entry(gain.round() as i32).or_default().push((item, progress));
            }
        }
        Self { workload, forms, costs, compute: elapsed, classes: classes.into_values().collect() }
    }

    /// Limits on the slot of a streamed weight that are worth trying. A limit of 0 keeps all that may be kept.
    fn caps(&self) -> Vec<u64> {
        let mut slots: Vec<_> = self.classes.iter().flatten().map(|&(item, _)| self.costs[item].slot).collect();
        slots.sort_unstable_by(|a, b| b.cmp(a));
        slots.dedup_by(|smaller, larger| *smaller > *larger - *larger / 4);
        slots.truncate(MOST_CAPS);
        slots.push(0);
        slots
    }

    fn must_stay(&self, item: usize, cap: u64) -> bool {
        match self.workload.items[item].fixed {
            Some(placement) => placement == Placement::Resident,
            None => self.costs[item].slot > cap || self.costs[item].kept == 0,
        }
    }

    /// Under this cap: the bytes that must be resident, and the least ring for the rest.
    fn needs(&self, cap: u64) -> (u64, u64) {
        let slot = |item: usize| if self.must_stay(item, cap) { 0 } else { self.costs[item].slot };
        let forced = (0..self.costs.len()).filter(|&item| self.must_stay(item, cap));
        (forced.map(|item| self.costs[item].kept).sum(), self.workload.largest_operator(slot))
    }

    /// The fastest plan within `budget`, with its score. Its scratch is left to the caller.
    pub fn best(&self, budget: u64) -> Option<(Plan, f64)> {
        let (judge, for_choices) = (Judge::new(self.workload, budget), self.workload.ring_for_choices(budget));
        let (budget, mut candidates) = (budget.checked_sub(self.workload.overhead)?, Vec::<(Plan, f64)>::new());
        let has_plan = self.workload.items.iter().any(|item| item.current.is_some_and(|choice| choice.resident));
        let simulated = |plan: Plan| {
            let plan = Plan { cost: simulate(self.workload, &plan.choices, plan.ring), ..plan };
            (judge.score(&plan), plan)
        };
        // The cap of 0 comes first: if everything fits, nothing is faster.
        for cap in self.caps().into_iter().rev() {
            let (forced, least_ring) = self.needs(cap);
            let Some(room) = budget.checked_sub(forced).filter(|room| *room >= least_ring) else { continue };
            for ring in self.rings(least_ring, if least_ring > 0 { for_choices.min(room) } else { 0 }, room) {
                let beside = (ring < 2 * least_ring).then_some(First::UpTo(ring - least_ring));
                for first in [has_plan.then_some(First::Streaming), Some(First::Any), beside].into_iter().flatten() {
                    let plan = self.plan(cap, room - ring, ring, budget, first);
                    if plan.cost.streamed_bytes == 0 {
                        let (score, plan) = simulated(plan);
                        return Some((plan, score));
                    } else if !candidates.iter().any(|(known, _)| *known == plan) {
                        let bound = judge.score(&plan);
                        candidates.push((plan, bound));
                    }
                }
            }
        }
        // Branch and bound: most candidates could not win even at their least cost, and are not simulated.
        candidates.sort_by(|a, b| a.1.total_cmp(&b.1));
        let mut best = None::<(Plan, f64)>;
        for (plan, bound) in candidates {
            let to_beat = best.as_ref().map_or(f64::INFINITY, |(_, score)| *score);
            if bound >= to_beat {
                break;
            }
            let (score, plan) = simulated(plan);
            best = if score < to_beat { Some((plan, score)) } else { best };
        }
        best
    }

    /// The sizes of ring that are worth trying, between what is needed or `wished` for and the `most` that there is room for.
    fn rings(&self, least: u64, wished: u64, most: u64) -> Vec<u64> {
        let hidden_delay = (self.workload.link.slack * self.workload.link.rate) as u64;
        let mut rings: Vec<_> = RING_EIGHTHS.iter().map(|eighths| (eighths * least / 8).clamp(wished, most)).collect();
        if least > 0 && rings[rings.len() - 1] < 2 * hidden_delay {
            rings.extend([hidden_delay, 2 * hidden_delay].map(|ring| ring.clamp(least, most)));
        }
        rings.dedup();
        rings
    }

    /// What a period costs at the least, if compute and the link wait for each other only while the ring is refilled.
    fn least_cost(&self, resident: &[bool], ring: u64) -> Cost {
        let streamed = || self.costs.iter().zip(resident).filter(|(_, is)| !**is).map(|(cost, _)| cost);
        let (link, moved) = streamed().fold((0.0, 0.0), |sum, cost| (sum.0 + cost.link, sum.1 + cost.moved));
        let refills = self.workload.link.slack * (moved / ring.max(1) as f64 - 1.0);
        let seconds = (self.compute + self.workload.interference * link).max(link).max(refills);
        Cost { seconds, streamed_bytes: moved.ceil() as u64 }
    }

    /// Streams the weights that gain least from being resident, until the others fit into `room`. The plan has its least cost.
    fn plan(&self, cap: u64, room: u64, ring: u64, budget: u64, first: First) -> Plan {
        let items = &self.workload.items;
        let mut resident: Vec<_> = items.iter().map(|item| item.fixed != Some(Placement::Streamed)).collect();
        let kept = |&(item, _): &(usize, f64)| self.costs[item].kept;
        let classes = self.classes.iter().flat_map(|class| {
            let free = class.iter().copied().filter(|&(item, _)| !self.must_stay(item, cap));
            let goes_first = |item: usize| match first {
                First::Any => true,
                First::Streaming => items[item].current.is_none_or(|choice| !choice.resident),
                First::UpTo(slot) => self.costs[item].slot <= slot,
            };
            <[Vec<_>; 2]>::from(free.partition(|&(item, _)| goes_first(item)))
        });
        let classes: Vec<_> = classes.collect();
        let mut excess = classes.iter().flatten().map(kept).sum::<u64>() as i64 - room.min(i64::MAX as u64) as i64;
        for class in &classes {
            if excess <= 0 {
                break;
            }
            excess -= self.spread(class, excess as u64, &mut resident) as i64;
        }
        // Whole weights overshoot. What is left over goes to those that gain most.
        for &(item, _) in classes.iter().rev().flatten() {
            if !resident[item] && self.costs[item].kept as i64 <= -excess {
                resident[item] = true;
                excess += self.costs[item].kept as i64;
            }
        }

        let sum = |wanted: bool, cost: fn(&Price) -> u64| -> u64 {
            self.costs.iter().zip(&resident).filter(|(_, is)| **is == wanted).map(|(item, _)| cost(item)).sum()
        };
        let kept = sum(true, |cost| cost.kept);
        // The ring takes what nothing else can use, but no more than every streamed weight at once.
        let ring = (budget - kept).min(ring.saturating_mul(2)).min(sum(false, |cost| cost.slot));
        let ring = ring - ring % self.workload.granule;
        let choice = |(item, &resident): (usize, &bool)| Choice {
            resident,
            packed: if resident { self.forms.resident[item] } else { self.forms.streamed[item] },
        };
        let (choices, cost) = (resident.iter().enumerate().map(choice).collect(), self.least_cost(&resident, ring));
        Plan { choices, ring, peak: kept + ring + self.workload.overhead, cost, ..Plan::default() }
    }

    /// Streams at least `wanted` bytes of a class, or all of it, evenly over the compute. Returns how many.
    fn spread(&self, class: &[(usize, f64)], wanted: u64, resident: &mut [bool]) -> u64 {
        let mut left: u64 = class.iter().map(|&(item, _)| self.costs[item].kept).sum();
        let (mut streamed, end) = (0, class.last().map_or(1.0, |&(_, progress)| progress));
        for &(item, progress) in class {
            let bytes = self.costs[item].kept;
            left -= bytes;
            let is_due = (streamed + bytes / 2) as f64 * end <= wanted as f64 * progress;
            if streamed < wanted && (is_due || streamed + left < wanted) {
                resident[item] = false;
                streamed += bytes;
            }
        }
        streamed
    }
}
