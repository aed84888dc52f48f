//! The threads that run operators. Each has a predictor, a prefetch window and a recorder of its own.

mod convoy;
mod recorder;

pub use recorder::{Ended, Recorder, Trace};

use super::catalog::Catalog;
use super::predictor::{Evidence, Predictor};
use super::transfers::Preparation;
use crate::devices::Stamp;
use crate::residency::{BufferPool, Expected, RangeId, Window};
use crate::sync::{self, ThreadToken};
use convoy::{Member, Status};
use rustc_hash::FxHashSet;

/// A caller in the middle of a pass is taken to have stopped when each other could have run this many operators since.
const STALE_OPERATORS: u64 = 64;

#[derive(Default)]
pub struct Caller {
    thread: ThreadToken,
    predictor: Predictor,
    window: Window,
    pub recorder: Recorder,
    passes: u64,
    /// Its operators that have ranges pinned: on its own thread, and on autograd's, which may be working for another.
    depths: [usize; 2],
    /// The count of all operators at its latest.
    last_seen: u64,
    /// The ranges of the latest two operators; and of the latest, those that count as uses and those wanted for the next.
    previous: Vec<RangeId>,
    latest: Vec<RangeId>,
    uses: Vec<RangeId>,
    retained: Vec<RangeId>,
    /// Ranges that a chunked operation will use again. They count as used once.
    chunked: FxHashSet<RangeId>,
    /// The announcement of pieces that should follow the latest.
    followers: Option<u64>,
    /// The weight of which its latest operators have each needed a part, and what those would have cost to move.
    pub scan: Option<(RangeId, usize)>,
    member: Member,
}

#[derive(Default)]
pub struct Callers {
    all: Vec<Caller>,
    latest: usize,
    /// Operators that have ranges pinned, operators so far, and passes that have ended.
    operators: usize,
    begun: u64,
    passes: u64,
}

impl std::ops::Index<usize> for Callers {
    type Output = Caller;

    fn index(&self, at: usize) -> &Caller {
        &self.all[at]
    }
}

impl std::ops::IndexMut<usize> for Callers {
    fn index_mut(&mut self, at: usize) -> &mut Caller {
        &mut self.all[at]
    }
}

impl Callers {
    /// This thread's caller. A new thread takes over from one that has ended, or else learns from the latest.
    #[inline]
    pub fn current(&mut self) -> usize {
        // Autograd's threads go on with the work of the thread that waits for them.
        if self.all.get(self.latest).is_some_and(|latest| latest.thread.is_current() || sync::is_autograd_thread()) {
            return self.latest;
        }
        let own = self.all.iter().position(|caller| caller.thread.is_current());
        let left =
            || self.all.iter().enumerate().filter(|(_, it)| it.thread.has_ended()).max_by_key(|(_, it)| it.last_seen);
        self.latest = own.or_else(|| left().map(|(at, _)| at)).unwrap_or_else(|| {
            let predictor = self.all.get(self.latest).map(|latest| latest.predictor.for_newcomer()).unwrap_or_default();
            self.all.push(Caller { predictor, ..Caller::default() });
            self.all.len() - 1
        });
        self.all[self.latest].thread = ThreadToken::current();
        self.latest
    }

    pub fn operators(&self) -> usize {
        self.operators
    }

    pub fn passes(&self) -> u64 {
        self.passes
    }

    pub fn latest_index(&self) -> usize {
        self.latest
    }

    /// The latest caller's pass, as far as it has come.
    pub fn pass_under_way(&self) -> Option<Trace> {
        self.all.get(self.latest)?.recorder.current()
    }

    pub fn enter_operator(&mut self, at: usize, pool: &mut BufferPool) {
        self.all[at].stop_awaiting(pool);
        self.all[at].depths[usize::from(sync::is_autograd_thread())] += 1;
        self.operators += 1;
    }

    pub fn leave_operator(&mut self, at: usize) {
        self.all[at].depths[usize::from(sync::is_autograd_thread())] -= 1;
        self.operators -= 1;
    }

    /// Every caller expects these weights next.
    pub fn declare(&mut self, ids: &[RangeId], pool: &mut BufferPool) {
        if self.all.is_empty() {
            self.all.push(Caller::default());
        }
        for caller in &mut self.all {
            caller.predictor.declare(ids);
            caller.window.reset(pool);
            caller.passes = 0;
        }
        self.restart_passes();
    }

    pub fn restart_passes(&mut self) {
        self.all.iter_mut().for_each(|caller| caller.recorder.restart());
    }

