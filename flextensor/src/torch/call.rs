//! Safe access to an operator that the hook has intercepted.

use super::ffi;
use super::storage::{Storage, Tag};
use crate::error::Result;
use std::ffi::{CStr, c_void};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use tch::Tensor;
use torch_sys::C_tensor;

/// An operator with its arguments. It is answered once: by `run`, `record`, `skip` or `fail`.
pub struct Call(*mut ffi::Call);

/// A parameter in an operator's schema.
pub struct Parameter {
    pub name: String,
    /// The result may be a view of it.
    pub aliased: bool,
    pub written: bool,
}

/// A tensor among a call's arguments or results.
pub struct Operand<'a> {
    /// The position of the argument that is, or lists, the tensor.
    pub index: usize,
    pub tensor: &'a Tensor,
    pub tag: Option<&'a Tag>,
    storage: *mut ffi::StorageImpl,
}

impl Operand<'_> {
    pub fn storage(&self) -> Storage {
        // SAFETY: the tensor keeps its storage alive.
        unsafe { Storage::retain(self.storage) }
    }

    pub fn storage_identity(&self) -> usize {
        self.storage as usize
    }
}

impl Call {
    /// # Safety
    ///
    /// `raw` is the call that the glue is waiting on, and the value does not outlive that wait.
    pub unsafe fn new(raw: *mut ffi::Call) -> Self {
        Self(raw)
    }

    /// The operator's name without its namespace, and whether it changes only shapes or strides in place.
    pub fn name(&self) -> (String, bool) {
        let mut changes_only_metadata = false;
        // SAFETY: the call is live, and the name belongs to its schema.
        let name = unsafe { CStr::from_ptr(ffi::ft_call_name(self.0, &mut changes_only_metadata)) };
        (name.to_string_lossy().trim_start_matches("aten::").to_owned(), changes_only_metadata)
    }

    pub fn parameters(&self) -> impl Iterator<Item = Parameter> {
        (0..).map_while(|index| {
            let (mut aliased, mut written) = (false, false);
            // SAFETY: the call is live, and a name belongs to its schema.
            let name = unsafe {
                let name = ffi::ft_call_parameter(self.0, index, &mut aliased, &mut written);
                (!name.is_null()).then(|| CStr::from_ptr(name))
            };
            Some(Parameter { name: name?.to_string_lossy().into_owned(), aliased, written })
        })
    }

    /// Whether the argument for one of `parameters` is neither `None` nor `false`. Only before the answer.
    pub fn is_set(&self, index: usize) -> bool {
        // SAFETY: the call is live.
        unsafe { ffi::ft_call_is_set(self.0, index) }
    }

    /// Only before the answer.
    pub fn arguments(&self, each: impl FnMut(Operand)) {
        self.tensors(false, each);
    }

    /// Only after a successful answer.
    pub fn results(&self, each: impl FnMut(Operand)) {
        self.tensors(true, each);
    }

    fn tensors<F: FnMut(Operand)>(&self, results: bool, mut each: F) {
        extern "C" fn forward<F: FnMut(Operand)>(
            each: *mut c_void,
            index: usize,
            tensor: *mut C_tensor,
            storage: *mut ffi::StorageImpl,
            tag: *mut c_void,
        ) {
            // SAFETY: `each` is the closure below. The tensor is borrowed and never dropped, and keeps its tag alive.
            unsafe {
                let tensor = ManuallyDrop::new(Tensor::from_ptr(tensor));
                (*each.cast::<F>())(Operand { index, tensor: &tensor, tag: tag.cast::<Tag>().as_ref(), storage });
            }
        }
        // SAFETY: the call is live, and `forward` is used only until this returns.
        unsafe { ffi::ft_call_tensors(self.0, results, forward::<F>, (&raw mut each).cast()) }
    }

    /// Whether autocast will cast its arguments.
    pub fn casts(&self) -> bool {
        // SAFETY: the call is live.
        unsafe { ffi::ft_call_casts(self.0) }
    }

    /// Moves the CPU tensors among the arguments that `mask` has a bit for. Only before the answer.
    pub fn move_to_gpu(&mut self, mask: u64, index: usize) -> Result<()> {
        // SAFETY: the call is live.
        unsafe { ffi::check(ffi::ft_call_move(self.0, mask, index as i32)) }
    }

    /// Runs the operator, and says whether it succeeded.
    pub fn run(&mut self, hook_inner_calls: bool) -> bool {
        // SAFETY: the call is live.
        unsafe { ffi::ft_call_run(self.0, hook_inner_calls) }
    }

    /// Answers with placeholders, or with the first argument if `in_place`. `None` leaves the call unanswered.
    pub fn record(&mut self, in_place: bool) -> Option<Recording> {
        // SAFETY: the call is live.
        NonNull::new(unsafe { ffi::ft_call_record(self.0, in_place) }).map(Recording)
    }

    pub fn skip(&mut self) {
        // SAFETY: the call is live.
        unsafe { ffi::ft_call_skip(self.0) }
    }

    pub fn fail(&mut self, message: &str) {
        // SAFETY: the call is live, and the glue copies the text.
        unsafe { ffi::ft_call_fail(self.0, message.as_ptr(), message.len()) }
    }
}

/// An operator kept for later. It owns one tensor for each tensor among its arguments and its placeholders.
pub struct Recording(NonNull<ffi::Recording>);

impl Recording {
    pub fn replay(self) -> Result<()> {
        // SAFETY: this value owns the recording.
        unsafe { ffi::check(ffi::ft_recording_replay(self.0.as_ptr())) }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: this value owns the recording.
        unsafe { ffi::ft_recording_free(self.0.as_ptr()) }
    }
}
