//! Storages, and the tag that ties one to its keeper.

use super::ffi;
use super::keeper::{Access, Keeper, Lease, Pointer};
use crate::error::Result;
use crate::residency::RangeId;
use crate::sync::Mutex;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicIsize, AtomicPtr, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tch::{Device, Kind, Tensor};

/// What makes a storage a managed one.
pub struct Tag {
    pub keeper: Arc<dyn Keeper>,
    pub id: RangeId,
    /// Storages whose bytes are made again from this one's whenever they are needed.
    dependents: Mutex<Vec<Weak<dyn Keeper>>>,
}

impl Tag {
    pub fn new(keeper: Arc<dyn Keeper>, id: RangeId) -> Self {
        Self { keeper, id, dependents: Mutex::default() }
    }

    /// Calls `read` with a tensor's tag, if it has one.
    pub fn with<T>(tensor: &Tensor, read: impl FnOnce(&Self) -> T) -> Option<T> {
        // SAFETY: a header lives as long as its storage, which the tensor owns.
        let header = unsafe { header_at(ffi::ft_header_of(tensor.as_ptr()))? };
        header.lock_shared().tag().map(read)
    }

    /// The same, or with the tag that it had if it has grown and is yet to be taken back.
    pub fn with_latest<T>(tensor: &Tensor, read: impl FnOnce(&Self) -> T) -> Option<T> {
        // SAFETY: as above, and the header changes its former tag only under the exclusive lock.
        unsafe {
            let lock = header_at(ffi::ft_header_of(tensor.as_ptr()))?.lock_shared();
            lock.tag().or(lock.0.former.load(Ordering::Relaxed).as_ref()).map(read)
        }
    }

    /// Makes a tensor readable through its pointer, if it is managed.
    pub fn expose(tensor: &Tensor) -> Result<()> {
        Self::with(tensor, |tag| tag.keeper.expose(tag.id)).unwrap_or(Ok(()))
    }

    /// `dependent` keeps one storage, with the default id.
    pub(super) fn add_dependent(&self, dependent: Weak<dyn Keeper>) {
        let mut dependents = self.dependents.lock();
        dependents.retain(|dependent| dependent.strong_count() > 0);
        dependents.push(dependent);
    }

    /// The bytes are about to change, so dependents must keep their own from now on.
    pub(super) fn detach_dependents(&self) -> Result<()> {
        let last = || self.dependents.lock().last().cloned();
        while let Some(dependent) = last() {
            dependent.upgrade().map_or(Ok(()), |dependent| dependent.expose(RangeId::default()))?;
            self.dependents.lock().retain(|other| !other.ptr_eq(&dependent));
        }
        Ok(())
    }
}

impl Drop for Tag {
    fn drop(&mut self) {
        self.keeper.forget(self.id);
    }
}

/// Our part of each storage of our class. All zeroes mean no tag and no users.
#[repr(C)]
pub(super) struct Header {
    tag: AtomicPtr<Tag>,
    /// The tag that it had until it grew. The next operator asks that keeper to take it back.
    former: AtomicPtr<Tag>,
    /// How many threads rely on the tags staying as they are, or -1 while one changes them.
    users: AtomicIsize,
}

/// The tags do not change while this lives. A thread may have several of one storage.
pub(super) struct Shared<'a>(&'a Header);

/// No operator uses the storage while this lives.
pub(super) struct Exclusive<'a>(&'a Storage, &'a Header);

/// Tags change so rarely that waiting for it needs no queue.
fn wait_until(mut succeeds: impl FnMut() -> bool) {
    while !succeeds() {
        std::thread::sleep(Duration::from_micros(20));
    }
}

impl Header {
    pub fn lock_shared(&self) -> Shared<'_> {
        let enter = |users| (users >= 0).then_some(users + 1);
        wait_until(|| self.users.try_update(Ordering::Acquire, Ordering::Relaxed, enter).is_ok());
        Shared(self)
    }

    pub fn has_tag(&self) -> bool {
        !self.tag.load(Ordering::Relaxed).is_null()
    }

    pub fn has_former_tag(&self) -> bool {
        !self.former.load(Ordering::Relaxed).is_null()
    }
}

fn swap(slot: &AtomicPtr<Tag>, tag: Option<Box<Tag>>) -> Option<Box<Tag>> {
    let old = slot.swap(tag.map_or(std::ptr::null_mut(), Box::into_raw), Ordering::Relaxed);
    // SAFETY: a slot owns the box that it holds.
    NonNull::new(old).map(|old| unsafe { Box::from_raw(old.as_ptr()) })
}

