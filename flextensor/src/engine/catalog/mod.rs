//! What exists: models, their weights, and each weight's home and forms. It never knows what is on the device.

mod aliases;
mod extracts;
mod label;
mod pieces;
#[cfg(test)]
mod tests;

pub use extracts::Extract;
pub use label::{ALIGNMENT, Label};
pub use pieces::SMALLEST_PIECE;

use crate::codec::Layout;
use crate::planner::Placement;
use crate::residency::RangeId;
use crate::sources::{Form, Home};
use crate::torch::Access;
use pieces::Pieces;
use slotmap::SlotMap;
use std::sync::Arc;

/// A managed tensor that has been used this often is taken to last.
const LASTING_USES: u8 = 4;

slotmap::new_key_type!(
    pub struct ModelId;
);

pub struct Model {
    pub name: String,
    /// How many of its weights and pieces are left, and how many of those are aliases.
    weights: usize,
    aliases: usize,
}

/// What an id stands for.
#[derive(Default)]
pub enum Role {
    /// A storage, however many tensors view it.
    #[default]
    Whole,
    /// A storage whose operators read another's ranges.
    Alias(RangeId),
    /// Some of a storage's bytes, from `start` on.
    Piece {
        of: RangeId,
        start: usize,
    },
    Extract(Box<Extract>),
}

/// What the work on a weight's forms gave.
#[derive(Clone)]
pub enum Prepared {
    Packed(Arc<Form>),
    /// Packing would save too little.
    Incompressible,
    /// It takes the place of the raw form.
    Aligned(Arc<Form>),
}

/// The other ids that stand for a storage's bytes.
#[derive(Default)]
pub struct Relatives {
    pub aliases: Vec<RangeId>,
    pub pieces: Pieces,
    /// Each with whether an operator has taken it.
    extracts: Vec<(RangeId, bool)>,
}

/// A storage, or a part of one. Only the catalog changes it.
#[derive(Default)]
pub struct Weight {
    pub label: Label,
    pub role: Role,
    relatives: Option<Box<Relatives>>,
    /// The budget has no room for it, so operators that need all of it use it in its home.
    pub is_in_place: bool,
    /// That has been tried, and the device could not.
    pub cannot_stay_in_place: bool,
    /// `None` for a managed tensor, which came outside any model.
    pub model: Option<ModelId>,
    /// Its bytes as its home has them. `None` while the device has the only copy.
    pub raw: Option<Arc<Form>>,
    pub packed: Option<Arc<Form>>,
    /// The smallest block that has announced it, and how many weights that has.
    pub block: Option<Arc<(String, usize)>>,
    /// If it is on demand and has been chosen: the first weight that was chosen with it.
    pub chosen_with: Option<RangeId>,
    /// It is not on demand itself, but has come right after a weight that is.
    pub follows_choice: bool,
    pub is_written: bool,
    /// Its storage is gone, and it is being removed.
    is_retired: bool,
    /// An optimiser writes it, or its pages are in memory for other processes anyway.
    pub prefers_resident: bool,
    /// Users' requests to keep it resident.
    pub resident_requests: u32,
    uses: u8,
    /// Operators that have needed only a part of it.
    pub partial_uses: u8,
}

impl Weight {
    pub fn is_whole(&self) -> bool {
        matches!(self.role, Role::Whole)
    }

    /// Whether a plan decides where it lives.
    pub fn is_planned(&self) -> bool {
        matches!(self.role, Role::Whole | Role::Piece { .. })
    }

    /// Whether it is a storage that has no other ranges than its own, and shares none.
    #[inline]
    pub fn is_simple(&self) -> bool {
        self.relatives.is_none() && self.is_whole() && !self.is_in_place
    }

    /// Whether a read of all of it would teach the catalog nothing.
    #[inline]
    pub fn is_known_for(&self, access: &Access) -> bool {
        let Label { takes_any_alignment, on_demand, .. } = self.label;
        let keeps_alignment = access.takes_any_alignment || !takes_any_alignment;
        keeps_alignment && self.label.is_needed_whole() && !on_demand && !self.is_transient()
    }

    pub fn relatives(&self) -> &Relatives {
        static NONE: Relatives = Relatives { aliases: Vec::new(), pieces: Pieces::NONE, extracts: Vec::new() };
        self.relatives.as_deref().unwrap_or(&NONE)
    }

    fn relatives_mut(&mut self) -> &mut Relatives {
        self.relatives.get_or_insert_default()
    }

    /// Its pieces and extracts.
    pub fn parts(&self) -> impl Iterator<Item = RangeId> {
        self.relatives().pieces.ids().chain(self.relatives().extracts.iter().map(|(id, _)| *id))
    }

