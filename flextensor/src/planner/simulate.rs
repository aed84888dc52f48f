//! Predicts what a plan costs, by driving the real buffer pool with a model of the link and of compute.

use super::{Cost, Step, Workload};
use crate::residency::{BufferPool, Choice, Command, Expected, Pinning, RangeId, Window};
use slotmap::{Key, KeyData};

/// The share of a partial fetch that is counted on. It comes in pieces, and later than a whole copy could.
const PARTIAL_YIELD: f64 = 0.5;
/// Of a period with more steps than this, only some stretches of the second length are run.
const MOST_STEPS: usize = 4096;
const STRETCH: usize = 512;
/// Each choice at run time makes the window anew, so it looks only this many steps past the latest.
const PAST_A_CHOICE: usize = 32;

/// A step, and how many of the period's it stands for.
type Scene = (Step, f64);

struct Simulation<'a> {
    workload: &'a Workload,
    choices: &'a [Choice],
    /// The item of each range in the pool.
    items: Vec<usize>,
    pool: BufferPool,
    now: f64,
    link_free: f64,
    /// For each range: when its bytes arrive, and whether they are still to be used for the first time.
    arrivals: Vec<(f64, bool)>,
    /// The seconds of copying that the latest partial fetch has done.
    partial: (RangeId, f64),
}

fn id(index: usize) -> RangeId {
    KeyData::from_ffi(1 << 32 | index as u64).into()
}

fn index(id: RangeId) -> usize {
    id.data().as_ffi() as u32 as usize
}

pub fn simulate(workload: &Workload, choices: &[Choice], ring: u64) -> Cost {
    // A loop's second run stands for all but its first.
    let runs = workload.loops.iter().flat_map(|it| [(it, 1), (it, it.count.saturating_sub(1))]).filter(|run| run.1 > 0);
    let scenes = runs.flat_map(|(it, count)| it.steps.iter().map(move |&step| (step, f64::from(count))));
    let mut script: Vec<Scene> = scenes.collect();
    let stride = script.len().div_ceil(MOST_STEPS);
    let least =
        |script: &[Scene]| script.iter().map(|(step, count)| count * bounds(workload, choices, step)).sum::<f64>();
    let mut scale = 1.0;
    if stride > 1 {
        let whole = least(&script);
        script = script.chunks(STRETCH).step_by(stride).flatten().copied().collect();
        scale = whole / least(&script).max(f64::MIN_POSITIVE);
    }
    // The first rounds fill the ring. A sample's weights might all fit there, so each of its steps has a range of its own.
    let (rounds, len) = (if script.len() > STRETCH { 2 } else { 3 }, script.len());
    let items: Vec<_> = match stride {
        ..=1 => (0..choices.len()).collect(),
        _ => script.iter().cycle().take((rounds + 1) * len).map(|(step, _)| step.item).collect(),
    };
    let range_at = |at: usize| id(if stride > 1 { at } else { script[at % len].0.item });
    let chosen_with: Vec<_> = script.iter().map(|(step, _)| workload.items[step.item].chosen_with).collect();
    let (choice_at, has_choices) = (|at: usize| chosen_with[at % len], chosen_with.iter().any(Option::is_some));

    let mut run = Simulation::new(workload, choices, ring, items);
    let (mut window, mut seconds, mut bytes, mut busy, mut chosen) = (Window::default(), 0.0, 0.0, 0.0, 0..0);
    for at in 0..rounds * len {
        let ((step, count), began) = (script[at % len], run.now);
        // What is chosen at run time is announced only when the first of it is needed.
        if choice_at(at).is_some() && !chosen.contains(&at) {
            chosen = at..(at..at + len).find(|&next| choice_at(next) != choice_at(at)).unwrap_or(at + 1);
            window.reset(&mut run.pool);
            window.note_choice(&run.pool, &chosen.clone().map(range_at).collect::<Vec<_>>());
        } else {
            window.advance(&mut run.pool);
        }
        let upcoming = |ahead: usize| {
            let (next, is_chosen) = (at + 1 + ahead, chosen.contains(&(at + 1 + ahead)));
            if has_choices && next >= chosen.end.max(at) + PAST_A_CHOICE {
                return None;
            }
            let id = (is_chosen || choice_at(next).is_none()).then(|| range_at(next));
            Some(Expected { id, is_chosen, follows_choice: choice_at(next).is_none() && choice_at(next - 1).is_some() })
        };
        let moved = run.step(range_at(at), step, |pool| window.fill(pool, upcoming));
        if at >= (rounds - 1) * len {
            seconds += count * (run.now - began);
            bytes += count * moved as f64;
            busy += if moved > 0 { count * workload.link.seconds(moved) } else { 0.0 };
        }
    }
    // A large ring that was full at the start would otherwise seem to run ahead of the link for ever.
    Cost { seconds: scale * f64::max(seconds, busy), streamed_bytes: (scale * bytes) as u64 }
}

