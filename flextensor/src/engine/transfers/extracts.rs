//! Fetches extracts, or maps them where they lie, and writes them back.

use super::{ALIGNMENT, Copy, Locked, Place, Transfers, take_ring};
use crate::devices::{Destination, Device, Fetch, Stamp, Transfer};
use crate::engine::catalog::Extract;
use crate::error::{Error, Result};
use crate::residency::RangeId;
use crate::sources::{Form, Span, Turn, Usage};
use std::ops::Range;
use std::sync::Arc;

/// A lookup copies or adds up whole rows, in an order that does not depend on their address.
const LOOKUP_ALIGNMENT: usize = 4;

/// A weight of which so many operators have needed parts is worth its room in page-locked memory.
const USES_BEFORE_MIRROR: u8 = 4;

/// One transfer for each run.
struct Runs(Vec<Arc<dyn Transfer>>);

impl Transfer for Runs {
    fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(|run| run.wait())
    }

    fn has_arrived(&self) -> bool {
        self.0.iter().all(|run| run.has_arrived())
    }

    fn abandon(&self) {
        self.0.iter().for_each(|run| run.abandon());
    }

    fn times(&self) -> Option<[Stamp; 2]> {
        None
    }
}

pub(super) fn fetch(lock: &mut impl Locked, id: RangeId, extract: Extract, slot: Option<Range<usize>>) {
    let mut copy = Copy { place: Place::Home(None), address: 0, is_packed: false, transfer: None, is_fresh: false };
    // A partial fetch must not go on with bytes that are about to change.
    extract.written.inspect(|_| drop(take_ring(lock, None)));
    // A disk that is too full for the write must fail the operator before it runs.
    let outcome = raw_form(lock, &extract, extract.written.is_some()).and_then(|raw| match &slot {
        Some(slot) => {
            let (this, catalog) = lock.parts();
            if !this.device.traits().is_host && catalog[extract.of].partial_uses >= USES_BEFORE_MIRROR {
                // Without a mirror, which this makes if the host has room, each operator would wait for the disk.
                lock.unlocked(|device| drop(device.address_of(&raw, true)));
            }
            let (ring, _) = take_ring(lock, None);
            let into = |device: &dyn Device| Ok(ring.span(device)?.part(slot.start, slot.len()));
            // SAFETY: the slot has been evicted, and `evict` abandons the transfer before it is used again.
            let (address, runs) =
                lock.unlocked(|device| into(device).and_then(|it| unsafe { start(device, &raw, &extract, it) }))?;
            Ok((copy.address, copy.transfer) = (address, Some(Ok(Arc::new(runs) as _))))
        }
        None => {
            map(lock, &raw, &extract).map(|(address, kept)| (copy.address, copy.place) = (address, Place::Home(kept)))
        }
    });
    copy.transfer = outcome.map_or_else(|error| Some(Err(error.into())), |()| copy.transfer);
    copy.place = slot.map_or(copy.place, |slot| Place::Ring(slot, None));
    let this = lock.parts().0;
    if extract.is_lookup {
        this.counters.row_lookups += 1;
    } else {
        this.counters.streamed_bytes += extract.runs().map(|run| run.len() as u64).sum::<u64>();
        this.counters.demand_loads += 1;
    }
    this.copies.insert(id, copy);
}

/// The weight's raw form. With `must_be_writable`, its home is first made one that may change.
fn raw_form(lock: &mut impl Locked, extract: &Extract, must_be_writable: bool) -> Result<Arc<Form>> {
    let current = |catalog: &crate::engine::catalog::Catalog| catalog[extract.of].raw.clone();
    let raw = current(lock.parts().1).ok_or_else(|| Error::Device("a weight was written during its lookup".into()))?;
    if must_be_writable {
        let home = lock.unlocked(|device| device.writable_home(&raw))?;
        Transfers::move_home(lock, extract.of, Some(home));
    }
    Ok(current(lock.parts().1).unwrap_or(raw))
}

/// Returns the address of the extract's first byte.
///
/// # Safety
///
/// As for `Device::fetch`.
unsafe fn start(device: &dyn Device, raw: &Form, extract: &Extract, slot: Span) -> Result<(usize, Runs)> {
    let (home, first, mut runs) = (raw.raw_home(), extract.bytes().start, Runs(Vec::new()));
    // A single run may lie anywhere in its slot, so the host can read it straight in.
    let (is_single, mut address) = (extract.needed.is_contiguous(), slot.address);
    for run in extract.runs() {
        let into = if is_single { slot } else { slot.part(run.start - first, run.len()) };
        let (form, recurs) = (&Form::raw(home.part(run.clone()), run.len()), is_single && device.traits().is_host);
        let fetch = Fetch { form, into, free: None, alignment: ALIGNMENT, turn: Turn::First, recurs, begun: None };
        // SAFETY: passed on to the caller, and runs do not overlap.
        let begun = unsafe { device.fetch(fetch) }.inspect_err(|_| runs.abandon())?;
        address = if is_single { begun.part.address } else { address };
        runs.0.push(begun.transfer);
    }
    Ok((address, runs))
}

fn map(lock: &mut impl Locked, raw: &Arc<Form>, extract: &Extract) -> Result<crate::devices::Address> {
    let alignment = match extract {
        Extract { takes_any_alignment: true, .. } => 2,
        Extract { is_lookup: true, .. } => LOOKUP_ALIGNMENT,
        _ => ALIGNMENT,
    };
    let bytes = (!extract.is_lookup).then(|| extract.needed.bytes());
    let usage = Usage { bytes, is_written: extract.written.is_some(), alignment };
    let mut mapped = lock.unlocked(|device| device.map(raw, usage))?;
    // A checkpoint may have the bytes in another type, at a bad address, or where others can change them. A copy has not.
    if mapped.is_none() && lock.parts().0.device.traits().is_host {
        let copy = Transfers::keeping_pointee(lock, extract.of, |lock| raw_form(lock, extract, true))?;
        mapped = lock.unlocked(|device| device.map(&copy, usage))?;
    }
    mapped.ok_or_else(|| {
        let catalog = lock.parts().1;
        catalog.note_failure_in_place(extract.of);
        Error::Device(format!("`{}` cannot be used where it lies", catalog[extract.of].label.name))
    })
}

/// Passes what an operator wrote on to the weight's home.
pub(super) fn spill(lock: &mut impl Locked, id: RangeId, extract: Extract) -> Result<()> {
    let Some(written) = extract.written else { return Ok(()) };
    let address = lock.parts().0.copies[id].address.wrapping_sub(extract.bytes().start);
    // One that was written in place may have been given a mirror for that, which is now all that has its bytes.
    let home = raw_form(lock, &extract, true)?.raw_home();
    if !extract.is_in_place {
        let whole = Span { address, len: extract.whole_len };
        // SAFETY: the extract has the pages of all that was written.
        let spilled = lock.unlocked(|device| unsafe { device.spill(whole, Destination::Existing(&home, written)) })?;
        spilled.ok_or_else(|| Error::Device("the process forked while a weight was being stored".into()))?;
    }
    lock.parts().0.counters.spilled_bytes += written.bytes() as u64;
    Ok(())
}
