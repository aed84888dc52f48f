//! Raw declarations of the C++ in `glue`. No function here throws; those that can fail return the message, or null.

use crate::error::{Error, Result};
use std::ffi::{CStr, c_char, c_int, c_void};
use tch::Device;
use torch_sys::C_tensor;

/// An operator on its way through the dispatcher.
#[repr(C)]
pub struct Call([u8; 0]);

/// A `c10::OperatorHandle`.
#[repr(C)]
pub struct Operator([u8; 0]);

/// An `at::Generator`.
#[repr(C)]
pub struct Generator([u8; 0]);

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
    /// Null unless the storage is of our class.
    pub header: *const c_void,
    pub identity: usize,
    pub storage_bytes: usize,
    pub owners: usize,
    pub item_bytes: usize,
    pub offset: i64,
}

/// A tensor among a call's arguments or results. All after `storage` is zero unless that is of our class.
#[repr(C)]
pub struct Operand {
    pub index: usize,
    pub tensor: *mut C_tensor,
    pub storage: *mut StorageImpl,
    pub header: *const c_void,
    /// The bytes of the storage from the tensor's first element to its last.
    pub start: usize,
    pub end: usize,
    pub storage_bytes: usize,
    /// The bytes of its elements alone.
    pub element_bytes: usize,
    pub requires_grad: bool,
    pub is_half_precision: bool,
    /// Set for any storage: its memory belongs to someone else, as after `from_blob`.
    pub is_borrowed: bool,
}

/// Memory that stands in for a storage during one call.
#[repr(C)]
pub struct Loan {
    pub storage: *mut StorageImpl,
    /// Of the storage's first byte.
    pub address: usize,
    /// Only the bytes from `start` to `end` may be touched. If those are all, the kernel may move them to a larger allocation.
    pub start: usize,
    pub end: usize,
    pub is_written: bool,
    /// Set by the call: the kernel gave a written tensor another shape.
    pub was_reshaped: bool,
    /// Set by the call: a new, owned tensor on the larger allocation.
    pub grown: *mut C_tensor,
    /// Null at first. The call keeps the stand-ins' storage here.
    pub stand_in: *mut StorageImpl,
}

#[repr(C)]
pub struct Traits {
    pub name: *const c_char,
    pub results: usize,
    pub changes_only_metadata: bool,
    pub is_random: bool,
}

#[repr(C)]
pub struct Parameter {
    pub name: *const c_char,
    pub is_aliased: bool,
    pub is_written: bool,
    pub is_out: bool,
}

/// Some of a call's tensors.
#[repr(C)]
pub enum Which {
    Arguments,
    /// Those on storages of our class.
    OurArguments,
    Results,
}

/// How an operator ended. Its exception is kept, and thrown again once the hook has returned.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[expect(dead_code, reason = "C++ makes the values")]
pub enum Outcome {
    Succeeded,
    Failed,
    OutOfMemory,
}

