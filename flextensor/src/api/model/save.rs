//! Writes a model as a safetensors file, a few megabytes at a time.

use super::inventory::Inventory;
use crate::atomic::partial_file;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::sources::{Memory, STRETCH, header_for};
use crate::torch::Facts;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use tch::{Device, Tensor};

/// Saves the variables by their names or, for a model without any, every tensor by its path.
pub fn save(inventory: &Inventory, path: &Path) -> Result<()> {
    if let Some(name) = inventory.unsupported.first() {
        return Err(Error::Model(format!("safetensors cannot hold `{name}`, which is sparse or quantised")));
    }
    let has_variables = inventory.has_variables();
    if let Some(name) = inventory.opaque.first().filter(|_| !has_variables) {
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

    let mut file = partial_file(path).map_err(Error::io("write", path))?;
    let mut unflushed = 0;
    let mut write = |bytes: &[u8]| {
        unflushed += bytes.len();
        if unflushed >= STRETCH {
            unflushed = 0;
            flush(file.as_file());
        }
        file.write_all(bytes).map_err(Error::io("write", path))
    };
    write(&header)?;
    let mut buffer = Memory::pages(STRETCH)?;
    tensors.into_values().try_for_each(|(tensor, _)| write_tensor(tensor, buffer.as_mut(), &mut write))?;
    file.as_file().sync_all().map_err(Error::io("write", path))?;
    flush(file.as_file());
    file.persist(path).map(drop).map_err(Error::io("write", path))
}

/// Has the disk start on what was written, and drops from the page cache what it has finished.
fn flush(file: &File) {
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
}

fn write_tensor(tensor: &Tensor, buffer: &mut [u8], write: &mut impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let Some(Facts { item_bytes, offset, .. }) = Facts::of(tensor) else { return Ok(()) };
    let is_plain = tensor.is_contiguous() && !tensor.f_is_conj()? && !tensor.f_is_neg()?;
    let home = Engine::of(tensor).filter(|_| is_plain).and_then(|(engine, id)| engine.home(id));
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
