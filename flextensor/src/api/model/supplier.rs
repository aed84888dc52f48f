//! Gives a constructor the checkpoint's values for its variables, and room on disk for what it computes from them.

use super::filling::{Filling, covers};
use super::mapping::Mapping;
use crate::error::{Error, Result};
use crate::sources::{Extent, HeapTrimmer, Home, Span, Spill};
use crate::torch::deferred::{Stored, Values};
use crate::torch::{Facts, Start, Storage};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use tch::nn::{VarStore, Variables};
use tch::{Device, Kind, Tensor};

/// What becomes of the storages that libtorch reads from an archive.
pub enum Arrivals {
    Stay,
    Spill,
    /// Each holds only a position among these records, which have its bytes.
    StandFor(Vec<(Extent, u64)>),
}

pub struct Supplier {
    variables: Arc<Mutex<Variables>>,
    mapping: Rc<Mapping>,
    arrivals: Arrivals,
    /// The variables on each storage, and how many the `VarStore` had when they were looked up.
    index: FxHashMap<usize, SmallVec<(String, Tensor), 1>>,
    indexed: Option<usize>,
    /// Those among them that keep their initial values, by storage. They are not in the index.
    initial: FxHashMap<usize, Vec<String>>,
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
    pub fn new(vars: &VarStore, mapping: Rc<Mapping>, arrivals: Arrivals, spill: Arc<Spill>, room: usize) -> Self {
        let (variables, (index, indexed, initial, moved, spilled, unfilled)) =
            (vars.variables_.clone(), Default::default());
        Self {
            variables,
            mapping,
            arrivals,
            index,
            indexed,
            initial,
            moved,
            spill,
            room,
            trimmer: HeapTrimmer::default(),
            spilled,
            unfilled,
        }
    }

    pub fn from_tape(values: Box<dyn Values>) -> Box<Self> {
        (values as Box<dyn std::any::Any>).downcast().expect("the tape gives back what it was given")
    }

    /// The homes of what has been spilled, by storage.
    pub fn into_homes(self) -> Result<FxHashMap<usize, Home>> {
        if let Some(name) = self.unfilled {
            return Err(Error::Model(format!(
                "its constructor reads `{name}` before it ties that to the name which the checkpoint has"
            )));
        }
        // Two weights must not share a part of the spill file, since a write to either goes there.
        let mut taken = FxHashSet::default();
        let live = self.spilled.into_iter().filter(|(_, (storage, _))| storage.owners() > 1);
        let own = |(identity, (storage, home)): (usize, (Storage, Home))| match &home {
            Home::File(extent) if extent.reservation.is_some() && !taken.insert(extent.offset) => {
                Ok((identity, self.spill.copy(&home, storage.bytes().numel())?))
            }
            _ => Ok((identity, home)),
        };
        live.map(own).collect()
    }

    /// The storages that have been spilled and are still in use, in the order of their files. That is the best guess at the
    /// order of their use.
    pub fn live_storages(&mut self) -> Vec<Storage> {
        self.spilled.retain(|_, (storage, _)| storage.owners() > 1);
        let mut live: Vec<_> = self.spilled.values().collect();
        live.sort_by_key(|(_, home)| if let Home::File(extent) = home { extent.offset } else { 0 });
        live.into_iter().map(|(storage, _)| storage.clone()).collect()
    }

