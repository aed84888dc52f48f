//! Gives a model's weights homes that other processes share.

use super::workload::Packing;
use super::{Engine, State};
use crate::error::Result;
use crate::sources::{Home, Part, Request, Segment};
use std::sync::Arc;
use std::time::Duration;
use xxhash_rust::xxh3::Xxh3;

#[derive(Clone)]
pub struct Sharing {
    pub namespace: Option<String>,
    pub timeout: Duration,
}

impl Engine {
    /// A GPU's segment has the weights that the host has room for. The CPU's has those that are resident at first.
    pub(super) fn open_segment(&self, state: &mut State, ids: &[usize]) -> Result<Option<Arc<Segment>>> {
        let Some(sharing) = &self.settings.sharing else { return Ok(None) };
        let mut stored = Vec::new();
        for (id, weight) in ids.iter().map(|&id| (id, &state.store.weights[id])) {
            let Some(extent) = weight.raw.as_ref().and_then(|raw| raw.in_checkpoint()) else { continue };
            let key = (extent.file.identity(), extent.offset, weight.label.len, format!("{:?}", extent.conversion));
            stored.push((key, id, Home::File(extent)));
        }
        if stored.is_empty() {
            state.steering.note("a model that comes from memory is not shared; `load` it from a checkpoint".into());
            return Ok(None);
        }
        stored.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let (host_room, mut hasher) = (self.device.host_room(), Xxh3::new());
        hasher.update(&[u8::from(host_room.is_some())]);
        stored.iter().for_each(|(key, ..)| hasher.update(format!("{key:?}").as_bytes()));
        let identity = hasher.digest128();
        let name = match &sharing.namespace {
            Some(name) => format!("{name}-{}", state.segments_opened),
            None => format!("{identity:032x}-{:?}", host_room.is_none().then_some(state.steering.allowance.limit)),
        };

        let weights: Vec<_> = stored.iter().map(|(key, _, home)| (home.clone(), key.2)).collect();
        let choose = || {
            if let Some(mut room) = host_room {
                let fits = |(_, len): &(Home, usize)| room.checked_sub(*len as u64).map(|left| room = left).is_some();
                return Ok(weights.iter().map(fits).collect());
            }
            let (mut workload, _) = state.steering.knowledge.workload(&state.store, Packing::Ready);
            workload.steps.extend(self.guess(state, ids));
            // The ring is each process's own, so it gets no more than overlap needs.
            workload.link.slack = 0.0;
            let mut allowance = state.steering.allowance.clone();
            allowance.work_out(self.device.capacity()?, state.store.held, state.store.weight_bytes());
            let plan = state.steering.plan_for(&state.store, &workload, allowance.at_least(&workload))?;
            Ok(stored.iter().map(|(_, id, _)| plan.choices[*id].resident).collect())
        };
        let (timeout, is_writable) = (sharing.timeout, host_room.is_none());
        let segment = Arc::new(Segment::open(
            &Request { name: &name, identity, weights: &weights, timeout, is_writable },
            choose,
        )?);

        state.segments_opened += 1;
        let whole = self.device.prepare_segment(segment.clone());
        for ((_, id, _), offset) in stored.iter().zip(&segment.offsets) {
            let (weight, Some(offset)) = (&mut state.store.weights[*id], *offset) else { continue };
            weight.set_home(Home::Memory(Arc::new(Part { segment: whole.clone(), offset, len: weight.label.len })));
            // A packed copy would be this process's own, which only a GPU's memory is anyway.
            weight.stays = is_writable;
            weight.label.layout.take_if(|_| is_writable);
        }
        Ok(Some(segment))
    }
}
