//! Holds a caller back until the stream that others are running on brings its weights. `callers::convoy` has the rules.

use super::state::{Guard, State};
use super::transfers::Locked;
use crate::residency::RangeId;
use crate::{sync, torch};

/// Waits if other callers will bring in those of these ranges that are away. Says whether it did.
#[inline]
pub fn wait(state: &mut Guard, caller: usize, ids: impl Iterator<Item = RangeId>) -> bool {
    state.callers.are_several() && state.callers[caller].depth() == 0 && queue(state, caller, ids)
}

#[inline(never)]
fn queue(state: &mut Guard, caller: usize, ids: impl Iterator<Item = RangeId>) -> bool {
    let State { callers, catalog, pool, .. } = &mut **state;
    // Each caller chooses its own experts.
    let is_shared = |&id: &RangeId| pool.is_away(id) && catalog[id].is_planned() && !catalog[id].label.on_demand;
    let away: Vec<_> = ids.filter(is_shared).collect();
    if away.is_empty() || torch::is_in_parallel_region() || !callers.queue(caller, away, pool) {
        return false;
    }
    loop {
        drop_stragglers(state);
        let Some(timeout) = state.callers.next_look(caller) else { return true };
        state.wait_for_convoy(timeout);
    }
}

/// Stops keeping the ring for callers that have been away too long, or whose threads are blocked.
pub fn drop_stragglers(state: &mut Guard) {
    let State { callers, pool, .. } = &mut **state;
    let mut suspects = callers.drop_overdue(pool);
    if !suspects.is_empty() {
        state.unlocked(|_| suspects.retain(|suspect| !sync::is_runnable(suspect.thread)));
        let State { callers, pool, .. } = &mut **state;
        suspects.into_iter().for_each(|suspect| callers.drop_blocked(suspect, pool));
    }
}
