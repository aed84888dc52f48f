//! Writes a model to a file, a few megabytes at a time.

use super::inventory::Inventory;
use crate::atomic::PartialFile;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::sources::{Memory, STRETCH, header_for};
use crate::torch::{Facts, Storage, Tag};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use tch::nn::VarStore;
use tch::{Device, Tensor};

/// Saves the variables by their names or, for a model without any, every tensor by its path.
pub fn save(inventory: &Inventory, path: &Path) -> Result<()> {
    if let Some(name) = inventory.unsupported.first() {
        return Err(Error::Model(format!("safetensors cannot hold `{name}`, which is sparse or quantised")));
    }
    let has_variables = inventory.has_variables();
    if let Some(name) = inventory.unreachable_part() {
        return Err(Error::Model(format!(
            "`{name}` hides its tensors; offload the model with `offload_with` to save it"
        )));
    }
    let mut tensors = BTreeMap::new();
    let places = inventory.holdings.iter().flat_map(|holding| &holding.places);
    for (at, tensor) in places.filter(|(at, _)| at.is_variable || !has_variables) {
        let (kind, name) = (tensor.f_kind()?, at.name.path.as_str());
        // Wide types first, so that every tensor is aligned.
        if let Some((other, _)) = tensors.insert((Reverse(kind.elt_size_in_bytes()), name), (tensor, kind))
            && Facts::of(other).map(|facts| facts.identity) != Facts::of(tensor).map(|facts| facts.identity)
        {
            return Err(Error::Model(format!("two different tensors are named `{name}`")));
        }
    }
    let header = header_for(tensors.iter().map(|((_, name), (tensor, kind))| (*name, *kind, tensor.size())))?;

    let mut writer = Writer::create(path, &|| {})?;
    let mut write = |bytes: &[u8]| writer.write_all(bytes).map_err(Error::io("write", path));
    write(&header)?;
    let mut buffer = Memory::pages(STRETCH)?;
    tensors.into_values().try_for_each(|(tensor, _)| write_tensor(tensor, buffer.as_mut(), &mut write))?;
    writer.finish().map_err(Error::io("write", path))
}

/// Saves variables in libtorch's own format, whose writer reads each storage where it lies.
pub fn save_archive(vars: &VarStore, engine: &Engine, path: &Path) -> Result<()> {
    let has_no_address = |tensor: &Tensor| Storage::of(tensor).is_some_and(|storage| !storage.is_readable());
    for tensor in
        vars.variables().into_values().filter(|tensor| tensor.device() == Device::Cpu && has_no_address(tensor))
    {
        Tag::expose(&tensor)?;
    }
    let trim = || engine.trim();
    let mut writer = Writer::create(path, &trim)?;
    let saved = vars.save_to_stream(&mut writer);
    trim();
    writer.failure.take().map_or(Ok(()), Err).map_err(Error::io("write", path))?;
    saved?;
    writer.finish().map_err(Error::io("write", path))
}

/// Writes a file that appears whole or not at all, without filling the page cache.
struct Writer<'a> {
    partial: PartialFile,
    unflushed: usize,
    /// Called after each few megabytes.
    on_flush: &'a dyn Fn(),
    /// libtorch does not pass on why a write failed.
    failure: Option<io::Error>,
}

impl<'a> Writer<'a> {
    fn create(path: &Path, on_flush: &'a dyn Fn()) -> Result<Self> {
        let partial = PartialFile::create(path).map_err(Error::io("write", path))?;
        Ok(Self { partial, unflushed: 0, on_flush, failure: None })
    }

    fn finish(self) -> io::Result<()> {
        self.partial.file.sync_all()?;
        flush(&self.partial.file);
        self.partial.persist().map(drop)
    }
}

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unflushed >= STRETCH {
            self.unflushed = 0;
            flush(&self.partial.file);
            (self.on_flush)();
        }
        let written = self.partial.file.write_all(bytes);
        written.inspect_err(|error| self.failure = Some(io::Error::new(error.kind(), error.to_string())))?;
        self.unflushed += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Has the disk start on what was written, and drops from the page cache what it has finished.
fn flush(file: &File) {
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
}

fn write_tensor(tensor: &Tensor, buffer: &mut [u8], write: &mut impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let Some(Facts { item_bytes, offset, .. }) = Facts::of(tensor) else { return Ok(()) };
    let is_plain = tensor.is_contiguous() && !tensor.f_is_conj()? && !tensor.f_is_neg()?;
    let home = is_plain.then(|| Engine::with(tensor, Engine::home)).flatten().transpose()?.flatten();
    let flat = tensor.f_detach()?.f_reshape([-1])?;
    for first in (0..tensor.numel()).step_by(STRETCH / item_bytes) {
        let count = (STRETCH / item_bytes).min(tensor.numel() - first);
        let bytes = &mut buffer[..count * item_bytes];
        match &home {
            Some(home) => home.read((offset + first) * item_bytes, bytes)?,
            None => {
                let part = flat.f_narrow(0, first as i64, count as i64)?.f_to_device_(
                    Device::Cpu,
                    flat.kind(),
                    false,
                    true,
                )?;
                part.f_copy_data_u8(bytes, count)?;
            }
        }
        write(bytes)?;
    }
    Ok(())
}
