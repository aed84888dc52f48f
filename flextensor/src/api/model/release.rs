//! Turns a model's tensors back into ordinary ones.

use super::inventory::{Holding, Inventory};
use crate::engine::Engine;
use crate::error::Result;
use crate::torch::Storage;
use tch::{Device, Kind};

/// After an error some tensors are ordinary and the others still managed, and all have their values.
pub fn release(inventory: &Inventory, device: Device) -> Result<()> {
    inventory.holdings.iter().try_for_each(|holding| release_one(holding, device))
}

fn release_one(holding: &Holding, device: Device) -> Result<()> {
    let first = &holding.views[0];
    let Some(storage) = Storage::of(first).filter(|_| holding.facts().is_managed || first.device() != device) else {
        return Ok(());
    };
    let bytes = match Engine::of(first).and_then(|(engine, id)| engine.home(id)) {
        Some(home) => home.to_tensor(&[holding.bytes as i64], Kind::Uint8)?.f_to_device(device)?,
        None => storage.bytes().f_to_device_(device, Kind::Uint8, false, true)?,
    };
    if first.device() == device {
        // SAFETY: the model is ours alone, and the copy is dropped next.
        unsafe { storage.take(&bytes) };
        return Ok(());
    }
    let moved = Storage::of(&bytes).expect("a new tensor has a storage");
    holding.views.iter().try_for_each(|view| moved.rebind(view, None))
}
