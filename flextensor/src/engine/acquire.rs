//! What happens around each operator, and on entering a block.

use super::hold::{Attempt, Operand, Preparation};
use super::order::{Hint, MOST_HINTS};
use super::recorder::Times;
use super::{Engine, State};
use crate::devices::Stamp;
use crate::error::Result;
use crate::sync::MutexGuard;
use crate::torch::{Keeper, Rows, Use};
use std::sync::Arc;
use std::sync::atomic::Ordering;

impl Operand for Use {
    fn id(&self) -> usize {
        self.id
    }

    fn writes(&self) -> bool {
        self.writes
    }

    fn trains(&self) -> bool {
        self.trains
    }

    unsafe fn point_at(&self, address: Option<usize>) {
        // SAFETY: a use is of a tagged storage; the rest is passed on to the caller.
        unsafe { self.storage.point_at(address) }
    }
}

impl Keeper for Engine {
    fn acquire(&self, uses: &[Use], rows: Option<Rows>) -> Result<()> {
        self.acquire(uses, rows).inspect(|()| self.note_repeat(uses))
    }

    fn release(&self, uses: &[Use]) {
        self.release(uses);
    }

    fn forget(&self, id: usize) {
        self.forget(id);
    }

    fn gpu(&self) -> Option<usize> {
        self.settings.gpu
    }
}

impl Engine {
    /// Binds distinct weights until `release`. `rows` is given for a lookup in one table.
    pub fn acquire(&self, operands: &[impl Operand], rows: Option<Rows>) -> Result<()> {
        let mut state = self.state.lock();
        if let Some(failure) = state.failure.take() {
            return Err(failure);
        }
        if state.join(operands)? || rows.map_or(Ok(false), |rows| state.lend(operands, rows))? {
            return Ok(());
        }
        let is_step = rows.is_none() && self.observe(&mut state, operands);
        let is_ready = |id: usize| {
            state.store.weights[id].spot.as_ref().is_some_and(|spot| spot.transfer.is_none() && spot.packed.is_none())
        };
        let is_quiet = state.holders == 0 && !state.steering.review_is_due && !state.steering.allowance.is_due();
        if is_quiet && !state.recorder.is_timing && operands.iter().map(Operand::id).all(is_ready) {
            state.store.share(operands)?;
            state.holders += 1;
            state.prefetch();
            return Ok(());
        }
        let mut asked = None;
        // A transfer may have failed long ago, as a prefetch, for a cause that is gone.
        let mut may_retry = true;
        loop {
            state.steer()?;
            asked = asked.or_else(|| (is_step && state.recorder.is_timing).then(|| self.device.stamp()));
            let preparation = self.hold(&mut state, operands)?;
            state.prefetch();
            let prepare = || preparation.run(&*self.device, asked.is_some());
            let prepared = if preparation.is_empty() { Ok(None) } else { MutexGuard::unlocked(&mut state, prepare) };
            match prepared.and_then(|arrived| state.store.fence_scratch(&preparation).map(|()| arrived)) {
                Ok(arrived) => {
                    state.store.bind(operands);
                    if let Some(asked) = asked {
                        self.record(&mut state, operands, &preparation, asked, arrived);
                    }
                    self.changed.notify_all();
                    return Ok(());
                }
                Err(error) => {
                    state.holders -= 1;
                    self.changed.notify_all();
                    state.store.give_up(operands)?;
                    state.reset_window();
                    if !std::mem::take(&mut may_retry) {
                        return Err(error);
                    }
                }
            }
        }
    }

    fn hold(&self, state: &mut MutexGuard<State>, operands: &[impl Operand]) -> Result<Preparation> {
        loop {
            let is_alone = state.holders == 0;
            let demand_loads = state.store.counters.demand_loads;
            match state.store.hold(operands, is_alone)? {
                Attempt::Held(preparation) => {
                    state.holders += 1;
                    // A demand load may have evicted what the window counts on.
                    if state.store.counters.demand_loads != demand_loads {
                        state.reset_window();
                    }
                    return Ok(preparation);
                }
                Attempt::NeedsPlan if is_alone => state.plan_for_operator(operands)?,
                Attempt::NeedsPlan | Attempt::Busy => self.changed.wait(state),
            }
        }
    }

    pub fn release(&self, operands: &[impl Operand]) {
        let state = &mut *self.state.lock();
        state.holders -= 1;
        if let Some(last) = operands.last().filter(|_| state.recorder.is_timing) {
            state.recorder.end(last.id(), || self.device.stamp());
        }
        match state.store.let_go(operands) {
            Ok(false) => {}
            Ok(true) => {
                state.window.is_blocked = false;
                state.prefetch();
            }
            Err(failure) => state.failure = Some(failure),
        }
        self.changed.notify_all();
    }

