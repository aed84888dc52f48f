//! What is known of a new model before it runs: a stored profile, or else a guess. Stores profiles too.

use super::Controller;
use crate::engine::catalog::ModelId;
use crate::engine::state::State;
use crate::error::{Error, Result};
use crate::profile::Stored;
use crate::residency::RangeId;
use crate::sources::Segment;
use rustc_hash::FxHashMap;
use std::sync::Arc;

type Uses = Vec<(RangeId, f64)>;

/// What a model has outside the process.
#[derive(Clone)]
pub struct Kept {
    /// Set if profiles are kept, until the model begins to be dropped.
    profile: Option<Stored>,
    segment: Option<Arc<Segment>>,
    is_saved: bool,
}

impl Controller {
    /// Opens a new model's segment and declares its order. Says whether a stored profile has it running by itself.
    pub(super) fn introduce(&self, model: ModelId, ids: &[RangeId]) -> Result<bool> {
        let (traits, state) = (self.device().traits(), self.shared.lock());
        let labels = ids.iter().map(|&id| (id, &state.catalog[id].label));
        let warm = labels.clone().filter(|(_, label)| !label.is_cold);
        let guess: Uses = warm.map(|(id, label)| (id, label.len as f64 / traits.compute_rate)).collect();
        let is_kept = self.settings.profile_dir.is_some() || self.settings.sharing.is_some();
        let names: Vec<_> = labels.filter(|_| is_kept).map(|(id, label)| (label.name.clone(), label.len, id)).collect();
        drop(state);
        let profile =
            is_kept.then(|| Stored::new(names.iter().map(|(name, len, _)| (name.as_str(), *len)), &traits.model));
        let mut uses = Arc::new(guess);
        self.knowledge.lock().declared.push((uses.clone(), 1));
        let segment = self.open_segment(ids)?;

        let by_name = names.iter().map(|(name, _, id)| (name.as_str(), *id)).collect();
        let found = profile.as_ref().map(|wanted| self.read_profile(wanted, segment.as_deref(), &by_name)).transpose();
        let found = found.inspect_err(|error| self.note(format!("the profile is not used: {}", error.in_full())));
        let (found, mut knowledge) = (found.ok().flatten().flatten(), self.knowledge.lock());
        let is_alone = found.as_ref().is_some_and(|(_, stored)| stored.passes_per_request.is_none());
        let discovery = if found.is_some() { 0 } else { self.settings.discovery_iters };
        if let Some((steps, stored)) = found {
            knowledge.declared.retain(|(declared, _)| !Arc::ptr_eq(declared, &uses));
            uses = Arc::new(steps);
            knowledge.declared.push((uses.clone(), stored.passes_per_request.unwrap_or(1)));
            stored.link_bytes_per_second.into_iter().for_each(|rate| knowledge.profile.link.set(rate));
            stored.unpack_bytes_per_second.into_iter().for_each(|rate| knowledge.profile.unpacking.set(rate));
            knowledge.profiles_loaded += 1;
        }
        knowledge.schedule.time_passes(discovery + self.settings.profiling_iters);
        is_kept.then(|| knowledge.kept.insert(model, Kept { profile, segment, is_saved: false }));
        drop(knowledge);
        let State { catalog, callers, pool, .. } = &mut *self.shared.lock();
        uses.iter().for_each(|&(id, _)| catalog.set_cold(id, false));
        callers.declare(
            &uses.iter().map(|(id, _)| *id).filter(|&id| !catalog[id].label.on_demand).collect::<Vec<_>>(),
            pool,
        );
        Ok(is_alone)
    }

