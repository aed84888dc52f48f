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
    /// The addresses are set.
    Bound,
    /// A transfer must be waited for, or a range unpacked.
    Unprepared,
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

impl Preparation {
    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty() && self.unpacked_bytes == 0
    }
}

impl Transfers {
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.memory.len()
    }

    /// Where a raw range is, if it has arrived in memory of its own.
    #[inline]
    pub fn resident_address(&self, id: RangeId) -> Option<usize> {
        let copy = self.copies.get(id).filter(|copy| copy.transfer.is_none() && !copy.is_packed)?;
        (matches!(copy.place, Place::Own(_)) && copy.address.is_multiple_of(ALIGNMENT)).then_some(copy.address)
    }

    /// Sets the addresses of pinned ranges whose commands have finished, if nothing else has to come first.
    #[inline]
    pub fn bind(&mut self, accesses: &mut [Access], is_timed: bool) -> Readiness {
        let mut readiness = Readiness::Bound;
        for access in accesses {
            let copy = &mut self.copies[access.id];
            // A timed first use goes through the transfer even if it has ended, so that it is recorded.
            copy.transfer
                .take_if(|it| !(is_timed && copy.is_fresh) && it.as_ref().is_ok_and(|transfer| transfer.has_arrived()));
            access.address = copy.address;
            if copy.is_packed && self.scratch.users > 0 && self.scratch.address_of(access.id).is_none() {
                return Readiness::Blocked;
            } else if !(copy.is_packed || access.takes_any_alignment || copy.address.is_multiple_of(ALIGNMENT))
                && !matches!(copy.place, Place::Home(_))
            {
                return Readiness::Misaligned(access.id);
            } else if copy.is_packed || copy.transfer.is_some() {
                readiness = Readiness::Unprepared;
            }
        }
        readiness
    }

    /// Binds ranges that were unprepared. `end_use` must follow, even after an error.
    pub fn prepare(lock: &mut impl Locked, accesses: &mut [Access], timed: Option<&mut Preparation>) -> Result<()> {
        let ((this, catalog), is_timed, untimed) = (lock.parts(), timed.is_some(), &mut Preparation::default());
        let (prepared, is_packed) = (timed.unwrap_or(untimed), accesses.iter().any(|it| this.copies[it.id].is_packed));
        this.scratch.users += u32::from(is_packed);
        prepared.transfers.clear();
        for &Access { id, .. } in &*accesses {
            let copy = &mut this.copies[id];
            let is_first = std::mem::take(&mut copy.is_fresh);
            if let Some(transfer) = copy.transfer.clone().transpose().map_err(|error| *error)? {
                let bytes = if is_first && is_timed { catalog[id].form_len(copy.is_packed) as u64 } else { 0 };
                prepared.transfers.push((id, transfer, bytes));
            }
        }
        if is_packed {
            Self::unpack(lock, accesses, prepared, is_timed)?;
            let scratch = &lock.parts().0.scratch;
            accesses
                .iter_mut()
                .for_each(|access| access.address = scratch.address_of(access.id).unwrap_or(access.address));
            return Ok(());
        }
        lock.unlocked(|_| prepared.transfers.iter().try_for_each(|(_, transfer, _)| transfer.wait()))
    }

    fn unpack(lock: &mut impl Locked, accesses: &[Access], prepared: &mut Preparation, is_timed: bool) -> Result<()> {
        let (Self { scratch, copies, device, .. }, catalog) = lock.parts();
        let packed = || accesses.iter().map(|access| access.id).filter(|&id| copies[id].is_packed);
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
    #[inline]
    pub fn end_use(&mut self, accesses: &[Access]) -> Result<()> {
        if self.ring.len() == 0 && self.scratch.users == 0 {
            return Ok(());
        }
        let (device, mut is_packed) = (&*self.device, false);
        let extend = |last_use: &mut Option<Mark>| {
            last_use.iter().try_for_each(|mark| device.wait(Queue::Operators, mark))?;
            device.mark().map(|mark| *last_use = mark)
        };
        let mut outcome = Ok(());
        for access in accesses {
            let copy = &mut self.copies[access.id];
            is_packed |= copy.is_packed;
            if let Place::Ring(_, last_use) = &mut copy.place {
                outcome = outcome.and(extend(last_use));
            }
        }
        self.scratch.users -= u32::from(is_packed);
        if is_packed { outcome.and(extend(&mut self.scratch.last_use)) } else { outcome }
    }
}
