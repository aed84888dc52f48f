//! Safe access to an operator that a hook has intercepted.

use super::ffi::{self, Outcome, Which};
use super::generator::Generator;
use super::storage::{Header, Storage, header_at};
use crate::error::{Error, Result};
use crate::residency::Region;
use std::ffi::{CStr, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use tch::Tensor;

/// The gaps in a view are looked for only if they come to this many bytes.
const LEAST_SKIPPED: usize = 64 << 10;

/// An operator's schema.
pub struct Operator<'a>(pub &'a ffi::Operator);

pub struct Traits<'a> {
    /// Without the namespace `aten`, and without the name of the overload.
    pub name: &'a str,
    pub results: usize,
    /// It changes shapes or strides in place.
    pub changes_only_metadata: bool,
    pub is_random: bool,
}

pub struct Parameter<'a> {
    pub name: &'a str,
    /// The result may be a view of it.
    pub is_aliased: bool,
    pub is_written: bool,
    /// It receives a result, and is resized to fit.
    pub is_out: bool,
}

impl<'a> Operator<'a> {
    pub fn traits(&self) -> Traits<'a> {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: the glue fills in every field, and the name belongs to the schema.
        let (ffi::Traits { results, changes_only_metadata, is_random, .. }, name) = unsafe {
            ffi::ft_operator_traits(self.0, raw.as_mut_ptr());
            (raw.assume_init_read(), CStr::from_ptr(raw.assume_init_ref().name))
        };
        let name = name.to_str().unwrap_or_default().trim_start_matches("aten::");
        Traits { name, results, changes_only_metadata, is_random }
    }

    pub fn parameters(&self) -> impl Iterator<Item = Parameter<'a>> {
        (0..).map_while(|index| {
            let mut raw = MaybeUninit::uninit();
            // SAFETY: the glue fills in every field if it says so, and the name belongs to the schema.
            unsafe {
                let ffi::Parameter { name, is_aliased, is_written, is_out } =
                    ffi::ft_operator_parameter(self.0, index, raw.as_mut_ptr()).then(|| raw.assume_init())?;
                let name = CStr::from_ptr(name).to_str().unwrap_or_default();
                Some(Parameter { name, is_aliased, is_written, is_out })
            }
        })
    }
}

/// A tensor among a call's arguments or results.
pub struct Operand<'a> {
    /// The position of the argument that is, or lists, the tensor.
    pub index: usize,
    pub tensor: &'a Tensor,
    raw: &'a ffi::Operand,
}

/// What is known of an operand on a storage of our class.
pub struct Placed<'a> {
    pub(super) header: &'a Header,
    pub bytes: Region,
    pub storage_bytes: usize,
    pub requires_grad: bool,
    /// It is bf16 or f16.
    pub is_half_precision: bool,
}

impl<'a> Operand<'a> {
    pub fn storage(&self) -> Storage {
        // SAFETY: the tensor keeps its storage alive.
        unsafe { Storage::retain(self.raw.storage) }
    }

    pub fn storage_identity(&self) -> usize {
        self.raw.storage as usize
    }

    pub fn placed(&self) -> Option<Placed<'a>> {
        let &ffi::Operand {
            header, start, end, storage_bytes, element_bytes, requires_grad, is_half_precision, ..
        } = self.raw;
        // SAFETY: the tensor keeps its storage alive.
        let header = unsafe { header_at(header)? };
        let bytes = if end - start < element_bytes + LEAST_SKIPPED { (start..end).into() } else { self.strided() };
        Some(Placed { header, bytes, storage_bytes, requires_grad, is_half_precision })
    }

    #[cold]
    fn strided(&self) -> Region {
        let item_bytes = self.raw.element_bytes / self.tensor.numel();
        let dimensions = self.tensor.size().into_iter().zip(self.tensor.stride());
        let mut dimensions: Vec<_> =
            dimensions.map(|(size, stride)| (size as usize, stride as usize * item_bytes)).collect();
        Region::of_view(self.raw.start..self.raw.end, &mut dimensions)
    }

    /// Its memory belongs to someone else, who may change or free it once the call has returned.
    pub fn is_borrowed(&self) -> bool {
        self.raw.is_borrowed
    }

    pub fn is_managed(&self) -> bool {
        self.placed().is_some_and(|placed| placed.header.has_tag())
    }
}

/// An operator with its arguments. It is answered once: by a `run`, `record`, `answer_with` or an error.
pub struct Call(*mut ffi::Call);

