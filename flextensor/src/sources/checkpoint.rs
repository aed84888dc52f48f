//! Finds the tensors of a checkpoint: one file, a folder, a sharded index or a Hugging Face cache folder.

use super::file::DataFile;
use super::header::{self, Entries};
use super::home::Extent;
use crate::error::{Error, Result};
use crate::text::read_text;
use rustc_hash::FxHashMap;
use safetensors::Dtype;
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use tch::Kind;

const LONGEST_INDEX: u64 = 32 << 20;
const INDEX: &str = ".safetensors.index.json";

/// One tensor in a checkpoint.
pub struct Entry {
    pub extent: Extent,
    /// The error is a dtype that tch lacks.
    pub kind: Result<Kind, Dtype>,
    pub shape: Vec<i64>,
}

/// Every tensor of a checkpoint, by name.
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

impl Catalog {
    pub fn open(path: &Path, open: Open) -> Result<Self> {
        let is_folder = fs::metadata(path).map_err(Error::io("open", path))?.is_dir();
        let files = if is_folder { files_in(path)? } else { vec![path.to_owned()] };
        let mut catalog = Self { entries: FxHashMap::default(), bytes: 0 };
        match &files[..] {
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
        let (tensors, data_start) = header::read(&file)?;
        self.entries.reserve(tensors.len());
        for (name, info) in tensors.into_iter().filter(|(name, _)| is_wanted(name)) {
            if let Some(other) = self.entries.get(&name) {
                let other = other.extent.file.path().display();
                return Err(Error::file(
                    path,
                    format!("and {other} both hold `{name}`; name the file or index to load"),
                ));
            }
            let extent = Extent::new(file.clone(), data_start + info.data_offsets.0 as u64);
            let shape = info.shape.iter().map(|&size| size as i64).collect();
            self.entries.insert(name, Entry { extent, kind: header::kind_of(info.dtype), shape });
        }
        Ok(())
    }

    fn add_shards(&mut self, index: &Path, open: Open) -> Result<()> {
        let Index { weight_map } = serde_json::from_str(&read_text(index, LONGEST_INDEX, "an index")?)
            .map_err(|error| Error::file(index, format!("is not a safetensors index: {error}")))?;
        let weight_map = BTreeMap::from_iter(weight_map.0);
        for shard in weight_map.values().collect::<BTreeSet<_>>() {
            if !Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                return Err(Error::file(index, format!("names `{shard}`, which is outside its folder")));
            }
            self.add(&index.with_file_name(shard), open, |name| weight_map.get(name) == Some(shard))?;
        }
        match weight_map.iter().find(|(name, _)| !self.entries.contains_key(*name)) {
            Some((name, shard)) => {
                Err(Error::file(index, format!("places `{name}` in {shard}, which does not hold it")))
            }
            None => Ok(()),
        }
    }
}

/// The one index in a folder, or else its safetensors files.
fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    if let Ok(revision) = fs::read_to_string(folder.join("refs/main"))
        && revision.trim().bytes().all(|byte| byte.is_ascii_alphanumeric())
    {
        return files_in(&folder.join("snapshots").join(revision.trim()));
    }
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = entries.map_err(Error::io("list", folder))?;
    let names: BTreeSet<_> = entries.iter().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    // Hidden files are other programs' notes, such as the `._` files of macOS.
    let ending = |end: &str| -> Vec<_> {
        names
            .iter()
            .filter(|name| name.ends_with(end) && !name.starts_with('.'))
            .map(|name| folder.join(name))
            .collect()
    };
    if let Some(usual) =
        ["model.safetensors", "model.safetensors.index.json"].into_iter().find(|name| names.contains(*name))
    {
        return Ok(vec![folder.join(usual)]);
    }
    match (ending(INDEX), ending(".safetensors")) {
        (indexes, _) if indexes.len() == 1 => Ok(indexes),
        (indexes, _) if indexes.len() > 1 => Err(Error::file(folder, "holds several indexes; name the one to load")),
        (_, files) if !files.is_empty() => Ok(files),
        _ if [".bin", ".pt", ".pth", ".ckpt", ".ot"].iter().any(|end| !ending(end).is_empty()) => {
            Err(Error::file(folder, "holds only a PyTorch pickle or archive; convert it to safetensors"))
        }
        _ => Err(Error::file(folder, "holds no .safetensors file")),
    }
}
