//! Gives a constructor the checkpoint's values for its variables, and room on disk for what it computes from them.

use super::filling::{Filling, covers};
use crate::error::{Error, Result};
use crate::sources::{Catalog, HeapTrimmer, Home, Span, Spill};
use crate::torch::deferred::{Stored, Values};
use crate::torch::{Facts, Storage};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use tch::nn::{VarStore, Variables};
use tch::{Device, Kind, Tensor};

pub struct Supplier {
    variables: Arc<Mutex<Variables>>,
    catalog: Rc<Catalog>,
    kind: Option<Kind>,
    /// The variables on each storage, and how many the `VarStore` had when they were looked up.
    index: FxHashMap<usize, SmallVec<(String, Tensor), 1>>,
    indexed: Option<usize>,
    /// Tensors that have moved to another storage, as in `VarStore::half`, each with a view of the one that it left.
    moved: Vec<(Tensor, Tensor)>,
    spill: Arc<Spill>,
    room: usize,
    trimmer: HeapTrimmer,
    spilled: FxHashMap<usize, (Storage, Home)>,
    /// A variable that was read although the checkpoint had nothing for it.
    unfilled: Option<String>,
}

impl Supplier {
    pub fn new(vars: &VarStore, catalog: Rc<Catalog>, kind: Option<Kind>, spill: Arc<Spill>, room: usize) -> Self {
        let (variables, (index, indexed, moved, spilled, unfilled)) = (vars.variables_.clone(), Default::default());
        Self {
            variables,
            catalog,
            kind,
            index,
            indexed,
            moved,
            spill,
            room,
            trimmer: HeapTrimmer::default(),
            spilled,
            unfilled,
        }
    }

    /// The homes of what has been spilled, by storage.
    pub fn into_homes(self) -> Result<FxHashMap<usize, Home>> {
        if let Some(name) = self.unfilled {
            return Err(Error::Model(format!(
                "its constructor reads `{name}` before it ties that to the name which the checkpoint has"
            )));
        }
        Ok(self.spilled.into_iter().map(|(identity, (_, home))| (identity, home)).collect())
    }

    fn update_index(&mut self) {
        // The constructor itself may hold the lock, while it makes a variable or converts them all.
        let Ok(variables) = self.variables.try_lock() else { return };
        let count = variables.named_variables.len();
        if self.indexed.replace(count) == Some(count) {
            return;
        }
        let mut left = FxHashMap::<_, Vec<_>>::default();
        for (tensor, view) in &self.moved {
            left.entry(Facts::of(tensor).map(|facts| facts.identity)).or_default().push(view);
        }
        self.index.clear();
        for (name, variable) in &variables.named_variables {
            let earlier = left.get(&Facts::of(variable).map(|facts| facts.identity)).into_iter().flatten().copied();
            for view in earlier.chain([variable]) {
                let Some(facts) = Facts::of(view).filter(|facts| !facts.is_managed) else { continue };
                self.index.entry(facts.storage).or_default().push((name.clone(), view.shallow_clone()));
            }
        }
    }
}

impl Values for Supplier {
    fn stored(&mut self, storage: usize) -> Option<Stored> {
        self.update_index();
        match self.index.get(&storage) {
            Some(variables) if variables.iter().any(|(_, variable)| covers(variable)) => Some(Stored::Variable),
            _ if self.spilled.contains_key(&storage) => Some(Stored::Spilled),
            variables => variables.map(|_| Stored::Parts),
        }
    }

    fn each_variable(&self, offer: &mut dyn FnMut(usize, &dyn Fn() -> bool)) {
        let Ok(variables) = self.variables.try_lock() else { return };
        for variable in variables.named_variables.values() {
            Facts::of(variable).into_iter().for_each(|facts| offer(facts.storage, &|| covers(variable)));
        }
    }

    fn fill(&mut self, storage: &Storage) -> Result<()> {
        let variables = self.index.get(&storage.identity()).map_or(&[][..], |variables| variables);
        let filling = |(name, variable): &(String, Tensor)| {
            Filling::new(variable, self.catalog.entries.get(name)?, self.kind).ok()
        };
        let mut fillings: Vec<_> = variables.iter().filter_map(filling).collect();
        // If a variable is missing or does not fit, `load` says so once the constructor has returned.
        if fillings.len() < variables.len() && !fillings.iter().any(|filling| covers(&filling.variable)) {
            self.unfilled.get_or_insert_with(|| variables[0].0.clone());
        }
        if !storage.is_readable() {
            let bytes = storage.bytes();
            let whole = fillings.iter().position(Filling::is_whole).map(|at| fillings.swap_remove(at));
            let memory = match (whole, self.spilled.get(&storage.identity())) {
                (Some(whole), _) => whole.values()?.f_to_kind(whole.variable.f_kind()?)?,
                (None, Some((_, home))) => home.to_tensor(&bytes.size(), Kind::Uint8)?,
                (None, None) => Tensor::f_zeros(bytes.size(), (Kind::Uint8, Device::Cpu))?,
            };
            // SAFETY: the memory is new, and is dropped next.
            unsafe { storage.take(&memory.f_to_device(bytes.device())?) };
        }
        fillings.iter().try_for_each(Filling::copy_in)
    }

    fn note_replacement(&mut self, tensor: Tensor, is_pending: bool) {
        self.indexed = None;
        Facts::of(&tensor).and_then(|facts| self.index.remove(&facts.storage));
        self.moved.extend(is_pending.then(|| tensor.detach()).map(|view| (tensor, view)));
    }

    fn room(&self) -> usize {
        self.room
    }

    fn set_spilled(&mut self, storage: &Storage, is_spilled: bool) -> Result<()> {
        self.spilled.remove(&storage.identity());
        if is_spilled {
            let bytes = storage.bytes().f_to_device(Device::Cpu)?;
            // SAFETY: the tensor is contiguous, and outlives the write.
            let extent =
                unsafe { self.spill.write_from(Span { address: bytes.data_ptr() as usize, len: bytes.numel() })? };
            self.trimmer.note_freed(bytes.numel());
            self.spilled.insert(storage.identity(), (storage.clone(), Home::File(extent)));
        }
        Ok(())
    }
}
