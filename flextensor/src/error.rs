//! The library's one error type.

use bytesize::ByteSize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

/// A result whose error is flextensor's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// When a weight cannot be brought to the device in the middle of a forward pass, the operator that needs it fails
/// with this error's text: tch's `f_*` methods return it, and the others panic with it.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say what the fields are")]
pub enum Error {
    /// No plan fits the budget.
    #[error(
        "the budget of {} is too small: {reason}; the smallest that works is {smallest} bytes ({})",
        ByteSize(*.budget), ByteSize(*.smallest)
    )]
    BudgetTooSmall { budget: u64, smallest: u64, reason: String },

    /// An option has a value that cannot be used.
    #[error("invalid configuration: {0}")]
    Config(String),

    /// An include or exclude pattern is malformed, or matches nothing.
    #[error("the pattern `{pattern}` {problem}")]
    Pattern { pattern: String, problem: String },

    /// The operating system refused to read or write a file.
    #[error("cannot {action} {}", shorten(.path.display().to_string()))]
    Io { action: &'static str, path: PathBuf, source: Arc<io::Error> },

    /// A file is not what it should be, or changed while in use.
    #[error("{} {problem}", .path.display())]
    File { path: PathBuf, problem: String },

    /// The checkpoint's tensors do not fit the model's. There are counts, a line for each of the first few, and any advice.
    #[error("the checkpoint {} does not fit the model:\n  {}", .path.display(), .problems.join("\n  "))]
    Mismatch { path: PathBuf, problems: Vec<String> },

    /// A constructor returned this error.
    #[error("the model's constructor failed")]
    Constructor(#[source] Arc<dyn std::error::Error + Send + Sync>),

    /// The model cannot be offloaded as it is.
    #[error("cannot offload the model: {0}")]
    Model(String),

    /// A function was called with something that it cannot use.
    #[error("{0}")]
    Argument(String),

    /// The device is missing, out of memory, or has failed.
    #[error("{0}")]
    Device(String),

    /// libtorch failed.
    #[error("libtorch failed: {0}")]
    Torch(String),
}

/// Cuts the middle out of a text that is too long for a message, as one that quotes a file may be.
pub(crate) fn shorten(mut text: String) -> String {
    const KEPT: usize = 200;
    if text.len() > 3 * KEPT {
        text.replace_range(text.floor_char_boundary(KEPT)..text.ceil_char_boundary(text.len() - KEPT), " … ");
    }
    text
}

impl Error {
    /// For `map_err`: says what was being done to which file.
    pub(crate) fn io<E: Into<io::Error>>(action: &'static str, path: &Path) -> impl FnOnce(E) -> Self {
        move |source| Self::Io { action, path: path.to_owned(), source: Arc::new(source.into()) }
    }

    pub(crate) fn constructor(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Constructor(error.into().into())
    }

    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.to_owned(), problem: shorten(problem.into()) }
    }

    /// For a panic that must not unwind into C++. Its message has been printed.
    pub(crate) fn panicked() -> Self {
        Self::Device("the runtime panicked while moving this operator's weights".into())
    }

    /// The text of the exception that an operator fails with.
    pub(crate) fn for_libtorch(&self) -> String {
        format!("flextensor: {}", self.in_full())
    }

    /// The message with its cause, for places that can carry only text.
    pub(crate) fn in_full(&self) -> String {
        std::error::Error::source(self).map_or_else(|| self.to_string(), |cause| format!("{self}: {cause}"))
    }
}

/// The message with its cause, since this is what `unwrap` and a `main` that fails print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.in_full())
    }
}

impl From<Error> for tch::TchError {
    fn from(error: Error) -> Self {
        Self::Torch(error.for_libtorch())
    }
}

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        let text = error.to_string();
        Self::Torch(text.split("\nException raised from").next().unwrap_or_default().to_owned())
    }
}
