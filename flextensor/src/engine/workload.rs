//! Describes the weights and the measurements to the planner.

use super::store::Store;
use super::weight::Weight;
use crate::error::Error;
use crate::planner::{self, Item, Packed, Placement, Step, Workload};
use crate::profile::Profile;
use bytesize::ByteSize;

/// Which packed forms the planner is told of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Packing {
    /// Those that are ready.
    Ready,
    /// Also those that a survey would probably find, with or without a cache to stream them from.
    Expected { cached: bool },
}

/// What is known of how weights are used.
#[derive(Default)]
pub struct Knowledge {
    pub profile: Profile,
    /// The order of models that have not been measured, with guessed or stored times.
    pub declared: Vec<Step>,
    pub groups: Vec<Vec<usize>>,
}

impl Knowledge {
    /// Items go by the weights' ids. Also returns how many passes the workload's period spans.
    pub fn workload(&self, store: &Store, packing: Packing) -> (Workload, usize) {
        let (device, traits) = (&*store.device, store.device.traits());
        let (weight_bytes, overhead) = store.weight_bytes_with_overhead();
        let can_mirror = device.can_mirror(weight_bytes);
        let packed = |weight: &Weight| {
            let layout = weight.label.layout?;
            let (len, is_cached) = match (&weight.packed, packing) {
                (Some(cargo), _) => (cargo.len, cargo.is_cached()),
                (None, Packing::Expected { cached }) => {
                    let is_cached = cached && weight.raw.as_ref()?.in_checkpoint().is_some();
                    ((weight.label.len as f64 * layout.usual_ratio()) as usize, is_cached)
                }
                (None, Packing::Ready) => return None,
            };
            Some(Packed { size: device.size(len), streams: (is_cached || can_mirror) && !weight.is_shared() })
        };
        let item = |weight: &Weight| Item {
            size: device.size(weight.label.len),
            packed: packed(weight),
            fixed: weight.placement(),
            chosen_with: weight.chosen_with.map(|id| id as usize),
            is_written: weight.is_written,
            is_dormant: weight.label.is_dormant,
            current: Some(weight.choice),
        };
        let items =
            (0..store.weights.id_limit()).map(|id| store.weights.get(id).map_or_else(Item::default, item)).collect();

        let (mut link, mut unpacking) = (traits.link, traits.unpacking);
        link.rate = self.profile.link.get().unwrap_or(link.rate);
        unpacking.rate = self.profile.unpacking.get().unwrap_or(unpacking.rate);
        let (mut steps, passes) = self.profile.period();
        // Compute was measured beside transfers. The planner adds their interference itself.
        if let Some(last) = self.profile.passes.back() {
            let lost = traits.interference * last.total(|used| used.fetched_bytes as f64) / link.rate;
            let share = (1.0 - lost / last.total(|used| used.compute).max(f64::MIN_POSITIVE)).max(0.5);
            steps.iter_mut().for_each(|step| step.compute *= share);
        }
        steps.extend(&self.declared);
        steps.retain(|step| store.weights.get(step.item).is_some());
        let is_whole = |group: &&Vec<usize>| group.iter().all(|&id| store.weights.get(id).is_some());
        let groups = self.groups.iter().filter(is_whole).cloned().collect();
        let granule = device.size(1).slot;
        (
            Workload { items, steps, groups, granule, overhead, link, unpacking, interference: traits.interference },
            passes,
        )
    }

    /// Drops all mention of weights that are gone, before their ids are used again.
    pub fn forget_missing(&mut self, store: &Store) {
        let exists = |id: usize| store.weights.get(id).is_some();
        self.profile.passes.retain(|pass| pass.uses.iter().all(|used| exists(used.id)));
        self.declared.retain(|step| exists(step.item));
        self.groups.retain(|group| group.iter().all(|&id| exists(id)));
    }
}

/// Says what keeps a workload from fitting into `budget`.
pub fn too_small(store: &Store, workload: &Workload, budget: u64) -> Error {
    let is_fixed = |id: &usize| workload.items[*id].fixed == Some(Placement::Resident);
    let bytes = |ids: &[usize]| ids.iter().map(|&id| workload.items[id].size.kept).sum::<u64>();
    let (fixed, free): (Vec<_>, Vec<_>) = store.weights.iter().map(|(id, _)| id).partition(is_fixed);
    let singles = free.into_iter().filter(|&id| !workload.items[id].is_dormant).map(|id| vec![id]);
    let groups = workload.groups.iter().map(|group| group.iter().copied().filter(|id| !is_fixed(id)).collect());
    let largest = singles.chain(groups).max_by_key(|group| bytes(group)).unwrap_or_default();
    let describe = |ids: &[usize]| {
        let largest = ids.iter().map(|&id| &store.weights[id].label).max_by_key(|label| label.len)?;
        let others = if ids.len() > 1 { format!(" and {} more", ids.len() - 1) } else { String::new() };
        Some(format!("`{}`{others} ({})", largest.name, ByteSize(bytes(ids))))
    };
    let reasons = [
        describe(&fixed).map(|weights| format!("{weights} must stay resident, being excluded, marked or kept so")),
        describe(&largest).map(|weights| format!("one operator needs {weights}")),
    ];
    let reason = reasons.into_iter().flatten().collect::<Vec<_>>().join(", and ");
    Error::BudgetTooSmall { budget, smallest: planner::smallest_budget(workload), reason }
}