impl Call {
    /// Has `answer` deal with a call, whose caller gets any error or panic as an exception.
    ///
    /// # Safety
    ///
    /// `raw` is a call that the glue is waiting on.
    pub unsafe fn serve(raw: *mut ffi::Call, answer: impl FnOnce(&mut Self) -> Result<()>) {
        let outcome = catch_unwind(AssertUnwindSafe(|| answer(&mut Self(raw))));
        if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::panicked())) {
            let message = error.for_libtorch();
            // SAFETY: the call is live, and the glue copies the text.
            unsafe { ffi::ft_call_fail(raw, message.as_ptr(), message.len()) }
        }
    }

    pub fn operator(&self) -> Operator<'_> {
        // SAFETY: the call is live, and owns the handle.
        Operator(unsafe { &*ffi::ft_call_operator(self.0) })
    }

    /// Whether the argument for one of the parameters is neither `None` nor `false`. Only before the answer.
    pub fn is_set(&self, index: usize) -> bool {
        // SAFETY: the call is live.
        unsafe { ffi::ft_call_is_set(self.0, index) }
    }

    /// An argument that is an integer, or the length of one that is a list. Only before the answer.
    pub fn number(&self, index: usize) -> i64 {
        // SAFETY: the call is live.
        unsafe { ffi::ft_call_number(self.0, index) }
    }

    /// An argument that is a storage on the CPU whose memory no allocator of libtorch's manages. Only before the answer.
    pub fn borrowed_storage(&self, index: usize) -> Option<Storage> {
        // SAFETY: the call is live, and keeps the storage alive.
        unsafe { NonNull::new(ffi::ft_call_borrowed_storage(self.0, index)).map(|raw| Storage::retain(raw.as_ptr())) }
    }

    /// Puts a storage in the place of an argument. Only before the answer.
    pub fn set_storage(&mut self, index: usize, storage: &Storage) {
        // SAFETY: the call and the storage are live.
        unsafe { ffi::ft_call_set_storage(self.0, index, storage.identity() as *mut _) }
    }

    /// Only before the answer.
    pub fn arguments(&self, each: impl FnMut(Operand)) {
        self.tensors(Which::Arguments, each);
    }

    /// Those that are [placed](Operand::placed).
    pub fn our_arguments(&self, each: impl FnMut(Operand)) {
        self.tensors(Which::OurArguments, each);
    }

    /// The tensor at a position among the arguments. Only before the answer.
    pub fn argument(&self, index: usize) -> Option<Tensor> {
        let mut found = None;
        self.arguments(|operand| {
            if operand.index == index {
                found = Some(operand.tensor.shallow_clone());
            }
        });
        found
    }

    /// Only after a successful answer.
    pub fn results(&self, each: impl FnMut(Operand)) {
        self.tensors(Which::Results, each);
    }

    fn tensors<F: FnMut(Operand)>(&self, which: Which, mut each: F) {
        extern "C" fn forward<F: FnMut(Operand)>(each: *mut c_void, raw: &ffi::Operand) {
            // SAFETY: `each` is the closure below. The tensor is borrowed and never dropped.
            unsafe {
                let tensor = ManuallyDrop::new(Tensor::from_ptr(raw.tensor));
                (*each.cast::<F>())(Operand { index: raw.index, tensor: &tensor, raw });
            }
        }
        // SAFETY: the call is live, and `forward` is used only until this returns.
        unsafe { ffi::ft_call_tensors(self.0, which, forward::<F>, (&raw mut each).cast()) }
    }

    /// Moves the CPU tensors among the arguments that `mask` has a bit for. Only before the answer.
    pub fn move_to_gpu(&mut self, mask: u64, index: usize) -> Result<()> {
        // SAFETY: the call is live.
        unsafe { ffi::check(ffi::ft_call_move(self.0, mask, index as i32)) }
    }

    /// Runs the operator, and says whether it succeeded. Both hooks see the calls that it makes.
    pub fn pass_on(&mut self) -> bool {
        // SAFETY: the call is live.
        unsafe { ffi::ft_call_run(self.0, false, false) == Outcome::Succeeded }
    }

    /// Runs the operator. The entry hook does not see the calls that it makes. With `may_repeat`, one that has run out of
    /// memory can be run again.
    pub fn run(&mut self, may_repeat: bool) -> Outcome {
        // SAFETY: the call is live.
        unsafe { ffi::ft_call_run(self.0, true, may_repeat) }
    }

    /// Runs the operator on stand-ins, and says whether it succeeded.
    ///
    /// # Safety
    ///
    /// Each loan's address holds the bytes that the operator needs of its storage, until this returns.
    pub unsafe fn run_on_stand_ins(&mut self, loans: &mut [ffi::Loan]) -> bool {
        // SAFETY: the call is live; the rest is by the contract.
        unsafe { ffi::ft_call_run_on_stand_ins(self.0, loans.as_mut_ptr(), loans.len()) == Outcome::Succeeded }
    }

    /// Answers with placeholders, or with the first argument if `in_place`. `None` leaves the call unanswered.
    pub fn record(&mut self, in_place: bool) -> Option<Recording> {
        // SAFETY: the call is live.
        NonNull::new(unsafe { ffi::ft_call_record(self.0, in_place) }).map(Recording)
    }

    /// Only for an operator that returns a `bool`.
    pub fn answer_false(&mut self) {
        // SAFETY: the call is live.
        unsafe { ffi::ft_call_return_false(self.0) }
    }

    /// Answers with a tensor, or with undefined ones.
    pub fn answer_with(&mut self, result: Option<&Tensor>) {
        // SAFETY: the call and the tensor are live.
        unsafe { ffi::ft_call_return(self.0, result.map_or(std::ptr::null(), Tensor::as_ptr)) }
    }
}

/// An operator kept for later. It owns one tensor for each tensor among its arguments and its placeholders.
pub struct Recording(NonNull<ffi::Recording>);

impl Recording {
    /// Runs the operator. One that draws in place may be given another tensor to fill, and a generator to draw from.
    pub fn replay(&self, target: Option<&Tensor>, generator: Option<&Generator>) -> Result<()> {
        let target = target.map_or(std::ptr::null(), Tensor::as_ptr);
        let generator = generator.map_or(std::ptr::null_mut(), Generator::as_ptr);
        // SAFETY: this value owns the recording, and the others are null or alive.
        unsafe { ffi::check(ffi::ft_recording_replay(self.0.as_ptr(), target, generator)) }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: this value owns the recording.
        unsafe { ffi::ft_recording_free(self.0.as_ptr()) }
    }
}
