//! Turns the engine's state into reports, forecasts and timelines.

use super::weight::{Place, Weight};
use super::workload::Packing;
use super::{Engine, State};
use crate::error::Result;
use crate::planner::{self, Plan, Workload};
use crate::profile::{Pass, median};
use crate::report::{Activity, BlockTimes, Curve, Forecast, Memory, Report, Timeline, Timing, Track};
use rustc_hash::FxHashMap;

const CURVE_POINTS: u64 = 32;

impl State {
    /// The workload with the packed forms that the runtime would prepare.
    fn outlook(&self) -> (Workload, usize) {
        let packing = self.steering.packer.as_ref().map(|packer| Packing::Expected { cached: packer.cache.is_some() });
        self.steering.knowledge.workload(&self.store, packing.unwrap_or(Packing::Ready))
    }

    fn forecast(&self, workload: &Workload, passes: usize, budget: u64) -> Result<Forecast> {
        let Plan { choices, peak, seconds, .. } = self.steering.plan_for(&self.store, workload, budget)?;
        let streamed = workload.steps.iter().filter(|step| !choices[step.item].resident);
        let streamed: u64 = streamed.map(|step| workload.items[step.item].size(choices[step.item].packed).moved).sum();
        Ok(Forecast {
            budget_bytes: budget,
            held_bytes: peak,
            streamed_bytes: streamed / passes as u64,
            pass_seconds: seconds / passes as f64,
            compute_seconds: workload.compute_seconds() / passes as f64,
            is_measured: !self.steering.knowledge.profile.passes.is_empty() || self.store.counters.profiles_loaded > 0,
        })
    }

    fn memory(&self) -> Memory {
        let State { store, steering, .. } = self;
        let sum = |bytes: &dyn Fn(&Weight) -> Option<usize>| {
            store.weights.iter().filter_map(|(_, weight)| bytes(weight)).sum::<usize>() as u64
        };
        let own = |weight: &Weight| match &weight.spot.as_ref()?.place {
            Place::Own(buffer) => Some(buffer.span().len),
            Place::Ring(_) => None,
        };
        Memory {
            budget_bytes: steering.allowance.bytes,
            weight_bytes: sum(&|weight| Some(weight.label.len)),
            resident_weight_bytes: sum(&|weight| weight.choice.resident.then_some(weight.label.len)),
            packed_weight_bytes: sum(&|weight| weight.choice.packed.then_some(weight.label.len)),
            shared_weight_bytes: sum(&|weight| weight.is_shared().then_some(weight.label.len)),
            resident_bytes: sum(&own),
            ring_bytes: store.ring.len as u64,
            scratch_bytes: store.scratch.len as u64,
            held_bytes: store.held,
            peak_held_bytes: store.peak_held,
            working_bytes: steering.allowance.working_bytes,
            host_bytes: store.device.host_bytes(),
            unmanaged_bytes: 0,
        }
    }

    /// The block that announced a weight, or else the module that has it.
    fn block_of(&self, id: usize) -> Option<&str> {
        let Weight { block, label, .. } = self.store.weights.get(id)?;
        let module = || label.name.rsplit_once('.').map_or(&*label.name, |(module, _)| module);
        Some(block.as_ref().map_or_else(module, |block| &block.0))
    }

    fn blocks(&self, passes: &[&Pass], link_rate: f64) -> Vec<BlockTimes> {
        let (mut blocks, mut positions) = (Vec::<BlockTimes>::new(), FxHashMap::default());
        let share = 1.0 / passes.len() as f64;
        for used in passes.iter().flat_map(|pass| &pass.uses) {
            let Some(name) = self.block_of(used.id) else { continue };
            let at = *positions.entry(name).or_insert_with(|| {
                blocks.push(BlockTimes { name: name.to_owned(), ..BlockTimes::default() });
                blocks.len() - 1
            });
            let block = &mut blocks[at];
            // A resident weight was fetched too, before its first use.
            block.streamed_bytes +=
                used.fetched_bytes * u64::from(!self.store.weights[used.id].choice.resident) / passes.len() as u64;
            block.transfer_seconds += share * used.fetched_bytes as f64 / link_rate;
            block.compute_seconds += share * used.compute;
            block.unpack_seconds += share * used.unpack;
            block.wait_seconds += share * used.wait;
        }
        blocks
    }
}

