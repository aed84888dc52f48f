//! Operators, reports and changes of budget on several threads, under schedules that shuttle chooses.

use super::rig::{access, trained};
use crate::devices::{Cpu, poison_evicted_memory};
use crate::engine::{Contents, Engine, Label, Limit, Settings, View};
use crate::error::{Error, Result};
use crate::residency::RangeId;
use crate::sources::{Caching, DataFile, Extent, Home, Memory, Span, Spill};
use crate::sync::explore;
use crate::torch::{Access, Lease};
use shuttle::rand::{Rng, thread_rng};
use std::sync::Arc;

const LEN: usize = 256;
const THREADS: usize = 3;
/// Each thread writes one weight of its own. The others are read by all.
const WEIGHTS: usize = THREADS + 4;

fn weight(id: usize) -> (Label, Contents) {
    let mut memory = Memory::new(LEN).unwrap();
    memory.as_mut().copy_from_slice(&trained(id, LEN));
    (Label { len: LEN, ..Label::default() }, Contents::Stored(Home::Memory(Arc::new(memory))))
}

fn work(engine: &Engine, ids: &[RangeId], own: usize) {
    let (mut mine, pick) = (trained(own, LEN), |range| thread_rng().gen_range(range));
    for _ in 0..6 {
        let shared = pick(THREADS..WEIGHTS);
        match pick(0..9) {
            0 => engine.controller.set_budget(Limit::Bytes(pick(2 * LEN..9 * LEN) as u64)).unwrap(),
            1 => engine
                .enter_block("hint", &[shared, own].map(|at| View { weight: ids[at], start: None }), &[])
                .into_iter()
                .for_each(|entry| engine.leave_block(entry)),
            2 => engine.controller.remove(engine.controller.admit(vec![weight(0)], None).unwrap()[0]),
            8 => drop(engine.controller.report(String::new())),
            action => {
                let mut accesses = [access(ids[shared], LEN, false), access(ids[own], LEN, action == 3)];
                let lease = Lease::new(engine, &mut accesses[..if action < 6 { 2 } else { 1 }]).unwrap();
                shuttle::thread::yield_now();
                let span = |id: usize| Span { address: lease.accesses()[usize::from(id == own)].address, len: LEN };
                // SAFETY: both are held, and only this thread uses its own.
                unsafe {
                    assert!(
                        span(shared).as_ref() == trained(shared, LEN) && (action >= 6 || span(own).as_ref() == mine)
                    );
                    if action == 3 {
                        mine.rotate_left(1);
                        span(own).as_mut().copy_from_slice(&mine);
                    }
                }
            }
        }
    }
}

#[test]
fn no_schedule_gives_wrong_bytes_a_breach_of_the_budget_or_a_deadlock() {
    poison_evicted_memory();
    explore(150, || {
        let settings = Settings { budget: Limit::Bytes(3 * LEN as u64), profiling_iters: 2, ..Settings::default() };
        let engine = Engine::new(Arc::new(Cpu::new(Arc::new(Spill::new(None, None)))), settings).unwrap();
        let ids = engine.register("model", (0..WEIGHTS).map(weight).collect(), None).unwrap();
        let spawn = |own| {
            let (engine, ids) = (engine.clone(), ids.clone());
            shuttle::thread::spawn(move || work(&engine, &ids, own))
        };
        (0..THREADS).map(spawn).collect::<Vec<_>>().into_iter().for_each(|thread| thread.join().unwrap());
        let memory = engine.controller.report(String::new()).memory;
        assert!(memory.peak_held_bytes <= memory.budget_bytes);
    });
}

/// Large enough to be cut into pieces.
const DIVISIBLE: usize = 512 << 10;

/// Other threads may have asked for the room first.
fn lacks_room(error: Error) -> Result<()> {
    if matches!(error, Error::BudgetTooSmall { .. }) { Ok(()) } else { Err(error) }
}

/// Loads two weights from a checkpoint that other threads load too, uses all or a quarter of each, and drops them.
fn load_use_and_drop(engine: &Engine, file: &Arc<DataFile>, mut values: [Vec<u8>; 2]) {
    let (home, pick) = (|at| Home::File(Extent::new(file.clone(), at as u64)), |range| thread_rng().gen_range(range));
    let weights = [0, DIVISIBLE].map(|at| (Label { len: DIVISIBLE, ..Label::default() }, Contents::Stored(home(at))));
    let ids = engine.register("model", weights.into(), None).unwrap();
    for _ in 0..pick(0..4) {
        let (at, start, action) = (pick(0..2), pick(0..4) * DIVISIBLE / 4, pick(0..6));
        let bytes = if action < 3 { start..start + DIVISIBLE / 4 } else { 0..DIVISIBLE };
        let entry = engine.enter_block("hint", &[View { weight: ids[at], start: Some(start) }], &[]);
        let mut accesses = [Access { needed: bytes.clone().into(), ..access(ids[at], DIVISIBLE, action == 3) }];
        let lease = Lease::new(engine, &mut accesses).unwrap();
        shuttle::thread::yield_now();
        let span = Span { address: lease.accesses()[0].address.wrapping_add(bytes.start), len: bytes.len() };
        // SAFETY: the bytes are held, and those that are written are this model's alone.
        unsafe {
            assert!(span.as_ref() == &values[at][bytes]);
            if action == 3 {
                values[at].rotate_left(1);
                span.as_mut().copy_from_slice(&values[at]);
            }
        }
        drop(lease);
        entry.into_iter().for_each(|entry| engine.leave_block(entry));
        match pick(0..6) {
            0 => drop(engine.controller.report(String::new())),
            1 => engine
                .controller
                .set_budget(Limit::Bytes((pick(3..12) * DIVISIBLE / 2) as u64))
                .or_else(lacks_room)
                .unwrap(),
            2 => match engine.controller.keep_resident(&ids[at..=at]) {
                Ok(()) => engine.controller.let_stream(&ids[at..=at]),
                Err(error) => lacks_room(error).unwrap(),
            },
            _ => {}
        }
    }
    ids.into_iter().for_each(|id| engine.controller.remove(id));
}

#[test]
fn models_that_share_a_checkpoint_may_come_and_go_at_any_moment() {
    poison_evicted_memory();
    let (checkpoint, values) = (tempfile::NamedTempFile::new().unwrap(), [0, 1].map(|seed| trained(seed, DIVISIBLE)));
    std::fs::write(&checkpoint, values.concat()).unwrap();
    let file = Arc::new(DataFile::open(checkpoint.path(), Caching::Keep, None).unwrap());
    explore(150, move || {
        let settings = Settings { budget: Limit::Bytes(DIVISIBLE as u64 * 3 / 2), ..Settings::default() };
        let engine = Engine::new(Arc::new(Cpu::new(Arc::new(Spill::new(None, None)))), settings).unwrap();
        let spawn = |_| {
            let (engine, file, values) = (engine.clone(), file.clone(), values.clone());
            shuttle::thread::spawn(move || (0..3).for_each(|_| load_use_and_drop(&engine, &file, values.clone())))
        };
        (0..THREADS).map(spawn).collect::<Vec<_>>().into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(engine.controller.report(String::new()).memory.held_bytes, 0);
    });
}