    /// Where its first byte is in its storage.
    #[inline]
    pub fn start(&self) -> usize {
        match &self.role {
            Role::Whole | Role::Alias(_) => 0,
            Role::Piece { start, .. } => *start,
            Role::Extract(extract) => extract.bytes().start,
        }
    }

    /// A managed tensor that may well be gone by the next pass.
    pub fn is_transient(&self) -> bool {
        self.model.is_none() && self.uses < LASTING_USES
    }

    /// Whether its home is in a shared segment.
    pub fn is_shared(&self) -> bool {
        self.raw.as_ref().is_some_and(|raw| raw.shared_pages().is_some())
    }

    pub fn form(&self, is_packed: bool) -> Option<&Arc<Form>> {
        if is_packed { self.packed.as_ref() } else { self.raw.as_ref() }
    }

    pub fn form_len(&self, is_packed: bool) -> usize {
        self.form(is_packed).map_or(self.label.len, |form| form.len)
    }

    pub fn is_worth_packing(&self) -> bool {
        self.is_planned() && !self.label.is_cold && !self.is_in_place && self.relatives().pieces.is_empty()
    }

    /// Its layout and raw form, if it could be packed and has not been tried.
    pub fn packable(&self) -> Option<(Layout, &Arc<Form>)> {
        self.label.layout.filter(|_| self.is_worth_packing() && self.packed.is_none()).zip(self.raw.as_ref())
    }
}

#[derive(Default)]
pub struct Catalog {
    weights: SlotMap<RangeId, Weight>,
    models: SlotMap<ModelId, Model>,
    has_on_demand: bool,
    generation: u64,
}

impl std::ops::Index<RangeId> for Catalog {
    type Output = Weight;

    fn index(&self, id: RangeId) -> &Weight {
        &self.weights[id]
    }
}

impl Catalog {
    /// A model lasts until its last weight is removed. A name that is taken gets a number.
    pub fn add_model(&mut self, name: &str) -> ModelId {
        let mut names = [name.to_owned()].into_iter().chain((2..).map(|number| format!("{name} #{number}")));
        let name = names.find(|name| self.models.values().all(|model| model.name != *name)).unwrap_or_default();
        self.models.insert(Model { name, weights: 0, aliases: 0 })
    }

    pub fn add(&mut self, mut label: Label, model: Option<ModelId>, home: Option<Home>) -> RangeId {
        match model {
            Some(model) => self.models[model].weights += 1,
            None => label.layout = None,
        }
        self.has_on_demand |= label.on_demand;
        let raw = home.map(|home| Form::raw(home, label.len));
        self.weights.insert(Weight { label, model, raw, ..Weight::default() })
    }

    pub fn remove(&mut self, id: RangeId) -> Option<Weight> {
        let weight = self.weights.remove(id)?;
        self.generation += 1;
        if let Some(model) = weight.model {
            self.models[model].weights -= 1;
            self.models.retain(|other, kept| other != model || kept.weights > 0);
        }
        Some(weight)
    }

