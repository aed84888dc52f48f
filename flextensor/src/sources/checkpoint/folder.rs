//! Which files of a folder are its checkpoint.

use crate::error::{Error, Result};
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The names that transformers and rust-bert give a checkpoint, the preferred first.
const USUAL: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
const USUAL_ARCHIVES: [&str; 3] = ["pytorch_model.bin", "pytorch_model.bin.index.json", "rust_model.ot"];

/// The file itself; or a folder's one index, its safetensors files, or its one archive.
pub fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !fs::metadata(path).map_err(Error::io("open", path))?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let folder = &snapshot_of(path)?.unwrap_or_else(|| path.to_owned());
    let names = names_in(folder)?;
    let among = |usual: &[&str]| usual.iter().find(|name| names.contains(**name)).map(|name| vec![folder.join(name)]);
    let ending = |ends: &[&str]| {
        let found = names.iter().filter(|name| ends.iter().any(|end| name.ends_with(end)));
        Some(found.map(|name| folder.join(name)).collect::<Vec<_>>()).filter(|found| !found.is_empty())
    };
    let one = |found: Vec<PathBuf>, what: &str| match found.len() {
        1 => Ok(found),
        _ => Err(Error::file(folder, format!("holds several {what}; name the one to load"))),
    };
    (among(&USUAL).map(Ok))
        .or_else(|| Some(one(ending(&[".safetensors.index.json"])?, "indexes")))
        .or_else(|| ending(&[".safetensors"]).or_else(|| among(&USUAL_ARCHIVES)).map(Ok))
        .or_else(|| Some(one(ending(&[".bin.index.json"])?, "indexes")))
        .or_else(|| Some(one(ending(&[".bin", ".pt", ".pth", ".ckpt", ".ot", ".gguf"])?, "archives")))
        .unwrap_or_else(|| Err(Error::file(folder, "holds no .safetensors file, and no .bin, .pt, .pth or .ot")))
}

/// If this is a model's folder in the Hugging Face cache: the snapshot of its main branch, or else its only one.
fn snapshot_of(folder: &Path) -> Result<Option<PathBuf>> {
    let snapshots = folder.join("snapshots");
    if let Ok(revision) = fs::read_to_string(folder.join("refs/main"))
        && revision.trim().bytes().all(|byte| byte.is_ascii_alphanumeric())
    {
        return Ok(Some(snapshots.join(revision.trim())));
    }
    if !snapshots.is_dir() || !names_in(folder)?.iter().all(|name| ["snapshots", "blobs", "refs"].contains(&&**name)) {
        return Ok(None);
    }
    match &Vec::from_iter(names_in(&snapshots)?)[..] {
        [only] => Ok(Some(snapshots.join(only))),
        all => Err(Error::file(folder, format!("has {} snapshots and no refs/main; name the one to load", all.len()))),
    }
}

/// Hidden files are left out. They are other programs' notes, such as the `._` files of macOS.
fn names_in(folder: &Path) -> Result<BTreeSet<String>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let names = entries.map_err(Error::io("list", folder))?.into_iter().map(|entry| entry.file_name());
    Ok(names.map(|name| name.to_string_lossy().into_owned()).filter(|name| !name.starts_with('.')).collect())
}
