//! What the engine knows of one weight: one storage, however many tensors view it.

use crate::codec::Layout;
use crate::devices::{Buffer, Fence, Transfer};
use crate::planner::{Choice, Placement};
use crate::sources::{Cargo, Home};
use std::sync::Arc;

/// Where a weight's bytes are when the engine takes it over.
pub enum Contents {
    Stored(Home),
    OnDevice(Box<dyn Buffer>),
}

/// What is said of a weight when it is registered. Its uses may correct that.
#[derive(Clone, Default)]
pub struct Label {
    pub name: String,
    pub len: usize,
    pub element_bytes: usize,
    /// How it could be packed.
    pub layout: Option<Layout>,
    pub fixed: Option<Placement>,
    /// It came outside any model.
    pub is_loose: bool,
    /// No operator has needed all of it so far, so the ring need not have room for it: a table that is looked up by rows, or
    /// a stashed tensor.
    pub is_dormant: bool,
    /// Chosen at run time, so never fetched on a guess.
    pub on_demand: bool,
    /// Weights of one model with the same number are used by one operator.
    pub group: Option<usize>,
}

pub enum Place {
    Own(Box<dyn Buffer>),
    /// An offset.
    Ring(usize),
}

/// A weight's bytes on the device.
pub struct Spot {
    pub place: Place,
    pub address: usize,
    /// Set if the bytes are packed.
    pub packed: Option<Arc<Cargo>>,
    /// Set until the bytes are known to have arrived.
    pub transfer: Option<Arc<dyn Transfer>>,
    /// After the last operator that read a slot in the ring.
    pub fence: Fence,
    /// Fetched, and not used since.
    pub is_fresh: bool,
}

pub struct Weight {
    pub label: Label,
    /// Its model's number, or one of its own if it is loose.
    pub model: usize,
    /// The smallest block that has announced it, and how many weights that has.
    pub block: Option<(Arc<str>, usize)>,
    /// If it is on demand and has been chosen: the first weight that was announced with it.
    pub chosen_with: Option<usize>,
    /// It is not on demand itself, but has come right after one that is.
    pub follows_choice: bool,
    /// `None` while the device has the only copy.
    pub raw: Option<Arc<Cargo>>,
    pub packed: Option<Arc<Cargo>>,
    pub choice: Choice,
    pub spot: Option<Spot>,
    /// Stands in for a spot during a lookup.
    pub loan: Option<Box<dyn Buffer>>,
    /// Operators that are using it, or about to.
    pub holds: u32,
    /// Its storage points at its bytes. A weight that is held but not bound is being prepared.
    pub is_bound: bool,
    /// How often it stands in the prefetch window.
    pub wanted: u32,
    /// A chunked operation will use it again.
    pub is_repeated: bool,
    /// Users' requests to keep it resident.
    pub resident_requests: u32,
    pub uses: u32,
    pub is_written: bool,

    /// It is resident if it can be: an optimiser writes it, or its pages are there for other processes anyway.
    pub stays: bool,
}

/// A loose tensor that has been used this often is taken to last.
const LASTING_USES: u32 = 4;

impl Weight {
    pub fn new(label: Label, model: usize) -> Self {
        Self {
            label,
            model,
            block: None,
            chosen_with: None,
            follows_choice: false,
            raw: None,
            packed: None,
            choice: Choice::default(),
            spot: None,
            loan: None,
            holds: 0,
            is_bound: false,
            wanted: 0,
            is_repeated: false,
            resident_requests: 0,
            uses: 0,
            is_written: false,

            stays: false,
        }
    }

    pub fn set_home(&mut self, home: Home) {
        // On the CPU, kernels for wider types take other paths, with other bits, on memory that is less aligned.
        let alignment = if self.label.element_bytes <= 2 { self.label.element_bytes.max(1) } else { 64 };
        self.raw = Some(Cargo::raw(home, self.label.len, alignment));
    }

    /// Whether it may well be gone by the next pass.
    pub fn is_young(&self) -> bool {
        self.label.is_loose && self.uses < LASTING_USES
    }

    /// Whether its home is in a segment.
    pub fn is_shared(&self) -> bool {
        self.raw.as_ref().is_some_and(|raw| raw.shared_pages().is_some())
    }

    /// Whether nothing is known to need it again soon.
    pub fn is_idle(&self) -> bool {
        self.holds + self.wanted == 0 && !self.is_repeated
    }

    /// Where it must live.
    pub fn placement(&self) -> Option<Placement> {
        if self.resident_requests > 0 { Some(Placement::Resident) } else { self.label.fixed }
    }

    /// The form that the plan wants.
    pub fn cargo(&self) -> Option<&Arc<Cargo>> {
        if self.choice.packed { self.packed.as_ref() } else { self.raw.as_ref() }
    }

    /// The bytes of that form.
    pub fn cargo_len(&self) -> usize {
        self.cargo().map_or(self.label.len, |cargo| cargo.len)
    }

    /// Its layout and raw form, if it could be packed and has not been tried.
    pub fn unsurveyed(&self) -> Option<(Layout, &Arc<Cargo>)> {
        self.label.layout.filter(|_| !self.label.is_dormant && self.packed.is_none()).zip(self.raw.as_ref())
    }

    /// Whether an operator could write to what the storage would point at, without the write being lost.
    pub fn is_writable(&self) -> bool {
        !self.choice.packed && self.loan.is_none()
    }

    /// Its copies below the device are out of date. A weight that changes is not worth packing.
    pub fn mark_written(&mut self) {
        (self.raw, self.packed, self.label.layout) = (None, None, None);
        self.is_written = true;
    }
}

/// Weights by id. Ids are used again.
#[derive(Default)]
pub struct Weights {
    slots: Vec<Option<Weight>>,
    free: Vec<usize>,
}

impl Weights {
    pub fn insert(&mut self, weight: Weight) -> usize {
        let id = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[id] = Some(weight);
        id
    }

    pub fn remove(&mut self, id: usize) -> Option<Weight> {
        self.slots.get_mut(id)?.take().inspect(|_| self.free.push(id))
    }

    pub fn get(&self, id: usize) -> Option<&Weight> {
        self.slots.get(id)?.as_ref()
    }

    pub fn get_mut(&mut self, id: usize) -> Option<&mut Weight> {
        self.slots.get_mut(id)?.as_mut()
    }

    /// One more than the greatest id there has been.
    pub fn id_limit(&self) -> usize {
        self.slots.len()
    }

    pub fn count(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Weight)> {
        self.slots.iter().enumerate().filter_map(|(id, weight)| Some((id, weight.as_ref()?)))
    }
}

impl std::ops::Index<usize> for Weights {
    type Output = Weight;

    fn index(&self, id: usize) -> &Weight {
        self.get(id).expect("a weight lives as long as its storage")
    }
}

impl std::ops::IndexMut<usize> for Weights {
    fn index_mut(&mut self, id: usize) -> &mut Weight {
        self.get_mut(id).expect("a weight lives as long as its storage")
    }
}
