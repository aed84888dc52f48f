//! A checkpoint, and how its tensors map to a model's.

use super::origin::Scale;
use crate::error::{Error, Result};
use crate::sources::{Caching, Catalog, DataFile, Open};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tch::Kind;

pub(super) type Rename = Box<dyn Fn(&str) -> String>;

/// Where [`Runtime::load`](crate::Runtime::load) finds the weights. Any path converts into one.
///
/// The path may be a safetensors file, an archive of PyTorch or tch (`.bin`, `.pt`, `.pth`, `.ot`), a sharded index, a
/// folder that holds any of those, or a model's folder in the Hugging Face cache.
///
/// ```
/// use tch::Kind;
///
/// let checkpoint = flextensor::Checkpoint::new("bert")
///     .strip_prefix("bert.")
///     .overlay("adapter.safetensors")
///     .allow_missing(["classifier"])
///     .kind(Kind::BFloat16)
///     .kind_for("*.LayerNorm", Kind::Float);
/// ```
#[must_use]
pub struct Checkpoint {
    pub(super) path: PathBuf,
    renames: Vec<Rename>,
    overlays: Vec<Self>,
    pub(super) rules: Rules,
}

/// What a checkpoint says of variables.
#[derive(Default)]
pub(super) struct Rules {
    pub key_of: Vec<Rename>,
    pub optional: Vec<String>,
    pub kind: Option<Kind>,
    pub kinds: Vec<(String, Kind)>,
    pub applies_scales: bool,
}

impl Checkpoint {
    /// The checkpoint at `path`, as it is.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self { path: path.as_ref().to_owned(), renames: Vec::new(), overlays: Vec::new(), rules: Rules::default() }
    }

    /// Gives every floating-point weight this dtype, converting it as it streams.
    ///
    /// Without this a variable takes the dtype in the file, as with `VarStore::load`, unless its constructor chose
    /// another than the default `f32`.
    pub fn kind(mut self, kind: Kind) -> Self {
        self.rules.kind = Some(kind);
        self
    }

    /// Like [`kind`](Self::kind), for the variables whose names match a pattern. The first pattern that matches counts, and
    /// each must match some variable.
    pub fn kind_for(mut self, pattern: impl Into<String>, kind: Kind) -> Self {
        self.rules.kinds.push((pattern.into(), kind));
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

    /// Puts a prefix before every key.
    pub fn add_prefix(self, prefix: impl Into<String>) -> Self {
        let prefix = prefix.into();
        self.rename(move |key| format!("{prefix}{key}"))
    }

    /// Maps the name of each variable to its key, as that is after any renaming. Two variables may have one key.
    pub fn key_of(mut self, key_of: impl Fn(&str) -> String + 'static) -> Self {
        self.rules.key_of.push(Box::new(key_of));
        self
    }

    /// Lets the variables that match these patterns keep their initial values if the checkpoint lacks them.
    /// [`Offloaded::missing`](crate::Offloaded::missing) names those that did.
    pub fn allow_missing(mut self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.rules.optional.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Adds another checkpoint, such as an adapter or a new head, whose tensors take the place of those with the same keys.
    /// Each of the two renames its own keys. All else is said on this one, and holds for both.
    pub fn overlay(mut self, other: impl Into<Self>) -> Self {
        self.overlays.push(other.into());
        self
    }

    /// Multiplies each 8-bit weight by the scale that is stored beside it: one number, or one for each row or block. The
    /// product is formed in `f32`, once, and streams from the spill file in the variable's dtype.
    pub fn apply_scales(mut self) -> Self {
        self.rules.applies_scales = true;
        self
    }

    /// Its keys, sorted and as they are after any renaming, for a constructor that depends on what a file has.
    ///
    /// # Errors
    ///
    /// If the checkpoint cannot be read.
    pub fn keys(&self) -> Result<Vec<String>> {
        let open = |path: &Path| DataFile::open(path, Caching::Bypass, None).map(Arc::new);
        let mut keys: Vec<_> = self.open(&open)?.entries.into_keys().collect();
        keys.sort_unstable();
        Ok(keys)
    }

    pub(super) fn open(&self, open: Open) -> Result<Catalog> {
        let mut catalog = Catalog::open(&self.path, open)?;
        for rename in &self.renames {
            // An alias gives way to any other key.
            let (aliases, others): (Vec<_>, Vec<_>) = catalog.entries.drain().partition(|(_, entry)| entry.is_alias);
            for (key, entry) in others.into_iter().chain(aliases) {
                let name = rename(&key);
                match catalog.entries.get(&name) {
                    Some(other) if entry.is_alias && (!other.is_alias || other.place() == entry.place()) => {}
                    Some(_) => {
                        return Err(Error::file(
                            &self.path,
                            format!("has two tensors that are both renamed to `{name}`"),
                        ));
                    }
                    None => drop(catalog.entries.insert(name, entry)),
                }
            }
        }
        for overlay in &self.overlays {
            let Rules { key_of, optional, kind, kinds, applies_scales } = &overlay.rules;
            if key_of.len() + optional.len() + kinds.len() > 0 || kind.is_some() || *applies_scales {
                let path = overlay.path.display();
                return Err(Error::Argument(format!(
                    "the overlay {path} may only rename; say the rest on the checkpoint below it"
                )));
            }
            let other = overlay.open(open)?;
            // A weight that brings its own scale must not get the one below, whose key may be spelt otherwise.
            for (key, _) in other.entries.iter().filter(|(_, entry)| entry.has_eight_bits()) {
                let scales = Scale::keys(key);
                if scales.iter().any(|scale| other.entries.contains_key(scale)) {
                    // The last is for all of a module's weights, and hides no other.
                    let [own @ .., _] = scales;
                    own.into_iter()
                        .chain([format!("{key}_zero_point")])
                        .for_each(|it| drop(catalog.entries.remove(&it)));
                }
            }
            catalog.entries.extend(other.entries);
            catalog.bytes += other.bytes;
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
        f.debug_struct("Checkpoint").field("path", &self.path).field("kind", &self.rules.kind).finish_non_exhaustive()
    }
}