    fn spill(&mut self, bytes: &Tensor) -> Result<Home> {
        let bytes = bytes.f_to_device(Device::Cpu)?;
        // SAFETY: the tensor is contiguous, and outlives the write.
        let extent = unsafe { self.spill.write_from(Span { address: bytes.data_ptr() as usize, len: bytes.numel() })? };
        self.trimmer.note_freed(bytes.numel());
        Ok(Home::File(extent))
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
        self.initial.clear();
        for (name, variable) in &variables.named_variables {
            if self.mapping.keeps_initial_values(name) {
                Facts::of(variable)
                    .into_iter()
                    .for_each(|it| self.initial.entry(it.storage).or_default().push(name.clone()));
                continue;
            }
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
        for (_, variable) in
            variables.named_variables.iter().filter(|(name, _)| !self.mapping.keeps_initial_values(name))
        {
            Facts::of(variable).into_iter().for_each(|facts| offer(facts.storage, &|| covers(variable)));
        }
    }

    fn fill(&mut self, storage: &Storage) -> Result<()> {
        let variables = self.index.get(&storage.identity()).map_or(&[][..], |variables| variables);
        let names =
            variables.iter().map(|(name, _)| name).chain(self.initial.get(&storage.identity()).into_iter().flatten());
        let kind = self.mapping.kind_of(names.map(String::as_str));
        let filling = |(name, variable): &(String, Tensor)| self.mapping.filling(name, variable, kind)?.ok();
        let mut fillings: Vec<_> = variables.iter().filter_map(filling).collect();
        // If a variable is missing or does not fit, `load` says so once the constructor has returned.
        if fillings.len() < variables.len() && !fillings.iter().any(|filling| covers(&filling.variable)) {
            self.unfilled.get_or_insert_with(|| variables[0].0.clone());
        }
        if !storage.is_readable() {
            let bytes = storage.bytes();
            let whole = fillings.iter().position(Filling::is_whole).map(|at| fillings.swap_remove(at));
            let memory = match (whole, self.spilled.get(&storage.identity())) {
                (Some(whole), _) => whole.origin.values()?.f_to_kind(whole.variable.f_kind()?)?,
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
        let may_be_variable = is_pending && matches!(self.arrivals, Arrivals::Stay);
        self.moved.extend(may_be_variable.then(|| tensor.detach()).map(|view| (tensor, view)));
    }

    fn room(&self) -> usize {
        self.room
    }

    fn set_spilled(&mut self, storage: &Storage, is_spilled: bool) -> Result<()> {
        self.spilled.remove(&storage.identity());
        if is_spilled {
            let home = self.spill(&storage.bytes())?;
            self.spilled.insert(storage.identity(), (storage.clone(), home));
        }
        Ok(())
    }

    fn take_over(&mut self, read: &Storage) -> Result<Option<Storage>> {
        let bytes = read.bytes();
        let home = match &self.arrivals {
            Arrivals::Stay => return Ok(None),
            Arrivals::Spill => self.spill(&bytes)?,
            Arrivals::StandFor(records) => {
                // SAFETY: libtorch has read a record of the skeleton, whatever length it claims for it.
                let position = unsafe { bytes.data_ptr().cast::<u64>().read_unaligned() };
                let record = records.get(position as usize).filter(|(_, len)| bytes.numel() as u64 <= *len);
                Home::File(
                    record.ok_or_else(|| Error::Model("a tensor reaches past the end of its record".into()))?.0.clone(),
                )
            }
        };
        let storage = Storage::placeholder(bytes.numel(), Device::Cpu);
        self.spilled.insert(storage.identity(), (storage.clone(), home));
        Ok(Some(storage))
    }

    fn start_of(&self, tensor: Facts) -> Result<Option<Start>> {
        self.spilled.get(&tensor.storage).map(|(_, home)| home.peek(tensor.offset * tensor.item_bytes)).transpose()
    }

    fn share_home(&mut self, to: &Tensor, from: &Tensor) -> bool {
        let Some((target, source)) = Storage::of(to).zip(Facts::of(from)).filter(|(it, _)| !it.is_readable()) else {
            return false;
        };
        let is_plain =
            |it: &Tensor| it.is_contiguous() && it.f_is_conj().is_ok_and(|is| !is) && it.f_is_neg().is_ok_and(|is| !is);
        let is_alike = to.size() == from.size() && to.f_kind().is_ok_and(|kind| from.f_kind().ok() == Some(kind));
        let home =
            self.spilled.get(&source.storage).filter(|_| is_alike && covers(to) && is_plain(to) && is_plain(from));
        let home = home.filter(|_| covers(from)).map(|(_, home)| home.clone());
        let is_shared = home.is_some() && !matches!(self.arrivals, Arrivals::Stay);
        self.spilled.extend(home.filter(|_| is_shared).map(|home| (target.identity(), (target, home))));
        is_shared
    }
}
