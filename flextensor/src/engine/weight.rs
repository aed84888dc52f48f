//! What the engine knows of one weight: one storage, however many tensors view it.

use crate::codec::Layout;
use crate::devices::{Buffer, Fence, Transfer};
use crate::planner::{Choice, Placement};
use crate::sources::{Cargo, Home};
use crate::torch::Pointer;
use std::any::Any;
use std::sync::Arc;
use tch::Kind;

/// Packing a smaller weight saves less than unpacking it costs.
const SMALLEST_PACKED: usize = 128 << 10;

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
    /// It is bf16 or f16, and has met only kernels that give the same bits at any address. Others take other paths on
    /// memory that is less aligned than libtorch's own, or crash.
    pub takes_any_alignment: bool,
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
    /// No field of its model shows it.
    pub is_hidden: bool,
    /// Weights of one model with the same number are used by one operator.
    pub group: Option<u32>,
}

impl Label {
    /// The label for so many bytes of this dtype.
    pub fn with_elements(self, len: usize, kind: Option<Kind>) -> Self {
        let layout = match kind {
            Some(Kind::BFloat16) => Some(Layout::Brain),
            Some(Kind::Half) => Some(Layout::Half),
            Some(Kind::Float) => Some(Layout::Single),
            _ => None,
        };
        Self {
            len,
            takes_any_alignment: matches!(kind, Some(Kind::BFloat16 | Kind::Half)),
            layout: layout.filter(|layout| len >= SMALLEST_PACKED && len.is_multiple_of(layout.element_bytes())),
            ..self
        }
    }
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
    pub block: Option<Arc<(String, usize)>>,
    /// If it is on demand and has been chosen: the first weight that was announced with it.
    pub chosen_with: Option<u32>,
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
    /// An operator has its address. A weight that is held but not bound is being prepared.
    pub is_bound: bool,
    /// Where direct reads of its storage go, and what that place needs besides the home.
    pub pointer: Option<Pointer>,
    pub pointee: Option<Box<dyn Any + Send>>,
    /// Its storage must always have an address, even if that takes a copy.
    pub is_exposed: bool,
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

/// libtorch aligns its own memory on the CPU to this.
pub const ALIGNMENT: usize = 64;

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
            pointer: None,
            pointee: None,
            is_exposed: false,
            wanted: 0,
            is_repeated: false,
            resident_requests: 0,
            uses: 0,
            is_written: false,
            stays: false,
        }
    }

    pub fn set_home(&mut self, home: Home) {
        self.raw = Some(Cargo::raw(home, self.label.len));
    }

    /// What the address of the form that the plan wants must be a multiple of.
    pub fn alignment(&self) -> usize {
        if self.label.takes_any_alignment && !self.choice.packed { 2 } else { ALIGNMENT }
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

    /// A weight that changes is not worth packing.
    pub fn mark_written(&mut self) {
        (self.packed, self.label.layout, self.is_written) = (None, None, true);
    }
}

/// Weights by id. Ids are used again.
#[derive(Default)]
pub struct Weights {
    slots: Vec<Option<Weight>>,
    free: Vec<usize>,
    /// Ids of dropped weights that the profile may still mention, and that cannot be used again until it does not.
    stale: Vec<usize>,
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
        let weight = self.slots.get_mut(id)?.take()?;
        if weight.is_young() { &mut self.free } else { &mut self.stale }.push(id);
        Some(weight)
    }

    /// Whether enough ids are stale to repay going through all that mentions them.
    pub fn has_many_stale(&self) -> bool {
        self.stale.len() > self.count() / 8
    }

    /// Nothing mentions the dropped weights any more.
    pub fn free_stale(&mut self) {
        self.free.append(&mut self.stale);
        // A model's ids then rise with its fields.
        self.free.sort_unstable_by(|a, b| b.cmp(a));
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
        self.slots.len() - self.free.len() - self.stale.len()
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
