//! What passes between the hook and whoever keeps the bytes of a managed storage: ranges of bytes, and a lease on them.

use super::ffi;
use crate::error::Result;
use crate::residency::{RangeId, Region};
use std::any::Any;
use std::ffi::c_void;
use std::ptr::NonNull;
use tch::{Kind, Tensor};

/// Keeps the bytes of managed storages, which it knows by ids of its own.
pub trait Keeper: Any + Send + Sync {
    /// Brings the bytes to the device and sets each address, for all accesses or none. Only [`Lease`] calls this.
    fn acquire(&self, accesses: &mut [Access]) -> Result<()>;
    fn release(&self, accesses: &[Access]);
    /// Takes charge of a storage's pointer, or gives it up.
    fn attach(&self, id: RangeId, pointer: Option<Pointer>);
    /// Points a storage at its bytes for good, even if that takes a copy of them.
    fn expose(&self, id: RangeId) -> Result<()>;
    /// The storage is gone, or no longer managed.
    fn forget(&self, id: RangeId);

    /// Copies all of a storage to the host without room on the device. `false` if that is not possible.
    fn read(&self, _id: RangeId, _out: &mut dyn FnMut() -> Result<*mut u8>) -> Result<bool> {
        Ok(false)
    }

    /// A few bytes from an offset on, in the same way. `None` if a lease is the better way to them.
    fn start(&self, _id: RangeId, _offset: usize) -> Result<Option<super::Start>> {
        Ok(None)
    }

    /// Copies rows of a table to the host in the same way. `false` if a lease is the better way to them, or `rows` gives none.
    fn gather(&self, _id: RangeId, _rows: &mut dyn FnMut() -> Result<Option<Rows>>) -> Result<bool> {
        Ok(false)
    }

    /// Takes over the memory of a `u8` tensor, whose elements of type `kind` take the place of a storage's. Returns the
    /// new id, or `None` if the memory is left as it is.
    fn succeed(&self, _id: RangeId, _bytes: Tensor, _kind: Kind) -> Option<RangeId> {
        None
    }

    /// Whether `acquire` runs operators of its own, and so must come before other keepers'.
    fn runs_operators(&self) -> bool {
        false
    }

    /// Whether it would give memory up for an operator that runs out.
    fn is_elastic(&self) -> bool {
        false
    }

    /// Frees device memory for an operator that has run out, for the first time or again. `false` if it has no more to give.
    fn yield_memory(&self, _attempt: u32) -> bool {
        false
    }
}

/// What one operator does with one storage, through all its views of it.
#[derive(Clone, Default)]
pub struct Access {
    /// The storage's id.
    pub weight: RangeId,
    /// The bytes that must be on the device.
    pub needed: Region,
    /// Those among them that the operator may change.
    pub written: Option<Region>,
    /// It is written, and has gradients.
    pub trains: bool,
    /// The operator picks a few rows by an index, so it may read them where they lie.
    pub is_lookup: bool,
    /// The kernel is known to give the same bits at any address that its elements can have.
    pub takes_any_alignment: bool,
    /// Set by the keeper: the range that has the needed bytes.
    pub id: RangeId,
    /// Set by the keeper: where the storage's first byte is, or would be if it were needed.
    pub address: usize,
    /// For the keeper to note what it needs on release.
    pub token: usize,
}

/// Keeps bytes on the device, at their addresses, until it is dropped.
pub struct Lease<'a> {
    keeper: &'a dyn Keeper,
    accesses: &'a mut [Access],
}

impl<'a> Lease<'a> {
    /// The accesses are of distinct storages.
    pub fn new(keeper: &'a dyn Keeper, accesses: &'a mut [Access]) -> Result<Self> {
        keeper.acquire(accesses)?;
        Ok(Self { keeper, accesses })
    }

    pub fn accesses(&self) -> &[Access] {
        self.accesses
    }

    /// The operator may have written any byte that this access needed.
    pub fn widen_write(&mut self, index: usize) {
        self.accesses[index].written = Some(self.accesses[index].needed);
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.keeper.release(self.accesses);
    }
}

/// Rows of a table, and host memory that takes them one after another.
pub struct Rows {
    pub row_bytes: usize,
    /// Each row's first byte in the storage, and its position in the output. Sorted.
    pub starts: Vec<(usize, usize)>,
    pub output: usize,
}

/// The pointer through which a storage is read by whatever bypasses the dispatcher, such as `Vec::try_from`.
pub struct Pointer(NonNull<ffi::StorageImpl>);

// SAFETY: libtorch's storages belong to no thread.
unsafe impl Send for Pointer {}

impl Pointer {
    /// # Safety
    ///
    /// The value goes to the storage's keeper, which drops it by the time that it forgets the storage.
    pub(super) unsafe fn new(storage: NonNull<ffi::StorageImpl>) -> Self {
        Self(storage)
    }

    /// Without an address, direct reads fail with a message.
    ///
    /// # Safety
    ///
    /// The address holds the storage's bytes until they are next written or forgotten, even if the pointer has moved on
    /// by then: another thread may be in the middle of a read.
    pub unsafe fn set(&mut self, address: Option<usize>) {
        // SAFETY: by the contract, and that of `new`.
        unsafe { ffi::ft_storage_point_at(self.0.as_ptr(), address.unwrap_or(0) as *mut c_void) }
    }
}
