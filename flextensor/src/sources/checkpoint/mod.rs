//! Finds the tensors of a checkpoint, in any of its formats and however many files it has.

mod archive;
mod folder;
mod pickle;
mod safetensors;
mod state_dict;

pub use archive::Skeleton;
pub use safetensors::header_for;

use super::file::DataFile;
use super::home::{Extent, Home};
use crate::error::{Error, Result};
use crate::text::read_text;
use rustc_hash::FxHashMap;
use safetensors::Entries;
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::Arc;
use tch::Kind;

const LONGEST_INDEX: u64 = 32 << 20;

/// One tensor in a checkpoint.
#[derive(Clone)]
pub struct Entry {
    /// It starts at the first element.
    pub extent: Extent,
    /// The error is the name of a dtype that tch lacks.
    pub kind: Result<Kind, String>,
    pub shape: Vec<i64>,
    /// In elements, unless those lie in row-major order without gaps.
    pub strides: Option<Box<[i64]>>,
    /// Its key is a second one for another entry's tensor.
    pub is_alias: bool,
}

/// Every tensor of a checkpoint, by key.
#[derive(Default)]
pub struct Catalog {
    pub entries: FxHashMap<String, Entry>,
    /// The size of its files.
    pub bytes: u64,
}

#[derive(Deserialize)]
struct Index {
    weight_map: Entries<String>,
}

pub type Open<'a> = &'a dyn Fn(&Path) -> Result<Arc<DataFile>>;

impl Entry {
    pub fn new(extent: Extent, kind: Result<Kind, String>, shape: Vec<i64>) -> Self {
        Self { extent, kind, shape, strides: None, is_alias: false }
    }

    pub fn has_eight_bits(&self) -> bool {
        self.kind.as_ref().is_ok_and(|kind| kind.elt_size_in_bytes() == 1)
    }

    /// The same for keys of one tensor.
    pub fn place(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.extent.file).addr(), self.extent.offset)
    }
}

impl Catalog {
    pub fn open(path: &Path, open: Open) -> Result<Self> {
        let mut catalog = Self::default();
        match &folder::files_at(path)?[..] {
            [index] if index.extension().is_some_and(|extension| extension == "json") => {
                catalog.add_shards(index, open)?
            }
            files => files.iter().try_for_each(|file| catalog.add(file, open, |_| true))?,
        }
        Ok(catalog)
    }

    fn add(&mut self, path: &Path, open: Open, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        let file = open(path)?;
        self.bytes += file.len();
        let entries = if is_archive(&file)? { archive::read(&file)? } else { safetensors::read(&file)? };
        self.entries.reserve(entries.len());
        for (name, entry) in entries.into_iter().filter(|(name, entry)| entry.is_alias || is_wanted(name)) {
            match self.entries.get(&name) {
                Some(_) if entry.is_alias => {}
                Some(other) if !other.is_alias => {
                    let other = other.extent.file.path().display();
                    return Err(Error::file(
                        path,
                        format!("and {other} both hold `{name}`; name the file or index to load"),
                    ));
                }
                _ => drop(self.entries.insert(name, entry)),
            }
        }
        Ok(())
    }

    /// An index may list a tied weight that no shard holds, so a key that is not there matters only to a model that needs it.
    fn add_shards(&mut self, index: &Path, open: Open) -> Result<()> {
        let Index { weight_map } = serde_json::from_str(&read_text(index, LONGEST_INDEX, "an index")?)
            .map_err(|error| Error::file(index, format!("is not a checkpoint's index: {error}")))?;
        let weight_map = BTreeMap::from_iter(weight_map.tensors);
        for shard in weight_map.values().collect::<BTreeSet<_>>() {
            if !Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                return Err(Error::file(index, format!("names `{shard}`, which is outside its folder")));
            }
            self.add(&index.with_file_name(shard), open, |name| weight_map.get(name) == Some(shard))?;
        }
        Ok(())
    }
}

/// Whether a file is a zip archive, or else safetensors. The error names the files that are commonly mistaken for those.
fn is_archive(file: &Arc<DataFile>) -> Result<bool> {
    let mut start = vec![0; file.len().min(64) as usize];
    Home::File(Extent::new(file.clone(), 0)).read(0, &mut start)?;
    let problem = match &start[..] {
        start if safetensors::starts(start) => return Ok(false),
        [b'P', b'K', 3, 4, ..] => return Ok(true),
        [] => "is empty, as after a failed download",
        _ if start.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer, not the weights; run `git lfs pull`"
        }
        [0x80, 2..=5, ..] => {
            "is a bare pickle, the format of PyTorch before 1.6; save it again with `torch.save(torch.load(old), new)`"
        }
        [b'G', b'G', b'U', b'F', ..] => "is a GGUF file, which tch cannot use; fetch the model's safetensors instead",
        _ if start.iter().all(|byte| *byte == 0) => "starts with zeros, as after an unfinished download",
        [_, _, _, _, _, _, _, _, b'{', ..] => "has a header longer than the limit of 32 MiB",
        _ => "is not a safetensors file, nor an archive of PyTorch or tch",
    };
    Err(Error::file(file.path(), problem))
}
