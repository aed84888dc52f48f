//! Gives a model's weights homes that other processes share.

use super::Controller;
use crate::error::Result;
use crate::residency::RangeId;
use crate::sources::{Home, Part, Request, Segment};
use rustc_hash::FxHashSet;
use std::sync::Arc;
use std::time::Duration;
use xxhash_rust::xxh3::Xxh3;

#[derive(Clone)]
pub struct Sharing {
    pub namespace: Option<String>,
    pub timeout: Duration,
}

impl Controller {
    /// A GPU's segment has the weights that the host has room for. The CPU's has those that are resident at first.
    pub(super) fn open_segment(&self, ids: &[RangeId]) -> Result<Option<Arc<Segment>>> {
        let Some(sharing) = &self.settings.sharing else { return Ok(None) };
        let forms = ids.iter().filter_map(|&id| Some((id, self.shared.lock().catalog[id].raw.clone()?)));
        let stored = forms.filter_map(|(id, raw)| {
            let extent = raw.in_checkpoint()?;
            let key = (extent.file.identity(), extent.offset, raw.len, format!("{:?}", extent.conversion));
            Some((key, id, Home::File(extent)))
        });
        let mut stored: Vec<_> = stored.collect();
        if stored.is_empty() {
            self.note("a model that comes from memory is not shared; `load` it from a checkpoint".into());
            return Ok(None);
        }
        stored.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let (host, mut hasher, mut budget) = (self.device().statistics(), Xxh3::new(), self.budget_for(None, 0)?);
        let host_room = host.host_budget.map(|budget| budget.saturating_sub(host.host_bytes));
        hasher.update(&[u8::from(host_room.is_some())]);
        stored.iter().for_each(|(key, ..)| hasher.update(format!("{key:?}").as_bytes()));
        let identity = hasher.digest128();
        let name = match &sharing.namespace {
            Some(name) => format!("{name}-{}", self.knowledge.lock().segments_opened),
            None => format!("{identity:032x}-{:?}", host_room.is_none().then_some(budget.limit())),
        };

        let weights: Vec<_> = stored.iter().map(|(key, _, home)| (home.clone(), key.2)).collect();
        let choose = || {
            if let Some(mut room) = host_room {
                let fits = |(_, len): &(Home, usize)| room.checked_sub(*len as u64).map(|left| room = left).is_some();
                return Ok(weights.iter().map(fits).collect());
            }
            let mut snapshot = self.snapshot_to_plan();
            // The ring is each process's own, so it gets no more than overlap needs.
            snapshot.workload.link.slack = 0.0;
            budget.stretch_to(&snapshot.workload);
            let choices = snapshot.ids.iter().zip(self.plan(&snapshot, budget.bytes())?.choices);
            let resident: FxHashSet<_> = choices.filter(|(_, choice)| choice.resident).map(|(id, _)| id).collect();
            Ok(stored.iter().map(|(_, id, _)| resident.contains(id)).collect())
        };
        let (timeout, is_writable) = (sharing.timeout, host_room.is_none());
        let request = Request { name: &name, identity, weights: &weights, timeout, is_writable };
        let segment = Arc::new(Segment::open(&request, choose)?);

        self.knowledge.lock().segments_opened += 1;
        let whole = self.device().prepare_segment(segment.clone());
        for ((key, id, _), offset) in stored.iter().zip(&segment.offsets) {
            let home = offset.map(|offset| Home::Memory(Arc::new(Part { whole: whole.clone(), offset, len: key.2 })));
            home.into_iter().for_each(|home| self.shared.lock().catalog.share(*id, home, is_writable));
        }
        Ok(Some(segment))
    }
}
