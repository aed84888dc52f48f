//! Hands a model's storages to the engine. After an error the model is as it was.

use super::inventory::{Holding, Inventory};
use super::revert::Origins;
use crate::api::annotate::LAYER_TENSORS;
use crate::api::config::{Config, Progress, WeightInfo, device_name};
use crate::engine::{Contents, Engine, Label};
use crate::error::{Error, Result};
use crate::planner::Placement;
use crate::report::Unmanaged;
use crate::residency::RangeId;
use crate::sources::{Home, HostBytes, Span};
use crate::sync::Mutex;
use crate::torch::{Storage, Tag};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use tch::{Device, Tensor};

/// One operator takes all the tensors of a recurrent layer.
const RECURRENT_TENSORS: [&str; 5] = ["weight_ih_", "weight_hh_", "weight_hr_", "bias_ih_", "bias_hh_"];

/// What a constructor computes from variables may always take this much memory before it is spilled.
const LEAST_ROOM: u64 = 256 << 10;

/// What has been learnt of a model while it was taken over.
#[derive(Default)]
pub struct Findings {
    pub unmanaged: Vec<Unmanaged>,
    pub unused: Vec<String>,
    /// Variables that have kept their initial values.
    pub missing: Vec<String>,
    pub origins: Origins,
}

pub struct Adopter<'a> {
    pub engine: &'a Arc<Engine>,
    pub device: Device,
    pub config: &'a Config,
}

/// A CPU tensor that nothing else can reach, as the home of a weight on a GPU.
struct HostTensor(Span, #[expect(dead_code, reason = "owns the memory")] Mutex<Tensor>);

impl HostBytes for HostTensor {
    fn span(&self) -> Span {
        self.0
    }
}

/// Storages with the memory that has been taken from them. They get it back after an error or a panic.
struct MovedOut(Vec<(Storage, Tensor)>);

impl Drop for MovedOut {
    fn drop(&mut self) {
        // SAFETY: the memory came from that storage, and the engine has let go of it.
        self.0.iter().for_each(|(storage, memory)| unsafe { storage.take(memory) });
    }
}

impl Adopter<'_> {
    /// The bytes that a constructor may keep in memory of what it computes, for a model of so many.
    pub fn room_to_construct(&self, bytes: u64) -> Result<usize> {
        // The other half is for the operator that is being computed.
        Ok((self.engine.controller()?.room_for(bytes)? / 2).max(LEAST_ROOM) as usize)
    }

    /// `homes` has the storages whose bytes lie elsewhere. All others hold their own.
    pub fn adopt<M>(
        &self,
        inventory: &Inventory,
        homes: FxHashMap<usize, Home>,
        findings: &mut Findings,
    ) -> Result<()> {
        let selection = self.config.selection()?;
        let holdings = self.choose(inventory, &homes, findings)?;
        let mut groups = FxHashMap::default();
        let labels = holdings.iter().enumerate().map(|(index, holding)| {
            let mut label = label(holding, &mut groups);
            let names: Vec<_> = holding.places.iter().map(|(at, _)| at.name.clone()).collect();
            let info = WeightInfo { name: &label.name, bytes: label.len as u64, index, count: holdings.len() };
            let must_stay = holding.places.iter().any(|(at, _)| at.resident) || !selection.selects(&names);
            label.fixed = if must_stay {
                Some(Placement::Resident)
            } else {
                self.config.strategy.as_ref().and_then(|rule| rule.place(&info))
            };
            label
        });
        let labels = labels.collect();
        let progress = self
            .config
            .on_progress
            .as_ref()
            .map(|tell| |done_bytes, total_bytes| tell(Progress { done_bytes, total_bytes }));
        let register = |weights| {
            self.engine.register(&short_name::<M>(), weights, progress.as_ref().map(|progress| progress as _))
        };
        self.hand_over(holdings, labels, homes, register)
    }

    /// Takes over tensors outside any model, or else none of them. Stashed ones leave the device.
    pub fn admit(&self, inventory: &Inventory, is_stashed: bool) -> Result<()> {
        let (homes, mut findings) = (FxHashMap::default(), Findings::default());
        let holdings = self.choose(inventory, &homes, &mut findings)?;
        if let Some(Unmanaged { name, reason, .. }) = findings.unmanaged.first() {
            return Err(Error::Argument(format!("`{name}` cannot be managed: {reason}")));
        }
        let labels = holdings.iter().map(|holding| {
            let fixed = holding.places.iter().any(|(at, _)| at.resident).then_some(Placement::Resident);
            Label { fixed, is_cold: is_stashed, is_hidden: false, ..label(holding, &mut FxHashMap::default()) }
        });
        let labels = labels.collect();
        self.hand_over(holdings, labels, homes, |tensors| self.engine.controller()?.admit(tensors, None))
    }

    fn hand_over(
        &self,
        holdings: Vec<&Holding>,
        labels: Vec<Label>,
        mut homes: FxHashMap<usize, Home>,
        register: impl FnOnce(Vec<(Label, Contents)>) -> Result<Vec<RangeId>>,
    ) -> Result<()> {
        // A storage of ours stays in place, since views that we cannot see may share it. Its memory moves out.
        let (mut weights, mut moved_out) = (Vec::with_capacity(labels.len()), MovedOut(Vec::new()));
        for (holding, label) in holdings.iter().zip(labels) {
            let home = homes.remove(&holding.storage).map(Contents::Stored);
            weights.push((label, home.map_or_else(|| self.contents(holding, &mut moved_out), Ok)?));
        }
        let ids = register(weights)?;
        moved_out.0.clear();

        // All old memory is let go of first, since tagging a resident weight copies it.
        let mut outcome = Ok(());
        let mut rebind = |holding: &Holding, storage: &Storage| {
            outcome = outcome.clone().and(holding.views.iter().try_for_each(|view| storage.rebind(view, None)));
        };
        let storages = holdings.iter().map(|holding| {
            let in_place = self.stays_in_place(holding).then(|| Storage::of(&holding.views[0])).flatten();
            in_place.unwrap_or_else(|| Storage::placeholder(holding.bytes, self.device))
        });
        let storages: Vec<_> = storages.collect();
        holdings.iter().zip(&storages).for_each(|(holding, storage)| rebind(holding, storage));
        for ((holding, storage), id) in holdings.into_iter().zip(storages).zip(ids) {
            storage.tag(Tag::new(self.engine.clone(), id));
            rebind(holding, &storage);
        }
        outcome
    }

    fn stays_in_place(&self, holding: &Holding) -> bool {
        holding.facts().can_be_tagged && holding.views[0].device() == self.device
    }

    /// The storages that can be managed. The others are reported.
    fn choose<'i>(
        &self,
        inventory: &'i Inventory,
        homes: &FxHashMap<usize, Home>,
        findings: &mut Findings,
    ) -> Result<Vec<&'i Holding>> {
        let mut leave = |name: &str, bytes: usize, reason| {
            tracing::warn!("`{name}` is not offloaded: {reason}");
            findings.unmanaged.push(Unmanaged { name: name.to_owned(), bytes: bytes as u64, reason });
        };
        inventory.unsupported.iter().for_each(|name| leave(name, 0, "it is sparse or quantised"));
        if !inventory.has_variables() {
            inventory
                .opaque
                .iter()
                .for_each(|name| leave(name, 0, "it hides its tensors; pass the VarStore to `offload_with`"));
        }
        let mut chosen = Vec::new();
        for holding in inventory.holdings.iter().filter(|holding| holding.bytes > 0 && !holding.facts().is_managed) {
            let is_shared = !self.stays_in_place(holding) && holding.facts().storage_owners > holding.views.len();
            if !is_shared {
                chosen.push(holding);
            } else if holding.views[0].device() == self.device && !homes.contains_key(&holding.storage) {
                leave(holding.name(), holding.bytes, "another tensor shares its memory; pass that one too, or a copy");
            } else {
                let (name, device) = (holding.name(), device_name(self.device));
                return Err(Error::Model(format!(
                    "`{name}` cannot move to {device}, since a tensor outside the model shares its memory"
                )));
            }
        }
        Ok(chosen)
    }

    fn contents(&self, holding: &Holding, moved_out: &mut MovedOut) -> Result<Contents> {
        let storage = Storage::of(&holding.views[0]).expect("a holding's tensors have a storage");
        if !storage.is_readable() {
            return Err(Error::Model(format!("`{}` was never given any values", holding.name())));
        }
        let mut bytes = storage.bytes();
        if self.stays_in_place(holding) {
            // SAFETY: the storage is next tagged, or gets its memory back.
            bytes = unsafe { storage.move_out() };
            moved_out.0.push((storage, bytes.shallow_clone()));
        }
        if bytes.device() == self.device {
            return Ok(Contents::OnDevice(Box::new(bytes)));
        }
        let bytes = bytes.f_to_device(Device::Cpu)?;
        if self.device == Device::Cpu {
            return Ok(Contents::OnDevice(Box::new(bytes)));
        }
        let span = Span { address: bytes.data_ptr() as usize, len: holding.bytes };
        Ok(Contents::Stored(Home::Memory(Arc::new(HostTensor(span, Mutex::new(bytes))))))
    }
}

