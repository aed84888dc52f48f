//! Describes the weights and the measurements to the planner, as they are at one moment.

use super::Controller;
use crate::engine::catalog::{Catalog, Role, Weight};
use crate::error::{Error, Result};
use crate::planner::{self, Cost, Item, Loop, Packed, Placement, Plan, Step, Workload};
use crate::profile::Period;
use crate::residency::{Choice, RangeId};
use bytesize::ByteSize;
use slotmap::{Key, SecondaryMap};

pub struct Snapshot {
    /// The weight of each item.
    pub ids: Vec<RangeId>,
    pub workload: Workload,
    /// The items that are resident if they can be.
    pub preferred: Vec<usize>,
    /// The ring of the plan in force, and all the memory that this takes.
    pub ring: u64,
    pub peak: u64,
    /// The rest of that plan.
    scratch: u64,
    in_place: Vec<usize>,
}

/// The packed forms that the planner is told of.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Forms {
    Ready,
    /// Those that the packer would probably find, too.
    Expected,
    /// And without a cache, it would put them into the spill file, from where they can stream.
    Stored,
}

impl Snapshot {
    pub fn choices(&self) -> Vec<Choice> {
        self.workload.items.iter().map(|item| item.current.unwrap_or_default()).collect()
    }

    pub fn plan_in_force(&self) -> Plan {
        let Self { ring, peak, scratch, .. } = *self;
        Plan { choices: self.choices(), in_place: self.in_place.clone(), ring, scratch, peak, cost: Cost::default() }
    }

    /// What the plan in force costs.
    pub fn cost(&self) -> Cost {
        planner::simulate(&self.workload, &self.choices(), self.ring)
    }
}

impl Controller {
    /// What the models' weights would take if they were resident, and how much of that is the allocator's overhead.
    pub(super) fn weight_bytes(&self, catalog: &Catalog) -> (u64, u64) {
        let (traits, weights) =
            (self.device().traits(), catalog.iter().filter(|(_, weight)| weight.model.is_some() && weight.is_whole()));
        let kept = weights.map(|(_, weight)| (traits.size)(weight.label.len).kept).sum();
        (kept + (traits.overhead)(kept), (traits.overhead)(kept))
    }

    pub(super) fn snapshot(&self, period: &Period, forms: Forms) -> Snapshot {
        let (traits, host, state) = (self.device().traits(), self.device().statistics(), self.shared.lock());
        let (weight_bytes, overhead) = self.weight_bytes(&state.catalog);
        let can_mirror = host.can_mirror && host.host_budget >= Some(weight_bytes);
        let packed = |weight: &Weight| {
            let layout = weight.label.layout.filter(|_| weight.relatives().pieces.is_empty())?;
            let (len, is_cached) = match &weight.packed {
                Some(form) => (form.len, form.is_cached()),
                None if forms >= Forms::Expected && self.packer.is_on() => {
                    let is_cached = self.settings.cache.is_some() && weight.raw.as_ref()?.in_checkpoint().is_some();
                    ((weight.label.len as f64 * layout.usual_ratio()) as usize, is_cached)
                }
                None => return None,
            };
            Some(Packed {
                size: (traits.size)(len),
                streams: (is_cached || can_mirror || forms == Forms::Stored) && !weight.is_shared(),
            })
        };
        let (mut ids, mut items, mut preferred) = (Vec::new(), Vec::new(), Vec::new());
        let mut in_place = Vec::new();
        // A range that has left the pool is about to leave the catalog too.
        for (id, weight) in state.catalog.iter().filter(|&(id, it)| it.is_planned() && state.pool.choice(id).is_some())
        {
            let whole = if let Role::Piece { of, .. } = weight.role { &state.catalog[of] } else { weight };
            in_place.extend(weight.is_in_place.then_some(ids.len()));
            preferred.extend(weight.prefers_resident.then_some(ids.len()));
            ids.push(id);
            items.push(Item {
                size: (traits.size)(weight.label.len),
                packed: packed(weight),
                fixed: state.catalog.placement(id),
                may_stay_in_place: whole.label.is_divisible() && !whole.cannot_stay_in_place,
                chosen_with: weight.chosen_with.map(|id| id.data().as_ffi() as usize),
                is_written: weight.is_written,
                is_cold: weight.label.is_cold,
                current: state.pool.choice(id),
            });
        }
        let (ring, peak) = (state.pool.ring_bytes() as u64, state.planned_bytes() + overhead);
        let scratch = state.transfers.scratch_bytes() as u64;
        drop(state);

        let index: SecondaryMap<_, _> = ids.iter().copied().zip(0..).collect();
        let mut knowledge = self.knowledge.lock();
        knowledge.groups.retain(|group| group.iter().all(|&id| index.contains_key(id)));
        knowledge.declared.retain(|(uses, _)| uses.iter().any(|(id, _)| index.contains_key(*id)));
        let groups = knowledge.groups.iter().map(|group| group.iter().map(|&id| index[id]).collect()).collect();
        let (mut link, mut unpacking, declared) = (traits.link, traits.unpacking, knowledge.declared.clone());
        link.rate = knowledge.profile.link.get().unwrap_or(link.rate);
        unpacking.rate = knowledge.profile.unpacking.get().unwrap_or(unpacking.rate);
        drop(knowledge);

        // Compute was measured beside transfers. The planner adds their interference itself.
        let lost = period.total(|used| used.fetched_bytes as f64) / traits.interference_rate;
        let share = (1.0 - lost / period.total(|used| used.compute).max(f64::MIN_POSITIVE)).max(0.5);
        let to_loop = |uses: &[(RangeId, f64)], count, share: f64| {
            let step = |&(id, compute): &(RangeId, f64)| Some(Step { item: *index.get(id)?, compute: compute * share });
            Loop { steps: uses.iter().filter_map(step).collect(), count }
        };
        let measured = period.parts.iter().map(|part| to_loop(&part.typical_uses(), part.count, share));
        let loops = measured.chain(declared.iter().map(|(uses, count)| to_loop(uses, *count, 1.0))).collect();
        let (granule, interference) = ((traits.size)(1).slot, link.rate / traits.interference_rate);
        let workload = Workload { items, loops, groups, granule, overhead, link, unpacking, interference };
        Snapshot { ids, workload, preferred, ring, peak, scratch, in_place }
    }

