//! Under an automatic budget, an operator that runs out of memory gets some from the weights, and is run again.
//!
//! libtorch tells its out-of-memory observers only when it has given up, so the operator itself must be repeated. Any
//! operator may be the one, so all of a thread's go to the entry hook once it has used such weights.

use super::call::Call;
use super::ffi::Outcome;
use super::generator::Generator;
use super::keeper::Keeper;
use super::mode::{self, Mode};
use super::rule::Rule;
use crate::error::Result;
use std::cell::RefCell;
use std::sync::{Arc, Weak};

thread_local!(static KEEPERS: RefCell<Vec<Weak<dyn Keeper>>> = const { RefCell::new(Vec::new()) });

/// From now on, and for as long as `keeper` lives, this thread's operators may ask it for memory.
pub fn watch(keeper: &Arc<dyn Keeper>) {
    let _ = KEEPERS.try_with(|keepers| {
        let mut keepers = keepers.borrow_mut();
        if !keepers.iter().any(|known| std::ptr::addr_eq(known.as_ptr(), Arc::as_ptr(keeper))) {
            keepers.push(Arc::downgrade(keeper));
        }
        mode::set(Mode { retries: true, ..mode::get() });
    });
}

/// Runs an operator that writes none of its arguments. Says whether it succeeded in the end.
pub fn run(call: &mut Call, rule: &Rule) -> Result<bool> {
    let is_watched = KEEPERS.try_with(|keepers| {
        keepers.borrow_mut().retain(|keeper| keeper.strong_count() > 0);
        !keepers.borrow().is_empty()
    });
    if is_watched != Ok(true) {
        mode::set(Mode { retries: false, ..mode::get() });
        return Ok(call.pass_on());
    }
    // A second attempt must draw the same numbers as the first.
    let device = rule.is_random.then(|| call.argument(0)).flatten().map(|tensor| tensor.device());
    let generator = device.map(Generator::of).transpose()?;
    let before = generator.as_ref().map(Generator::copy).transpose()?;
    let mut attempt = 0;
    loop {
        let outcome = call.run(true);
        if outcome != Outcome::OutOfMemory || !make_room(attempt) {
            return Ok(outcome == Outcome::Succeeded);
        }
        attempt += 1;
        generator.iter().zip(&before).try_for_each(|(generator, before)| generator.assign(before))?;
    }
}

fn make_room(attempt: u32) -> bool {
    let _eager = mode::suspend();
    KEEPERS.with_borrow(Clone::clone).iter().filter_map(Weak::upgrade).any(|keeper| keeper.yield_memory(attempt))
}
