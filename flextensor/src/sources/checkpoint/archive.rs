//! The zip archives of PyTorch, TorchScript and tch: a pickle, and each storage's bytes as a record of its own.

use super::state_dict::{self, MOST_TENSORS, View};
use super::{Entry, is_archive};
use crate::error::{Error, Result};
use crate::sources::file::DataFile;
use crate::sources::home::{Extent, Home};
use rustc_hash::FxHashMap;
use std::io::{self, Cursor, Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use tch::Kind;
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

/// A pickle takes about 150 bytes for each tensor.
const LONGEST_PICKLE: u64 = 64 << 20;
/// The zip reader asks for a few bytes at a time.
const BUFFER: u64 = 16 << 10;

const KINDS: [(&str, Kind); 17] = [
    ("bool", Kind::Bool),
    ("uint8", Kind::Uint8),
    ("int8", Kind::Int8),
    ("int16", Kind::Int16),
    ("int32", Kind::Int),
    ("int64", Kind::Int64),
    ("float16", Kind::Half),
    ("bfloat16", Kind::BFloat16),
    ("float32", Kind::Float),
    ("float64", Kind::Double),
    ("complex32", Kind::ComplexHalf),
    ("complex64", Kind::ComplexFloat),
    ("complex128", Kind::ComplexDouble),
    ("float8_e5m2", Kind::Float8e5m2),
    ("float8_e4m3fn", Kind::Float8e4m3fn),
    ("float8_e5m2fnuz", Kind::Float8e5m2fnuz),
    ("float8_e4m3fnuz", Kind::Float8e4m3fnuz),
];

/// Reads a file through a buffer that outlasts seeks.
struct Reader {
    file: Arc<DataFile>,
    position: u64,
    /// With its offset.
    buffer: (u64, Vec<u8>),
}

impl Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (start, buffer) = &mut self.buffer;
        if !(*start..*start + buffer.len() as u64).contains(&self.position) {
            *start = self.position;
            buffer.resize(self.file.len().saturating_sub(*start).min(BUFFER.max(out.len() as u64)) as usize, 0);
            Home::File(Extent::new(self.file.clone(), *start)).read(0, buffer).map_err(io::Error::other)?;
        }
        let count = (&buffer[(self.position - *start) as usize..]).read(out)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(by) => self.position.checked_add_signed(by),
            SeekFrom::End(by) => self.file.len().checked_add_signed(by),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

struct Archive {
    zip: ZipArchive<Reader>,
    file: Arc<DataFile>,
    /// Records by their names within the archive's one folder.
    records: FxHashMap<String, usize>,
}

fn damaged(file: &DataFile) -> impl Fn(ZipError) -> Error {
    |error| Error::file(file.path(), format!("is a damaged archive, as after an unfinished download: {error}"))
}

impl Archive {
    fn open(file: &Arc<DataFile>) -> Result<Self> {
        let zip = ZipArchive::new(Reader { file: file.clone(), position: 0, buffer: Default::default() })
            .map_err(damaged(file))?;
        if zip.len() > 2 * MOST_TENSORS {
            return Err(Error::file(file.path(), format!("has more than the limit of {MOST_TENSORS} tensors")));
        }
        let names =
            zip.file_names().zip(0..).filter_map(|(name, at)| Some((name.ok()?.split_once('/')?.1.to_owned(), at)));
        let records: FxHashMap<_, _> = names.collect();
        if !records.contains_key("data.pkl") {
            return Err(Error::file(
                file.path(),
                "is a zip archive with no data.pkl, so not one of PyTorch or tch; unpack it",
            ));
        }
        let mut this = Self { zip, file: file.clone(), records };
        if this.records.contains_key("byteorder") && this.contents("byteorder")? == b"big" {
            return Err(Error::file(file.path(), "is big-endian; load and save it again with PyTorch on this machine"));
        }
        Ok(this)
    }

    /// Where a record's bytes are, and how many.
    fn locate(&mut self, name: &str) -> Result<(Extent, u64)> {
        let invalid = |problem: &str| Error::file(self.file.path(), format!("has the record `{name}` {problem}"));
        let at = *self.records.get(name).ok_or_else(|| invalid("missing"))?;
        let record = self.zip.by_index_raw(at).map_err(damaged(&self.file))?;
        if record.compression() != CompressionMethod::Stored || record.encrypted() {
            return Err(invalid(
                "compressed or encrypted, which cannot stream; save it again with `torch.save`, or `zip -0`",
            ));
        }
        let is_within = |start: &u64| start.checked_add(record.size()).is_some_and(|end| end <= self.file.len());
        let start = record.data_start().filter(is_within).ok_or_else(|| invalid("cut short"))?;
        Ok((Extent::new(self.file.clone(), start), record.size()))
    }

    fn contents(&mut self, name: &str) -> Result<Vec<u8>> {
        let (extent, len) = self.locate(name)?;
        if len > LONGEST_PICKLE {
            return Err(Error::file(self.file.path(), format!("has a `{name}` longer than the limit of 64 MiB")));
        }
        let mut bytes = vec![0; len as usize];
        Home::File(extent).read(0, &mut bytes).map(|()| bytes)
    }
}

/// The tensors of an archive. Those of a nested state dict also go by their keys within that.
pub fn read(file: &Arc<DataFile>) -> Result<Vec<(String, Entry)>> {
    let (mut archive, mut entries) = (Archive::open(file)?, Vec::new());
    let views =
        state_dict::views_in(&archive.contents("data.pkl")?).map_err(|problem| Error::file(file.path(), problem))?;
    for View { key, nested_key, record, dtype, bytes, shape, strides } in views {
        let (mut extent, len) = archive.locate(&format!("data/{record}"))?;
        if bytes.end > len {
            return Err(Error::file(
                file.path(),
                format!("has a tensor `{key}` that reaches past the end of its storage"),
            ));
        }
        extent.offset += bytes.start;
        let kind = KINDS.iter().find(|(name, _)| *name == dtype).map(|(_, kind)| *kind).ok_or_else(|| dtype.into());
        let entry = Entry { strides: strides.map(Into::into), ..Entry::new(extent, kind, shape) };
        entries.extend(nested_key.map(|start| (key[start..].to_owned(), Entry { is_alias: true, ..entry.clone() })));
        entries.push((key, entry));
    }
    Ok(entries)
}

/// A TorchScript archive without its tensors, which libtorch can load in no time and memory.
pub struct Skeleton {
    /// Each storage's record holds only a position in `storages`, as a `u64`.
    pub archive: Vec<u8>,
    /// Where each storage's bytes are, and how many.
    pub storages: Vec<(Extent, u64)>,
}

impl Skeleton {
    pub fn of(file: &Arc<DataFile>) -> Result<Self> {
        let archive = is_archive(file)?.then(|| Archive::open(file)).transpose()?;
        let not_a_module =
            || Error::file(file.path(), "holds weights, but no TorchScript module; `load` it with a constructor");
        let mut archive = archive.filter(|it| it.records.contains_key("constants.pkl")).ok_or_else(not_a_module)?;
        let mut records = Vec::from_iter(archive.records.clone());
        records.sort_unstable_by_key(|(_, at)| *at);
        let (mut writer, mut storages) = (ZipWriter::new(Cursor::new(Vec::new())), Vec::new());
        for (name, at) in records {
            if name.starts_with("data/") || name.starts_with("constants/") {
                let (position, options) = (storages.len() as u64, SimpleFileOptions::default());
                storages.push(archive.locate(&name)?);
                let name = archive.zip.name_for_index(at).expect("the record is there").map_err(damaged(file))?;
                writer
                    .start_file(name, options.compression_method(CompressionMethod::Stored))
                    .map_err(damaged(file))?;
                writer.write_all(&position.to_le_bytes()).expect("it writes to memory");
            } else if !name.starts_with("traced_inputs/") {
                archive.zip.by_index_raw(at).and_then(|record| writer.raw_copy_file(record)).map_err(damaged(file))?;
            }
        }
        Ok(Self { archive: writer.finish().map_err(damaged(file))?.into_inner(), storages })
    }
}