    /// The plan for a budget, by the user's aim.
    pub(super) fn plan(&self, snapshot: &Snapshot, budget: u64) -> Result<Plan> {
        let plan = |workload: &Workload| match self.settings.max_slowdown {
            Some(slowdown) => planner::leanest(workload, budget, slowdown),
            None => planner::fastest(workload, budget),
        };
        let mut preferred: Option<Workload> = None;
        for &item in &snapshot.preferred {
            preferred.get_or_insert_with(|| snapshot.workload.clone()).items[item]
                .fixed
                .get_or_insert(Placement::Resident);
        }
        let plan = preferred
            .as_ref()
            .and_then(plan)
            .filter(|plan| plan.in_place.is_empty())
            .or_else(|| plan(&snapshot.workload));
        plan.ok_or_else(|| self.too_small(snapshot, budget))
    }

    /// Says what keeps a workload from fitting into `budget`.
    fn too_small(&self, Snapshot { ids, workload, .. }: &Snapshot, budget: u64) -> Error {
        let is_fixed = |item: &usize| workload.items[*item].fixed == Some(Placement::Resident);
        let bytes = |items: &[usize]| items.iter().map(|&item| workload.items[item].size.kept).sum::<u64>();
        let (fixed, free): (Vec<_>, Vec<_>) = (0..ids.len()).partition(is_fixed);
        let needs_room = |item: &usize| !is_fixed(item) && !workload.items[*item].may_stay_in_place;
        let singles =
            free.into_iter().filter(|item| !workload.items[*item].is_cold && needs_room(item)).map(|item| vec![item]);
        let groups = workload.groups.iter().map(|group| group.iter().copied().filter(needs_room).collect());
        let largest = singles.chain(groups).max_by_key(|group| bytes(group)).unwrap_or_default();
        let describe = |items: &[usize]| {
            let largest = items.iter().max_by_key(|&&item| workload.items[item].size.moved)?;
            let name = self.shared.lock().catalog.get(ids[*largest])?.label.name.clone();
            let others = if items.len() > 1 { format!(" and {} more", items.len() - 1) } else { String::new() };
            Some(format!("`{name}`{others} ({})", ByteSize(bytes(items))))
        };
        let reasons = [
            describe(&fixed).map(|weights| format!("{weights} must stay resident, being excluded, marked or kept so")),
            describe(&largest).map(|weights| format!("one operator needs {weights}")),
        ];
        let reasons: Vec<_> = reasons.into_iter().flatten().collect();
        let reason =
            if reasons.is_empty() { "weights need room to pass through".into() } else { reasons.join(", and ") };
        Error::BudgetTooSmall { budget, smallest: planner::smallest_budget_in_place(workload), reason }
    }
}
