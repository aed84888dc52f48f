//! Takes over the tensors that a closure leaves alive, wherever it keeps them.

use super::adopt::{Adopter, Findings};
use super::inventory::Inventory;
use super::supplier::{Arrivals, Supplier};
use crate::api::config::device_name;
use crate::error::{Error, Result};
use crate::sources::Spill;
use crate::torch::Facts;
use crate::torch::deferred::{self, Values};
use std::sync::Arc;
use tch::Tensor;
use tch::nn::VarStore;

/// `names` gives those of some of the tensors. The others are numbered in the order in which they were made.
pub fn take_over<M>(
    adopter: &Adopter,
    (arrivals, spill): (Arrivals, Arc<Spill>),
    construct: impl FnOnce() -> Result<M>,
    names: impl FnOnce(&M) -> Vec<(String, Tensor)>,
    check: impl FnOnce(&Inventory) -> Result<()>,
) -> Result<(M, VarStore, Findings)> {
    let vars = VarStore::new(adopter.device);
    let supplier = Supplier::new(&vars, Default::default(), arrivals, spill, adopter.room_to_construct(0)?);
    let (model, mut tape) = deferred::record(Box::new(supplier), construct)?;
    let views = tape.take_live_views();
    let finished = tape.finish();
    let (model, mut supplier) = (model?, Supplier::from_tape(finished?.0));

    // libtorch hands out copies of some handles, so that only their storages are known to be in use.
    let storages = supplier.live_storages();
    let unnamed = views.into_iter().rev().chain(storages.iter().map(|storage| storage.bytes()));
    let named = names(&model).into_iter().map(|(name, tensor)| (Some(name), tensor));
    let mut inventory = Inventory::default();
    for (name, view) in named.chain(unnamed.map(|view| (None, view))) {
        let is_variable = Facts::of(&view)
            .is_some_and(|facts| facts.can_be_tagged && !facts.is_managed && facts.storage_bytes > 0)
            && view.device() == adopter.device
            && (name.is_some() || inventory.holding_of(&view).is_none());
        if is_variable {
            let name = name.unwrap_or_else(|| format!("tensor_{}", inventory.holdings.len()));
            inventory.add_variable(&name, &view);
            vars.variables_.lock().expect("nothing else has the lock").named_variables.insert(name, view);
        } else if view.device() == adopter.device && view.kind() != tch::Kind::Uint8 {
            inventory.add_view(&view);
        }
    }
    // Those on another device stay ordinary tensors.
    storages.iter().filter(|it| it.bytes().device() != adopter.device).try_for_each(|it| supplier.fill(it))?;
    if inventory.holdings.is_empty() {
        return Err(Error::Model(format!(
            "it has no tensors on {}, the runtime's device",
            device_name(adopter.device)
        )));
    }
    check(&inventory)?;
    let mut findings = Findings::default();
    adopter.adopt::<M>(&inventory, supplier.into_homes()?, &mut findings)?;
    Ok((model, vars, findings))
}
