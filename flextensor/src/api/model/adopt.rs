//! Hands a model's storages to the engine. After an error the model is as it was.

use super::inventory::{Holding, Inventory};
use crate::api::annotate::LAYER_TENSORS;
use crate::api::config::{Config, Progress, WeightInfo, device_name};
use crate::codec::Layout;
use crate::engine::{Contents, Engine, Label};
use crate::error::{Error, Result};
use crate::planner::Placement;
use crate::report::Unmanaged;
use crate::sources::{Home, HostBytes, Span};
use crate::sync::Mutex;
use crate::torch::{Facts, Storage, Tag};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use tch::{Device, Kind, Tensor};

/// Packing a smaller weight saves less than unpacking it costs.
const SMALLEST_PACKED: usize = 128 << 10;
/// One operator takes all the tensors of a recurrent layer.
const RECURRENT_TENSORS: [&str; 5] = ["weight_ih_", "weight_hh_", "weight_hr_", "bias_ih_", "bias_hh_"];

/// What users should know of a model that was taken over.
#[derive(Default)]
pub struct Findings {
    pub unmanaged: Vec<Unmanaged>,
    pub unused: Vec<String>,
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

impl Adopter<'_> {
    /// `homes` has the storages whose bytes lie elsewhere. All others hold their own.
    pub fn adopt(&self, inventory: &Inventory, homes: FxHashMap<usize, Home>, findings: &mut Findings) -> Result<()> {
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
        let register = |weights| self.engine.register(weights, progress.as_ref().map(|progress| progress as _));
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
            Label { fixed, is_dormant: is_stashed, layout: None, ..label(holding, &mut FxHashMap::default()) }
        });
        let labels = labels.collect();
        self.hand_over(holdings, labels, homes, |tensors| self.engine.admit(tensors))
    }

    fn hand_over(
        &self,
        holdings: Vec<&Holding>,
        labels: Vec<Label>,
        mut homes: FxHashMap<usize, Home>,
        register: impl FnOnce(Vec<(Label, Contents)>) -> Result<Vec<usize>>,
    ) -> Result<()> {
        // A storage of ours stays in place, since views that we cannot see may share it. Its memory moves out.
        let (mut weights, mut moved_out) = (Vec::with_capacity(labels.len()), Vec::new());
        let gathered = holdings.iter().zip(labels).try_for_each(|(holding, label)| {
            let contents = match homes.remove(&holding.storage) {
                Some(home) => Contents::Stored(home),
                None => self.contents(holding, &mut moved_out)?,
            };
            weights.push((label, contents));
            Ok(())
        });
        let registered = gathered.and_then(|()| register(weights));
        // SAFETY: the memory came from that storage, and the engine has let go of it.
        let ids = registered
            .inspect_err(|_| moved_out.iter().for_each(|(storage, memory)| unsafe { storage.take(memory) }))?;

        let mut outcome = Ok(());
        for (holding, id) in holdings.into_iter().zip(ids) {
            let in_place = self.stays_in_place(holding).then(|| Storage::of(&holding.views[0])).flatten();
            let is_new = in_place.is_none();
            let storage = in_place.unwrap_or_else(|| Storage::placeholder(holding.bytes, self.device));
            // SAFETY: it is a placeholder without a tag, and the model is ours alone for now.
            unsafe { storage.tag(Tag { keeper: self.engine.clone(), id }) };
            if is_new {
                outcome = outcome.and(holding.views.iter().try_for_each(|view| storage.rebind(view, None)));
            }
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

    fn contents(&self, holding: &Holding, moved_out: &mut Vec<(Storage, Tensor)>) -> Result<Contents> {
        let storage = Storage::of(&holding.views[0]).expect("a holding's tensors have a storage");
        let mut bytes = storage.bytes();
        if self.stays_in_place(holding) {
            let owner = Storage::placeholder(holding.bytes, self.device);
            // SAFETY: the owner is new. The old storage is next tagged, or gets its memory back.
            unsafe { owner.take(&bytes) };
            bytes = owner.bytes();
            moved_out.push((storage, bytes.shallow_clone()));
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

fn label<'h>(holding: &'h Holding, groups: &mut FxHashMap<&'h str, usize>) -> Label {
    let (len, name) = (holding.bytes, holding.name());
    let element_bytes = holding.views.iter().filter_map(Facts::of).map(|facts| facts.item_bytes).max().unwrap_or(1);
    let layout = match holding.views[0].f_kind() {
        Ok(Kind::BFloat16) => Some(Layout::Brain),
        Ok(Kind::Half) => Some(Layout::Half),
        Ok(Kind::Float) => Some(Layout::Single),
        _ => None,
    };
    let (module, leaf) = name.rsplit_once('.').unwrap_or(("", name));
    let is_in_layer = LAYER_TENSORS.contains(&leaf) || RECURRENT_TENSORS.iter().any(|start| leaf.starts_with(start));
    let next_group = groups.len();
    let mut fields = holding.places.iter().filter(|(at, _)| !at.is_variable).peekable();
    Label {
        name: name.to_owned(),
        len,
        element_bytes,
        layout: layout.filter(|layout| len >= SMALLEST_PACKED && len.is_multiple_of(layout.element_bytes())),
        fixed: None,
        is_loose: false,
        is_dormant: fields.peek().is_some() && fields.all(|(at, _)| at.by_rows),
        on_demand: holding.places.iter().any(|(at, _)| at.on_demand),
        group: is_in_layer.then(|| *groups.entry(module).or_insert(next_group)),
    }
}
