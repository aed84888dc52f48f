//! Weights that come from the same bytes of a checkpoint share one range, until one of them is written.

use super::{Catalog, Role, Weight};
use crate::planner::Placement;
use crate::residency::RangeId;
use rustc_hash::FxHashMap;

impl Catalog {
    /// The weight whose ranges serve this one's operators.
    #[inline]
    pub fn canonical(&self, id: RangeId) -> RangeId {
        if let Role::Alias(other) = self.weights[id].role { other } else { id }
    }

    /// Makes aliases of those of a new model's weights that an earlier model has too.
    pub fn share_with_earlier(&mut self, ids: &[RangeId]) {
        let key = |weight: &Weight| {
            let extent = weight.raw.as_ref().filter(|_| !weight.is_written && !weight.is_retired)?.in_checkpoint()?;
            let kinds = extent.conversion.map(|conversion| (conversion.from, conversion.to));
            // A lease lets a model outlive a change of its file, which one without it must not spoil.
            Some((
                extent.file.identity(),
                extent.file.is_protected(),
                extent.offset,
                weight.label.len,
                kinds,
                weight.label.fixed,
            ))
        };
        let model = self.weights[ids[0]].model;
        let earlier = self.weights.iter().filter(|(_, weight)| weight.is_whole() && weight.model != model);
        let earlier: FxHashMap<_, _> = earlier.filter_map(|(id, weight)| Some((key(weight)?, id))).collect();
        for &id in ids.iter().filter(|_| !earlier.is_empty()) {
            if let Some(&canonical) = key(&self.weights[id]).and_then(|key| earlier.get(&key)) {
                self.set_role(id, Role::Alias(canonical));
                self.weights[canonical].relatives_mut().aliases.push(id);
            }
        }
    }

    /// Whether a write to this weight would reach another.
    pub fn is_aliased(&self, id: RangeId) -> bool {
        matches!(self.weights[id].role, Role::Alias(_)) || !self.weights[id].relatives().aliases.is_empty()
    }

    /// Whether both this weight and one that it shares with must be resident.
    pub fn would_be_resident_twice(&self, id: RangeId) -> bool {
        let must_stay = |id: RangeId| {
            self.weights[id].resident_requests > 0 || self.weights[id].label.fixed == Some(Placement::Resident)
        };
        let canonical = self.canonical(id);
        let mut sharers = self.weights[canonical].relatives().aliases.iter().copied().chain([canonical]);
        must_stay(id) && sharers.any(|other| other != id && must_stay(other))
    }

    /// Parts a weight from those that it shares with. If they used its range, the first of them takes over.
    pub fn unshare(&mut self, id: RangeId) {
        let canonical = self.canonical(id);
        let mut aliases = std::mem::take(&mut self.weights[canonical].relatives_mut().aliases);
        let at = aliases.iter().position(|&alias| alias == id);
        let freed = aliases.remove(at.unwrap_or(0));
        let (learnt, label) = (self.weights[canonical].label.clone(), &mut self.weights[freed].label);
        (label.is_cold, label.on_demand) = (learnt.is_cold, learnt.on_demand);
        self.set_role(freed, Role::Whole);
        let heir = if at.is_some() { canonical } else { freed };
        aliases.iter().for_each(|&alias| self.weights[alias].role = Role::Alias(heir));
        self.weights[heir].relatives_mut().aliases = aliases;
    }

    /// Ends all sharing with a weight that is about to be removed. Says whether another has taken over its aliases.
    pub fn retire(&mut self, id: RangeId) -> bool {
        let has_heir = !self.weights[id].relatives().aliases.is_empty();
        self.is_aliased(id).then(|| self.unshare(id));
        self.weights[id].is_retired = true;
        has_heir
    }

    fn set_role(&mut self, id: RangeId, role: Role) {
        let model = &mut self.models[self.weights[id].model.expect("only models come from checkpoints")];
        model.aliases = if matches!(role, Role::Alias(_)) { model.aliases + 1 } else { model.aliases - 1 };
        (self.weights[id].role, self.generation) = (role, self.generation + 1);
    }
}
