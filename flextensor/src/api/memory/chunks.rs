//! Runs a row-parallel operation on a few rows at a time.

use super::{Usage, peak_bytes};
use crate::engine::Repeat;
use crate::error::{Error, Result};
use bytesize::ByteSize;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use tch::Tensor;

/// How to split an operation along dimension 0, so that it needs less working memory.
///
/// Kernels may sum in another order for fewer rows, so chunking may change the low bits of a result. It is never on
/// unless asked for. Streamed weights move once for all chunks.
///
/// ```
/// use flextensor::memory::Chunks;
/// use tch::{Tensor, kind::FLOAT_CPU};
///
/// let (x, scale) = (Tensor::ones([100, 8], FLOAT_CPU), Tensor::ones([100, 1], FLOAT_CPU));
/// let y = Chunks::count(8).add_input().run([&x, &scale], |[x, scale]| x.tanh() * scale);
/// assert_eq!(y.size(), [100, 8]);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[must_use]
pub struct Chunks {
    size: Size,
    adds_input: bool,
    in_place: bool,
}

crate::api::annotate::plain!(Chunks);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Size {
    #[default]
    Whole,
    Count(usize),
    Auto,
    Within(u64),
}

/// What a chunked operation may return: a `Tensor`, with which errors are panics as in tch, or a `Result` of one.
#[diagnostic::on_unimplemented(
    message = "a chunked operation cannot return `{Self}`",
    note = "return a `Tensor`, or a `Result<Tensor, E>` where `E: Display + From<flextensor::Error>`"
)]
pub trait ChunkResult: Sized {
    #[doc(hidden)]
    fn tensor(self) -> Result<Tensor, (String, Self)>;
    #[doc(hidden)]
    fn wrap(result: Result<Tensor>) -> Self;
}

impl ChunkResult for Tensor {
    fn tensor(self) -> Result<Tensor, (String, Self)> {
        Ok(self)
    }

    fn wrap(result: Result<Tensor>) -> Self {
        result.unwrap_or_else(|error| panic!("flextensor: {error}"))
    }
}

impl<E: Display + From<Error>> ChunkResult for Result<Tensor, E> {
    fn tensor(self) -> Result<Tensor, (String, Self)> {
        self.map_err(|error| (format!("{error:#}"), Err(error)))
    }

    fn wrap(result: Result<Tensor>) -> Self {
        Ok(result?)
    }
}

impl Chunks {
    /// All rows at once. This is the default.
    pub fn off() -> Self {
        Self::default()
    }

    /// At most this many chunks, of equal size but for the last.
    pub fn count(count: usize) -> Self {
        Self { size: Size::Count(count), ..Self::default() }
    }

    /// Chunks that take at most half of the device's free memory, so their sizes may differ from run to run.
    pub fn auto() -> Self {
        Self { size: Size::Auto, ..Self::default() }
    }

    /// Chunks whose working memory, besides the joined result, is within this many bytes. The first has one row.
    pub fn within(bytes: u64) -> Self {
        Self { size: Size::Within(bytes), ..Self::default() }
    }

    /// Adds the first input to the result, as a residual connection does.
    pub fn add_input(self) -> Self {
        Self { adds_input: true, ..self }
    }

    /// Writes the result over the first input, and returns that. After an error its first rows may be done.
    pub fn in_place(self) -> Self {
        Self { in_place: true, ..self }
    }

    /// Splits every input alike, runs `operation` on each chunk, and joins the results. Unless chunking is off, a
    /// chunk that runs out of memory is halved and tried again.
    ///
    /// # Errors
    ///
    /// If the inputs, or a chunk and its result, differ in rows; or if one row needs more than `within` allows.
    pub fn run<const N: usize, R: ChunkResult>(
        self,
        inputs: [&Tensor; N],
        operation: impl FnMut([&Tensor; N]) -> R,
    ) -> R {
        self.try_run(inputs, operation).unwrap_or_else(|error| R::wrap(Err(error)))
    }

