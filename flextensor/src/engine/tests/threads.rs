//! Operators, reports and changes of budget on several threads, under schedules that shuttle chooses.

use super::rig::{access, trained};
use crate::devices::{Cpu, poison_evicted_memory};
use crate::engine::{Contents, Engine, Label, Limit, Settings, View};
use crate::residency::RangeId;
use crate::sources::{Home, Memory, Span, Spill};
use crate::sync::explore;
use crate::torch::Lease;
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
