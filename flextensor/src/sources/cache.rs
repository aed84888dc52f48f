//! A folder of packed weights, one file each: the packed bytes, a label in JSON, and the label's length as a `u64`.

use super::file::{Caching, DataFile};
use super::form::{Form, Supply};
use super::home::{Extent, Home};
use super::spill::Spill;
use super::throttle::Throttle;
use super::version::Version;
use crate::atomic::PartialFile;
use crate::codec::{Layout, PIECE, Shape};
use crate::error::{Error, Result};
use serde::{Deserialize, Serialize};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

const FORMAT: u32 = 2;
const LONGEST_LABEL: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Label {
    format: u32,
    /// The version of the checkpoint's file from which this was made.
    source: [u64; 7],
    shape: Shape,
    /// Over the shape and the packed bytes.
    checksum: u64,
}

#[derive(Clone)]
pub struct Cache {
    pub directory: PathBuf,
    pub throttle: Option<Arc<Throttle>>,
}

/// Where a packed form's bytes are kept.
pub enum Cached {
    /// A file that has been checked. It is opened for each fetch, since a model may have more weights than a process may
    /// have open files.
    File {
        path: PathBuf,
        identity: [u64; 7],
        throttle: Option<Arc<Throttle>>,
    },
    Spilled(Extent),
}

impl Cached {
    /// `None` if the file has been changed, replaced or removed since it was checked.
    pub fn open(&self) -> Option<Extent> {
        match self {
            Self::File { path, identity, throttle } => {
                let file = DataFile::open(path, Caching::Bypass, throttle.clone()).ok()?;
                (file.identity() == *identity).then(|| Extent::new(Arc::new(file), 0))
            }
            Self::Spilled(extent) => Some(extent.clone()),
        }
    }
}

/// A packed form whose bytes are in the spill file.
pub fn store_packed(raw: &Arc<Form>, shape: &Shape, spill: &Spill) -> Result<Arc<Form>> {
    let extent = spill.write_scattered(shape.packed_bytes(), |write| encode(raw, shape, write))?;
    Ok(Form::packed(raw.clone(), shape.clone(), Some(Cached::Spilled(extent))))
}

/// Gives `write` the packed bytes in parts, each with its offset.
fn encode(raw: &Form, shape: &Shape, write: &dyn Fn(u64, &[u8]) -> Result<()>) -> Result<()> {
    let (supply, len) = (Supply::Encoded(raw.raw_home(), Arc::new(shape.clone())), shape.packed_bytes());
    let mut buffer = Vec::new();
    (0..supply.parts(len)).try_for_each(|part| {
        supply.produce(len, part, &mut |offset, len, fill| {
            buffer.resize(len, 0);
            fill(&mut buffer)?;
            write(offset as u64, &buffer)
        })
    })
}

/// The packed form of a weight; `None` if it would save too little. A checkpoint's weights go through the cache.
pub fn pack(raw: &Arc<Form>, layout: Layout, cache: Option<&Cache>) -> Result<Option<Arc<Form>>> {
    let Some((cache, extent)) = cache.zip(raw.in_checkpoint()) else {
        return Ok(raw.scan(layout)?.map(|shape| Form::packed(raw.clone(), shape, None)));
    };
    // The name leaves out the checkpoint's version, so a new entry replaces a stale one.
    let checkpoint = std::path::absolute(extent.file.path()).map_err(Error::io("find", extent.file.path()))?;
    let key = format!("{checkpoint:?} {} {} {:?}", extent.offset, raw.len, extent.conversion);
    let path = cache.directory.join(format!("{:032x}.packed", xxh3_128(key.as_bytes())));
    let source = extent.file.identity();
    if let Some((shape, cached)) = cache.check(&path, source, raw.len) {
        return Ok(Some(Form::packed(raw.clone(), shape, Some(cached))));
    }
    let Some(shape) = raw.scan(layout)? else { return Ok(None) };
    let written = cache.write(&path, source, raw, &shape);
    let cached = written.inspect_err(|error| tracing::warn!("a packed weight is not cached: {}", error.in_full()));
    Ok(Some(Form::packed(raw.clone(), shape, cached.ok())))
}

impl Cache {
    /// Fails unless new files can be written to the folder, which is made if it is missing.
    pub fn check_writable(&self) -> Result<()> {
        self.new_file(&self.directory.join("file")).map(drop)
    }

    fn new_file(&self, path: &Path) -> Result<PartialFile> {
        std::fs::create_dir_all(&self.directory).map_err(Error::io("create", &self.directory))?;
        PartialFile::create(path).map_err(Error::io("write to", &self.directory))
    }

    fn check(&self, path: &Path, source: [u64; 7], raw_bytes: usize) -> Option<(Shape, Cached)> {
        let file = Arc::new(DataFile::open(path, Caching::Bypass, self.throttle.clone()).ok()?);
        let (home, mut length) = (Home::File(Extent::new(file.clone(), 0)), [0; 8]);
        let label_end = file.len().checked_sub(8)?;
        home.read(label_end as usize, &mut length).ok()?;
        let length = Some(u64::from_le_bytes(length)).filter(|length| *length <= LONGEST_LABEL)?;
        let (packed_bytes, mut label) = (label_end.checked_sub(length)? as usize, vec![0; length as usize]);
        home.read(packed_bytes, &mut label).ok()?;
        let label: Label = serde_json::from_slice(&label).ok()?;
        let is_current = label.format == FORMAT && label.source == source && label.shape.raw_bytes == raw_bytes;
        if !is_current
            || label.shape.packed_bytes() != packed_bytes
            || checksum(&home, &label.shape).ok()? != label.checksum
        {
            tracing::info!("{} is stale or damaged, and will be made again", path.display());
            return None;
        }
        Some((
            label.shape,
            Cached::File { path: path.to_owned(), identity: file.identity(), throttle: self.throttle.clone() },
        ))
    }

    fn write(&self, path: &Path, source: [u64; 7], raw: &Form, shape: &Shape) -> Result<Cached> {
        let partial = self.new_file(path)?;
        encode(raw, shape, &|offset, bytes| {
            partial.file.write_all_at(bytes, offset).map_err(Error::io("write", path))
        })?;
        let written = partial.file.try_clone().map_err(Error::io("read", path))?;
        let written = Home::File(Extent::new(Arc::new(DataFile::private(written, path, Caching::Keep, None)), 0));
        let label = Label { format: FORMAT, source, shape: shape.clone(), checksum: checksum(&written, shape)? };
        let mut label = serde_json::to_vec(&label).map_err(Error::io("write", path))?;
        label.extend((label.len() as u64).to_le_bytes());
        let file = &partial.file;
        let finished = file.write_all_at(&label, shape.packed_bytes() as u64).and_then(|()| file.sync_data());
        finished.map_err(Error::io("write", path))?;
        let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
        // Getting its name changes a file's identity.
        let version = partial.persist().and_then(|file| Version::of(&file));
        let identity = version.map_err(Error::io("write", path))?.identity();
        Ok(Cached::File { path: path.to_owned(), identity, throttle: self.throttle.clone() })
    }
}

fn checksum(packed: &Home, shape: &Shape) -> Result<u64> {
    let (mut hasher, len) = (Xxh3::new(), shape.packed_bytes());
    hasher.update(&serde_json::to_vec(shape).unwrap_or_default());
    for start in (0..len).step_by(PIECE) {
        packed.lend(start, PIECE.min(len - start), |bytes| {
            hasher.update(bytes);
            Ok(())
        })?;
    }
    Ok(hasher.digest())
}
