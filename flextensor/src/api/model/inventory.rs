//! A model's tensors, gathered by the storage that they share.

use crate::api::annotate::{Found, Offloadable, Position, Visitor};
use crate::torch::{Facts, base_of};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::ops::ControlFlow;
use tch::nn::VarStore;
use tch::{Device, Tensor};

/// One storage.
pub struct Holding {
    /// As [`Facts::storage`].
    pub storage: usize,
    pub bytes: usize,
    /// Every distinct tensor on it that is known, named or not.
    pub views: SmallVec<Tensor, 1>,
    /// Each place where it was found, with the tensor there.
    pub places: SmallVec<(Position, Tensor), 2>,
    /// Its only name is one that we made up.
    pub is_unnamed: bool,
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

    pub fn variables(&self) -> impl Iterator<Item = (&str, &Tensor)> + Clone {
        self.places.iter().filter(|(at, _)| at.is_variable).map(|(at, tensor)| (at.name.path.as_str(), tensor))
    }

    pub fn facts(&self) -> Facts {
        Facts::of(&self.views[0]).expect("a holding's tensors have a storage")
    }
}

impl Inventory {
    pub fn of(model: &dyn Offloadable, vars: &VarStore) -> Self {
        let mut inventory = Self::default();
        [model, vars].into_iter().for_each(|part| drop(inventory.gather(part)));
        inventory
    }

    /// An offloaded model among the tensors brings its variables.
    pub fn of_tensors(tensors: &dyn Offloadable) -> Self {
        let mut inventory = Self::default();
        inventory.gather(tensors).iter().for_each(|vars| drop(inventory.gather(vars)));
        inventory
    }

    /// Returns the variables of the offloaded models that it meets.
    fn gather(&mut self, part: &dyn Offloadable) -> Vec<VarStore> {
        let mut stores = Vec::new();
        let mut sink = |found: Found, position: &Position| {
            match found {
                Found::Tensor(tensor) => self.add(tensor, position),
                Found::Opaque => self.opaque.push(position.name.path.clone()),
                Found::Variables(vars) => stores.push(share(vars, vars.device())),
            }
            ControlFlow::Continue(())
        };
        Visitor::new(true, &mut sink).flatten(part);
        stores
    }

    /// Adds a tensor that neither a field nor the `VarStore` has.
    pub fn add_hidden(&mut self, view: &Tensor) {
        if !self.add_view(view) {
            let mut position = Position::default();
            position.name.path = format!("constant {}", self.holdings.len());
            self.add(view, &position);
            self.holdings.last_mut().into_iter().for_each(|holding| holding.is_unnamed = true);
        }
    }

    /// Adds a tensor as if a `VarStore` had it.
    pub fn add_variable(&mut self, name: &str, view: &Tensor) {
        let mut position = Position::default();
        (position.name.path, position.is_variable) = (name.to_owned(), true);
        self.add(view, &position);
    }

    /// The position of the storage that a tensor lies on, if that is known.
    pub fn holding_of(&self, view: &Tensor) -> Option<usize> {
        self.by_storage.get(&Facts::of(view)?.storage).copied()
    }

    /// The first part that hides its tensors, unless there are variables to find them by.
    pub fn unreachable_part(&self) -> Option<&str> {
        let part = self.opaque.first().filter(|_| !self.has_variables())?;
        Some(if part.is_empty() { "the model" } else { part })
    }

    fn add(&mut self, tensor: &Tensor, position: &Position) {
        let Some(facts) = Facts::of(tensor) else {
            return self.unsupported.extend(tensor.defined().then(|| position.name.path.clone()));
        };
        let at = *self.by_storage.entry(facts.storage).or_insert_with(|| {
            let (storage, bytes) = (facts.storage, facts.storage_bytes);
            self.holdings.push(Holding {
                storage,
                bytes,
                views: SmallVec::new(),
                places: SmallVec::new(),
                is_unnamed: false,
            });
            self.holdings.len() - 1
        });
        self.holdings[at].places.push((position.clone(), tensor.shallow_clone()));
        self.add_view(tensor);
    }

    /// Notes a tensor if it lies on a known storage. Says whether it does.
    pub fn add_view(&mut self, view: &Tensor) -> bool {
        let Some((facts, at)) = Facts::of(view).zip(self.holding_of(view)) else {
            return false;
        };
        if self.known_views.insert(facts.identity) {
            self.holdings[at].views.push(view.shallow_clone());
            base_of(view).map(|base| self.add_view(&base));
        }
        true
    }

    pub fn has_variables(&self) -> bool {
        self.holdings.iter().any(|holding| holding.variables().next().is_some())
    }
}

/// Another handle to the same variables.
pub fn share(vars: &VarStore, device: Device) -> VarStore {
    let mut shared = VarStore::new(device);
    shared.variables_ = vars.variables_.clone();
    shared
}