    /// A profile from the segment, or else from the folder.
    fn read_profile(
        &self,
        wanted: &Stored,
        segment: Option<&Segment>,
        by_name: &FxHashMap<&str, RangeId>,
    ) -> Result<Option<(Uses, Stored)>> {
        let shared = segment.and_then(Segment::read_note).and_then(|text| wanted.parse(&text).ok());
        let directory = self.settings.profile_dir.as_deref().or(shared.as_ref().map(|_| "shared memory".as_ref()));
        let Some(directory) = directory else { return Ok(None) };
        let Some(stored) = shared.map_or_else(|| wanted.read_from(directory), |shared| Ok(Some(shared)))? else {
            tracing::info!("{} holds no profile of this model on this device", directory.display());
            return Ok(None);
        };
        let unknown =
            |name: &str| Error::file(&wanted.path_in(directory), format!("is damaged: the model has no `{name}`"));
        let step =
            |(name, compute): &(String, f64)| Ok((*by_name.get(name.as_str()).ok_or_else(|| unknown(name))?, *compute));
        Ok(Some((stored.steps.iter().map(step).collect::<Result<_>>()?, stored)))
    }

    /// Stores the profiles whenever a round of timing has ended, and once for a pipeline, whose timing never ends.
    pub(super) fn save_profiles_if_ripe(&self) {
        let mut knowledge = self.knowledge.lock();
        let (is_over, knows_request) = (!knowledge.schedule.wants_timing(), knowledge.profile.knows_request());
        let ripe = knowledge.kept.iter_mut().filter(|(_, kept)| is_over || (knows_request && !kept.is_saved));
        let ripe: Vec<_> = ripe.map(|(model, kept)| (kept.is_saved = true, (model, kept.clone())).1).collect();
        drop(knowledge);
        ripe.into_iter().for_each(|(model, kept)| self.save_profile(model, kept));
    }

    /// A model is about to lose a weight, and its profile would then be that of another.
    pub(super) fn save_profile_at_last(&self, model: ModelId) {
        let take = |kept: &mut Kept| Some(Kept { profile: Some(kept.profile.take()?), ..kept.clone() });
        let kept = self.knowledge.lock().kept.get_mut(model).and_then(take);
        kept.into_iter().for_each(|kept| self.save_profile(model, kept));
    }

    /// Failing to is noted, since the model works without.
    fn save_profile(&self, model: ModelId, Kept { profile, segment, .. }: Kept) {
        let Some(mut stored) = profile else { return };
        // A program that ran one pass has still measured it, but a stored profile is better than that.
        let period = self.period_to_report({ self.knowledge.lock().profiles_loaded } == 0);
        let parts: Vec<_> = period.parts.iter().map(|part| (part.typical_uses(), part.count)).collect();
        let state = self.shared.lock();
        // Pieces are left out, since a model that has just been loaded has none.
        let step = |&(id, compute): &(RangeId, f64)| {
            Some((
                state
                    .catalog
                    .get(id)
                    .filter(|weight| weight.model == Some(model) && weight.is_whole())?
                    .label
                    .name
                    .clone(),
                compute,
            ))
        };
        let parts = parts.iter().map(|(uses, count)| (uses.iter().filter_map(step).collect::<Vec<_>>(), *count));
        let parts: Vec<_> = parts.filter(|(steps, _)| !steps.is_empty()).collect();
        let (is_whole, is_pipeline) =
            (state.catalog.models().contains_key(model), period.is_request || state.catalog.distinct_models() > 1);
        drop(state);
        stored.passes_per_request =
            is_pipeline.then(|| parts.iter().map(|(_, count)| count).sum::<u32>() / period.passes as u32);
        stored.steps = match period.is_request {
            true => parts.into_iter().max_by_key(|(_, count)| *count).unwrap_or_default().0,
            false => parts.into_iter().flat_map(|(steps, _)| steps).collect(),
        };
        let knowledge = self.knowledge.lock();
        (stored.link_bytes_per_second, stored.unpack_bytes_per_second) =
            (knowledge.profile.link.get(), knowledge.profile.unpacking.get());
        drop(knowledge);
        if is_whole && !stored.steps.is_empty() {
            segment.iter().for_each(|segment| segment.write_note(&serde_json::to_string(&stored).unwrap_or_default()));
            let directory = self.settings.profile_dir.as_ref().filter(|_| !self.settings.profile_read_only);
            let failure = directory.filter(|it| !stored.is_superseded_in(it)).and_then(|it| stored.write_to(it).err());
            failure.into_iter().for_each(|error| self.note(format!("the profile is not saved: {}", error.in_full())));
        }
    }
}
