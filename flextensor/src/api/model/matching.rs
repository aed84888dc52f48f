//! Matches a model's variables to the tensors of a checkpoint.

use super::filling::{Filling, covers, is_float};
use super::inventory::Inventory;
use super::mapping::Mapping;
use super::origin::Origin;
use crate::error::{Error, Result, shorten};
use crate::sources::{Entry, Extent, Home, Spill};
use crate::torch::{Facts, Storage};
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::Path;
use tch::Tensor;

/// An error names this many of the variables that are missing, and of those that do not fit.
const MOST_NAMED: usize = 5;

/// How one storage gets its values.
pub enum Source {
    /// One variable is all of it.
    Whole(String, Filling),
    /// Its variables are strided, or only part of it, so they are copied in. Each has its name.
    Parts(Vec<(String, Filling)>),
}

pub struct Matches {
    /// With the position of each holding in the inventory.
    pub sources: Vec<(usize, Source)>,
    /// Keys that no variable takes, sorted.
    pub unused: Vec<String>,
    /// Variables that keep their initial values, sorted.
    pub initial: Vec<String>,
}

/// One error tells of all the variables that do not fit. `homes` has the storages that the constructor has spilled.
pub fn match_variables(
    inventory: &Inventory,
    mapping: &Mapping,
    (spill, homes): (&Spill, &mut FxHashMap<usize, Home>),
    path: &Path,
) -> Result<Matches> {
    let (mut sources, mut problems, mut missing, mut used) = (Vec::new(), Vec::new(), Vec::new(), FxHashSet::default());
    let (mut widened, mut initial, entries) = (Vec::new(), Vec::new(), &mapping.catalog.entries);
    for (at, holding) in inventory.holdings.iter().enumerate() {
        let (mut fillings, mut absent, kind) =
            (Vec::new(), Vec::new(), mapping.kind_of(holding.variables().map(|(name, _)| name)));
        for (name, variable) in holding.variables() {
            match mapping.filling(name, variable, kind) {
                Some(Ok(filling)) => fillings.push((name, filling)),
                Some(Err(problem)) => problems.push(format!("`{name}` {problem}")),
                None => absent.push((name, variable)),
            }
            used.insert(mapping.key_of(name).into_owned());
        }
        // Tied variables need to be stored only once, under any of their names.
        let is_covered = fillings.iter().any(|(_, filling)| covers(&filling.variable));
        for (name, variable) in absent.into_iter().filter(|_| !is_covered) {
            let may_keep = mapping.keeps_initial_values(name) && !holding.facts().is_managed;
            if may_keep && let Some(entry) = initial_values(variable, homes.get_mut(&holding.storage), spill)? {
                let filling = Filling::new(variable, &entry, kind, None);
                fillings.push((name, filling.map_err(|problem| Error::Model(format!("`{name}` {problem}")))?));
                initial.push(name.to_owned());
            } else {
                missing.push(name);
            }
        }
        if holding.facts().is_managed && !fillings.is_empty() {
            return Err(Error::Model(format!(
                "the variable `{}` belongs to a model that is offloaded already",
                holding.name()
            )));
        }
        let scaled = fillings.iter().filter(|(_, filling)| filling.origin.is_scaled());
        used.extend(scaled.filter_map(|(name, _)| mapping.scale_of(&mapping.key_of(name))));
        widened
            .extend(fillings.iter().filter(|(_, filling)| is_dequantised(filling, is_covered)).map(|(name, _)| *name));
        if let Some(whole) = fillings.iter().position(|(_, filling)| filling.is_whole()) {
            let (name, whole) = fillings.swap_remove(whole);
            for (other, filling) in fillings {
                problems.extend((!filling.agrees_with(&whole)?).then(|| conflict(name, other)));
            }
            sources.push((at, Source::Whole(name.to_owned(), whole)));
        } else if !fillings.is_empty() {
            sources.push((at, Source::Parts(fillings.into_iter().map(|(name, it)| (name.to_owned(), it)).collect())));
        }
    }
    // A tensor that is used under an alias is used.
    let aliased: FxHashSet<_> =
        entries.iter().filter(|(key, it)| it.is_alias && used.contains(*key)).map(|(_, it)| it.place()).collect();
    let unused =
        entries.iter().filter(|(key, it)| !(it.is_alias || used.contains(*key) || aliased.contains(&it.place())));
    let mut unused: Vec<_> = unused.map(|(key, _)| key.clone()).collect();
    unused.sort_unstable();
    initial.sort_unstable();
    // A scale has the same kind of key as its weight, which may be an alias.
    let mut untaken: Vec<_> =
        entries.keys().filter(|key| !widened.is_empty() && !used.contains(*key)).cloned().collect();
    untaken.sort_unstable();
    problems.extend(widened.into_iter().filter_map(|name| {
        let (key, own) = (mapping.key_of(name), "make a variable for that, and apply it");
        let scale = scale_of(&key, &untaken)?;
        let advice = if mapping.scale_of(&key).is_some() { "try `Checkpoint::apply_scales`" } else { own };
        Some(format!("`{name}` would be converted without its scale `{scale}`; {advice}"))
    }));
    let count = inventory.holdings.iter().map(|holding| holding.variables().count()).sum::<usize>();
    if count == 0 {
        return Err(Error::Model("its constructor made no variable under the path that it was given".into()));
    }
    if problems.is_empty() && missing.is_empty() {
        return Ok(Matches { sources, unused, initial });
    }
    let mut lines = vec![format!(
        "variables: {count}; missing: {}; unfit: {}; unused keys: {}",
        missing.len(),
        problems.len(),
        unused.len()
    )];
    lines.extend(problems.into_iter().take(MOST_NAMED));
    lines.extend(missing.iter().take(MOST_NAMED).map(|name| format!("`{name}` is missing")));
    lines.extend(missing.first().map(|name| hint(&mapping.key_of(name), &unused)));
    Err(Error::Mismatch { path: path.to_owned(), problems: lines.into_iter().map(shorten).collect() })
}