    /// Notes the uses. `false` if they only repeat the last, which makes them part of that step.
    fn observe(&self, state: &mut State, operands: &[impl Operand]) -> bool {
        let ids = || operands.iter().map(Operand::id);
        let first = ids().find(|&id| !state.store.weights[id].label.is_loose).or_else(|| ids().next());
        // A model of one operator repeats all the time, and has no order to learn.
        if std::mem::replace(&mut state.last_used, first) == first
            || first.is_some_and(|id| state.store.weights[id].is_repeated)
        {
            return false;
        }
        let mut is_step = false;
        for id in ids() {
            let weights = state.store.weights.count();
            let weight = &mut state.store.weights[id];
            weight.uses = weight.uses.saturating_add(1);
            let (model, is_young) = ((!weight.label.is_loose).then_some(weight.model), weight.is_young());
            let on_demand = weight.label.on_demand || is_young || weight.keepers > 0;
            is_step |= !is_young;
            if std::mem::take(&mut weight.label.by_rows) {
                state.window.reset(&mut state.store);
            }
            if !is_young && let Some(ended) = state.recorder.observe(id, model) {
                let was_timing = state.recorder.is_timing;
                state.steering.end_pass(ended, &mut state.recorder, &mut state.store);
                state.recorder.is_timing = state.steering.wants_timing();
                if was_timing && !state.recorder.is_timing {
                    self.save_profiles(state, None);
                }
            }
            if state.is_at_rest() {
                continue;
            } else if state.order.observe(id, on_demand, weights) {
                state.window.advance(&mut state.store);
            } else if !on_demand || state.store.weights[id].wanted > 0 {
                state.window.reset(&mut state.store);
            }
        }
        let is_unsure = state.recorder.passes == 0 || (state.store.ring.len > 0 && !state.order.is_sure());
        self.wants_hints.store(is_unsure || (state.has_on_demand && state.store.ring.len > 0), Ordering::Relaxed);
        is_step
    }

    fn record(
        &self,
        state: &mut State,
        operands: &[impl Operand],
        prepared: &Preparation,
        asked: Stamp,
        arrived: Option<Stamp>,
    ) {
        for id in operands.iter().map(Operand::id).filter(|&id| !state.store.weights[id].is_young()) {
            let transfer = prepared.transfers.iter().find(|(fetched, _)| *fetched == id);
            let bytes = transfer.and(state.store.weights[id].cargo()).map_or(0, |cargo| cargo.len as u64);
            state.recorder.visit(id, bytes, transfer.and_then(|(_, transfer)| transfer.times()));
        }
        let began = if prepared.is_empty() { asked.clone() } else { self.device.stamp() };
        state.recorder.set_times(Times {
            asked,
            arrived,
            began,
            ended: None,
            unpacked_bytes: prepared.unpacked_bytes(),
        });
    }

    pub fn wants_hints(&self) -> bool {
        self.wants_hints.load(Ordering::Relaxed)
    }

    /// A block is about to use `ids`, in this order, and will choose among `on_demand`. Returns what to pass to
    /// `leave_block`, if anything.
    pub fn enter_block(&self, name: &str, ids: &[usize], on_demand: &[usize]) -> Option<u64> {
        let state = &mut *self.state.lock();
        // A tensor behind a lock may have been dropped since the block saw it.
        if ids.iter().chain(on_demand).any(|&id| state.store.weights.get(id).is_none()) {
            return None;
        }
        if on_demand.iter().any(|&id| !state.store.weights[id].label.on_demand) {
            on_demand.iter().for_each(|&id| state.store.weights[id].label.on_demand = true);
            state.has_on_demand = true;
            state.order.withdraw(|hint| state.store.weights.get(hint.id).is_some_and(|weight| weight.label.on_demand));
            state.reset_window();
        }
        // Only the block of a chosen module has nothing but such weights. Any other has yet to choose.
        let is_chosen = ids.iter().all(|&id| state.store.weights[id].label.on_demand);
        state.block_entries += 1;
        let (entry, is_sure) = (state.block_entries, state.order.is_sure());
        if ids.iter().any(|&id| state.store.weights[id].block.as_ref().is_none_or(|(_, size)| *size > ids.len())) {
            state.name_block(name, ids);
        }
        let mut seen = rustc_hash::FxHashSet::default();
        let hint = |&id: &usize| {
            let label = &state.store.weights[id].label;
            (!label.by_rows && (if label.on_demand { is_chosen } else { !is_sure }) && seen.insert(id))
                .then_some(Hint { id, entry, on_demand: label.on_demand })
        };
        let hints: Vec<_> = ids.iter().filter_map(hint).take(MOST_HINTS).collect();
        if hints.is_empty() {
            return None;
        }
        state.order.announce(&hints);
        state.reset_window();
        state.prefetch();
        Some(entry)
    }