    pub fn disturb_passes(&mut self) {
        self.all.iter_mut().for_each(|caller| caller.recorder.disturb());
    }

    /// Notes an operator's ranges, and says whether any counts as a use. `boundary` is set as by `Recorder::observe`.
    #[inline]
    pub fn observe(
        &mut self,
        at: usize,
        ids: &[RangeId],
        catalog: &mut Catalog,
        pool: &mut BufferPool,
        boundary: &mut Option<Option<Ended>>,
    ) -> bool {
        self.begun += 1;
        self.all[at].last_seen = self.begun;
        // What a caller that has stopped was going to use must not keep the ring from the others.
        let stale = self.begun.saturating_sub(STALE_OPERATORS * self.all.len() as u64);
        for other in self.all.iter_mut().filter(|other| other.member.status == Status::Idle) {
            let has_stopped = match other.recorder.has_used_lately(ids[0]) {
                true => other.is_between_passes() && !other.is_expected_back(),
                false => other.is_between_passes() || other.last_seen < stale,
            };
            if has_stopped || other.thread.has_ended() {
                other.rest(pool);
            }
        }
        let caller = &mut self.all[at];
        caller.observe(ids, catalog, pool, boundary);
        let has_ended = u64::from(matches!(boundary, Some(Some(_))));
        (self.passes, caller.passes) = (self.passes + has_ended, caller.passes + has_ended);
        !caller.uses.is_empty()
    }
}

impl Caller {
    /// The operators that this thread is inside.
    pub fn depth(&self) -> usize {
        self.depths[usize::from(sync::is_autograd_thread())]
    }

    fn is_between_passes(&self) -> bool {
        self.predictor.upcoming(0).map(|(id, _)| id) == self.recorder.anchor()
    }

    /// Everything is resident and has been used, so there is nothing to predict.
    fn is_at_rest(&self, pool: &BufferPool) -> bool {
        pool.ring_bytes() == 0 && self.passes > 1 && !self.recorder.is_timing()
    }

    fn rest(&mut self, pool: &mut BufferPool) {
        self.member.status = Status::Resting;
        self.window.reset(pool);
        self.retained.drain(..).for_each(|id| pool.unwant(id));
    }

    #[inline]
    fn observe(
        &mut self,
        ids: &[RangeId],
        catalog: &mut Catalog,
        pool: &mut BufferPool,
        boundary: &mut Option<Option<Ended>>,
    ) {
        std::mem::swap(&mut self.previous, &mut self.latest);
        self.latest.clear();
        self.uses.clear();
        let was_chosen = |id: &RangeId| catalog.get(*id).is_some_and(|weight| weight.label.on_demand);
        let (follows_choice, weights) =
            (catalog.has_on_demand() && self.previous.iter().any(was_chosen), catalog.len());
        while let Some(id) = self.retained.pop() {
            pool.unwant(id);
        }
        for &id in ids {
            self.latest.push(id);
            let is_repeat = self.previous.contains(&id);
            if pool.ring_bytes() > 0 && self.predictor.expects_reuse(id, is_repeat, weights) {
                self.retained.push(id);
                pool.want(id);
            }
            if is_repeat || (!self.chunked.is_empty() && self.chunked.contains(&id)) {
                continue;
            }
            let was_cold = catalog.note_use(id, follows_choice);
            let weight = &catalog[id];
            if weight.label.on_demand {
                self.window.note_choice(pool, &[id]);
            }
            if !weight.is_transient() {
                self.uses.push(id);
                self.recorder.observe(id, weight.model, boundary);
            }
            if !self.is_at_rest(pool) {
                let is_unordered = weight.label.on_demand || weight.is_transient();
                let was_announced = is_unordered && self.predictor.is_announced(id);
                if self.predictor.observe(id, is_unordered, weights) && !was_cold {
                    self.window.advance(pool);
                } else if !is_unordered || was_announced {
                    self.window.reset(pool);
                }
                if self.followers.is_some() || !weight.is_whole() {
                    self.expect_followers(id, catalog, pool);
                }
            }
        }
    }

    /// All that is left of `observe` at rest, for weights that do not begin a pass.
    #[inline(always)]
    pub fn observe_at_rest(&mut self, ids: impl Iterator<Item = RangeId>, catalog: &Catalog) {
        std::mem::swap(&mut self.previous, &mut self.latest);
        self.latest.clear();
        for id in ids {
            self.latest.push(id);
            if !self.previous.contains(&id) {
                self.recorder.count(id, catalog[id].model);
            }
        }
    }