/// A lasting copy of what the constructor has put into a variable. `None` if it was tied to one that the file should fill.
fn initial_values(variable: &Tensor, home: Option<&mut Home>, spill: &Spill) -> Result<Option<Entry>> {
    let (Some(Home::File(extent)), Some(facts)) = (home, Facts::of(variable)) else {
        let has_values = variable.numel() == 0 || Storage::of(variable).is_some_and(|storage| storage.is_readable());
        return has_values.then(|| Origin::spilled(variable, spill)).transpose();
    };
    *extent = extent.clone().frozen();
    let extent = Extent { offset: extent.offset + (facts.offset * facts.item_bytes) as u64, ..extent.clone() };
    let strides = (!variable.is_contiguous()).then(|| variable.stride().into());
    Ok(Some(Entry { strides, ..Entry::new(extent, Ok(variable.f_kind()?), variable.size()) }))
}

pub fn conflict(first: &str, second: &str) -> String {
    format!("`{first}` and `{second}` share their memory in the model, but have different values")
}

/// Whether eight bits become a wider floating-point type, as quantised weights do once their scale is applied.
/// A storage that no variable covers keeps the constructor's dtype.
fn is_dequantised(Filling { variable, origin }: &Filling, is_covered: bool) -> bool {
    let kind = if is_covered { origin.kind } else { variable.kind() };
    origin.is_unscaled_bytes() && is_float(kind) && kind.elt_size_in_bytes() > 1
}

/// The key, among these sorted ones, under which quantisers store the scale of a weight.
fn scale_of<'a>(name: &str, keys: &'a [String]) -> Option<&'a String> {
    let (module, leaf) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
    let starting_with =
        |start: String| keys.get(keys.partition_point(|key| *key < start)).filter(|key| key.starts_with(&start));
    let siblings = [format!("scale_{leaf}"), "scale".into(), "scales".into(), "SCB".into()];
    let mut siblings = siblings.into_iter().filter_map(|leaf| keys.binary_search(&format!("{module}{leaf}")).ok());
    (starting_with(format!("{name}_scale")).or_else(|| starting_with(format!("{name}.scale"))))
        .or_else(|| siblings.next().map(|at| &keys[at]))
}

/// The change that would probably find a key that is missing.
fn hint(missing: &str, unused: &[String]) -> String {
    let is_prefix = |prefix: &&str| prefix.ends_with('.');
    let surplus = unused.iter().find_map(|key| key.strip_suffix(missing).filter(is_prefix));
    let lacking =
        unused.iter().filter_map(|key| missing.strip_suffix(&**key).filter(is_prefix)).min_by_key(|it| it.len());
    match (surplus, lacking, unused.first()) {
        (Some(prefix), ..) => {
            format!("the checkpoint has `{prefix}{missing}`; try `Checkpoint::strip_prefix({prefix:?})`")
        }
        (_, Some(prefix), _) => {
            format!("the checkpoint has `{}`; try `Checkpoint::add_prefix({prefix:?})`", &missing[prefix.len()..])
        }
        (.., Some(key)) => {
            format!("unused in the checkpoint is `{key}`; see `Checkpoint::rename`, `key_of` and `allow_missing`")
        }
        _ => "see `Checkpoint::key_of` for a variable that shares a key, and `allow_missing` for a new one".into(),
    }
}
