//! Storages that leave their keeper or come to it while a model lives: by `release`, `resize_`, `set_` and `set_data`.

use super::storage::{Exclusive, Facts, Storage, Tag, base_of};
use super::{ffi, mode};
use crate::error::{Error, Result};
use std::cell::RefCell;
use std::ffi::CString;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use tch::{Device, Kind, Tensor};
use torch_sys::C_tensor;

/// Locks a storage whose tag is about to go.
fn lock_to_untag(storage: &Storage) -> Result<Option<Exclusive<'_>>> {
    // Dependents run operators on the storage, so they cannot wait for the lock.
    Tag::with(&storage.bytes(), Tag::detach_dependents).transpose()?;
    Ok(storage.lock())
}

/// Gives a managed storage memory of its own with its bytes, and returns its tag.
fn make_ordinary(storage: &Storage, locked: &mut Exclusive) -> Result<Option<Box<Tag>>> {
    let _eager = mode::suspend();
    let Some(tag) = locked.tag() else { return Ok(None) };
    let copy = storage.copy_from_keeper(tag, storage.bytes().device())?;
    // SAFETY: the copy is new, and is dropped next.
    Ok(unsafe { locked.take(&copy) })
}

/// Makes a storage an ordinary one, between the operators of other threads.
pub fn release(storage: &Storage) -> Result<()> {
    let Some(mut locked) = lock_to_untag(storage)? else { return Ok(()) };
    make_ordinary(storage, &mut locked)?;
    locked.swap_former_tag(None);
    Ok(())
}

/// An ordinary `u8` tensor with the bytes of any storage. A managed one need not fit its budget.
pub fn copy_of(storage: &Storage, device: Device) -> Result<Tensor> {
    let bytes = storage.bytes();
    Tag::with(&bytes, |tag| storage.copy_from_keeper(tag, device))
        .unwrap_or_else(|| Ok(bytes.f_to_device_(device, Kind::Uint8, false, true)?))
}

/// libtorch is about to move a managed storage to a larger allocation. It is an ordinary one until its next operator.
#[unsafe(no_mangle)]
extern "C" fn flextensor_grow(storage: *mut ffi::StorageImpl) -> ffi::Failure {
    thread_local!(static FAILURE: RefCell<CString> = RefCell::default());
    // SAFETY: libtorch is using the storage.
    let storage = unsafe { Storage::retain(storage) };
    let grow = || -> Result<()> {
        let Some(mut locked) = lock_to_untag(&storage)? else { return Ok(()) };
        let tag = make_ordinary(&storage, &mut locked)?;
        locked.swap_former_tag(tag);
        Ok(())
    };
    match catch_unwind(AssertUnwindSafe(grow)).unwrap_or_else(|_| Err(Error::panicked())) {
        Ok(()) => std::ptr::null(),
        Err(error) => FAILURE.with_borrow_mut(|failure| {
            *failure = CString::new(error.for_libtorch()).unwrap_or_default();
            failure.as_ptr()
        }),
    }
}

/// A kernel has moved a storage's stand-in to a larger allocation, which `grown` owns.
pub(super) fn follow_growth(storage: &Storage, grown: &Tensor) {
    if let Some(mut locked) = storage.lock() {
        // SAFETY: the stand-in is of no further use.
        let tag = unsafe { locked.take(grown) };
        locked.swap_former_tag(tag);
    }
    take_back(storage, grown);
}

/// Hands a storage that has grown back to its keeper, if that has room for it. `like` has the type of its elements.
pub(super) fn take_back(storage: &Storage, like: &Tensor) {
    let Some(mut locked) = storage.lock() else { return };
    if let Some(former) = locked.swap_former_tag(None) {
        succeed(&former, storage, &mut locked, like);
    }
}

/// Has the keeper of `old` take over a storage of our class that owns its memory.
fn succeed(old: &Tag, storage: &Storage, locked: &mut Exclusive, like: &Tensor) {
    let _eager = mode::suspend();
    // SAFETY: it is tagged below, or gets its memory back.
    let memory = unsafe { storage.move_out() };
    match old.keeper.succeed(old.id, memory.shallow_clone(), like.f_kind().unwrap_or(Kind::Uint8)) {
        Some(id) => locked.set_tag(Tag::new(old.keeper.clone(), id)),
        // SAFETY: the keeper has let go of the memory.
        None => drop(unsafe { locked.take(&memory) }),
    }
}

/// `old` is about to become a view of `new`'s storage, as in `VarStore::half`. If nothing else can reach that storage,
/// the keeper of `old` takes it over, so that the weight stays in its budget. `new` has so many handles that are accounted for.
pub(super) fn replace(old: &Tensor, new: &Tensor, handles: usize) {
    let Some(facts) = Facts::of(new).filter(|facts| !facts.is_managed && facts.storage_bytes > 0) else { return };
    let base = base_of(new);
    let has_passed_entry_hook =
        mode::get() != Default::default() || Storage::of(old).is_some_and(|it| !it.is_readable());
    // That hook has a handle too. A base is owned by its view, and by our handle.
    let is_private = facts.owners <= handles + usize::from(has_passed_entry_hook)
        && base.iter().filter_map(Facts::of).all(|base| base.owners <= 2)
        && facts.storage_owners == 1 + usize::from(base.is_some());
    if !is_private || old.device() != new.device() {
        return;
    }
    Tag::with(old, |tag| {
        let _eager = mode::suspend();
        let storage = Storage::of(new)?;
        // The keeper may become its last owner, and must not be told to forget while it drops it.
        storage.lock().map(|mut locked| locked.swap_former_tag(None));
        let bytes = storage.bytes();
        let id = tag.keeper.succeed(tag.id, bytes, new.f_kind().ok()?)?;
        let storage = Storage::placeholder(facts.storage_bytes, new.device());
        storage.tag(Tag::new(tag.keeper.clone(), id));
        [new].into_iter().chain(&base).try_for_each(|view| storage.rebind(view, None)).ok()
    });
}

#[unsafe(no_mangle)]
extern "C" fn flextensor_replace(old: *mut C_tensor, new: *mut C_tensor) {
    // SAFETY: both are borrowed for the call, and never dropped.
    let [old, new] = [old, new].map(|tensor| ManuallyDrop::new(unsafe { Tensor::from_ptr(tensor) }));
    // One handle is the caller's. After a panic, the tensor is an ordinary one.
    let _ = catch_unwind(AssertUnwindSafe(|| replace(&old, &new, 1)));
}