impl Shared<'_> {
    pub fn tag(&self) -> Option<&Tag> {
        // SAFETY: the header owns the tag, and changes it only under the exclusive lock.
        unsafe { self.0.tag.load(Ordering::Relaxed).as_ref() }
    }
}

impl Drop for Shared<'_> {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Ordering::Release);
    }
}

impl Exclusive<'_> {
    pub fn tag(&self) -> Option<&Tag> {
        // SAFETY: the header owns the tag, and only methods that borrow this value mutably change it.
        unsafe { self.1.tag.load(Ordering::Relaxed).as_ref() }
    }

    /// Hands a storage without a tag to a keeper, and frees any memory that it has.
    pub fn set_tag(&mut self, tag: Tag) {
        // SAFETY: no operator uses the storage, and its keeper forgets it before it is freed.
        unsafe {
            ffi::ft_storage_vacate(self.0.0.as_ptr(), true);
            tag.keeper.attach(tag.id, Some(Pointer::new(self.0.0)));
        }
        swap(&self.1.tag, Some(Box::new(tag)));
    }

    /// Makes the storage an ordinary one with the memory of `donor`, and returns its tag.
    ///
    /// # Safety
    ///
    /// The donor's storage owns memory on the same device, and is not read again unless it gets memory anew.
    pub unsafe fn take(&mut self, donor: &Tensor) -> Option<Box<Tag>> {
        let tag = swap(&self.1.tag, None).inspect(|tag| tag.keeper.attach(tag.id, None));
        // SAFETY: by the contract.
        unsafe { ffi::ft_storage_take(self.0.0.as_ptr(), donor.as_ptr()) };
        tag
    }

    pub fn swap_former_tag(&mut self, tag: Option<Box<Tag>>) -> Option<Box<Tag>> {
        swap(&self.1.former, tag)
    }
}

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        self.1.users.store(0, Ordering::Release);
    }
}

#[unsafe(no_mangle)]
extern "C" fn flextensor_forget(header: &Header) {
    // The panic has been printed, and a C++ destructor has nobody to pass it to.
    let _ = catch_unwind(AssertUnwindSafe(|| drop([&header.tag, &header.former].map(|slot| swap(slot, None)))));
}

/// A counted reference to a tensor's storage.
pub struct Storage(NonNull<ffi::StorageImpl>);

impl Storage {
    /// A storage of our class with a size but no memory.
    pub fn placeholder(bytes: usize, device: Device) -> Self {
        // SAFETY: the glue returns a new, owned reference and never null.
        Self(unsafe { NonNull::new_unchecked(ffi::ft_storage_new(bytes, ffi::cuda_index(device))) })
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

    /// How many tensors and `Storage` values share it, this one included.
    pub fn owners(&self) -> usize {
        // SAFETY: the storage is alive.
        unsafe { ffi::ft_storage_owners(self.0.as_ptr()) }
    }

    /// Whether its pointer leads to any bytes.
    pub fn is_readable(&self) -> bool {
        // SAFETY: the storage is alive.
        unsafe { ffi::ft_storage_is_readable(self.0.as_ptr()) }
    }

    /// The whole storage as a `u8` tensor.
    pub fn bytes(&self) -> Tensor {
        // SAFETY: the glue returns a new, owned tensor.
        unsafe { Tensor::from_ptr(ffi::ft_storage_bytes(self.0.as_ptr())) }
    }

    /// Moves `tensor` onto this storage, with its shape, strides and offset, and with another dtype if one is given.
    /// A tensor that is there already gets the dispatch keys that the storage now calls for.
    pub fn rebind(&self, tensor: &Tensor, kind: Option<Kind>) -> Result<()> {
        let example = kind.map(|kind| Tensor::f_empty([0], (kind, Device::Cpu))).transpose()?;
        let example = example.as_ref().unwrap_or(tensor);
        // SAFETY: all three are alive.
        unsafe { ffi::check(ffi::ft_rebind(tensor.as_ptr(), self.0.as_ptr(), example.as_ptr())) }
    }

    /// Waits until no operator uses it. `None` if it is not of our class.
    pub(super) fn lock(&self) -> Option<Exclusive<'_>> {
        // SAFETY: a header lives as long as its storage.
        let header = unsafe { header_at(ffi::ft_storage_header(self.0.as_ptr()))? };
        wait_until(|| header.users.compare_exchange(0, -1, Ordering::Acquire, Ordering::Relaxed).is_ok());
        Some(Exclusive(self, header))
    }

