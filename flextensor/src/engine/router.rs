//! Finds the range that serves each access: the whole weight, one that it shares, a piece of it, or an extract.

use super::catalog::{Extract, SMALLEST_PIECE, Weight};
use super::controller::Controller;
use super::state::{Guard, State};
use super::transfers::Locked;
use crate::error::{Error, Result};
use crate::planner::Placement;
use crate::residency::{Choice, RangeId};
use crate::torch::{self, Access};
use smallvec::SmallVec;
use std::ops::Range;

/// A managed tensor is cut into pieces only once so many operators have read parts of it. Most are soon gone, or written.
const READS_BEFORE_CUT: u8 = 16;

/// One plan makes room for an operator, unless other threads change its weights meanwhile.
const MOST_PLANS: u32 = 64;

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Range(RangeId),
    Extract(Extract),
}

impl Route {
    /// The planned range that has its bytes.
    fn source(self) -> RangeId {
        let (Self::Range(id) | Self::Extract(Extract { of: id, .. })) = self;
        id
    }
}

/// What must happen, while no operator runs, before an access can be routed.
enum Change {
    Unshare(RangeId),
    Cut(RangeId, Range<usize>),
    Join(RangeId),
}

pub type Uses = SmallVec<RangeId, 4>;

/// Routes the accesses of one operator.
#[derive(Default)]
pub struct Router {
    /// The catalog's generation, if all accesses went to their own weights in that one.
    simple_in: Option<u64>,
    /// It runs inside another operator, so it cannot wait for a pause.
    is_nested: bool,
    /// The ring has no room for its extracts.
    stays_in_place: bool,
    /// The ring has no room for extracts that no plan counts on: those of a packed weight, or several of one weight.
    takes_whole: bool,
    /// How often a plan has been made for it.
    plans: u32,
    /// A weight that the caller's operators are going through bit by bit, and that had better come whole.
    scanned: Option<RangeId>,
}

/// Whether moving so many bytes saves enough over moving all.
fn is_part(cost: usize, len: usize) -> bool {
    cost <= len - len / 4
}

fn is_partial(access: &Access, weight: &Weight) -> bool {
    weight.label.is_divisible() && is_part(access.needed.cost(), weight.label.len)
}

/// Whether an access goes to all of its own weight.
#[inline]
pub fn is_direct(access: &Access, weight: &Weight) -> bool {
    weight.is_simple() && !access.is_lookup && !is_partial(access, weight)
}

/// A small table that operators are expected to need anyway is better prefetched.
fn is_lookup(access: &Access, weight: &Weight) -> bool {
    access.is_lookup && (weight.label.is_divisible() || weight.label.is_cold)
}

fn is_resident(state: &State, id: RangeId) -> bool {
    state.pool.choice(id).is_some_and(|choice| choice.resident)
}

fn is_packed(state: &State, id: RangeId) -> bool {
    state.pool.choice(id).is_some_and(|choice| choice.packed)
}

/// Whether an operator reads a weight through two models.
fn comes_twice(state: &State, id: RangeId, accesses: &[Access]) -> bool {
    accesses.iter().filter(|access| state.catalog.canonical(access.weight) == id).count() > 1
}

/// Whether all of a weight may need less of the ring than an operator's extracts of it.
fn is_better_whole(state: &State, id: RangeId, accesses: &[Access]) -> bool {
    !state.catalog[id].is_in_place && (is_packed(state, id) || comes_twice(state, id, accesses))
}

/// Whether a lookup should read a table's rows from its home: it streams, or is packed.
pub fn looks_up_in_home(state: &State, id: RangeId) -> bool {
    let weight = &state.catalog[id];
    let is_away = state.pool.is_away(id) || is_packed(state, id);
    is_away && weight.raw.is_some() && (weight.label.is_divisible() || weight.label.is_cold)
}

impl Router {
    /// Tells the catalog of an operator. `uses` gets the ranges that count as used by it, which are worth predicting.
    #[inline]
    pub fn begin(
        &mut self,
        state: &mut Guard,
        controller: &Controller,
        (caller, accesses): (usize, &mut [Access]),
        uses: &mut Uses,
    ) -> Result<()> {
        self.is_nested = state.callers[caller].depth() > 0;
        accesses.iter_mut().for_each(|access| access.id = access.weight);
        if !accesses.iter().all(|access| is_direct(access, &state.catalog[access.weight])) {
            return self.begin_in_full(state, controller, (caller, accesses), uses);
        }
        (self.simple_in, state.callers[caller].scan) = (Some(state.catalog.generation()), None);
        for access in accesses {
            note_access(state, controller, access.id, access);
            uses.push(access.id);
        }
        Ok(())
    }

