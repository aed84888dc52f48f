//! Turns measurements and plans into reports, forecasts and timelines.

use super::snapshot::{Forms, Snapshot};
use super::{Controller, Knowledge, Limit};
use crate::engine::catalog::{Catalog, ModelId, Weight};
use crate::engine::state::State;
use crate::error::Result;
use crate::planner;
use crate::profile::{Period, Profile, Use};
use crate::report::{self, BlockTimes, Counters, Curve, Forecast, Memory, ModelShare, Report, Timeline, Timing};
use crate::residency::{Choice, RangeId};
use rustc_hash::{FxHashMap, FxHashSet};
use slotmap::SecondaryMap;

const CURVE_POINTS: u64 = 32;

impl Controller {
    /// The current workload. With `counts_under_way`, the pass under way stands in for what has not been seen to end.
    pub(super) fn period_to_report(&self, counts_under_way: bool) -> Period {
        self.collect();
        let under_way = self.shared.lock().callers.pass_under_way().filter(|_| counts_under_way);
        let under_way = under_way.and_then(|trace| trace.resolve(self.epoch));
        self.knowledge.lock().profile.to_report(under_way)
    }

    /// What gives the forecast for any budget, with the packed forms that the runtime would prepare.
    fn forecaster(&self, period: &Period) -> (Snapshot, impl Fn(&Snapshot, u64) -> Result<Forecast> + use<'_>) {
        self.probe_link();
        let is_measured = !period.parts.is_empty() || self.knowledge.lock().profiles_loaded > 0;
        let (snapshot, passes) = (self.snapshot(period, Forms::Expected), period.passes as f64);
        let used: FxHashSet<_> = snapshot.workload.steps().map(|(step, _)| snapshot.ids[step.item]).collect();
        let catalog = &self.shared.lock().catalog;
        let models: FxHashSet<_> = used.into_iter().filter_map(|id| catalog.get(id)?.model).collect();
        let models =
            report::list(catalog.models().iter().filter(|(id, _)| models.contains(id)).map(|(_, it)| &*it.name));
        (snapshot, move |snapshot: &Snapshot, budget_bytes| {
            let plan = self.plan(snapshot, budget_bytes)?;
            Ok(Forecast {
                models,
                budget_bytes,
                held_bytes: plan.peak,
                streamed_bytes: (plan.cost.streamed_bytes as f64 / passes) as u64,
                pass_seconds: plan.cost.seconds / passes,
                compute_seconds: snapshot.workload.compute_seconds() / passes,
                is_measured,
            })
        })
    }

    /// A disk's rate cannot be told from loads. So if passes have run and none has streamed, some bytes are read to time it.
    fn probe_link(&self) {
        let is_due = |it: &Profile| it.link.get().is_none() && it.has_passes();
        if self.device().traits().is_host && is_due(&self.knowledge.lock().profile) {
            let forms: Vec<_> =
                self.shared.lock().catalog.iter().filter_map(|(_, weight)| weight.raw.clone()).collect();
            let rate = crate::devices::probe_link(self.device(), forms);
            rate.into_iter().for_each(|rate| self.knowledge.lock().profile.link.set(rate));
        }
    }

    pub fn forecast(&self, limit: Limit) -> Result<Forecast> {
        let (snapshot, forecast) = self.forecaster(&self.period_to_report(true));
        let mut budget = self.budget_for(Some(limit), 0)?;
        budget.stretch_to(&snapshot.workload);
        forecast(&snapshot, budget.bytes())
    }

    pub fn curve(&self) -> Curve {
        let (snapshot, forecast) = self.forecaster(&self.period_to_report(true));
        let (least, most) = (planner::smallest_budget(&snapshot.workload), snapshot.workload.ample_budget());
        let budgets = (0..=CURVE_POINTS).map(|point| least + most.saturating_sub(least) * point / CURVE_POINTS);
        let budget = self.knowledge.lock().budget.bytes();
        Curve {
            points: budgets.filter_map(|it| forecast(&snapshot, it).ok()).collect(),
            current: forecast(&snapshot, budget).ok(),
        }
    }

    pub fn report(&self, device: String) -> Report {
        let _ = self.measure_working_memory();
        let (period, host) = (self.period_to_report(true), self.device().statistics());
        let typical = |part: fn(&Use) -> f64| period.total(part) / period.passes as f64;
        let timing = (!period.parts.is_empty()).then(|| self.snapshot(&period, Forms::Ready)).map(|snapshot| Timing {
            pass_seconds: typical(|used| used.wait + used.unpack + used.compute),
            compute_seconds: typical(|used| used.compute),
            unpack_seconds: typical(|used| used.unpack),
            wait_seconds: typical(|used| used.wait),
            predicted_seconds: snapshot.cost().seconds / period.passes as f64,
            link_bytes_per_second: snapshot.workload.link.rate,
        });
        let knowledge = self.knowledge.lock();
        let budget = knowledge.budget;
        let notes = knowledge.notes.iter().cloned().chain(host.notes).collect();
        drop(knowledge);
        let state = self.shared.lock();
        let memory = Memory {
            budget_bytes: budget.bytes(),
            held_bytes: self.shared.meter.held(),
            peak_held_bytes: self.shared.meter.peak(),
            working_bytes: budget.working_bytes(),
            host_bytes: host.host_bytes,
            ..memory(&state)
        };
        let (blocks, models) = shares(&state, &period, timing.map_or(1.0, |timing| timing.link_bytes_per_second));
        drop(state);
        // The first larger budget that would buy anything: a quarter of the weights more, or else room for all.
        let with_more = || {
            let (snapshot, forecast) = self.forecaster(&period);
            let (now, ample) = (forecast(&snapshot, memory.budget_bytes).ok()?, snapshot.workload.ample_budget());
            let budgets = [(memory.budget_bytes + memory.weight_bytes / 4).min(ample), ample].into_iter();
            let mut larger =
                budgets.filter(|it| *it > memory.budget_bytes).filter_map(|it| forecast(&snapshot, it).ok());
            larger.find(|more| now.pass_seconds >= 1.05 * more.pass_seconds).map(|more| (now, more))
        };
        let verdict = report::verdict(&memory, timing.as_ref(), self.device().traits().source, with_more);
        Report {
            device,
            verdict,
            memory,
            counters: self.counters(),
            timing,
            blocks,
            models,
            notes,
            ..Report::default()
        }
    }