/// A step's compute and its time on the link, together.
fn bounds(workload: &Workload, choices: &[Choice], step: &Step) -> f64 {
    let Choice { resident, packed } = choices[step.item];
    step.compute + if resident { 0.0 } else { workload.link.seconds(workload.items[step.item].size(packed).moved) }
}

impl<'a> Simulation<'a> {
    fn new(workload: &'a Workload, choices: &'a [Choice], ring: u64, items: Vec<usize>) -> Self {
        // A ring with room for two is faster in practice, so partial fetches are counted on only where it cannot grow.
        let could_stream =
            workload.items.iter().zip(choices).filter(|(item, choice)| choice.resident && item.fixed.is_none());
        let cannot_grow = could_stream.map(|(item, _)| item.size.kept).sum::<u64>() < ring / 8;
        let mut pool = BufferPool::new(workload.link.smallest_partial.filter(|_| cannot_grow));
        pool.resize_ring(ring as usize);
        for (at, &item) in items.iter().enumerate() {
            let mut size = workload.items[item].size(choices[item].packed);
            // A cold weight that is used after all will get a plan with room for it.
            size.slot = size.slot.min(ring);
            pool.add(id(at), size, choices[item].resident);
            pool.assign(id(at), choices[item], size);
        }
        let arrivals = vec![(0.0, false); items.len()];
        Self { workload, choices, items, pool, now: 0.0, link_free: 0.0, arrivals, partial: Default::default() }
    }

    /// Runs one operator. Returns the bytes that were fetched for it.
    fn step(&mut self, id: RangeId, step: Step, mut prefetch: impl FnMut(&mut BufferPool)) -> u64 {
        while self.pool.pin([id].into_iter()) != Pinning::Pinned {
            self.carry_out();
        }
        prefetch(&mut self.pool);
        self.carry_out();
        let (Workload { items, link, unpacking, interference, .. }, choice) = (self.workload, self.choices[step.item]);
        let (arrival, is_fresh) = std::mem::take(&mut self.arrivals[index(id)]);
        let moved = if is_fresh { items[step.item].size(choice.packed).moved } else { 0 };
        self.now = self.now.max(arrival) + step.compute;
        self.now += if choice.packed { unpacking.seconds(&items[step.item]) } else { 0.0 };
        self.now += if is_fresh { interference * link.seconds(moved) } else { 0.0 };
        self.pool.unpin(id);
        prefetch(&mut self.pool);
        self.carry_out();
        moved
    }

    fn carry_out(&mut self) {
        while self.pool.has_commands() {
            for command in self.pool.take_commands() {
                let (id, link) = (command.id(), &self.workload.link);
                let item = self.items[index(id)];
                let copy = || link.seconds(self.workload.items[item].size(self.choices[item].packed).moved);
                let begun = if self.partial.0 == id { self.partial.1 } else { 0.0 };
                let start = self.link_free.max(self.now + link.slack);
                match &command {
                    Command::Fetch { .. } => {
                        self.link_free = start + copy() - begun;
                        (self.arrivals[index(id)], self.partial) = ((self.link_free, true), Default::default());
                    }
                    Command::FetchPart { slot, free, .. } => {
                        self.partial = (id, PARTIAL_YIELD * copy() * free.len() as f64 / slot.len() as f64);
                        self.link_free = start + self.partial.1 - begun;
                    }
                    Command::Spill { .. } | Command::Evict { .. } => {}
                }
                self.pool.finish(&command, true);
            }
        }
    }
}
