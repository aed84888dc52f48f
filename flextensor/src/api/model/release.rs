//! Turns a model's tensors back into ordinary ones.

use super::inventory::{Holding, Inventory};
use crate::error::Result;
use crate::torch::{self, Storage};
use tch::Device;

/// After an error some tensors are ordinary and the others still managed, and all have their values.
pub fn release(inventory: &Inventory, device: Device) -> Result<()> {
    inventory.holdings.iter().try_for_each(|holding| release_one(holding, device))
}

fn release_one(holding: &Holding, device: Device) -> Result<()> {
    let storage = Storage::of(&holding.views[0]).expect("a holding's tensors have a storage");
    if holding.views[0].device() == device {
        return torch::release(&storage);
    }
    let moved = Storage::of(&torch::copy_of(&storage, device)?).expect("a new tensor has a storage");
    holding.views.iter().try_for_each(|view| moved.rebind(view, None))
}
