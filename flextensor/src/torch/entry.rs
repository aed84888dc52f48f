//! The entry hook, which sees an operator as the user called it, above autograd and autocast.
//!
//! Most operators never come here. Those do whose thread is in a [mode](super::mode), or that take a managed tensor that
//! is on a GPU or has no address.

use super::call::Call;
use super::rule::{ReadsPointers, Rule};
use super::storage::Tag;
use super::{deferred, ffi, mode, retry};
use crate::error::Result;
use std::ffi::c_void;
use tch::Device;

#[unsafe(no_mangle)]
extern "C" fn flextensor_entry_hook(call: *mut ffi::Call, schema: *const c_void) {
    // SAFETY: the glue waits on this call until the function returns.
    unsafe { Call::serve(call, |call| answer(call, Rule::of(call, schema as usize))) }
}

fn answer(call: &mut Call, rule: &Rule) -> Result<()> {
    if !mode::get().defers {
        run(call, rule).map(drop)
    } else if deferred::is_recorded_later(call, rule) {
        call.pass_on();
        Ok(())
    } else {
        deferred::answer(call, rule, |call| run(call, rule))
    }
}

/// Says whether the operator succeeded.
fn run(call: &mut Call, rule: &Rule) -> Result<bool> {
    let (mut gpu, mut exposed) = (None, Ok(()));
    call.our_arguments(|operand| {
        let Some(placed) = operand.placed().filter(|_| operand.is_managed()) else { return };
        if let Device::Cuda(index) = operand.tensor.device() {
            gpu = Some(index);
        }
        let is_read = match rule.reads_pointers {
            ReadsPointers::Never => false,
            ReadsPointers::Always => true,
            ReadsPointers::OfViews => gpu.is_some() && placed.bytes.hull().len() < placed.storage_bytes,
        };
        if is_read && exposed.is_ok() {
            let _eager = mode::suspend();
            exposed = Tag::expose(operand.tensor);
        }
    });
    exposed?;
    // A copy that is made here is one that autograd knows of.
    if let Some(gpu) = gpu.filter(|_| rule.touches_memory()) {
        call.move_to_gpu(rule.movable, gpu)?;
    }
    if mode::get().retries && rule.may_repeat() { retry::run(call, rule) } else { Ok(call.pass_on()) }
}