    pub fn leave_block(&self, entry: u64) {
        let state = &mut *self.state.lock();
        if state.order.withdraw(|hint| hint.entry == entry) {
            state.reset_window();
            state.prefetch();
        }
    }
}

impl State {
    pub(super) fn prefetch(&mut self) {
        if !self.is_at_rest() {
            self.window.fill(&mut self.store, &self.order);
        }
    }

    /// Everything is resident and has been used, so there is nothing to predict.
    fn is_at_rest(&self) -> bool {
        self.store.ring.len == 0 && self.steering.timed_left == 0 && self.recorder.passes > 1
    }

    fn reset_window(&mut self) {
        self.window.reset(&mut self.store);
    }

    /// Shares weights that are all bound already. An operator's own threads come this way, so it must not wait.
    fn join(&mut self, operands: &[impl Operand]) -> Result<bool> {
        let can_share = |operand: &dyn Operand| {
            let weight = &self.store.weights[operand.id()];
            weight.is_bound && weight.loan.is_none() && (weight.is_writable() || !operand.writes())
        };
        if self.holders == 0 || !operands.iter().all(|operand| can_share(operand)) {
            return Ok(false);
        }
        self.store.share(operands)?;
        self.holders += 1;
        Ok(true)
    }

    /// Serves a lookup in a streamed or packed table with only its rows, if the device can.
    fn lend(&mut self, operands: &[impl Operand], rows: Rows) -> Result<bool> {
        let [table] = operands else { return Ok(false) };
        let weight = &self.store.weights[table.id()];
        let is_away = weight.holds == 0 && (weight.choice.packed || (weight.spot.is_none() && !weight.choice.resident));
        let Some(cargo) = weight.raw.clone().filter(|_| is_away) else { return Ok(false) };
        let Some(loan) = self.store.device.lend(&cargo, rows)? else { return Ok(false) };
        let weight = &mut self.store.weights[table.id()];
        (weight.loan, weight.holds) = (Some(loan), 1);
        self.prefetch();
        self.store.counters.row_lookups += 1;
        self.store.bind(operands);
        self.holders += 1;
        Ok(true)
    }

    /// Changes the plan if that is due and nothing is held.
    fn steer(&mut self) -> Result<()> {
        if self.holders > 0 {
            return Ok(());
        }
        let has_shrunk = self.steering.allowance.is_due() && self.steering.poll_memory(&mut self.store)?;
        if has_shrunk || (self.steering.review_is_due && self.steering.review(&mut self.store, None)?) {
            self.reset_window();
            self.recorder.stop_timing();
            self.steering.is_settling = true;
        }
        Ok(())
    }

    pub(super) fn replan(&mut self) -> Result<()> {
        self.reset_window();
        self.steering.replan(&mut self.store, |_, _| {})
    }

    /// Makes a plan in which these weights fit together.
    pub(super) fn plan_for(&mut self, group: Vec<usize>) -> Result<()> {
        self.steering.knowledge.groups.push(group);
        // The group is forgotten if it cannot fit, so that the operators that do fit go on working.
        self.replan().inspect_err(|_| drop(self.steering.knowledge.groups.pop()))
    }

    fn plan_for_operator(&mut self, operands: &[impl Operand]) -> Result<()> {
        let ids = || operands.iter().map(Operand::id);
        ids().for_each(|id| self.store.weights[id].label.by_rows = false);
        self.plan_for(ids().collect()).inspect_err(|_| {
            // Later plans need no room for a weight that has never had any.
            for id in ids() {
                let weight = &mut self.store.weights[id];
                weight.label.by_rows = !weight.choice.resident && weight.label.len > self.store.ring.len;
            }
        })
    }

    /// Files weights under a block, which goes by the path that they share.
    fn name_block(&mut self, name: &str, ids: &[usize]) {
        let mut paths = ids.iter().map(|&id| self.store.weights[id].label.name.split('.'));
        let mut shared: Vec<_> = paths.next().into_iter().flatten().collect();
        shared.pop();
        for path in paths {
            shared.truncate(path.zip(&shared).take_while(|(segment, shared)| segment == *shared).count());
        }
        let path = shared.join(".");
        let block: Arc<str> = if path.is_empty() { name.into() } else { format!("{path}: {name}").into() };
        for &id in ids {
            let known = &mut self.store.weights[id].block;
            *known = known.take().filter(|(_, size)| *size <= ids.len()).or_else(|| Some((block.clone(), ids.len())));
        }
    }
}
