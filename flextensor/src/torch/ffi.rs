//! Raw declarations of `glue.cpp` and `scopes.cpp`. No function here throws; those that can fail return the message, or null.

use crate::error::{Error, Result};
use std::ffi::{CStr, c_char, c_int, c_void};
use torch_sys::C_tensor;

/// An operator on its way through the dispatcher.
#[repr(C)]
pub struct Call([u8; 0]);

/// An operator kept to be run later.
#[repr(C)]
pub struct Recording([u8; 0]);

/// A `c10::StorageImpl`.
#[repr(C)]
pub struct StorageImpl([u8; 0]);

/// All zero for a tensor that has no plain, dense storage.
#[repr(C)]
pub struct Description {
    pub storage: *mut StorageImpl,
    pub tag: *mut c_void,
    pub identity: usize,
    pub storage_bytes: usize,
    pub storage_owners: usize,
    pub owners: usize,
    pub item_bytes: usize,
    pub offset: i64,
    pub is_ours: bool,
}

/// A log of allocations that is being kept.
#[repr(C)]
pub struct Logging([u8; 0]);

/// The bytes are negative for a free, and the device is for the CPU.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Allocation {
    pub address: usize,
    pub bytes: i64,
    pub device: c_int,
}

/// A thread's autocast mode for one kind of device.
#[repr(C)]
pub struct Autocast {
    pub is_cuda: bool,
    pub is_on: bool,
    pub caches: bool,
    pub kind: c_int,
}

pub type Failure = *const c_char;
pub type RangeCallback = extern "C" fn(*const c_void, usize, usize);
pub type TensorCallback = extern "C" fn(*mut c_void, usize, *mut C_tensor, *mut StorageImpl, *mut c_void);

unsafe extern "C" {
    /// libtorch's versions, with the major and minor numbers in the highest bytes.
    pub fn ft_versions(built: *mut u64, loaded: *mut u64);
    pub fn ft_describe(tensor: *const C_tensor, out: *mut Description);
    pub fn ft_tag_of(tensor: *const C_tensor) -> *mut c_void;
    /// The tensor that autograd keeps as the base of a view, or null.
    pub fn ft_base(tensor: *const C_tensor) -> *mut C_tensor;
    /// A storage of our own class with no memory, on the CPU if the index is negative.
    pub fn ft_storage_new(bytes: usize, cuda_index: c_int) -> *mut StorageImpl;
    pub fn ft_storage_retain(storage: *mut StorageImpl);
    pub fn ft_storage_release(storage: *mut StorageImpl);
    /// Lends memory to a storage. Null makes direct reads fail with a message.
    pub fn ft_storage_point_at(storage: *mut StorageImpl, address: *mut c_void);
    /// Frees the storage's memory and attaches a tag, which goes to `flextensor_forget` when the storage dies.
    pub fn ft_storage_tag(storage: *mut StorageImpl, tag: *mut c_void);
    /// Moves the donor's memory into the storage, and detaches and returns the tag.
    pub fn ft_storage_take(storage: *mut StorageImpl, donor: *const C_tensor) -> *mut c_void;
    /// A `u8` tensor over the whole storage.
    pub fn ft_storage_bytes(storage: *mut StorageImpl) -> *mut C_tensor;
    /// Moves a tensor onto another storage with its shape, strides and offset, and the dtype of `kind`.
    pub fn ft_rebind(tensor: *const C_tensor, storage: *mut StorageImpl, kind: *const C_tensor) -> Failure;
    /// Sends every operator of this thread to the hook, or stops doing so.
    pub fn ft_set_deferring(on: bool);
    pub fn ft_call_name(call: *const Call, changes_only_metadata: *mut bool) -> *const c_char;
    /// A parameter's name, or null past the last.
    pub fn ft_call_parameter(call: *const Call, index: usize, aliased: *mut bool, written: *mut bool) -> *const c_char;
    /// Whether an argument is neither `None` nor `false`.
    pub fn ft_call_is_set(call: *const Call, index: usize) -> bool;
    pub fn ft_call_tensors(call: *const Call, results: bool, callback: TensorCallback, context: *mut c_void);
    /// Whether autocast will cast the operator's arguments.
    pub fn ft_call_casts(call: *const Call) -> bool;
    /// Moves CPU tensors that have dimensions to a GPU, in the arguments that `mask` has a bit for.
    pub fn ft_call_move(call: *mut Call, mask: u64, cuda_index: c_int) -> Failure;
    /// Runs the operator. An exception is kept, and thrown again once the hook has returned.
    pub fn ft_call_run(call: *mut Call, hook_inner_calls: bool) -> bool;
    /// Returns undefined tensors without running the operator.
    pub fn ft_call_skip(call: *mut Call);
    pub fn ft_call_fail(call: *mut Call, text: *const u8, length: usize);
    /// Returns placeholders without running the operator. Null, with the call untouched, if their shapes are unknown.
    pub fn ft_call_record(call: *mut Call, in_place: bool) -> *mut Recording;
    /// Runs the operator, and gives its placeholders their memory and values.
    pub fn ft_recording_replay(recording: *mut Recording) -> Failure;
    pub fn ft_recording_free(recording: *mut Recording);
    /// Splits `0..count` among libtorch's threads. The callback gets a start and a length.
    pub fn ft_parallel(count: usize, callback: RangeCallback, context: *const c_void) -> Failure;
    /// Logs this thread's allocations from now on, or hides them from an outer log.
    pub fn ft_log_begin(is_on: bool) -> *mut Logging;
    pub fn ft_log_end(logging: *mut Logging, callback: extern "C" fn(*mut c_void, &Allocation), context: *mut c_void);
    pub fn ft_autocast_swap(mode: *mut Autocast);
    pub fn ft_empty_cache() -> Failure;
    pub fn ft_allocator_bytes(index: c_int, allocated: *mut i64, reserved: *mut i64, peak: *mut i64) -> Failure;
}

/// # Safety
///
/// `failure` was just returned by a function above, on this thread.
pub unsafe fn check(failure: Failure) -> Result<()> {
    if failure.is_null() {
        return Ok(());
    }
    // SAFETY: the glue keeps the text until this thread's next failure.
    Err(Error::Torch(unsafe { CStr::from_ptr(failure) }.to_string_lossy().into_owned()))
}
