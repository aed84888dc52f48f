//! The operator hook. It leases the bytes that an operator needs of managed storages, and runs the kernel on stand-ins:
//! ordinary tensors that point at those bytes on the device.
//!
//! It sits below autograd and autocast. Autograd therefore saves the original tensors, and no stand-in outlives its call.

use super::call::{Call, Operand};
use super::keeper::{Access, Keeper, Lease};
use super::rule::{Class, Rule};
use super::storage::{Shared, Storage, Tag};
use super::{autocast, compare, deferred, ffi, handover, lookup, mode, retry};
use crate::error::Result;
use crate::residency::{RangeId, Region};
use smallvec::SmallVec;
use std::ffi::c_void;
use tch::Tensor;

/// A managed storage that an operator uses.
struct Used {
    // Dropped first, since it borrows from the storage.
    lock: Shared<'static>,
    storage: Storage,
}

impl Used {
    fn tag(&self) -> &Tag {
        self.lock.tag().expect("only storages with a tag are used")
    }

    fn keeper(&self) -> &dyn Keeper {
        &*self.tag().keeper
    }

    /// Keepers are taken in this order, so that two threads never wait for each other. One keeper's storages go by their
    /// ids, which follow the model's fields, whatever order a kernel takes its weight and bias in.
    fn rank(&self) -> (bool, usize, RangeId) {
        (!self.keeper().runs_operators(), std::ptr::from_ref(self.keeper()).addr(), self.tag().id)
    }
}

/// The managed storages of one call by their rank, with what it does with each, and the memory that will stand in for it.
struct Uses {
    storages: SmallVec<Used, 4>,
    accesses: SmallVec<Access, 4>,
    loans: SmallVec<ffi::Loan, 4>,
    /// Some storage has grown since its last operator.
    has_grown: bool,
}

#[unsafe(no_mangle)]
extern "C" fn flextensor_hook(call: *mut ffi::Call, schema: *const c_void) {
    // SAFETY: the glue waits on this call until the function returns.
    unsafe { Call::serve(call, |call| answer(call, Rule::of(call, schema as usize))) }
}

fn answer(call: &mut Call, rule: &Rule) -> Result<()> {
    if mode::get().defers && rule.touches_memory() {
        deferred::answer(call, rule, |call| run(call, rule))
    } else {
        run(call, rule).map(drop)
    }
}

/// Says whether the operator succeeded.
fn run(call: &mut Call, rule: &Rule) -> Result<bool> {
    if rule.class == Class::Replaces
        && let Some((old, new)) = call.argument(0).zip(call.argument(1))
    {
        // The handles are the caller's, the call's, and ours.
        handover::replace(&old, &new, 3);
    }
    let uses =
        &mut Uses { storages: SmallVec::new(), accesses: SmallVec::new(), loans: SmallVec::new(), has_grown: false };
    let is_lookup = rule.is_lookup(call);
    if rule.touches_memory() {
        let writes = rule.writes(call);
        call.our_arguments(|operand| uses.add(&operand, rule, writes(operand.index), is_lookup));
    }
    if uses.has_grown {
        uses.storages.clear();
        call.our_arguments(|operand| {
            if operand.placed().is_some_and(|placed| placed.header.has_former_tag()) {
                handover::take_back(&operand.storage(), operand.tensor);
            }
        });
        return run(call, rule);
    }
    let Some(last) = uses.storages.last() else { return Ok(call.pass_on()) };
    if last.keeper().is_elastic() {
        retry::watch(&last.tag().keeper);
    }
    let _eager = mode::suspend();
    if is_lookup && rule.class != Class::SumsRows && lookup::answer(call, rule)? {
        return Ok(true);
    }
    if rule.class == Class::Compares && compare::answer(call, compare::start_of)? {
        return Ok(true);
    }
    for (used, _) in uses.storages.iter().zip(&uses.accesses).filter(|(_, access)| access.written.is_some()) {
        used.tag().detach_dependents()?;
    }
    let is_cast = rule.class == Class::Converts && !last.keeper().runs_operators();
    let weight = is_cast.then(|| call.argument(0)).flatten().filter(autocast::is_casting);

    let has_run = run_leasing(call, &uses.storages, &mut uses.accesses, &mut uses.loans)?;
    if uses.loans.iter().any(|loan| !loan.grown.is_null()) {
        // The locks go first, since the storages are about to change hands.
        let storages: Vec<_> = uses.storages.drain(..).map(|used| used.storage).collect();
        for (storage, loan) in storages.iter().zip(&uses.loans).filter(|(_, loan)| !loan.grown.is_null()) {
            // SAFETY: the glue made this tensor for us.
            handover::follow_growth(storage, &unsafe { Tensor::from_ptr(loan.grown) });
        }
    }
    let mut outcome = Ok(());
    if let Some(weight) = weight.filter(|_| has_run) {
        call.results(|result| outcome = autocast::manage_cast(&weight, result.tensor));
    }
    outcome.map(|()| has_run)
}

