//! Storages, and the tag that ties one to whoever keeps its bytes.

use super::ffi;
use crate::error::Result;
use std::any::Any;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;
use tch::{Device, Kind, Tensor};

/// Works out which bytes of a table a lookup reads: sorted ranges that do not touch.
pub type Rows<'a> = &'a dyn Fn() -> Result<Vec<Range<usize>>>;

/// Keeps the bytes of managed storages.
pub trait Keeper: Any + Send + Sync {
    /// Points each storage at its bytes until `release`. All or nothing. `rows` is given for a lookup in one table.
    fn acquire(&self, uses: &[Use], rows: Option<Rows>) -> Result<()>;
    fn release(&self, uses: &[Use]);
    /// The storage is gone.
    fn forget(&self, id: usize);

    /// The GPU that its storages are on, if operators' other arguments are to follow them there.
    fn gpu(&self) -> Option<usize> {
        None
    }

    /// Whether `acquire` runs operators of its own, and so must come before other keepers'.
    fn runs_operators(&self) -> bool {
        false
    }
}

/// One managed storage that an operator needs.
pub struct Use {
    pub id: usize,
    pub writes: bool,
    /// It is written, and has gradients.
    pub trains: bool,
    pub storage: Storage,
}

/// What makes a storage a managed one.
pub struct Tag {
    pub keeper: Arc<dyn Keeper>,
    pub id: usize,
}

impl Tag {
    pub fn of(tensor: &Tensor) -> Option<&Self> {
        // SAFETY: a tag is a boxed `Tag` that lives as long as the storage, which the tensor owns.
        unsafe { ffi::ft_tag_of(tensor.as_ptr()).cast::<Self>().as_ref() }
    }
}

impl Drop for Tag {
    fn drop(&mut self) {
        self.keeper.forget(self.id);
    }
}

#[unsafe(no_mangle)]
extern "C" fn flextensor_forget(tag: *mut c_void) {
    // SAFETY: the glue gives back, once, the box that `Storage::tag` gave it.
    let tag = unsafe { Box::from_raw(tag.cast::<Tag>()) };
    // The panic has been printed, and a C++ destructor has nobody to pass it to.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(tag)));
}

/// A counted reference to a tensor's storage.
#[derive(PartialEq, Eq, Hash)]
pub struct Storage(NonNull<ffi::StorageImpl>);

impl Storage {
    /// A storage with a size but no memory.
    pub fn placeholder(bytes: usize, device: Device) -> Self {
        let index = if let Device::Cuda(index) = device { index as i32 } else { -1 };
        // SAFETY: the glue returns a new, owned reference and never null.
        Self(unsafe { NonNull::new_unchecked(ffi::ft_storage_new(bytes, index)) })
    }

    /// # Safety
    ///
    /// `raw` is a live storage.
    pub(super) unsafe fn retain(raw: *mut ffi::StorageImpl) -> Self {
        // SAFETY: by the contract.
        unsafe {
            ffi::ft_storage_retain(raw);
            Self(NonNull::new_unchecked(raw))
        }
    }

    pub fn of(tensor: &Tensor) -> Option<Self> {
        // SAFETY: the tensor keeps its storage alive.
        Facts::of(tensor).map(|facts| unsafe { Self::retain(facts.storage as *mut _) })
    }

    /// The same number as [`Facts::storage`].
    pub fn identity(&self) -> usize {
        self.0.as_ptr() as usize
    }

    /// The whole storage as a `u8` tensor.
    pub fn bytes(&self) -> Tensor {
        // SAFETY: the glue returns a new, owned tensor.
        unsafe { Tensor::from_ptr(ffi::ft_storage_bytes(self.0.as_ptr())) }
    }

    /// Moves `tensor` onto this storage, with its shape, strides and offset, and with another dtype if one is given.
    pub fn rebind(&self, tensor: &Tensor, kind: Option<Kind>) -> Result<()> {
        let example = kind.map(|kind| Tensor::f_empty([0], (kind, Device::Cpu))).transpose()?;
        let example = example.as_ref().unwrap_or(tensor);
        // SAFETY: all three are alive.
        unsafe { ffi::check(ffi::ft_rebind(tensor.as_ptr(), self.0.as_ptr(), example.as_ptr())) }
    }

    /// Hands the storage to a keeper, and frees any memory that it has.
    ///
    /// # Safety
    ///
    /// The storage is a placeholder without a tag, and no operator is using it.
    pub unsafe fn tag(&self, tag: Tag) {
        // SAFETY: by the contract.
        unsafe { ffi::ft_storage_tag(self.0.as_ptr(), Box::into_raw(Box::new(tag)).cast()) }
    }

    /// Gives a placeholder the memory of `donor`. A managed storage becomes an ordinary one.
    ///
    /// # Safety
    ///
    /// No operator is using the storage. The donor's storage owns as many bytes on the same device, and is not read
    /// again unless it gets memory anew.
    pub unsafe fn take(&self, donor: &Tensor) {
        // SAFETY: by the contract.
        let tag = unsafe { ffi::ft_storage_take(self.0.as_ptr(), donor.as_ptr()) };
        if !tag.is_null() {
            flextensor_forget(tag);
        }
    }

    /// # Safety
    ///
    /// The storage has a tag. The address holds its bytes until the next call, and calls do not race.
    pub unsafe fn point_at(&self, address: Option<usize>) {
        // SAFETY: by the contract.
        unsafe { ffi::ft_storage_point_at(self.0.as_ptr(), address.unwrap_or(0) as *mut c_void) }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: this value owns one reference.
        unsafe { ffi::ft_storage_release(self.0.as_ptr()) }
    }
}

/// How a tensor lies in its storage, at one moment.
#[derive(Clone, Copy)]
pub struct Facts {
    /// Equal for handles to one tensor, such as shallow clones.
    pub identity: usize,
    /// Equal for views of one storage.
    pub storage: usize,
    pub storage_bytes: usize,
    /// How many tensors and [`Storage`] values share the storage.
    pub storage_owners: usize,
    /// How many handles share the tensor.
    pub owners: usize,
    pub item_bytes: usize,
    /// In elements.
    pub offset: usize,
    /// Whether the storage began as a placeholder, and so can take a tag.
    pub can_be_tagged: bool,
    pub is_managed: bool,
}

impl Facts {
    /// `None` for undefined, sparse, quantised and meta tensors.
    pub fn of(tensor: &Tensor) -> Option<Self> {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: the tensor is alive, and the glue fills in every field.
        let raw = unsafe {
            ffi::ft_describe(tensor.as_ptr(), raw.as_mut_ptr());
            raw.assume_init()
        };
        (!raw.storage.is_null()).then_some(Self {
            identity: raw.identity,
            storage: raw.storage as usize,
            storage_bytes: raw.storage_bytes,
            storage_owners: raw.storage_owners,
            owners: raw.owners,
            item_bytes: raw.item_bytes,
            offset: raw.offset as usize,
            can_be_tagged: raw.is_ours,
            is_managed: !raw.tag.is_null(),
        })
    }
}

/// The tensor that autograd keeps alive behind a view.
pub fn base_of(tensor: &Tensor) -> Option<Tensor> {
    // SAFETY: the tensor is alive, and the glue returns null or a new, owned tensor.
    unsafe { NonNull::new(ffi::ft_base(tensor.as_ptr())).map(|base| Tensor::from_ptr(base.as_ptr())) }
}
