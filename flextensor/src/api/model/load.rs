//! Builds a model without allocating its weights, and ties its variables to a checkpoint.

use super::adopt::{Adopter, Findings};
use super::checkpoint::Checkpoint;
use super::inventory::{Holding, Inventory};
use crate::api::annotate::Offloadable;
use crate::error::{Error, Result};
use crate::report::Unmanaged;
use crate::sources::{Catalog, Conversion, DataFile, Entry, Extent, Home, Memory};
use crate::torch::{Facts, Storage, deferred};
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::Path;
use std::sync::Arc;
use tch::nn::{self, VarStore};
use tch::{Kind, Tensor};

/// Longer lists of mismatches are cut short.
const MOST_PROBLEMS: usize = 1000;

/// A variable, and the bytes of its values in the dtype that it is to have.
struct Filling {
    variable: Tensor,
    kind: Kind,
    home: Home,
}

/// How one storage gets its values.
enum Source {
    /// The file holds the storage's bytes as they are.
    Whole(Filling),
    /// Its variables are strided, or only part of it, so they are copied in.
    Parts(Vec<Filling>),
}

pub fn load<M: Offloadable>(
    adopter: &Adopter,
    checkpoint: &Checkpoint,
    open: &dyn Fn(&Path) -> Result<DataFile>,
    construct: impl FnOnce(&nn::Path) -> M,
    check: impl FnOnce(&Inventory) -> Result<()>,
) -> Result<(M, VarStore, Findings)> {
    let catalog = checkpoint.open(open)?;
    let vars = VarStore::new(adopter.device);
    let (model, mut tape) = deferred::record(|| construct(&vars.root()))?;
    let mut inventory = Inventory::of(&model, &vars);
    let mut findings = Findings::default();
    let mut hidden = FxHashMap::default();
    for view in tape.take_live_views() {
        let facts = Facts::of(&view);
        if !inventory.add_view(view) {
            hidden.extend(facts.map(|facts| (facts.storage, facts.storage_bytes as u64)));
        }
    }
    findings.unmanaged.extend((!hidden.is_empty()).then(|| Unmanaged {
        name: format!("{} constants", hidden.len()),
        bytes: hidden.values().sum(),
        reason: "they are in neither a field nor the VarStore",
    }));

    let (mut homes, mut copies) = (FxHashMap::default(), Vec::new());
    let matched = check(&inventory).and_then(|()| sources(&inventory, &catalog, checkpoint, &mut findings));
    let prepared = matched.and_then(|sources| {
        sources
            .into_iter()
            .try_for_each(|(at, source)| prepare(&mut inventory.holdings[at], source, &mut homes, &mut copies))
    });
    // Constants are computed even after an error, since the constructor may have left some outside the model.
    let variables: FxHashSet<_> = inventory
        .holdings
        .iter()
        .filter(|holding| holding.variables().next().is_some())
        .map(|holding| holding.storage)
        .collect();
    let finished = tape
        .finish(|storage| if prepared.is_ok() { homes.contains_key(&storage) } else { variables.contains(&storage) });
    prepared.and(finished)?;

    adopter.adopt(&inventory, homes, &mut findings)?;
    copies.into_iter().try_for_each(copy_in)?;
    Ok((model, vars, findings))
}

/// Matches each holding's variables to the checkpoint. One error lists all that do not fit.
fn sources(
    inventory: &Inventory,
    catalog: &Catalog,
    checkpoint: &Checkpoint,
    findings: &mut Findings,
) -> Result<Vec<(usize, Source)>> {
    let (mut sources, mut problems, mut missing, mut used) = (Vec::new(), Vec::new(), Vec::new(), FxHashSet::default());
    for (at, holding) in inventory.holdings.iter().enumerate() {
        let (mut fillings, mut absent) = (Vec::new(), Vec::new());
        for (name, variable) in holding.variables() {
            let Some(entry) = catalog.entries.get(name) else {
                absent.push(name);
                continue;
            };
            used.insert(name);
            match filling(variable, entry, checkpoint.kind) {
                Ok(filling) => fillings.push(filling),
                Err(problem) => problems.push(format!("`{name}` {problem}")),
            }
        }
        // Tied variables are stored once, under any of their names.
        if !fillings.iter().any(|filling| covers(&filling.variable)) {
            missing.extend(absent);
        }
        if holding.facts().is_managed && !fillings.is_empty() {
            return Err(Error::Model(format!(
                "the variable `{}` belongs to a model that is offloaded already",
                holding.name()
            )));
        }
        match fillings.iter().position(|filling| covers(&filling.variable) && filling.variable.is_contiguous()) {
            Some(whole) => sources.push((at, Source::Whole(fillings.swap_remove(whole)))),
            None if fillings.is_empty() => {}
            None => sources.push((at, Source::Parts(fillings))),
        }
    }
    findings.unused = catalog.entries.keys().filter(|key| !used.contains(key.as_str())).cloned().collect();
    findings.unused.sort_unstable();
    problems.extend(missing.iter().map(|name| format!("`{name}` is missing")));
    if used.is_empty() && missing.is_empty() {
        return Err(Error::Model("its constructor made no variable under the path that it was given".into()));
    }
    if problems.is_empty() {
        return Ok(sources);
    }
    if problems.len() > MOST_PROBLEMS {
        let others = problems.drain(MOST_PROBLEMS..).len();
        problems.push(format!("and {others} more"));
    }
    problems.extend(missing.first().and_then(|name| hint(name, &findings.unused)));
    Err(Error::Mismatch { path: checkpoint.path.clone(), problems })
}

