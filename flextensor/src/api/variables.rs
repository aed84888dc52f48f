//! The variables of an offloaded model.

use super::annotate::{Offloadable, Visitor};
use super::model::{self, Inventory};
use super::runtime::Runtime;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use tch::TchError;
use tch::nn::VarStore;

/// An offloaded model's `VarStore`, to which it dereferences. Only [`save`](Self::save) differs.
#[derive(Debug)]
pub struct Variables {
    pub(super) store: VarStore,
    pub(super) runtime: Runtime,
}

impl Variables {
    /// Like `VarStore::save`, in the same formats, but within the budget, and the file appears whole or not at all. So it
    /// may replace the checkpoint that the model streams from, on any file system.
    ///
    /// # Errors
    ///
    /// If a weight cannot be read, or the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), TchError> {
        let path = path.as_ref();
        let is_safetensors = path.extension().is_some_and(|extension| extension == "safetensors");
        let saved = match is_safetensors {
            true => model::save(&Inventory::of_tensors(&self.store), path),
            false => model::save_archive(&self.store, self.runtime.engine(), path),
        };
        saved.map_err(Into::into)
    }
}

impl Deref for Variables {
    type Target = VarStore;

    fn deref(&self) -> &VarStore {
        &self.store
    }
}

impl DerefMut for Variables {
    fn deref_mut(&mut self) -> &mut VarStore {
        &mut self.store
    }
}

impl Offloadable for Variables {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.store.visit(visitor);
    }
}
