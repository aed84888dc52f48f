//! Builds a model without allocating its weights, and ties its variables to a checkpoint.

use super::adopt::{Adopter, Findings};
use super::checkpoint::Checkpoint;
use super::filling::{Filling, covers};
use super::inventory::{Holding, Inventory};
use super::matching::{Matches, Source, conflict, match_variables};
use super::supplier::Supplier;
use crate::api::annotate::Offloadable;
use crate::error::{Error, Result};
use crate::report::Unmanaged;
use crate::sources::{Home, Memory, Open, Spill};
use crate::torch::deferred::{self, Stored, Tape, Values};
use crate::torch::{Facts, Storage};
use rustc_hash::FxHashMap;
use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;
use tch::nn::{self, VarStore};

/// What a constructor computes from variables may always take this much memory before it is spilled.
const LEAST_ROOM: u64 = 256 << 10;

pub fn load<M: Offloadable>(
    adopter: &Adopter,
    checkpoint: &Checkpoint,
    (open, spill): (Open, Arc<Spill>),
    construct: impl FnOnce(&nn::Path) -> M,
    check: impl FnOnce(&Inventory) -> Result<()>,
) -> Result<(M, VarStore, Findings)> {
    let (catalog, vars) = (Rc::new(checkpoint.open(open)?), VarStore::new(adopter.device));
    // The other half is for the operator that is being computed.
    let room = (adopter.engine.controller()?.room_for(catalog.bytes)? / 2).max(LEAST_ROOM) as usize;
    let supplier = Supplier::new(&vars, catalog.clone(), checkpoint.kind, spill, room);
    let (model, tape) = deferred::record(Box::new(supplier), || construct(&vars.root()))?;
    let (mut inventory, mut findings) = (Inventory::of(&model, &vars), Findings::default());
    // Constants are computed even after an error, since the constructor may have left some outside the model.
    let computed = compute_constants(tape, &mut inventory, &mut findings);
    check(&inventory)?;
    let Matches { sources, unused } = match_variables(&inventory, &catalog, checkpoint)?;
    let (mut homes, mut copies) = (computed?, Vec::new());
    findings.unused = unused;
    drop(catalog);

    for (at, source) in sources {
        prepare(&mut inventory.holdings[at], &source, &mut homes)?;
        if let Source::Parts(parts) = source {
            copies.push(parts);
        }
    }
    adopter.adopt::<M>(&inventory, homes, &mut findings)?;
    copies.iter().try_for_each(|parts| copy_in(parts, checkpoint))?;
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
    let mut supplier = (values as Box<dyn Any>).downcast::<Supplier>().expect("the tape gives back what it was given");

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
    findings.unmanaged.extend((!unmanaged.is_empty()).then(|| Unmanaged {
        name: format!("{} constants", unmanaged.len()),
        bytes: unmanaged.values().sum(),
        reason: "they are in neither a field nor the VarStore",
    }));
    supplier.into_homes()
}

/// Gives a storage its dtype and, unless it keeps some of the constructor's values, its home.
fn prepare(holding: &mut Holding, source: &Source, homes: &mut FxHashMap<usize, Home>) -> Result<()> {
    let covering = match source {
        Source::Whole(filling) => Some(filling),
        Source::Parts(parts) => parts.iter().map(|(_, filling)| filling).find(|filling| covers(&filling.variable)),
    };
    // If only part of the storage is in the file, it keeps the constructor's dtype too.
    let Some(covering) = covering else { return Ok(()) };
    let declared = covering.variable.kind();
    if covering.kind != declared {
        if holding.views.iter().any(|view| view.f_kind().ok() != Some(declared)) {
            let (name, kind) = (holding.name(), covering.kind);
            return Err(Error::Model(format!(
                "`{name}` is viewed in two dtypes, so its constructor must make it {kind:?}"
            )));
        }
        holding.bytes = covering.variable.numel() * covering.kind.elt_size_in_bytes();
        let storage = Storage::placeholder(holding.bytes, covering.variable.device());
        holding.views.iter().try_for_each(|view| storage.rebind(view, Some(covering.kind)))?;
        homes.remove(&std::mem::replace(&mut holding.storage, storage.identity()));
    }
    let home = match source {
        Source::Whole(filling) => filling.home(),
        Source::Parts(_) => Home::Memory(Arc::new(Memory::sparse(holding.bytes)?)),
    };
    homes.insert(holding.storage, home);
    Ok(())
}

/// Copies the variables of one storage in. Where they overlap, they must agree.
fn copy_in(parts: &[(String, Filling)], checkpoint: &Checkpoint) -> Result<()> {
    parts.iter().try_for_each(|(_, filling)| filling.copy_in())?;
    for (at, (name, filling)) in parts.iter().enumerate().rev().skip(1) {
        if filling.is_in_place()? {
            continue;
        }
        filling.copy_in()?;
        let other = parts[at + 1..].iter().find(|(_, other)| other.is_in_place().is_ok_and(|is_there| !is_there));
        let problems = vec![conflict(name, other.map_or("another", |(name, _)| name))];
        return Err(Error::Mismatch { path: checkpoint.path.clone(), problems });
    }
    Ok(())
}