/// The state of the CPU's generator: a block of words, and how many of them have been drawn.
#[repr(C)]
#[derive(Clone, PartialEq, Eq)]
pub struct Twister {
    pub words: [u32; 624],
    pub used: u32,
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
pub type OperandCallback = extern "C" fn(*mut c_void, &Operand);

unsafe extern "C" {
    /// libtorch's versions, with the major and minor numbers in the highest bytes.
    pub fn ft_versions(built: *mut u64, loaded: *mut u64);
    pub fn ft_describe(tensor: *const C_tensor, out: *mut Description);
    /// Null unless the tensor's storage is of our class.
    pub fn ft_header_of(tensor: *const C_tensor) -> *const c_void;
    /// The tensor that autograd keeps as the base of a view, or null.
    pub fn ft_base(tensor: *const C_tensor) -> *mut C_tensor;
    /// A storage of our own class with no memory, on the CPU if the index is negative.
    pub fn ft_storage_new(bytes: usize, cuda_index: c_int) -> *mut StorageImpl;
    pub fn ft_storage_retain(storage: *mut StorageImpl);
    pub fn ft_storage_release(storage: *mut StorageImpl);
    pub fn ft_storage_owners(storage: *mut StorageImpl) -> usize;
    pub fn ft_storage_is_readable(storage: *mut StorageImpl) -> bool;
    /// Null unless the storage is of our class.
    pub fn ft_storage_header(storage: *mut StorageImpl) -> *const c_void;
    /// Sets where direct reads go. Null makes them fail with a message.
    pub fn ft_storage_point_at(storage: *mut StorageImpl, address: *mut c_void);
    /// Frees the storage's memory. A managed one calls `flextensor_grow` to grow.
    pub fn ft_storage_vacate(storage: *mut StorageImpl, is_managed: bool);
    /// Moves the donor's memory into the storage, which takes its size too.
    pub fn ft_storage_take(storage: *mut StorageImpl, donor: *const C_tensor);
    /// A `u8` tensor over the whole storage.
    pub fn ft_storage_bytes(storage: *mut StorageImpl) -> *mut C_tensor;
    /// Moves a tensor onto a storage with its shape, strides and offset, the dtype of `kind`, and the keys for it.
    pub fn ft_rebind(tensor: *const C_tensor, storage: *mut StorageImpl, kind: *const C_tensor) -> Failure;
    /// Sends every operator of this thread to the entry hook, or stops doing so.
    pub fn ft_hook_every_entry(on: bool);
    pub fn ft_operator_traits(operator: *const Operator, out: *mut Traits);
    /// `false` past the last.
    pub fn ft_operator_parameter(operator: *const Operator, index: usize, out: *mut Parameter) -> bool;
    pub fn ft_call_operator(call: *const Call) -> *const Operator;
    /// Whether an argument is neither `None` nor `false`.
    pub fn ft_call_is_set(call: *const Call, index: usize) -> bool;
    /// An argument that is an integer, or the length of one that is a list.
    pub fn ft_call_number(call: *const Call, index: usize) -> i64;
    /// Null unless the argument is a storage on the CPU that cannot be resized.
    pub fn ft_call_borrowed_storage(call: *const Call, index: usize) -> *mut StorageImpl;
    pub fn ft_call_set_storage(call: *mut Call, index: usize, storage: *mut StorageImpl);
    pub fn ft_call_tensors(call: *const Call, which: Which, callback: OperandCallback, context: *mut c_void);
    /// Moves CPU tensors that have dimensions to a GPU, in the arguments that `mask` has a bit for.
    pub fn ft_call_move(call: *mut Call, mask: u64, cuda_index: c_int) -> Failure;
    /// Runs the operator on its arguments. With `may_repeat`, they are there again after it ran out of memory.
    pub fn ft_call_run(call: *mut Call, hides_inner_entries: bool, may_repeat: bool) -> Outcome;
    /// Runs the operator with a stand-in for each tensor whose storage has a loan. No hook sees the calls inside.
    pub fn ft_call_run_on_stand_ins(call: *mut Call, loans: *mut Loan, count: usize) -> Outcome;
    /// Returns a tensor, or else undefined ones, without running the operator.
    pub fn ft_call_return(call: *mut Call, result: *const C_tensor);
    pub fn ft_call_return_false(call: *mut Call);
    pub fn ft_call_fail(call: *mut Call, text: *const u8, length: usize);
    /// Returns placeholders without running the operator. Null, with the call untouched, if their shapes are unknown.
    pub fn ft_call_record(call: *mut Call, in_place: bool) -> *mut Recording;
    /// Runs the operator, and gives its placeholders their memory and values. A target takes the place of its first
    /// argument, and a generator of its last.
    pub fn ft_recording_replay(
        recording: *mut Recording,
        target: *const C_tensor,
        generator: *const Generator,
    ) -> Failure;
    pub fn ft_recording_free(recording: *mut Recording);
    /// A handle to a device's default generator.
    pub fn ft_generator_default(cuda_index: c_int, out: *mut *mut Generator) -> Failure;
    pub fn ft_generator_copy(generator: *mut Generator, out: *mut *mut Generator) -> Failure;
    pub fn ft_generator_assign(generator: *mut Generator, from: *const Generator) -> Failure;
    pub fn ft_generator_free(generator: *mut Generator);
    /// Gets or sets the state of a generator for the CPU.
    pub fn ft_generator_twister(generator: *mut Generator, twister: *mut Twister, sets: bool);
    /// Splits `0..count` among libtorch's threads. The callback gets a start and a length.
    pub fn ft_parallel(count: usize, callback: RangeCallback, context: *const c_void) -> Failure;
    pub fn ft_is_in_parallel_region() -> bool;
    /// Logs this thread's allocations from now on, or hides them from an outer log.
    pub fn ft_log_begin(is_on: bool) -> *mut Logging;
    pub fn ft_log_end(logging: *mut Logging, callback: extern "C" fn(*mut c_void, &Allocation), context: *mut c_void);
    pub fn ft_autocast_swap(mode: *mut Autocast);
    /// It is off inside autocast's own kernels. `is_in_region` tells of `tch::autocast`.
    pub fn ft_autocast_is_on(is_cuda: bool, is_in_region: *mut bool) -> bool;
    pub fn ft_empty_cache() -> Failure;
    pub fn ft_allocator_bytes(index: c_int, allocated: *mut i64, reserved: *mut i64, peak: *mut i64) -> Failure;
}

/// A GPU's index, or a negative number for the CPU.
pub fn cuda_index(device: Device) -> c_int {
    if let Device::Cuda(index) = device { index as c_int } else { -1 }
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