    fn lock_ours(&self) -> Exclusive<'_> {
        self.lock().expect("the storage began as a placeholder")
    }

    /// Hands a storage of our class that has no tag to a keeper, and frees any memory that it has.
    pub fn tag(&self, tag: Tag) {
        let mut storage = self.lock_ours();
        storage.swap_former_tag(None);
        storage.set_tag(tag);
    }

    /// Gives a storage of our class the memory of `donor`. A managed storage becomes an ordinary one.
    ///
    /// # Safety
    ///
    /// The donor's storage owns memory on the same device, and is not read again unless it gets memory anew.
    pub unsafe fn take(&self, donor: &Tensor) {
        // SAFETY: passed on to the caller.
        unsafe { self.lock_ours().take(donor) };
    }

    /// Makes a storage of our class that has no tag a placeholder again.
    pub(super) fn vacate(&self) {
        let _unused = self.lock_ours();
        // SAFETY: no operator uses the storage.
        unsafe { ffi::ft_storage_vacate(self.0.as_ptr(), false) }
    }

    /// Moves the memory of a storage without a tag into a new `u8` tensor.
    ///
    /// # Safety
    ///
    /// The storage owns its memory, and is not read again until it is tagged or gets memory anew.
    pub unsafe fn move_out(&self) -> Tensor {
        let bytes = self.bytes();
        let owner = Self::placeholder(bytes.numel(), bytes.device());
        // SAFETY: by the contract.
        unsafe { owner.take(&bytes) };
        owner.bytes()
    }

    /// An ordinary `u8` tensor with the bytes of this storage, which has this tag.
    pub(super) fn copy_from_keeper(&self, tag: &Tag, to: Device) -> Result<Tensor> {
        let (len, device) = (self.bytes().numel(), self.bytes().device());
        let mut copy = None;
        let mut allocate =
            || Ok(copy.insert(Tensor::f_empty([len as i64], (Kind::Uint8, Device::Cpu))?).data_ptr().cast());
        if tag.keeper.read(tag.id, &mut allocate)?
            && let Some(copy) = copy
        {
            return Ok(copy.f_to_device(to)?);
        }
        let accesses = &mut [Access { weight: tag.id, needed: (0..len).into(), ..Access::default() }];
        let lease = Lease::new(&*tag.keeper, accesses)?;
        let address = lease.accesses()[0].address as *const u8;
        // SAFETY: the lease keeps the bytes there until the copy has been made, or queued on this thread's stream.
        let leased = unsafe { Tensor::f_from_blob(address, &[len as i64], &[1], Kind::Uint8, device)? };
        Ok(leased.f_to_device_(to, Kind::Uint8, false, true)?)
    }
}

impl Clone for Storage {
    fn clone(&self) -> Self {
        // SAFETY: this value keeps the storage alive.
        unsafe { Self::retain(self.0.as_ptr()) }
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
    /// `None` for undefined, sparse, quantised, nested and meta tensors.
    pub fn of(tensor: &Tensor) -> Option<Self> {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: the tensor is alive, and the glue fills in every field.
        let raw = unsafe {
            ffi::ft_describe(tensor.as_ptr(), raw.as_mut_ptr());
            raw.assume_init()
        };
        if raw.storage.is_null() {
            return None;
        }
        // SAFETY: the tensor keeps its storage alive, and with it the header.
        let (storage_owners, header) = unsafe { (ffi::ft_storage_owners(raw.storage), header_at(raw.header)) };
        Some(Self {
            identity: raw.identity,
            storage: raw.storage as usize,
            storage_bytes: raw.storage_bytes,
            storage_owners,
            owners: raw.owners,
            item_bytes: raw.item_bytes,
            offset: raw.offset as usize,
            can_be_tagged: header.is_some(),
            is_managed: header.is_some_and(Header::has_tag),
        })
    }
}

/// # Safety
///
/// `raw` is null, or the header of a storage that outlives the result.
pub(super) unsafe fn header_at<'a>(raw: *const c_void) -> Option<&'a Header> {
    // SAFETY: by the contract.
    unsafe { raw.cast::<Header>().as_ref() }
}

/// The tensor that autograd keeps alive behind a view.
pub fn base_of(tensor: &Tensor) -> Option<Tensor> {
    // SAFETY: the tensor is alive, and the glue returns null or a new, owned tensor.
    unsafe { NonNull::new(ffi::ft_base(tensor.as_ptr())).map(|base| Tensor::from_ptr(base.as_ptr())) }
}
