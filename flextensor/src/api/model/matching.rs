//! Matches a model's variables to the tensors of a checkpoint.

use super::checkpoint::Checkpoint;
use super::filling::{Filling, covers, is_float};
use super::inventory::Inventory;
use crate::error::{Error, Result, shorten};
use crate::sources::{Catalog, Conversion};
use rustc_hash::FxHashSet;

/// Longer lists of mismatches are cut short.
const MOST_PROBLEMS: usize = 1000;

/// How one storage gets its values.
pub enum Source {
    /// The file holds the storage's bytes as they are.
    Whole(Filling),
    /// Its variables are strided, or only part of it, so they are copied in. Each has its name.
    Parts(Vec<(String, Filling)>),
}

pub struct Matches {
    /// With the position of each holding in the inventory.
    pub sources: Vec<(usize, Source)>,
    /// Keys that no variable takes, sorted.
    pub unused: Vec<String>,
}

/// One error lists all the variables that do not fit.
pub fn match_variables(inventory: &Inventory, catalog: &Catalog, checkpoint: &Checkpoint) -> Result<Matches> {
    let (mut sources, mut problems, mut missing, mut used) = (Vec::new(), Vec::new(), Vec::new(), FxHashSet::default());
    let mut widened = Vec::new();
    for (at, holding) in inventory.holdings.iter().enumerate() {
        let (mut fillings, mut absent) = (Vec::new(), Vec::new());
        for (name, variable) in holding.variables() {
            let Some(entry) = catalog.entries.get(name) else {
                absent.push(name);
                continue;
            };
            used.insert(name);
            match Filling::new(variable, entry, checkpoint.kind) {
                Ok(filling) => fillings.push((name, filling)),
                Err(problem) => problems.push(format!("`{name}` {problem}")),
            }
        }
        // Tied variables need to be stored only once, under any of their names.
        if !fillings.iter().any(|(_, filling)| covers(&filling.variable)) {
            missing.extend(absent);
        }
        if holding.facts().is_managed && !fillings.is_empty() {
            return Err(Error::Model(format!(
                "the variable `{}` belongs to a model that is offloaded already",
                holding.name()
            )));
        }
        widened.extend(fillings.iter().filter(|(_, filling)| is_dequantised(filling)).map(|(name, _)| *name));
        if let Some(whole) = fillings.iter().position(|(_, filling)| filling.is_whole()) {
            let (name, whole) = fillings.swap_remove(whole);
            for (other, filling) in fillings {
                problems.extend((!filling.agrees_with(&whole)?).then(|| conflict(name, other)));
            }
            sources.push((at, Source::Whole(whole)));
        } else if !fillings.is_empty() {
            sources.push((at, Source::Parts(fillings.into_iter().map(|(name, it)| (name.to_owned(), it)).collect())));
        }
    }
    let mut unused: Vec<_> = catalog.entries.keys().filter(|key| !used.contains(key.as_str())).cloned().collect();
    unused.sort_unstable();
    problems.extend(widened.into_iter().filter_map(|name| {
        let scale = scale_of(name, &unused)?;
        Some(format!("`{name}` would be converted without its scale `{scale}`; make a variable for that, and apply it"))
    }));
    problems.extend(missing.iter().map(|name| format!("`{name}` is missing")));
    if used.is_empty() && missing.is_empty() {
        return Err(Error::Model("its constructor made no variable under the path that it was given".into()));
    }
    if problems.is_empty() {
        return Ok(Matches { sources, unused });
    }
    if problems.len() > MOST_PROBLEMS {
        let others = problems.drain(MOST_PROBLEMS..).len();
        problems.push(format!("and {others} more"));
    }
    problems.extend(missing.first().and_then(|name| hint(name, &unused)));
    Err(Error::Mismatch { path: checkpoint.path.clone(), problems: problems.into_iter().map(shorten).collect() })
}

pub fn conflict(first: &str, second: &str) -> String {
    format!("`{first}` and `{second}` share their memory in the model, but have different values")
}

/// Whether eight bits become a wider floating-point type, as quantised weights do once their scale is applied.
fn is_dequantised(filling: &Filling) -> bool {
    let widens = |Conversion { from, to }| from.elt_size_in_bytes() == 1 && to.elt_size_in_bytes() > 1 && is_float(to);
    filling.extent.conversion.is_some_and(widens)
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
