//! A checkpoint, and how its tensors map to a model's.

use crate::error::{Error, Result};
use crate::sources::{Catalog, Open};
use std::fmt;
use std::path::{Path, PathBuf};
use tch::Kind;

type Rename = Box<dyn Fn(&str) -> String>;

/// Where [`Runtime::load`](crate::Runtime::load) finds the weights. Any path converts into one.
///
/// The path may be a safetensors file, a sharded index, a folder that holds either, or a model's folder in the Hugging
/// Face cache.
///
/// ```
/// let checkpoint = flextensor::Checkpoint::new("bert").strip_prefix("bert.").kind(tch::Kind::Half);
/// ```
#[must_use]
pub struct Checkpoint {
    pub(super) path: PathBuf,
    pub(super) kind: Option<Kind>,
    renames: Vec<Rename>,
}

impl Checkpoint {
    /// The checkpoint at `path`, as it is.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self { path: path.as_ref().to_owned(), kind: None, renames: Vec::new() }
    }

    /// Gives every floating-point weight this dtype, converting it as it streams.
    ///
    /// Without this a variable takes the dtype in the file, as with `VarStore::load`, unless its constructor chose
    /// another than the default `f32`.
    pub fn kind(mut self, kind: Kind) -> Self {
        self.kind = Some(kind);
        self
    }

    /// Maps each key in the checkpoint to the name of a variable. Several renamings apply in order.
    pub fn rename(mut self, rename: impl Fn(&str) -> String + 'static) -> Self {
        self.renames.push(Box::new(rename));
        self
    }

    /// Removes a prefix from the keys that have it.
    pub fn strip_prefix(self, prefix: impl Into<String>) -> Self {
        let prefix = prefix.into();
        self.rename(move |key| key.strip_prefix(&prefix).unwrap_or(key).to_owned())
    }

    pub(super) fn open(&self, open: Open) -> Result<Catalog> {
        let mut catalog = Catalog::open(&self.path, open)?;
        for rename in &self.renames {
            for (key, entry) in std::mem::take(&mut catalog.entries) {
                let name = rename(&key);
                if catalog.entries.contains_key(&name) {
                    return Err(Error::file(&self.path, format!("has two tensors that are both renamed to `{name}`")));
                }
                catalog.entries.insert(name, entry);
            }
        }
        Ok(catalog)
    }
}

impl<P: AsRef<Path>> From<P> for Checkpoint {
    fn from(path: P) -> Self {
        Self::new(path)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("path", &self.path).field("kind", &self.kind).finish_non_exhaustive()
    }
}