impl Uses {
    #[inline(always)]
    fn add(&mut self, operand: &Operand, rule: &Rule, writes: bool, is_lookup: bool) {
        let Some(placed) = operand.placed() else { return };
        if placed.header.has_former_tag() {
            return self.has_grown = true;
        }
        let mut access = Access {
            needed: if rule.needs_whole_storage(operand.index) {
                (0..placed.storage_bytes).into()
            } else {
                placed.bytes
            },
            written: writes.then_some(placed.bytes),
            trains: writes && placed.requires_grad,
            is_lookup: is_lookup && operand.index == 0,
            takes_any_alignment: rule.takes_any_alignment && placed.is_half_precision,
            ..Access::default()
        };
        if let Some(at) = self.storages.iter().position(|used| used.storage.identity() == operand.storage_identity()) {
            merge(&mut self.accesses[at], access);
            let (access, loan) = (&self.accesses[at], &mut self.loans[at]);
            let needed = access.needed.hull();
            return (loan.is_written, loan.start, loan.end) = (access.written.is_some(), needed.start, needed.end);
        }
        // SAFETY: the header lives as long as the storage, which is kept beside the lock and dropped after it.
        let lock = unsafe { &*std::ptr::from_ref(placed.header) }.lock_shared();
        let Some(tag) = lock.tag() else { return };
        access.weight = tag.id;
        self.loans.push(ffi::Loan {
            storage: operand.storage_identity() as *mut _,
            address: 0,
            start: access.needed.hull().start,
            end: access.needed.hull().end,
            is_written: writes,
            was_reshaped: false,
            grown: std::ptr::null_mut(),
            stand_in: std::ptr::null_mut(),
        });
        self.accesses.push(access);
        self.storages.push(Used { lock, storage: operand.storage() });
        for at in (1..self.storages.len()).rev() {
            if self.storages[at - 1].rank() <= self.storages[at].rank() {
                break;
            }
            self.storages.swap(at - 1, at);
            self.accesses.swap(at - 1, at);
            self.loans.swap(at - 1, at);
        }
    }
}

/// Adds what an operator does with another view of the same storage.
fn merge(access: &mut Access, other: Access) {
    access.needed = access.needed.union(other.needed);
    access.written = access.written.take().into_iter().chain(other.written).reduce(Region::union);
    access.trains |= other.trains;
    access.is_lookup &= other.is_lookup;
    access.takes_any_alignment &= other.takes_any_alignment;
}

/// Takes a lease from each keeper in turn, and then runs the operator. Says whether that succeeded. The loans begin with
/// those of earlier keepers.
fn run_leasing(call: &mut Call, storages: &[Used], accesses: &mut [Access], loans: &mut [ffi::Loan]) -> Result<bool> {
    let (keeper, start) = (storages[0].keeper(), loans.len() - storages.len());
    let count = 1 + storages[1..].iter().take_while(|used| std::ptr::addr_eq(used.keeper(), keeper)).count();
    let (own, others) = accesses.split_at_mut(count);
    let mut lease = Lease::new(keeper, own)?;
    loans[start..].iter_mut().zip(lease.accesses()).for_each(|(loan, access)| loan.address = access.address);
    let has_run = match others {
        // SAFETY: there is a lease for each loan now.
        [] => unsafe { call.run_on_stand_ins(loans) },
        _ => run_leasing(call, &storages[count..], others, loans)?,
    };
    (0..count).filter(|index| loans[start + index].was_reshaped).for_each(|index| lease.widen_write(index));
    Ok(has_run)
}