    fn try_run<const N: usize, R: ChunkResult>(
        self,
        inputs: [&Tensor; N],
        mut operation: impl FnMut([&Tensor; N]) -> R,
    ) -> Result<R> {
        let (total, input) = (rows_of(&inputs)?, inputs[0]);
        let (mut rows, allowed) = match self.size {
            Size::Whole => (total, None),
            Size::Count(0) => return Err(Error::Argument("the count of chunks must be over 0".into())),
            Size::Count(count) => ((total as usize).div_ceil(count) as i64, None),
            Size::Auto => (1, Some(Usage::of(input.device())?.free_bytes / 2)),
            Size::Within(bytes) => (1, Some(bytes)),
        };
        let (repeat, mut joined) = ((rows < total).then(Repeat::begin), Joined::Parts(Vec::new()));
        let (mut done, mut most) = (0, total);
        loop {
            rows = rows.min(most).min(total - done);
            let parts = inputs.map(|input| input.narrow(0, done, rows));
            let versions = || inputs.map(Tensor::internal_version);
            let (before, mut attempt) = (versions(), || catch_unwind(AssertUnwindSafe(|| operation(parts.each_ref()))));
            let (outcome, peak) = if allowed.is_some() { peak_bytes(input.device(), attempt) } else { (attempt(), 0) };
            // An operation that has written to its input cannot be run on it again.
            let may_retry =
                |text: &str| is_out_of_memory(text) && rows > 1 && self.size != Size::Whole && versions() == before;
            let result = match outcome.map(R::tensor) {
                Ok(Ok(result)) => result,
                Ok(Err((text, failure))) if !may_retry(&text) => return Ok(failure),
                Err(panic) if !panic.downcast_ref::<String>().is_some_and(|text| may_retry(text)) => {
                    resume_unwind(panic)
                }
                _ => {
                    most = rows / 2;
                    tracing::info!("a chunk of {rows} rows ran out of memory; trying {most}");
                    continue;
                }
            };
            // The first chunk may pay for a library's workspace, which is made only once.
            if matches!(self.size, Size::Within(bytes) if rows == 1 && done > 0 && peak > bytes) {
                return Err(Error::Argument(format!("one row needs {}, more than a chunk may take", ByteSize(peak))));
            }
            self.store(result, &parts[0], done, total, &mut joined)?;
            done += rows;
            if done == total {
                return Ok(R::wrap(if self.in_place { Ok(input.shallow_clone()) } else { joined.finish() }));
            }
            repeat.iter().filter(|_| done == rows).for_each(Repeat::settle);
            rows = allowed.map_or(rows, |allowed| ((rows as f64 * allowed as f64 / peak.max(1) as f64) as i64).max(1));
        }
    }

    fn store(self, result: Tensor, input: &Tensor, start: i64, total: i64, joined: &mut Joined) -> Result<()> {
        let (shape, mut whole) = (input.size(), result.size());
        if whole.first() != shape.first() || ((self.adds_input || self.in_place) && whole != shape) {
            return Err(Error::Argument(format!(
                "a chunk of the shape {shape:?} gave a result of the shape {whole:?}"
            )));
        }
        if self.in_place {
            let mut input = input.shallow_clone();
            return Ok(if self.adds_input { input.f_add_(&result).map(drop) } else { input.f_copy_(&result) }?);
        }
        let result = if self.adds_input { input.f_add(&result)? } else { result };
        whole[0] = total;
        // Autograd would copy a shared buffer's whole gradient for each chunk.
        if start == 0 && shape[0] < total && !result.requires_grad() {
            *joined = Joined::Buffer(Tensor::f_empty(&whole, (result.f_kind()?, result.device()))?);
        }
        match joined {
            Joined::Parts(parts) => parts.push(result),
            Joined::Buffer(buffer) if buffer.size() == whole => {
                buffer.f_narrow(0, start, shape[0])?.f_copy_(&result)?
            }
            Joined::Buffer(_) => return Err(Error::Argument("the chunks gave results of different widths".into())),
        }
        Ok(())
    }
}

enum Joined {
    Parts(Vec<Tensor>),
    Buffer(Tensor),
}

impl Joined {
    fn finish(self) -> Result<Tensor> {
        match self {
            Self::Parts(mut parts) if parts.len() == 1 => Ok(parts.remove(0)),
            Self::Parts(parts) => Ok(Tensor::f_cat(&parts, 0)?),
            Self::Buffer(buffer) => Ok(buffer),
        }
    }
}

fn rows_of(inputs: &[&Tensor]) -> Result<i64> {
    let shapes: Vec<_> = inputs.iter().map(|input| input.size()).collect();
    let rows = shapes.first().and_then(|shape| shape.first());
    let rows = rows.filter(|_| shapes.iter().all(|shape| shape.first() == rows));
    rows.copied().ok_or_else(|| {
        Error::Argument(format!("chunked inputs need the same number of rows, not the shapes {shapes:?}"))
    })
}

fn is_out_of_memory(message: &str) -> bool {
    ["out of memory", "can't allocate memory", "can\\'t allocate memory", "bad_alloc"]
        .iter()
        .any(|sign| message.contains(sign))
}