    /// An expert's other matrices may lie in other stacks, and can be fetched as soon as its first has been asked for.
    #[cold]
    fn expect_followers(&mut self, id: RangeId, catalog: &mut Catalog, pool: &mut BufferPool) {
        self.followers.take().into_iter().for_each(|entry| self.leave_block(entry, pool));
        let mut followers = catalog.note_piece(id, self.previous.last().copied());
        if followers.first().is_some_and(|&next| !self.predictor.is_announced(next)) {
            self.followers = self.predictor.announce(followers.iter().map(|&id| (id, true)));
            self.window.reset(pool);
            followers.insert(0, catalog[id].chosen_with.unwrap_or(id));
            catalog.note_choice(&followers);
            self.window.note_choice(pool, &followers);
        }
    }

    /// Notes the moments of the latest operator, which is about to run.
    pub fn record(&mut self, prepared: Preparation, asked: Stamp, began: Stamp) {
        if self.recorder.is_timing() {
            self.recorder.record(&self.uses, prepared, asked, began);
        }
    }

    #[inline]
    fn prefetch(&mut self, catalog: &Catalog, pool: &mut BufferPool, may_fetch: bool) {
        let upcoming = |ahead| {
            let (id, evidence) = self.predictor.upcoming(ahead)?;
            let weight = catalog.get(id).filter(|weight| match evidence {
                _ if weight.is_in_place => false,
                Evidence::Announced => true,
                Evidence::Repeated => !weight.label.on_demand && weight.label.is_needed_whole(),
                Evidence::Doubted => false,
            });
            let expect = |it: &super::catalog::Weight| (Some(id), it.label.on_demand, it.follows_choice);
            let (id, is_chosen, follows_choice) = weight.map(expect).unwrap_or_default();
            Some(Expected { id, is_chosen, follows_choice })
        };
        match self.is_at_rest(pool) {
            true => {}
            false if may_fetch => self.window.fill(pool, upcoming),
            false => self.window.follow(pool, upcoming),
        }
    }

    /// Whether blocks' announcements would tell it anything.
    pub fn wants_hints(&self, catalog: &Catalog, pool: &BufferPool) -> bool {
        self.passes == 0 || (pool.ring_bytes() > 0 && (catalog.has_on_demand() || !self.predictor.is_sure()))
    }

    /// A block is about to use `ids`, and will choose among `choices`. Returns what to pass to `leave_block`, if anything.
    pub fn enter_block(
        &mut self,
        (ids, choices): (&[RangeId], &[RangeId]),
        catalog: &mut Catalog,
        pool: &mut BufferPool,
    ) -> Option<u64> {
        if !choices.is_empty() {
            choices.iter().for_each(|&id| catalog.mark_on_demand(id));
            self.predictor.withdraw(|id, _| catalog.get(id).is_some_and(|weight| weight.label.on_demand));
            self.window.reset(pool);
        }
        // Only the block of a chosen module has nothing but such weights. Any other has yet to choose.
        let (is_chosen, is_sure) = (ids.iter().all(|&id| catalog[id].label.on_demand), self.predictor.is_sure());
        if is_chosen {
            catalog.note_choice(ids);
            self.window.note_choice(pool, ids);
        }
        let labels = ids.iter().map(|&id| (id, &catalog[id].label));
        let news =
            labels.filter(|(_, label)| label.is_needed_whole() && if label.on_demand { is_chosen } else { !is_sure });
        self.predictor.announce(news.map(|(id, label)| (id, label.on_demand))).inspect(|_| self.window.reset(pool))
    }

    pub fn leave_block(&mut self, entry: u64, pool: &mut BufferPool) {
        if self.predictor.withdraw(|_, announced| announced == entry) {
            self.window.reset(pool);
        }
    }

    /// Keeps the latest operator's weights of models from being evicted for a prefetch, until `end_chunks`.
    pub fn keep_for_chunks(&mut self, catalog: &Catalog, pool: &mut BufferPool) {
        self.latest
            .iter()
            .filter(|&&id| catalog[id].model.is_some() && self.chunked.insert(id))
            .for_each(|&id| pool.want(id));
    }

    pub fn chunked(&self) -> impl Iterator<Item = RangeId> {
        self.chunked.iter().copied()
    }

    pub fn end_chunks(&mut self, pool: &mut BufferPool) {
        self.chunked.drain().for_each(|id| pool.unwant(id));
    }
}