    pub fn counters(&self) -> Counters {
        let state = self.shared.lock();
        let &Knowledge { plans, reverted_plans, profiles_loaded, .. } = &*self.knowledge.lock();
        Counters {
            passes: state.callers.passes(),
            plans,
            reverted_plans,
            profiles_loaded,
            ..state.transfers.counters()
        }
    }

    pub fn timeline(&self) -> Timeline {
        self.collect();
        let under_way = self.shared.lock().callers.pass_under_way();
        let under_way = under_way.and_then(|trace| trace.resolve(self.epoch));
        let passes = self.knowledge.lock().profile.passes();
        let names = |id| {
            self.shared.lock().catalog.get(id).map(|weight| (weight.label.name.clone(), block_of(weight).to_owned()))
        };
        Timeline::new(passes.iter().map(|pass| &**pass).chain(&under_way), names)
    }
}

fn memory(State { catalog, pool, transfers, .. }: &State) -> Memory {
    let mut memory = Memory {
        ring_bytes: pool.ring_bytes() as u64,
        scratch_bytes: transfers.scratch_bytes() as u64,
        ..Memory::default()
    };
    for (id, weight) in catalog.iter().filter(|(_, weight)| weight.is_planned()) {
        let (Choice { resident, packed }, len) = (pool.choice(id).unwrap_or_default(), weight.label.len as u64);
        memory.weight_bytes += len * u64::from(weight.is_whole());
        memory.resident_weight_bytes += len * u64::from(resident);
        memory.packed_weight_bytes += len * u64::from(packed);
        memory.realigned_weight_bytes += len * u64::from(weight.raw.as_ref().is_some_and(|raw| raw.has_aligned_copy()));
        memory.shared_weight_bytes += len * u64::from(weight.is_shared() && weight.is_whole());
        memory.resident_bytes += weight.form_len(packed) as u64 * u64::from(resident && pool.is_present(id));
    }
    // Pieces overlap by a few bytes.
    memory.resident_weight_bytes = memory.resident_weight_bytes.min(memory.weight_bytes);
    memory
}

/// The block that announced a weight, or else the module that has it.
fn block_of(Weight { block, label, .. }: &Weight) -> &str {
    block
        .as_ref()
        .map_or_else(|| label.name.rsplit_once('.').map_or(&*label.name, |(module, _)| module), |block| &block.0)
}

/// What each block and each model takes of a period.
fn shares(State { catalog, pool, .. }: &State, period: &Period, link_rate: f64) -> (Vec<BlockTimes>, Vec<ModelShare>) {
    let is_resident = |id: RangeId| pool.choice(id).is_some_and(|choice| choice.resident);
    let mut models = model_shares(catalog, is_resident);
    let (mut blocks, mut positions) = (Vec::<BlockTimes>::new(), FxHashMap::default());
    for (pass, share) in period.samples() {
        let mut seen = FxHashSet::default();
        for (used, weight) in pass.uses.iter().filter_map(|used| Some((used, catalog.get(used.id)?))) {
            let at = *positions.entry((weight.model, block_of(weight))).or_insert_with(|| {
                let model =
                    weight.model.filter(|_| models.len() > 1).map(|model| format!("{}/", catalog.models()[model].name));
                blocks.push(BlockTimes { name: model.unwrap_or_default() + block_of(weight), ..BlockTimes::default() });
                blocks.len() - 1
            });
            // A resident weight was fetched too, before its first use.
            let (block, streamed) =
                (&mut blocks[at], (share * used.fetched_bytes as f64) as u64 * u64::from(!is_resident(used.id)));
            block.streamed_bytes += streamed;
            block.transfer_seconds += share * used.fetched_bytes as f64 / link_rate;
            block.compute_seconds += share * used.compute;
            block.unpack_seconds += share * used.unpack;
            block.wait_seconds += share * used.wait;
            if let Some(model) = weight.model.and_then(|model| models.get_mut(model)) {
                model.streamed_bytes += streamed;
                model.seconds += share * (used.wait + used.unpack + used.compute);
                model.passes += if seen.insert(weight.model) { share } else { 0.0 };
            }
        }
    }
    (blocks, models.into_iter().map(|(_, model)| model).collect())
}

fn model_shares(catalog: &Catalog, is_resident: impl Fn(RangeId) -> bool) -> SecondaryMap<ModelId, ModelShare> {
    let new = |name: &str| ModelShare { name: name.into(), ..ModelShare::default() };
    let mut models: SecondaryMap<_, _> = catalog.models().iter().map(|(id, model)| (id, new(&model.name))).collect();
    for (id, weight, model) in catalog.iter().filter_map(|(id, weight)| Some((id, weight, weight.model?))) {
        models[model].weight_bytes += weight.label.len as u64 * u64::from(weight.is_whole());
        models[model].resident_weight_bytes += weight.label.len as u64 * u64::from(is_resident(id));
    }
    // A model that shares all of its weights is part of the one that came first.
    models.retain(|_, model| model.weight_bytes > 0);
    models
}
