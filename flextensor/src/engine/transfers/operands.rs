//! Turns an operator's pinned ranges into addresses: waits for their transfers, and unpacks those that are packed.

use super::memory::{Allocation, Meter};
use super::{ALIGNMENT, Locked, Place, Transfers};
use crate::devices::{Mark, Queue, Stamp, Transfer};
use crate::error::Result;
use crate::residency::RangeId;
use crate::sources::Form;
use crate::torch::Access;
use smallvec::SmallVec;
use std::sync::Arc;

/// Where packed weights are unpacked. Operators share it only if they need the same ones.
pub(super) struct Scratch {
    memory: Arc<Allocation>,
    /// The ranges that it has or is being filled with, and their offsets.
    contents: SmallVec<(RangeId, usize), 2>,
    /// Set once it is filled.
    address: Option<usize>,
    users: u32,
    /// After the last operator that used it.
    last_use: Option<Mark>,
}

impl Scratch {
    pub fn new(meter: &Arc<Meter>, len: usize) -> Self {
        let memory = Allocation::new(meter, len, len as u64, false);
        Self { memory, contents: SmallVec::new(), address: None, users: 0, last_use: None }
    }

    pub fn forget(&mut self, id: RangeId) {
        self.contents.retain(|(unpacked, _)| *unpacked != id);
    }

    fn address_of(&self, id: RangeId) -> Option<usize> {
        Some(self.address? + self.contents.iter().find(|(unpacked, _)| *unpacked == id)?.1)
    }
}

pub enum Readiness {
    Ready,
    /// Another operator has the scratch.
    Blocked,
    /// This range lies at an address that the operator's kernel may not take.
    Misaligned(RangeId),
}

/// What an operator had to wait for.
#[derive(Default)]
pub struct Preparation {
    /// With each one's bytes, if this operator is the first to use them.
    pub transfers: SmallVec<(RangeId, Arc<dyn Transfer>, u64), 2>,
    /// When unpacking began, if anything was unpacked in a timed pass.
    pub unpacking_began: Option<Stamp>,
    pub unpacked_bytes: u64,
}

impl Transfers {
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.memory.len()
    }

    /// Of pinned ranges whose commands have finished.
    pub fn readiness(&self, ids: &[RangeId], accesses: &[Access]) -> Readiness {
        for (&id, access) in ids.iter().zip(accesses) {
            let copy = &self.copies[id];
            if copy.is_packed && self.scratch.users > 0 && self.scratch.address_of(id).is_none() {
                return Readiness::Blocked;
            } else if !copy.is_packed && !access.takes_any_alignment && !copy.address.is_multiple_of(ALIGNMENT) {
                return Readiness::Misaligned(id);
            }
        }
        Readiness::Ready
    }

    /// Sets the addresses of ranges that are ready. `end_use` must follow, even after an error.
    pub fn begin_use(
        lock: &mut impl Locked,
        ids: &[RangeId],
        accesses: &mut [Access],
        is_timed: bool,
    ) -> Result<Preparation> {
        let ((this, catalog), mut prepared) = (lock.parts(), Preparation::default());
        let is_packed = ids.iter().any(|&id| this.copies[id].is_packed);
        this.scratch.users += u32::from(is_packed);
        for (&id, access) in ids.iter().zip(&mut *accesses) {
            let copy = &mut this.copies[id];
            // The first use goes through the transfer even if it has ended, so that it is recorded.
            let is_first = std::mem::take(&mut copy.is_fresh);
            copy.transfer.take_if(|it| !is_first && it.as_ref().is_ok_and(|transfer| transfer.has_arrived()));
            if let Some(transfer) = copy.transfer.clone().transpose()? {
                prepared.transfers.push((
                    id,
                    transfer,
                    u64::from(is_first) * catalog[id].form_len(copy.is_packed) as u64,
                ));
            }
            access.address = copy.address;
        }
        if is_packed {
            Self::unpack(lock, ids, &mut prepared, is_timed)?;
            let scratch = &lock.parts().0.scratch;
            ids.iter().zip(accesses).for_each(|(&id, it)| it.address = scratch.address_of(id).unwrap_or(it.address));
        } else if !prepared.transfers.is_empty() {
            lock.unlocked(|_| prepared.transfers.iter().try_for_each(|(_, transfer, _)| transfer.wait()))?;
        }
        Ok(prepared)
    }

    fn unpack(lock: &mut impl Locked, ids: &[RangeId], prepared: &mut Preparation, is_timed: bool) -> Result<()> {
        let (Self { scratch, copies, device, .. }, catalog) = lock.parts();
        let packed = || ids.iter().copied().filter(|&id| copies[id].is_packed);
        let (mut work, mut end) = (SmallVec::<(Arc<Form>, usize, std::ops::Range<usize>), 2>::new(), 0);
        if packed().any(|id| scratch.address_of(id).is_none()) {
            (scratch.address, scratch.contents) = (None, SmallVec::new());
            for (id, form) in packed().filter_map(|id| Some((id, catalog[id].packed.clone()?))) {
                let start = end;
                end += (device.traits().size)(catalog[id].label.len).slot as usize;
                prepared.unpacked_bytes += catalog[id].label.len as u64;
                scratch.contents.push((id, start));
                work.push((form, copies[id].address, start..end));
            }
        }
        let (memory, last_use) = (scratch.memory.clone(), scratch.last_use.clone());
        let (address, mark) = lock.unlocked(|device| -> Result<_> {
            prepared.transfers.iter().try_for_each(|(_, transfer, _)| transfer.wait())?;
            last_use.map_or(Ok(()), |mark| device.wait(Queue::Operators, &mark))?;
            prepared.unpacking_began = (is_timed && end > 0).then(|| device.stamp());
            let scratch = memory.span(device)?;
            for (form, from, to) in &work {
                let shape = form.shape().expect("a packed form has a shape");
                // SAFETY: the packed bytes have arrived and are pinned, and no other operator uses the scratch.
                unsafe { device.unpacker()?.unpack(shape, *from, scratch.part(to.start, to.len()))? };
            }
            Ok((scratch.address, if end > 0 { device.mark()? } else { None }))
        })?;
        let scratch = &mut lock.parts().0.scratch;
        (scratch.address, scratch.last_use) = (Some(address), mark.or(scratch.last_use.take()));
        Ok(())
    }

    /// Marks the point in this thread's stream of operators after which the ranges' slots and the scratch may be refilled.
    pub fn end_use(&mut self, ids: &[RangeId]) -> Result<()> {
        let device = &*self.device;
        let extend = |last_use: &mut Option<Mark>| {
            last_use.iter().try_for_each(|mark| device.wait(Queue::Operators, mark))?;
            device.mark().map(|mark| *last_use = mark)
        };
        if ids.iter().any(|&id| self.copies[id].is_packed) {
            self.scratch.users -= 1;
            extend(&mut self.scratch.last_use)?;
        }
        ids.iter().try_for_each(|&id| match &mut self.copies[id].place {
            Place::Ring(_, last_use) => extend(last_use),
            Place::Own(_) => Ok(()),
        })
    }
}