impl Engine {
    pub fn forecast(&self, budget: u64) -> Result<Forecast> {
        let state = self.lock()?;
        let (workload, passes) = state.outlook();
        state.forecast(&workload, passes, budget)
    }

    pub fn curve(&self) -> Curve {
        let Ok(state) = self.lock() else { return Curve { points: Vec::new(), current: None } };
        let (workload, passes) = state.outlook();
        let (least, most) = (planner::smallest_budget(&workload), workload.ample_budget());
        let budgets = (0..=CURVE_POINTS).map(|point| least + most.saturating_sub(least) * point / CURVE_POINTS);
        let points = budgets.filter_map(|budget| state.forecast(&workload, passes, budget).ok()).collect();
        Curve { points, current: state.forecast(&workload, passes, state.steering.allowance.bytes).ok() }
    }

    pub fn report(&self, device: String) -> Report {
        let state = &mut *match self.lock() {
            Ok(state) => state,
            Err(error) => return Report { device, verdict: error.to_string(), ..Report::default() },
        };
        if let Ok(capacity) = self.device.capacity() {
            state.steering.allowance.measure(capacity, state.store.held, state.store.peak_held);
        }
        let (workload, period) = state.steering.knowledge.workload(&state.store, Packing::Ready);
        let (mut passes, under_way) = (state.steering.knowledge.profile.current(), state.recorder.current());
        // The plan may have changed during earlier ones.
        passes.truncate(period.max(3));
        if passes.is_empty() {
            passes.extend(&under_way);
        }
        let typical = |part: fn(&crate::profile::Use) -> f64| {
            median(&mut passes.iter().map(|pass| pass.total(part)).collect::<Vec<_>>()).unwrap_or(0.0)
        };
        let (plan, memory) = (&state.steering.plan, state.memory());
        let timing = (!passes.is_empty()).then(|| Timing {
            pass_seconds: typical(|used| used.wait + used.unpack + used.compute),
            compute_seconds: typical(|used| used.compute),
            unpack_seconds: typical(|used| used.unpack),
            wait_seconds: typical(|used| used.wait),
            predicted_seconds: planner::pass_seconds(&workload, &plan.choices, plan.ring) / period as f64,
            link_bytes_per_second: workload.link.rate,
        });
        let (outlook, _) = state.outlook();
        let more = (memory.budget_bytes + memory.weight_bytes / 4).min(outlook.ample_budget());
        let forecast = |budget| state.forecast(&outlook, period, budget).ok();
        let with_more =
            (more > memory.budget_bytes).then(|| forecast(memory.budget_bytes).zip(forecast(more))).flatten();
        Report {
            device,
            verdict: crate::report::verdict(&memory, timing.as_ref(), self.device.traits().source, with_more),
            memory,
            counters: crate::report::Counters { passes: state.recorder.passes, ..state.store.counters },
            timing,
            blocks: state.blocks(&passes, workload.link.rate),
            unmanaged: Vec::new(),
            unused: Vec::new(),
            notes: state.steering.notes.iter().cloned().chain(self.device.notes()).collect(),
        }
    }

    pub fn timeline(&self) -> Timeline {
        let Ok(state) = self.lock() else { return Timeline::new(Vec::new()) };
        let (under_way, mut activities) = (state.recorder.current(), Vec::new());
        for pass in state.steering.knowledge.profile.passes.iter().chain(&under_way) {
            for used in &pass.uses {
                let (Some(weight), Some(block)) = (state.store.weights.get(used.id), state.block_of(used.id)) else {
                    continue;
                };
                let (arrived, began) = (used.asked + used.wait, used.asked + used.wait + used.unpack);
                let transfer = used.transfer.unwrap_or_default().map(f64::from);
                let spans = [
                    (Track::Wait, used.asked, used.wait),
                    (Track::Unpack, arrived, used.unpack),
                    (Track::Compute, began, used.compute),
                    (Track::Transfer, transfer[0], transfer[1] - transfer[0]),
                ];
                activities.extend(spans.into_iter().filter(|(.., seconds)| *seconds > 0.0).map(
                    |(track, start, seconds)| Activity {
                        track,
                        weight: weight.label.name.clone(),
                        block: block.to_owned(),
                        start: pass.start + start,
                        seconds,
                    },
                ));
            }
        }
        Timeline::new(activities)
    }
}
