//! Builds a model without allocating its weights, and ties its variables to a checkpoint.

use super::adopt::{Adopter, Findings};
use super::checkpoint::Checkpoint;
use super::filling::{Filling, covers};
use super::inventory::{Holding, Inventory};
use super::mapping::Mapping;
use super::matching::{Matches, Source, conflict, match_variables};
use super::revert::Origins;
use super::supplier::{Arrivals, Supplier};
use crate::api::annotate::Offloadable;
use crate::error::{Error, Result};
use crate::report::Unmanaged;
use crate::sources::{Home, Memory, Open, Spill};
use crate::torch::deferred::{self, Stored, Tape, Values};
use crate::torch::{Facts, Storage};
use rustc_hash::FxHashMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use tch::nn::{self, VarStore};

pub fn load<M: Offloadable>(
    adopter: &Adopter,
    checkpoint: Checkpoint,
    (open, spill): (Open, Arc<Spill>),
    construct: impl FnOnce(&nn::Path) -> Result<M>,
    check: impl FnOnce(&Inventory) -> Result<()>,
) -> Result<(M, VarStore, Findings)> {
    let (catalog, vars) = (checkpoint.open(open)?, VarStore::new(adopter.device));
    let (room, mapping) = (adopter.room_to_construct(catalog.bytes)?, Rc::new(Mapping::new(catalog, checkpoint.rules)));
    let supplier = Supplier::new(&vars, mapping.clone(), Arrivals::Stay, spill.clone(), room);
    let (model, tape) = deferred::record(Box::new(supplier), || construct(&vars.root()))?;
    let inventory = model.as_ref().map_or_else(|_| Inventory::of_tensors(&vars), |model| Inventory::of(model, &vars));
    let (mut inventory, mut findings) = (inventory, Findings::default());
    // Constants are computed even after an error, since the constructor may have left some outside the model.
    let mut computed = compute_constants(tape, &mut inventory, &mut findings);
    let model = model?;
    check(&inventory)?;
    mapping.check_patterns(inventory.holdings.iter().flat_map(Holding::variables).map(|(name, _)| name))?;
    // A mismatch may be the cause of that error, so it is told first.
    let none = &mut FxHashMap::default();
    let Matches { sources, unused, initial } =
        match_variables(&inventory, &mapping, (&spill, computed.as_mut().unwrap_or(none)), &checkpoint.path)?;
    let (mut homes, mut whole, mut copies) = (computed?, Vec::new(), Vec::new());
    (findings.unused, findings.missing) = (unused, initial);
    drop(mapping);

    for (at, source) in sources {
        prepare(&mut inventory.holdings[at], &source, &spill, &mut homes)?;
        match source {
            Source::Whole(name, filling) => whole.push((name, filling.origin)),
            Source::Parts(parts) => copies.push(parts),
        }
    }
    // This frees many small blocks, which the weights' records then fill.
    let parts = copies.iter().flatten().map(|(name, filling)| (name.clone(), filling.origin.clone()));
    let origins = Origins::new(whole.into_iter().chain(parts));
    adopter.adopt::<M>(&inventory, homes, &mut findings)?;
    copies.iter().try_for_each(|parts| copy_in(parts, &checkpoint.path))?;
    findings.origins = origins.on_weights_of(&vars);
    Ok((model, vars, findings))
}

/// Computes what the model keeps besides its variables, and adds to the inventory what no field shows. Returns the homes
/// of the constants that had to be spilled.
fn compute_constants(
    mut tape: Tape,
    inventory: &mut Inventory,
    findings: &mut Findings,
) -> Result<FxHashMap<usize, Home>> {
    let hidden: Vec<_> = tape.take_live_views().into_iter().filter(|view| !inventory.add_view(view)).collect();
    let (values, mut derived) = tape.finish()?;
    let mut supplier = Supplier::from_tape(values);

    // A view may have stayed on the storage that its variable has left, as for another dtype.
    let constants = inventory.holdings.iter().filter(|holding| holding.variables().next().is_none());
    for storage in constants.map(|holding| &holding.views[0]).chain(&hidden).filter_map(Storage::of) {
        if !storage.is_readable() && supplier.stored(storage.identity()) == Some(Stored::Variable) {
            supplier.fill(&storage)?;
            derived.insert(storage.identity());
        }
    }
    let mut unmanaged = FxHashMap::default();
    for (view, facts) in hidden.iter().rev().filter_map(|view| Some((view, Facts::of(view)?))) {
        if derived.contains(&facts.storage) {
            inventory.add_hidden(view);
        } else {
            unmanaged.insert(facts.storage, facts.storage_bytes as u64);
        }
    }
    // Autograd keeps results under handles of its own, so that only their storages are known to be in use.
    for bytes in supplier.live_storages().iter().map(Storage::bytes) {
        inventory.holding_of(&bytes).is_none().then(|| inventory.add_hidden(&bytes));
    }
    findings.unmanaged.extend((!unmanaged.is_empty()).then(|| Unmanaged {
        name: format!("{} constants", unmanaged.len()),
        bytes: unmanaged.values().sum(),
        reason: "they are in neither a field nor the VarStore",
    }));
    supplier.into_homes()
}

/// Gives a storage its dtype and, unless it keeps some of the constructor's values, its home.
fn prepare(holding: &mut Holding, source: &Source, spill: &Spill, homes: &mut FxHashMap<usize, Home>) -> Result<()> {
    let covering = match source {
        Source::Whole(_, filling) => Some(filling),
        Source::Parts(parts) => parts.iter().map(|(_, filling)| filling).find(|filling| covers(&filling.variable)),
    };
    // If only part of the storage is in the file, it keeps the constructor's dtype too.
    let Some(covering) = covering else { return Ok(()) };
    let declared = covering.variable.kind();
    if covering.origin.kind != declared {
        if holding.views.iter().any(|view| view.f_kind().ok() != Some(declared)) {
            let (name, kind) = (holding.name(), covering.origin.kind);
            return Err(Error::Model(format!(
                "`{name}` is viewed in two dtypes, so its constructor must make it {kind:?}"
            )));
        }
        holding.bytes = covering.variable.numel() * covering.origin.kind.elt_size_in_bytes();
        let storage = Storage::placeholder(holding.bytes, covering.variable.device());
        holding.views.iter().try_for_each(|view| storage.rebind(view, Some(covering.origin.kind)))?;
        homes.remove(&std::mem::replace(&mut holding.storage, storage.identity()));
    }
    let home = match source {
        Source::Whole(_, filling) => filling.origin.home(spill)?,
        Source::Parts(_) => Home::Memory(Arc::new(Memory::sparse(holding.bytes)?)),
    };
    homes.insert(holding.storage, home);
    Ok(())
}

/// Copies the variables of one storage in. Where they overlap, they must agree.
fn copy_in(parts: &[(String, Filling)], path: &Path) -> Result<()> {
    parts.iter().try_for_each(|(_, filling)| filling.copy_in())?;
    for (at, (name, filling)) in parts.iter().enumerate().rev().skip(1) {
        if filling.is_in_place()? {
            continue;
        }
        filling.copy_in()?;
        let other = parts[at + 1..].iter().find(|(_, other)| other.is_in_place().is_ok_and(|is_there| !is_there));
        let problems = vec![conflict(name, other.map_or("another", |(name, _)| name))];
        return Err(Error::Mismatch { path: path.to_owned(), problems });
    }
    Ok(())
}
