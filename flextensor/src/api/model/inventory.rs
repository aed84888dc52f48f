//! A model's tensors, gathered by the storage that they share.

use crate::api::annotate::{Found, Offloadable, Position, Visitor};
use crate::torch::{Facts, base_of};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::ControlFlow;
use tch::Tensor;
use tch::nn::VarStore;

/// One storage.
pub struct Holding {
    /// As [`Facts::storage`].
    pub storage: usize,
    pub bytes: usize,
    /// Every distinct tensor on it that is known, named or not.
    pub views: Vec<Tensor>,
    /// Each place where it was found, with the tensor there.
    pub places: Vec<(Position, Tensor)>,
}

#[derive(Default)]
pub struct Inventory {
    pub holdings: Vec<Holding>,
    by_storage: FxHashMap<usize, usize>,
    known_views: FxHashSet<usize>,
    /// Paths of parts that hide their tensors.
    pub opaque: Vec<String>,
    /// Sparse and quantised tensors, which have no plain storage.
    pub unsupported: Vec<String>,
}

impl Holding {
    pub fn name(&self) -> &str {
        Some(self.places[0].0.name.path.as_str()).filter(|path| !path.is_empty()).unwrap_or("tensor")
    }

    pub fn variables(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.places.iter().filter(|(at, _)| at.is_variable).map(|(at, tensor)| (at.name.path.as_str(), tensor))
    }

    pub fn facts(&self) -> Facts {
        Facts::of(&self.views[0]).expect("a holding's tensors have a storage")
    }
}

impl Inventory {
    pub fn of(model: &dyn Offloadable, vars: &VarStore) -> Self {
        Self::gather(&[model, vars])
    }

    pub fn of_tensors(tensors: &dyn Offloadable) -> Self {
        Self::gather(&[tensors])
    }

    fn gather(parts: &[&dyn Offloadable]) -> Self {
        let mut inventory = Self::default();
        let mut sink = |found: Found, position: &Position| {
            match found {
                Found::Tensor(tensor) => inventory.add(tensor, position),
                Found::Opaque => inventory.opaque.push(position.name.path.clone()),
            }
            ControlFlow::Continue(())
        };
        let mut visitor = Visitor::new(true, &mut sink);
        parts.iter().for_each(|part| visitor.flatten(*part));
        inventory
    }

    fn add(&mut self, tensor: &Tensor, position: &Position) {
        let Some(facts) = Facts::of(tensor) else {
            return self.unsupported.extend(tensor.defined().then(|| position.name.path.clone()));
        };
        let at = *self.by_storage.entry(facts.storage).or_insert_with(|| {
            let (storage, bytes) = (facts.storage, facts.storage_bytes);
            self.holdings.push(Holding { storage, bytes, views: Vec::new(), places: Vec::new() });
            self.holdings.len() - 1
        });
        self.holdings[at].places.push((position.clone(), tensor.shallow_clone()));
        self.add_view(tensor.shallow_clone());
    }

    /// Notes a tensor if it lies on a known storage. Says whether it does.
    pub fn add_view(&mut self, view: Tensor) -> bool {
        let Some((facts, &at)) = Facts::of(&view).and_then(|facts| Some((facts, self.by_storage.get(&facts.storage)?)))
        else {
            return false;
        };
        if self.known_views.insert(facts.identity) {
            let base = base_of(&view);
            self.holdings[at].views.push(view);
            base.map(|base| self.add_view(base));
        }
        true
    }

    pub fn has_variables(&self) -> bool {
        self.holdings.iter().any(|holding| holding.variables().next().is_some())
    }
}
