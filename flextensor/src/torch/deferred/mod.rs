//! Runs a model's constructor without allocating its weights.
//!
//! Factories return placeholders, and operators on placeholders go onto a tape. Only what the model still needs
//! afterwards, or what the constructor itself reads, is ever computed. A variable has the checkpoint's values throughout.

mod draws;
mod tape;
mod twister;

pub use tape::{Stored, Tape, Values};

use super::autocast;
use super::call::Call;
use super::mode::{self, Mode};
use super::rule::{Class, ReadsPointers, Rule};
use crate::error::{Error, Result};
use std::cell::RefCell;

thread_local!(static TAPE: RefCell<Option<Tape>> = const { RefCell::new(None) });

fn with_tape<T>(work: impl FnOnce(&mut Tape) -> T) -> T {
    let _eager = mode::suspend();
    TAPE.with_borrow_mut(|tape| work(tape.as_mut().expect("a thread that defers has a tape")))
}

/// Runs `construct` with allocation deferred. Its placeholders are unusable until the tape is finished.
pub fn record<T>(values: Box<dyn Values>, construct: impl FnOnce() -> T) -> Result<(T, Tape)> {
    struct Recorder;
    impl Drop for Recorder {
        fn drop(&mut self) {
            mode::set(Mode { defers: false, ..mode::get() });
            TAPE.take();
        }
    }
    if TAPE.with_borrow(Option::is_some) {
        return Err(Error::Model(
            "a constructor that `load` runs cannot load another model; load that one first".into(),
        ));
    }
    TAPE.set(Some(Tape::new(values)));
    mode::set(Mode { defers: true, ..mode::get() });
    let _recorder = Recorder;
    let value = construct();
    with_tape(Tape::settle_draws)?;
    Ok((value, TAPE.take().expect("it was set above")))
}

/// Whether a call must go through autograd or autocast before it is recorded, which the operator hook then does.
pub(super) fn is_recorded_later(call: &Call, rule: &Rule) -> bool {
    if !rule.touches_memory() || rule.reads_pointers != ReadsPointers::Never {
        return false;
    }
    let (mut is_pending, mut is_transformed) = (false, false);
    call.arguments(|operand| {
        is_pending |= with_tape(|tape| tape.is_pending(operand.storage_identity()));
        is_transformed |= operand.tensor.requires_grad() || autocast::is_on(operand.tensor);
    });
    is_pending && is_transformed
}

/// Answers a call during construction. `run` runs it now, and says whether that succeeded.
pub(super) fn answer(call: &mut Call, rule: &Rule, run: impl FnOnce(&mut Call) -> Result<bool>) -> Result<()> {
    match rule.class {
        Class::FlattensWeights => call.answer_with(None),
        Class::PassesThrough | Class::Replaces | Class::PrecedesSetData => {
            if rule.class != Class::PassesThrough {
                call.argument(0).into_iter().for_each(|tensor| with_tape(|tape| tape.note_replacement(tensor)));
            }
            if rule.class == Class::Replaces {
                with_tape(|tape| tape.note_arrival(call))?;
            }
            if call.pass_on() {
                with_tape(|tape| tape.note_views(call));
            }
        }
        _ => {
            let Some(operands) = with_tape(|tape| tape.defer(call, rule))? else { return Ok(()) };
            let has_run = {
                let _eager = mode::suspend();
                run(call)?
            };
            with_tape(|tape| tape.after_running(has_run.then_some(call), operands))?;
        }
    }
    Ok(())
}