    pub fn get(&self, id: RangeId) -> Option<&Weight> {
        self.weights.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (RangeId, &Weight)> + Clone {
        self.weights.iter()
    }

    pub fn len(&self) -> usize {
        self.weights.len()
    }

    pub fn models(&self) -> &SlotMap<ModelId, Model> {
        &self.models
    }

    /// How many models have weights of their own.
    pub fn distinct_models(&self) -> usize {
        self.models.values().filter(|model| model.weights > model.aliases).count()
    }

    /// Changes whenever the range for some access may have become another.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Where a weight must live.
    pub fn placement(&self, id: RangeId) -> Option<Placement> {
        let weight = &self.weights[id];
        let mut sharers = weight.relatives().aliases.iter().chain([&id]);
        if !weight.is_planned() || !weight.relatives().pieces.is_empty() {
            Some(Placement::Streamed)
        } else if sharers.any(|&id| self.weights[id].resident_requests > 0) {
            Some(Placement::Resident)
        } else {
            weight.label.fixed
        }
    }

    pub fn set_in_place(&mut self, id: RangeId, is_in_place: bool) {
        self.generation += u64::from(std::mem::replace(&mut self.weights[id].is_in_place, is_in_place) != is_in_place);
    }

    pub fn note_failure_in_place(&mut self, id: RangeId) {
        self.weights[id].cannot_stay_in_place = true;
        self.set_in_place(id, false);
    }

    pub fn has_on_demand(&self) -> bool {
        self.has_on_demand
    }

    /// Gives a weight another home, or none. Returns the old form, which may be slow to drop.
    pub fn set_home(&mut self, id: RangeId, home: Option<Home>) -> Option<Arc<Form>> {
        let weight = &mut self.weights[id];
        std::mem::replace(&mut weight.raw, home.map(|home| Form::raw(home, weight.label.len)))
    }

    /// Moves a weight's home into a shared segment. If operators can use those pages, a packed copy would only add to them.
    pub fn share(&mut self, id: RangeId, home: Home, is_on_device: bool) {
        self.set_home(id, Some(home));
        self.weights[id].prefers_resident = is_on_device;
        self.weights[id].label.layout.take_if(|_| is_on_device);
    }

    /// Notes a form that has been made from `raw`, unless the weight has changed since.
    pub fn add_form(&mut self, id: RangeId, raw: &Arc<Form>, prepared: Prepared) {
        let is_current = |weight: &&mut Weight| weight.raw.as_ref().is_some_and(|now| Arc::ptr_eq(now, raw));
        let Some(weight) = self.weights.get_mut(id).filter(is_current) else { return };
        match prepared {
            Prepared::Packed(packed) => weight.packed = Some(packed),
            Prepared::Aligned(aligned) => weight.raw = Some(aligned),
            Prepared::Incompressible => (weight.label.layout, weight.packed) = (None, None),
        }
    }

    pub fn replace_layout(&mut self, old: Layout, new: Layout) {
        let layouts = self.weights.values_mut().filter_map(|weight| weight.label.layout.as_mut());
        layouts.filter(|layout| **layout == old).for_each(|layout| *layout = new);
    }

    pub fn set_cold(&mut self, id: RangeId, is_cold: bool) {
        self.weights.get_mut(id).into_iter().for_each(|weight| weight.label.is_cold = is_cold);
    }

    pub fn request_resident(&mut self, id: RangeId, change: i32) {
        let requests = self.weights.get_mut(id).map(|weight| &mut weight.resident_requests);
        requests.into_iter().for_each(|requests| *requests = requests.saturating_add_signed(change));
    }

    /// Notes what an operator is about to do with a weight. A weight that changes is not worth packing. Says whether it is trained for the first time.
    #[inline]
    pub fn note_access(&mut self, id: RangeId, access: &Access) -> bool {
        let weight = &mut self.weights[id];
        weight.label.takes_any_alignment &= access.takes_any_alignment;
        if access.written.is_some() {
            (weight.label.layout, weight.is_written) = (None, true);
        }
        access.trains && !std::mem::replace(&mut weight.prefers_resident, true)
    }

    /// Notes that an operator needs only a little of a weight.
    pub fn note_partial_use(&mut self, id: RangeId) {
        let weight = &mut self.weights[id];
        (weight.label.is_used_in_part, weight.partial_uses) = (true, weight.partial_uses.saturating_add(1));
    }

    /// Takes the packed form of a weight that is being written.
    pub fn take_packed(&mut self, id: RangeId) -> Option<Arc<Form>> {
        self.weights[id].packed.take()
    }

    pub fn mark_on_demand(&mut self, id: RangeId) {
        let all: Vec<_> = self.weights[id].relatives().pieces.ids().chain([id]).collect();
        all.into_iter().for_each(|id| self.weights[id].label.on_demand = true);
        self.has_on_demand = true;
    }

    /// A block has announced these weights as chosen together.
    pub fn note_choice(&mut self, ids: &[RangeId]) {
        // The first may be a piece of a stack that has been made whole since.
        ids.iter().for_each(|&id| self.weights.get_mut(id).into_iter().for_each(|it| it.chosen_with = Some(ids[0])));
    }

    /// Notes a use of all of a weight, which may follow that of one on demand. Says whether it was not expected whole.
    pub fn note_use(&mut self, id: RangeId, follows_choice: bool) -> bool {
        let weight = &mut self.weights[id];
        weight.uses = weight.uses.saturating_add(1);
        weight.chosen_with = weight.chosen_with.or(weight.label.on_demand.then_some(id));
        weight.follows_choice |= follows_choice && !weight.label.on_demand;
        std::mem::take(&mut weight.label.is_cold) | std::mem::take(&mut weight.label.is_used_in_part)
    }

    /// Files weights under a block, which goes by the path that they share, unless they are under a smaller one.
    pub fn name_block(&mut self, name: &str, ids: &[RangeId]) {
        let is_named = |weight: &Weight| weight.block.as_ref().is_some_and(|block| block.1 <= ids.len());
        if ids.iter().all(|&id| is_named(&self.weights[id])) {
            return;
        }
        let mut paths = ids.iter().map(|&id| self.weights[id].label.name.split('.'));
        let mut shared: Vec<_> = paths.next().into_iter().flatten().collect();
        shared.pop();
        for path in paths {
            shared.truncate(path.zip(&shared).take_while(|(segment, shared)| segment == *shared).count());
        }
        let path = shared.join(".");
        let block = Arc::new((if path.is_empty() { name.into() } else { format!("{path}: {name}") }, ids.len()));
        for &id in ids {
            if !is_named(&self.weights[id]) {
                self.weights[id].block = Some(block.clone());
            }
        }
    }
}
