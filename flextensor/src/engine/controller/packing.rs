//! Whether packing weights, storing their packed forms, or aligning them would repay the time that it takes.

use super::schedule::HORIZON;
use super::snapshot::{Forms, Snapshot};
use super::{Controller, packer};
use crate::engine::catalog::{Label, Weight};
use crate::planner::{self, Plan};
use crate::profile::Period;
use crate::residency::{Choice, RangeId};
use rustc_hash::{FxHashMap, FxHashSet};

/// Bytes a second at which a weight is scanned or packed by all the threads that do so, roughly.
pub const PACKING_RATE: f64 = 6e9;
/// The same for writing to a disk.
const WRITING_RATE: f64 = 1.5e9;
/// Packing must be predicted to save this share of the time, and storing this share of what is left.
const LEAST_GAIN: (f64, f64) = (0.10, 0.20);
/// Work that takes this share of a workload's time so far is hardly noticed.
const CHEAP: f64 = 0.05;

impl Controller {
    /// Starts the packer if that would probably repay it within so many periods, each of which takes `seconds` without.
    pub(super) fn consider_packing(&self, period: &Period, ready: &Snapshot, budget: u64, seconds: f64, periods: f64) {
        let is_bound = seconds >= ready.workload.compute_seconds() * (1.0 + LEAST_GAIN.0);
        let state = self.shared.lock();
        let unscanned = state.catalog.iter().filter_map(|(_, it)| Some(it.packable()?.1.len as f64)).sum::<f64>();
        let has_layouts = state.catalog.iter().any(|(_, weight)| weight.label.layout.is_some());
        drop(state);
        let may_store = has_layouts && self.settings.cache.is_none() && self.packer.can_store(0);
        if !self.packer.is_on() || self.packer.is_busy() || !is_bound || (unscanned == 0.0 && !may_store) {
            return;
        }
        packer::detect_widened(&self.shared);
        let (rate, least) = (ready.workload.link.rate, self.knowledge.lock().schedule.least_gain(0.0));
        let expected = self.snapshot(period, Forms::Expected);
        let plan = (unscanned > 0.0).then(|| planner::fastest(&expected.workload, budget)).flatten();
        let packed = plan.as_ref().map_or(seconds, |plan| plan.cost.seconds.min(seconds));
        // A plan that packs most of the weights may need the others too, should they shrink less than usual.
        let mut wanted = plan.map(|plan| self.to_scan(&expected, &plan)).filter(|(_, bytes)| *bytes < unscanned / 2.0);
        let scanning =
            |wanted: &Option<(_, f64)>| wanted.as_ref().map_or(unscanned, |it| it.1) / rate.min(PACKING_RATE);
        let (mut gain, mut cost, mut stored) = (seconds - packed, scanning(&wanted), FxHashSet::default());

        let storing = may_store.then(|| self.snapshot(period, Forms::Stored)).filter(|it| it.ids == expected.ids);
        if let Some(plan) = storing.and_then(|storing| planner::fastest(&storing.workload, budget))
            && plan.cost.seconds <= packed * (1.0 - LEAST_GAIN.1)
        {
            let items = expected.ids.iter().zip(&expected.workload.items).zip(&plan.choices);
            let streamed = items.filter(|(_, choice)| choice.packed && !choice.resident).map(|(item, _)| item);
            let lacking: Vec<_> = streamed.filter(|(_, item)| item.packed.is_some_and(|form| !form.streams)).collect();
            let bytes: u64 = lacking.iter().map(|(_, item)| item.size.moved).sum();
            let storing = bytes as f64 / rate.min(PACKING_RATE) + bytes as f64 / rate.min(WRITING_RATE);
            if (packed - plan.cost.seconds) * periods >= storing && self.packer.can_store(bytes) {
                wanted = None;
                (gain, cost) = (seconds - plan.cost.seconds, scanning(&wanted) + storing);
                stored = lacking.into_iter().map(|(id, _)| *id).collect();
            }
        }
        if gain < seconds * (LEAST_GAIN.0 + least) || gain * periods < cost || (unscanned == 0.0 && stored.is_empty()) {
            return;
        }
        // On the CPU both the work and unpacking take time from the passes, so a gain that may be imagined has to wait.
        let is_slight = gain < seconds * LEAST_GAIN.1 && cost > CHEAP * seconds * periods / HORIZON;
        if is_slight && self.device().traits().is_host {
            return;
        }
        // Packing from disk takes the same time from the passes whether it is quick or slow. So once the gain that they
        // have missed is half of its cost, it gets the link to itself.
        let patience = if self.device().traits().is_host { (cost / 2.0 / gain).ceil() as u64 } else { u64::MAX };
        match self.device().unpacker() {
            Ok(_) => self.packer.start(&self.shared, patience, wanted.map(|(ids, _)| ids), &stored),
            Err(error) => {
                self.packer.turn_off();
                self.note(format!("{error}; weights stay unpacked"));
            }
        }
    }

    /// The weights that a plan packs and that have not been scanned, and their bytes.
    fn to_scan(&self, snapshot: &Snapshot, plan: &Plan) -> (FxHashSet<RangeId>, f64) {
        let catalog = &self.shared.lock().catalog;
        let packed = snapshot.ids.iter().zip(&plan.choices).filter(|(_, choice)| choice.packed);
        let lens = packed.filter_map(|(&id, _)| Some((id, catalog.get(id)?.packable()?.1.len as f64)));
        (lens.clone().map(|(id, _)| id).collect(), lens.map(|(_, len)| len).sum())
    }

    /// Most f32 checkpoints have their tensors at offsets where kernels would give other bits, so the CPU shifts each weight
    /// that it streams. Once that has taken half as long as a copy of them in the spill file takes, the copy is made.
    pub(super) fn consider_aligning(
        &self,
        period: &Period,
        Snapshot { ids, workload, .. }: &Snapshot,
        seconds: f64,
        periods: f64,
    ) {
        if !self.packer.is_on() || self.packer.is_busy() {
            return;
        }
        let (state, mut shifted, mut weights) = (self.shared.lock(), 0.0, FxHashMap::default());
        for (id, count) in workload.steps().map(|(step, count)| (ids[step.item], count)) {
            let streams = |weight: &&Weight| state.pool.choice(id) == Some(Choice::default()) && !weight.is_in_place;
            let Some(Weight { label, raw: Some(raw), .. }) = state.catalog.get(id).filter(streams) else { continue };
            if Label::is_worth_packing(raw.len) && raw.is_misaligned(label.alignment()) {
                shifted += count * raw.len as f64;
                weights.insert(id, raw.clone());
            }
        }
        drop(state);
        let (bytes, rate) = (weights.values().map(|raw| raw.len as f64).sum::<f64>(), workload.link.rate);
        let (gain, cost) = (shifted / self.device().traits().shift_rate, bytes / rate + bytes / rate.min(WRITING_RATE));
        let has_waited = |wait: f64| {
            let passes = (wait * period.passes as f64).ceil() as u64;
            periods / HORIZON >= wait || (!period.is_request && !self.knowledge.lock().schedule.book_review(passes))
        };
        if gain > seconds * LEAST_GAIN.0 && has_waited(cost / 2.0 / gain) && self.packer.can_store(bytes as u64) {
            self.packer.start_aligning(weights.into_iter().collect(), 1);
        }
    }
}