    #[inline(never)]
    fn begin_in_full(
        &mut self,
        state: &mut Guard,
        controller: &Controller,
        (caller, accesses): (usize, &[Access]),
        uses: &mut Uses,
    ) -> Result<()> {
        let mut scan = None;
        for access in accesses.iter().filter(|access| !access.is_lookup) {
            let id = state.catalog.canonical(access.weight);
            if !state.catalog[id].relatives().pieces.is_empty() {
                let fits = state.catalog.piece_with(id, &access.needed.hull()).is_some();
                state.catalog.note_view(id, fits);
            } else if scan.is_none() && is_partial(access, &state.catalog[id]) {
                let earlier = state.callers[caller].scan.filter(|(known, _)| *known == id).map_or(0, |(_, cost)| cost);
                scan = Some((id, earlier + access.needed.cost()));
            }
        }
        state.callers[caller].scan = scan;
        self.scanned = scan.filter(|&(id, cost)| !is_part(cost, state.catalog[id].label.len)).map(|(id, _)| id);

        for (access, route) in accesses.iter().zip(self.routes(state, controller, accesses)?) {
            let id = route.source();
            note_access(state, controller, id, access);
            let weight = &state.catalog[id];
            let comes_whole = route == Route::Range(id) && (is_resident(state, id) || self.scanned == Some(id));
            if weight.is_whole() && is_partial(access, weight) && !comes_whole {
                state.catalog.note_partial_use(id);
            } else if !is_lookup(access, weight) {
                uses.push(id);
            }
        }
        Ok(())
    }

    /// Sets each access's range. They hold until the lock is let go of. `false` if operators have been paused meanwhile.
    #[inline]
    pub fn assign(&mut self, state: &mut Guard, controller: &Controller, accesses: &mut [Access]) -> Result<bool> {
        if self.simple_in == Some(state.catalog.generation()) {
            Ok(true)
        } else {
            self.assign_in_full(state, controller, accesses)
        }
    }

    #[inline(never)]
    fn assign_in_full(&mut self, state: &mut Guard, controller: &Controller, accesses: &mut [Access]) -> Result<bool> {
        self.simple_in = None;
        let routes = self.routes(state, controller, accesses)?;
        if state.is_closed(|| true) {
            return Ok(false);
        }
        for (access, route) in accesses.iter_mut().zip(routes) {
            // It may be another range than when the operator began.
            note_access(state, controller, route.source(), access);
            if state.catalog.extract(access.id).is_some_and(|extract| route == Route::Extract(*extract)) {
                continue;
            }
            put_back(state, access.id);
            access.id = match route {
                Route::Range(id) => id,
                Route::Extract(extract) => {
                    let slot = (!extract.is_in_place).then(|| (state.size)(extract.bytes().len()).slot);
                    let State { catalog, pool, .. } = &mut **state;
                    let id = catalog.take_extract(extract, |id| !pool.is_present(id) && pool.is_settled(id));
                    pool.add_extract(id, extract.of, slot, extract.written.is_some());
                    id
                }
            };
        }
        Ok(true)
    }

    /// Whether each access goes to its own weight.
    pub fn is_simple(&self) -> bool {
        self.simple_in.is_some()
    }

    /// The ring is too small for these accesses. Returns the weights that a plan must have room for together, or `None` if
    /// they will be routed otherwise: an extract in place, or a weight whole.
    pub fn without_room(&mut self, state: &State, accesses: &[Access]) -> Option<Vec<RangeId>> {
        let extract = |access: &Access| state.catalog.extract(access.id);
        let has_no_room =
            |weight: &Weight| (weight.label.is_cold || weight.is_in_place) && !weight.cannot_stay_in_place;
        if accesses.iter().filter_map(extract).any(|it| !it.is_in_place && has_no_room(&state.catalog[it.of])) {
            self.stays_in_place = true;
            return None;
        }
        let is_unplanned = |it: &Extract| !it.is_in_place && is_better_whole(state, it.of, accesses);
        if accesses.iter().filter_map(extract).any(is_unplanned) && !std::mem::replace(&mut self.takes_whole, true) {
            return None;
        }
        let weight = |access: &Access| extract(access).map_or(Some(access.id), |it| (!it.is_in_place).then_some(it.of));
        Some(accesses.iter().filter_map(weight).collect())
    }

    /// Counts a plan that is made for the operator. Fails once so many have been that no more would help.
    pub fn count_plan(&mut self) -> Result<()> {
        self.plans += 1;
        let gives_up = || Error::Model("no plan within the budget gives an operator the room that it needs".into());
        (self.plans <= MOST_PLANS).ok_or_else(gives_up)
    }

    fn routes(&self, state: &mut Guard, controller: &Controller, accesses: &[Access]) -> Result<SmallVec<Route, 4>> {
        let find = |state: &State| {
            accesses.iter().map(|access| self.route(state, access, accesses)).collect::<Result<_, Change>>()
        };
        loop {
            match find(state) {
                Ok(routes) => return Ok(routes),
                Err(_) if self.is_nested => {
                    return Err(Error::Model("an operator inside another cannot write a shared weight".into()));
                }
                Err(change) => {
                    if let Change::Unshare(id) = change
                        && state.catalog.would_be_resident_twice(id)
                    {
                        let canonical = state.catalog.canonical(id);
                        state.unlocked(|_| controller.check_room_for_copy(canonical))?;
                    }
                    // Another thread may make the change first.
                    state.pause_operators(|state| find(state).err().map_or(Ok(()), |it| apply(state, it)))?
                }
            }
            controller.ask_for_plan();
        }
    }

