//! The header of a safetensors file.

use super::file::DataFile;
use super::home::{Extent, Home};
use crate::error::{Error, Result};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use std::sync::Arc;
use tch::Kind;

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

const MOST_TENSORS: usize = 1_000_000;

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

/// Returns the header and the offset of the data.
pub fn read(file: &Arc<DataFile>) -> Result<(Metadata, u64)> {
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
    let invalid = |error| Error::file(path, format!("has an invalid safetensors header: {error}"));
    const KEY: &[u8] = b"\"data_offsets\"";
    if header.len() > MOST_TENSORS * KEY.len()
        && header.windows(KEY.len()).filter(|word| *word == KEY).count() > MOST_TENSORS
    {
        return Err(Error::file(path, "has more than the limit of a million tensors"));
    }
    let metadata: Metadata = serde_json::from_slice(&header).map_err(invalid)?;
    match data_start.saturating_add(metadata.data_len() as u64) {
        expected if len < expected => Err(cut_short(expected)),
        expected if len > expected => {
            Err(Error::file(path, format!("has {len} bytes, but its header accounts for {expected}")))
        }
        _ => Ok((metadata, data_start)),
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
        [_, _, _, _, _, _, _, _, b'{', ..] => "has a header longer than the limit of 100 MB",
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
