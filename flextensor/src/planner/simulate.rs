//! Predicts how long a plan takes, by following one link, one ring and one stream of compute.

use super::{Choice, Workload};
use std::collections::VecDeque;

/// The first period fills the ring, and the last is the one that is timed.
const PERIODS: usize = 3;
/// The share of a head start that is counted on. It comes in pieces, and later than a whole copy could.
const HEAD_START_YIELD: f64 = 0.5;

/// The seconds that one period takes in the steady state.
pub fn pass_seconds(workload: &Workload, choices: &[Choice], ring: u64) -> f64 {
    let Workload { items, steps, link, unpacking, interference, .. } = workload;
    // A ring with room for two is faster in practice, so head starts are counted on only where it cannot grow.
    let could_stream = items.iter().zip(choices).filter(|(item, choice)| choice.resident && item.fixed.is_none());
    let has_head_starts = link.has_head_starts && could_stream.map(|(item, _)| item.size.kept).sum::<u64>() < ring / 8;
    // Each slot in use: where it starts, counted in bytes since the start and never wrapped, and when it is let go.
    let mut slots = VecDeque::<(u64, f64)>::new();
    let (mut cursor, mut link_free, mut now, mut period) = (0, 0.0_f64, 0.0_f64, 0.0);
    let mut busy = 0.0;
    // The latest choice at run time, and when it was made.
    let mut chosen = (None, 0.0);
    for _ in 0..PERIODS {
        let started = now;
        busy = 0.0;
        for step in steps {
            let (item, choice) = (&items[step.item], choices[step.item]);
            let mut compute = step.compute + if choice.packed { unpacking.seconds(item) } else { 0.0 };
            if item.chosen_with != chosen.0 {
                chosen = (item.chosen_with, now);
            }
            if choice.resident {
                now += compute;
                continue;
            }
            let size = item.size(choice.packed);
            let (slot, ring) = (size.slot.min(ring), ring.max(1));
            let mut copy = link.seconds(size.moved);
            (busy, compute) = (busy + copy, compute + copy * interference);
            if let Some(&(start, _)) =
                slots.back().filter(|_| has_head_starts && !choice.packed && item.chosen_with.is_none())
                && let (before, after) = (start % ring, ring - start % ring - (cursor - start))
                && before.max(after) < slot
            {
                // It takes the end with more room, whose older slots are let go at about the time of the last but one.
                let free_from = slots.iter().rev().nth(1).map_or(0.0, |&(_, released)| released);
                let early = HEAD_START_YIELD * copy * before.max(after) as f64 / slot as f64;
                (link_free, copy) = (link_free.max(free_from) + early, copy - early);
                cursor = (start / ring + 2) * ring + if before >= after { 0 } else { ring - slot };
            }
            if cursor % ring + slot > ring {
                cursor = cursor.next_multiple_of(ring);
            }
            while let Some(&(start, released)) = slots.front()
                && start + ring < cursor + slot
            {
                link_free = link_free.max(released + link.slack);
                slots.pop_front();
            }
            if item.chosen_with.is_some() {
                link_free = link_free.max(chosen.1);
            }
            link_free += copy;
            now = now.max(link_free) + compute;
            slots.push_back((cursor, now));
            cursor += slot;
        }
        period = now - started;
    }
    // A ring that holds a whole period would otherwise seem to run ahead of the link for ever.
    period.max(busy)
}