    fn route(&self, state: &State, access: &Access, all: &[Access]) -> Result<Route, Change> {
        let (catalog, is_written, view) = (&state.catalog, access.written.is_some(), access.needed.hull());
        if is_written && catalog.is_aliased(access.weight) {
            return Err(Change::Unshare(access.weight));
        }
        let id = catalog.canonical(access.weight);
        let (weight, pieces) = (&catalog[id], &catalog[id].relatives().pieces);
        if !pieces.is_empty() && (is_written || (pieces.are_in_the_way() && !self.is_nested)) {
            return Err(Change::Join(id));
        }
        let may_stay = !weight.cannot_stay_in_place;
        let extract = |is_in_place| Ok(Route::Extract(Extract::new(id, weight.label.len, access, is_in_place)));
        if access.is_lookup && may_stay && looks_up_in_home(state, id) {
            return extract(true);
        }
        let (is_partial, piece) = (is_partial(access, weight), catalog.piece_with(id, &view));
        let has_own_piece = piece.is_some_and(|piece| !is_part(view.len(), catalog[piece].label.len));
        // Two views of one weight, through two models, would undo each other's cuts.
        if is_partial && !has_own_piece && self.may_cut(state, id, access) && !comes_twice(state, id, all) {
            return Err(Change::Cut(id, view));
        }
        match piece.filter(|&piece| !catalog[piece].is_in_place) {
            Some(piece) => Ok(Route::Range(piece)),
            None if !state.pool.is_away(id) => Ok(Route::Range(id)),
            // A write to a part would leave the packed form behind. One to the whole gets a plan without that.
            None if is_written && is_packed(state, id) => Ok(Route::Range(id)),
            None if self.takes_whole && is_better_whole(state, id, all) => Ok(Route::Range(id)),
            None if self.scanned == Some(id) && weight.label.len < state.pool.ring_bytes() && !weight.is_in_place => {
                Ok(Route::Range(id))
            }
            None if is_partial || piece.is_some() => extract(self.stays_in_place && may_stay),
            None if weight.is_in_place => extract(true),
            None => Ok(Route::Range(id)),
        }
    }

    fn may_cut(&self, state: &State, id: RangeId, access: &Access) -> bool {
        let (weight, is_resident) = (&state.catalog[id], is_resident(state, id));
        let gains = match weight.model {
            // Room that a resident weight's unused parts take could go to others.
            Some(_) => !is_resident || (state.is_tight && !weight.is_shared()),
            None => !is_resident && weight.partial_uses >= READS_BEFORE_CUT,
        };
        let is_read = !weight.is_written && access.written.is_none() && !access.is_lookup;
        let is_piece = access.needed.is_contiguous() && access.needed.bytes() >= SMALLEST_PIECE;
        (gains && is_read && is_piece && !self.is_nested && weight.relatives().pieces.may_change())
            && state.catalog.placement(id) != Some(Placement::Resident)
            && !torch::is_in_parallel_region()
    }
}

#[inline]
fn note_access(state: &mut State, controller: &Controller, id: RangeId, access: &Access) {
    if state.catalog.note_access(id, access) && !is_resident(state, id) {
        controller.ask_for_plan();
    }
}

/// An operator is done with a range that it does not have pinned. If that is an extract, it leaves.
#[inline]
pub fn put_back(state: &mut State, id: RangeId) {
    if state.catalog.extract(id).is_some() {
        state.pool.evict(id);
        state.catalog.return_extract(id);
    }
}

fn apply(state: &mut Guard, change: Change) -> Result<()> {
    match change {
        Change::Unshare(id) => state.catalog.unshare(id),
        Change::Join(id) => state.join(id),
        Change::Cut(id, view) => {
            let generation = state.catalog.generation();
            state.evict(id)?;
            let (ring, scratch) = (state.pool.ring_bytes(), state.transfers.scratch_bytes());
            state.in_turn(|state| state.resize(ring, scratch, &[id]));
            // Meanwhile the weight may have been asked to stay resident, or been dropped if another model shares it.
            if state.catalog.generation() == generation
                && !state.catalog[id].is_written
                && state.catalog.placement(id) != Some(Placement::Resident)
            {
                let (packed, [added, replaced]) = (state.catalog.take_packed(id), state.catalog.cut(id, view));
                let State { catalog, pool, size, .. } = &mut **state;
                pool.assign(id, Choice::default(), size(catalog[id].label.len));
                added.into_iter().for_each(|piece| pool.add(piece, size(catalog[piece].label.len), false));
                state.remove_ranges(&replaced);
                state.unlocked(|_| drop(packed));
            }
        }
    }
    Ok(())
}