/// Points at an unused key that may be meant for a missing variable.
fn hint(missing: &str, unused: &[String]) -> Option<String> {
    let prefix = unused.iter().find_map(|key| key.strip_suffix(missing).filter(|prefix| prefix.ends_with('.')));
    Some(match prefix {
        Some(prefix) => format!("the checkpoint has `{prefix}{missing}`; try `Checkpoint::strip_prefix({prefix:?})`"),
        None => format!(
            "unused in the checkpoint: {}, such as `{}`; see `Checkpoint::rename`",
            unused.len(),
            unused.first()?
        ),
    })
}

/// Whether a tensor's elements are all of its storage.
fn covers(tensor: &Tensor) -> bool {
    let has_repeats = tensor.size().iter().zip(tensor.stride()).any(|(size, stride)| *size > 1 && stride == 0);
    Facts::of(tensor).is_some_and(|facts| tensor.numel() * facts.item_bytes == facts.storage_bytes && !has_repeats)
}

fn filling(variable: &Tensor, entry: &Entry, wanted: Option<Kind>) -> Result<Filling, String> {
    let stored = entry.kind.map_err(|dtype| format!("has the dtype {dtype}, which tch does not support"))?;
    if variable.size() != entry.shape {
        return Err(format!("has the shape {:?}, but the model needs {:?}", entry.shape, variable.size()));
    }
    let declared = variable.f_kind().map_err(|_| "has a dtype in the model that tch cannot name")?;
    let is_float = |kind| {
        use Kind::*;
        matches!(kind, Half | BFloat16 | Float | Double | Float8e5m2 | Float8e4m3fn | Float8e5m2fnuz | Float8e4m3fnuz)
    };
    let kind = match wanted {
        Some(wanted) if is_float(stored) && is_float(declared) => wanted,
        _ if declared == Kind::Float => stored,
        _ => declared,
    };
    if variable.requires_grad() && !is_float(kind) && kind != Kind::ComplexFloat {
        return Err(format!("is {kind:?}, which cannot have gradients; make it with `zeros_no_train`"));
    }
    let conversion = (kind != stored).then_some(Conversion { from: stored, to: kind });
    Ok(Filling {
        variable: variable.shallow_clone(),
        kind,
        home: Home::File(Extent { conversion, ..entry.extent.clone() }),
    })
}

/// Gives a storage its dtype and, unless it keeps some of the constructor's values, its home.
fn prepare(
    holding: &mut Holding,
    source: Source,
    homes: &mut FxHashMap<usize, Home>,
    copies: &mut Vec<Filling>,
) -> Result<()> {
    let fillings = match &source {
        Source::Whole(filling) => std::slice::from_ref(filling),
        Source::Parts(fillings) => fillings,
    };
    let Some(covering) = fillings.iter().find(|filling| covers(&filling.variable)) else {
        // Only part of the storage is in the file, so it keeps the constructor's dtype too.
        copies.extend(if let Source::Parts(fillings) = source { fillings } else { Vec::new() });
        return Ok(());
    };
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
        holding.storage = storage.identity();
    }
    let home = match source {
        Source::Whole(filling) => filling.home,
        Source::Parts(fillings) => {
            copies.extend(fillings);
            Home::Memory(Arc::new(Memory::sparse(holding.bytes)?))
        }
    };
    homes.insert(holding.storage, home);
    Ok(())
}

fn copy_in(Filling { mut variable, kind, home }: Filling) -> Result<()> {
    let values = home.to_tensor(&variable.size(), kind)?;
    Ok(tch::no_grad(|| variable.f_copy_(&values))?)
}
