//! The header of a safetensors file.

use super::Entry;
use super::state_dict::{MOST_DIMENSIONS, MOST_TENSORS};
use crate::error::{Error, Result};
use crate::sources::file::DataFile;
use crate::sources::home::{Extent, Home};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use tch::Kind;

/// A header takes about 120 bytes for each tensor.
const LONGEST_HEADER: u64 = 32 << 20;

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
fn kind_of(dtype: Dtype) -> Result<Kind, String> {
    KINDS.iter().find(|(known, _)| *known == dtype).map(|(_, kind)| *kind).ok_or_else(|| dtype.to_string())
}

/// A JSON object with an entry for each tensor. It is read without a copy in between, and only up to the limit.
pub struct Entries<T> {
    pub tensors: Vec<(String, T)>,
    metadata: Option<Box<RawValue>>,
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self { tensors: Vec::new(), metadata: None })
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
                self.metadata = map.next_value()?;
            } else if self.tensors.len() < MOST_TENSORS {
                self.tensors.push((name, map.next_value()?));
            } else {
                return Err(de::Error::custom(format!("it has more than the limit of {MOST_TENSORS} tensors")));
            }
        }
        Ok(self)
    }
}

/// Whether a file that starts with these bytes has a header of a length that is allowed.
pub fn starts(start: &[u8]) -> bool {
    let opens_object = start.iter().skip(8).find(|byte| !byte.is_ascii_whitespace()) == Some(&b'{');
    opens_object && start.first_chunk().is_some_and(|bytes| u64::from_le_bytes(*bytes) <= LONGEST_HEADER)
}

/// The tensors of a file that `starts` as one.
pub fn read(file: &Arc<DataFile>) -> Result<Vec<(String, Entry)>> {
    let (path, len, mut header_len) = (file.path(), file.len(), [0; 8]);
    let whole = Home::File(Extent::new(file.clone(), 0));
    whole.read(0, &mut header_len)?;
    let header_len = u64::from_le_bytes(header_len);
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
    let Entries::<TensorInfo> { mut tensors, metadata: notes } =
        serde_json::from_slice(&header).map_err(|error| invalid(&error))?;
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
        _ => {
            let entry = |(name, info): (String, TensorInfo)| {
                let extent = Extent::new(file.clone(), data_start + info.data_offsets.0 as u64);
                (name, Entry::new(extent, kind_of(info.dtype), info.shape.iter().map(|&size| size as i64).collect()))
            };
            Ok(with_aliases(tensors.into_iter().map(entry).collect(), notes))
        }
    }
}

/// safetensors' `save_model` stores a tied tensor once, and notes each of its other keys with the one that it kept.
fn with_aliases(mut entries: Vec<(String, Entry)>, notes: Option<Box<RawValue>>) -> Vec<(String, Entry)> {
    let notes = notes.and_then(|notes| serde_json::from_str::<Entries<String>>(notes.get()).ok());
    let mut aliases = BTreeMap::<_, Vec<_>>::new();
    notes
        .into_iter()
        .flat_map(|notes| notes.tensors)
        .for_each(|(alias, key)| aliases.entry(key).or_default().push(alias));
    for at in 0..entries.len() {
        for alias in aliases.remove(&entries[at].0).unwrap_or_default() {
            entries.push((alias, Entry { is_alias: true, ..entries[at].1.clone() }));
        }
    }
    entries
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
