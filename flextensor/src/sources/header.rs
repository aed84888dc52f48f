//! The header of a safetensors file.

use super::file::DataFile;
use super::home::{Extent, Home};
use crate::error::{Error, Result};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use std::fmt::Display;
use std::sync::Arc;
use tch::Kind;

/// A header takes about 120 bytes for each tensor.
const LONGEST_HEADER: u64 = 32 << 20;
const MOST_TENSORS: usize = 300_000;
/// libtorch's kernels take no more.
const MOST_DIMENSIONS: usize = 64;

const KINDS: [(Dtype, Kind); 15] = [
    (Dtype::BOOL, Kind::Bool),
    (Dtype::U8, Kind::Uint8),
    (Dtype::I8, Kind::Int8),
    (Dtype::I16, Kind::Int16),
    (Dtype::I32, Kind::Int),
    (Dtype::I64, Kind::Int64),
    (Dtype::F16, Kind::Half),
    (Dtype::BF16, Kind::BFloat16),
    (Dtype::F32, Kind::Float),
    (Dtype::F64, Kind::Double),
    (Dtype::C64, Kind::ComplexFloat),
    (Dtype::F8_E5M2, Kind::Float8e5m2),
    (Dtype::F8_E4M3, Kind::Float8e4m3fn),
    (Dtype::F8_E5M2FNUZ, Kind::Float8e5m2fnuz),
    (Dtype::F8_E4M3FNUZ, Kind::Float8e4m3fnuz),
];

/// tch's name for a dtype, or else the file's name for one that tch lacks.
pub fn kind_of(dtype: Dtype) -> Result<Kind, Dtype> {
    KINDS.iter().find(|(known, _)| *known == dtype).map(|(_, kind)| *kind).ok_or(dtype)
}

/// A JSON object with an entry for each tensor. It is read without a copy in between, and only up to the limit.
pub struct Entries<T>(pub Vec<(String, T)>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Entries<T> {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object with an entry for each tensor")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else if self.0.len() < MOST_TENSORS {
                self.0.push((name, map.next_value()?));
            } else {
                return Err(de::Error::custom(format!("it has more than the limit of {MOST_TENSORS} tensors")));
            }
        }
        Ok(self)
    }
}

/// Returns the tensors and the offset of the data.
pub fn read(file: &Arc<DataFile>) -> Result<(Vec<(String, TensorInfo)>, u64)> {
    let (path, len) = (file.path(), file.len());
    let whole = Home::File(Extent::new(file.clone(), 0));
    let mut start = vec![0; len.min(64) as usize];
    whole.read(0, &mut start)?;
    let header_len = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let opens_object = start.iter().skip(8).find(|byte| !byte.is_ascii_whitespace()) == Some(&b'{');
    let Some(header_len) = header_len.filter(|header_len| opens_object && *header_len <= LONGEST_HEADER) else {
        return Err(Error::file(path, what_else(&start)));
    };
    let data_start = 8 + header_len;
    let cut_short = |expected: u64| {
        Error::file(path, format!("is truncated, as by an unfinished download: it has {len} bytes of {expected}"))
    };
    if len < data_start {
        return Err(cut_short(data_start));
    }
    let mut header = vec![0; header_len as usize];
    whole.read(8, &mut header)?;
    let invalid = |error: &dyn Display| Error::file(path, format!("has an invalid safetensors header: {error}"));
    let Entries::<TensorInfo>(mut tensors) = serde_json::from_slice(&header).map_err(|error| invalid(&error))?;
    drop(header);
    if let Some((name, _)) = tensors.iter().find(|(_, info)| info.shape.len() > MOST_DIMENSIONS) {
        return Err(invalid(&format!("`{name}` has more than the limit of {MOST_DIMENSIONS} dimensions")));
    }
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let metadata = Metadata::new(None, tensors.clone()).map_err(|error| invalid(&error))?;
    match data_start.saturating_add(metadata.data_len() as u64) {
        expected if len < expected => Err(cut_short(expected)),
        expected if len > expected => {
            Err(Error::file(path, format!("has {len} bytes, but its header accounts for {expected}")))
        }
        _ => Ok((tensors, data_start)),
    }
}

/// Names the files that are commonly mistaken for safetensors.
fn what_else(start: &[u8]) -> &'static str {
    match start {
        [] => "is empty, as after a failed download",
        _ if start.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer, not the weights; run `git lfs pull`"
        }
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => "is a PyTorch pickle or archive; convert it to safetensors",
        [b'G', b'G', b'U', b'F', ..] => "is a GGUF file; only safetensors can be loaded",
        _ if start.iter().all(|byte| *byte == 0) => "starts with zeros, as after an unfinished download",
        [_, _, _, _, _, _, _, _, b'{', ..] => "has a header longer than the limit of 32 MiB",
        _ => "is not a safetensors file",
    }
}

/// The bytes that precede the data of these tensors, in this order, in a safetensors file.
pub fn header_for<'a>(tensors: impl Iterator<Item = (&'a str, Kind, Vec<i64>)>) -> Result<Vec<u8>> {
    let (mut infos, mut end) = (Vec::new(), 0);
    for (name, kind, shape) in tensors {
        let unsupported = || Error::Model(format!("safetensors cannot hold `{name}`, which is {kind:?}"));
        let (dtype, _) = *KINDS.iter().find(|(_, known)| *known == kind).ok_or_else(unsupported)?;
        let shape: Vec<_> = shape.into_iter().map(|size| size as usize).collect();
        let start = end;
        end += shape.iter().product::<usize>() * kind.elt_size_in_bytes();
        infos.push((name.to_owned(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let format = [("format".to_owned(), "pt".to_owned())].into();
    let metadata = Metadata::new(Some(format), infos).map_err(|error| Error::Model(error.to_string()))?;
    let mut json = serde_json::to_vec(&metadata).map_err(|error| Error::Model(error.to_string()))?;
    // Data that starts on a multiple of 64 can be read straight into place, whatever its dtype.
    json.resize((json.len() + 8).next_multiple_of(64) - 8, b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