/// A type's name without its modules, as in `Vec<Linear>`.
fn short_name<M>() -> String {
    let parts = std::any::type_name::<M>().trim_start_matches('&').split_inclusive(['<', '(', '[', ' ', '&']);
    parts.map(|part| part.rsplit("::").next().unwrap_or(part)).collect()
}

fn label<'h>(holding: &'h Holding, groups: &mut FxHashMap<&'h str, u32>) -> Label {
    let (name, kind) = (holding.name(), holding.views[0].f_kind().ok());
    let kind = kind.filter(|_| holding.views.iter().all(|view| view.f_kind().ok() == kind));
    let (module, leaf) = name.rsplit_once('.').unwrap_or(("", name));
    let is_in_layer = LAYER_TENSORS.contains(&leaf) || RECURRENT_TENSORS.iter().any(|start| leaf.starts_with(start));
    let next_group = groups.len() as u32;
    let mut fields = holding.places.iter().filter(|(at, _)| !at.is_variable).peekable();
    let label = Label {
        name: name.to_owned(),
        is_hidden: holding.is_unnamed || fields.peek().is_none(),
        // What has no name may be only what autograd has saved.
        is_cold: holding.is_unnamed
            || is_stack(&holding.views[0])
            || (fields.peek().is_some() && fields.all(|(at, _)| at.by_rows)),
        on_demand: holding.places.iter().any(|(at, _)| at.on_demand),
        group: is_in_layer.then(|| *groups.entry(module).or_insert(next_group)),
        ..Label::default()
    };
    label.with_elements(holding.bytes, kind)
}

/// Whether a tensor is probably a stack of matrices, of which operators take one at a time. A convolution's last
/// dimension is short.
fn is_stack(tensor: &Tensor) -> bool {
    matches!(tensor.size()[..], [count, rows, columns] if count >= 4 && columns >= 64 && rows * columns >= 16 << 10)
}
