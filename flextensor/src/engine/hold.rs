//! Holds an operator's weights on the device: all of them, or none.

use super::store::Store;
use super::weight::{ALIGNMENT, Place, Weight};
use crate::devices::{Device, Stamp, Transfer};
use crate::error::Result;
use crate::sources::{Cargo, Span};
use crate::torch::Access;
use smallvec::SmallVec;
use std::sync::Arc;

pub enum Attempt {
    Held(Preparation),
    /// Other operators are in the way.
    Busy,
    /// The plan has no room for these weights together, or has packed one that is to be written.
    NeedsPlan,
}

/// What must still happen before held weights can be bound. It needs no lock.
#[derive(Default)]
pub struct Preparation {
    pub transfers: SmallVec<(usize, Arc<dyn Transfer>), 2>,
    unpacks: SmallVec<(Arc<Cargo>, usize, Span), 1>,
}

impl Preparation {
    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty() && self.unpacks.is_empty()
    }

    pub fn unpacked_bytes(&self) -> u64 {
        self.unpacks.iter().filter_map(|(cargo, ..)| cargo.shape()).map(|shape| shape.raw_bytes as u64).sum()
    }

    /// If `timed` and anything is unpacked, returns the moment at which that began.
    pub fn run(&self, device: &dyn Device, timed: bool) -> Result<Option<Stamp>> {
        self.transfers.iter().try_for_each(|(_, transfer)| transfer.wait())?;
        let arrived = (timed && !self.unpacks.is_empty()).then(|| device.stamp());
        for (cargo, from, into) in &self.unpacks {
            // SAFETY: the packed bytes have arrived and are held, and `plan_unpacks` gave us this part of the scratch.
            unsafe { device.unpack(cargo.shape().expect("a packed spot has a shape"), *from, *into)? };
        }
        Ok(arrived)
    }
}

/// Whether a weight lies on the device at an address that this operator's kernel may not take.
pub fn is_misaligned(weight: &Weight, access: &Access) -> bool {
    let address = weight.spot.as_ref().filter(|spot| spot.packed.is_none()).map_or(0, |spot| spot.address);
    !access.takes_any_alignment && !address.is_multiple_of(ALIGNMENT)
}

impl Store {
    /// `is_alone` says that no other operator holds anything.
    pub fn hold(&mut self, operands: &[Access], is_alone: bool) -> Result<Attempt> {
        let (mut is_absent, mut is_packed) = (false, false);
        for operand in operands {
            let weight = &mut self.weights[operand.id];
            if weight.holds > 0 && (!weight.is_bound || weight.loan.is_some()) {
                return Ok(Attempt::Busy);
            }
            if operand.written.is_some() && weight.choice.packed {
                weight.label.layout = None;
                return Ok(Attempt::NeedsPlan);
            }
            weight.label.takes_any_alignment &= operand.takes_any_alignment;
            is_packed |= weight.choice.packed;
            match (is_misaligned(weight, operand), weight.holds) {
                (false, _) => {}
                (true, 0) => self.evict(operand.id)?,
                (true, _) => return Ok(Attempt::Busy),
            }
            is_absent |= self.weights[operand.id].spot.is_none();
        }
        if is_packed && self.scratch.contents.iter().any(|&(id, _)| self.weights[id].holds > 0) {
            return Ok(Attempt::Busy);
        }

        operands.iter().for_each(|operand| self.weights[operand.id].holds += 1);
        let mut preparation = Preparation::default();
        let mut fits = if is_absent { self.fetch_all(operands) } else { Ok(true) };
        if is_alone && matches!(fits, Ok(false)) {
            // They may be lying in each other's way.
            fits = self.empty_ring().and_then(|()| self.fetch_all(operands));
        }
        if is_packed && matches!(fits, Ok(true)) {
            fits = self.plan_unpacks(operands, &mut preparation);
        }
        if !matches!(fits, Ok(true)) {
            operands.iter().for_each(|operand| self.weights[operand.id].holds -= 1);
            return fits.map(|_| if is_alone { Attempt::NeedsPlan } else { Attempt::Busy });
        }
        for operand in operands {
            let Some(spot) = &mut self.weights[operand.id].spot else { continue };
            // The first use goes through the transfer even if it has ended, so that it is recorded.
            if !std::mem::take(&mut spot.is_fresh) {
                spot.transfer.take_if(|transfer| transfer.has_arrived());
            }
            preparation.transfers.extend(spot.transfer.clone().map(|transfer| (operand.id, transfer)));
        }
        Ok(Attempt::Held(preparation))
    }

    /// Holds weights that need no preparation. Another operator may have made it on another stream, so this one waits too.
    pub fn share(&mut self, operands: &mut [Access]) -> Result<()> {
        for spot in operands.iter().filter_map(|operand| self.weights[operand.id].spot.as_ref()) {
            spot.transfer.iter().try_for_each(|transfer| transfer.wait())?;
            if spot.packed.is_some() {
                self.device.compute_after(&self.scratch.fence)?;
            }
        }
        self.take(operands);
        Ok(())
    }

    /// Holds weights that have arrived for every stream.
    #[inline]
    pub fn take(&mut self, operands: &mut [Access]) {
        operands.iter().for_each(|operand| self.weights[operand.id].holds += 1);
        self.bind(operands);
    }

    fn fetch_all(&mut self, operands: &[Access]) -> Result<bool> {
        for operand in operands {
            if self.weights[operand.id].spot.is_none() && !self.fetch(operand.id, true)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Lays the packed operands out in the scratch, unless they are there already. `false` if they do not fit.
    fn plan_unpacks(&mut self, operands: &[Access], preparation: &mut Preparation) -> Result<bool> {
        let ids: SmallVec<_, 2> =
            operands.iter().map(|operand| operand.id).filter(|&id| self.weights[id].choice.packed).collect();
        self.device.compute_after(&self.scratch.fence)?;
        if ids.iter().all(|&id| self.unpacked_at(id).is_some()) {
            return Ok(true);
        }
        let (scratch, mut offset) = (self.scratch()?, 0);
        self.scratch.contents.clear();
        for id in ids {
            let weight = &self.weights[id];
            let len = self.device.size(weight.label.len).slot as usize;
            let Some((spot, cargo)) = weight.spot.as_ref().and_then(|spot| Some((spot, spot.packed.clone()?))) else {
                continue;
            };
            if offset + len > scratch.len {
                self.scratch.contents.clear();
                return Ok(false);
            }
            preparation.unpacks.push((cargo, spot.address, scratch.part(offset, len)));
            self.scratch.contents.push((id, scratch.address + offset));
            offset += len;
        }
        Ok(true)
    }

    fn unpacked_at(&self, id: usize) -> Option<usize> {
        self.scratch.contents.iter().find(|(unpacked, _)| *unpacked == id).map(|&(_, address)| address)
    }

    /// Lets other streams wait for what this one has just unpacked.
    pub fn fence_scratch(&mut self, preparation: &Preparation) -> Result<()> {
        if !preparation.unpacks.is_empty() {
            self.scratch.fence = self.device.fence(None)?;
        }
        Ok(())
    }

    /// Gives an operator the addresses of held weights whose preparation has run.
    pub fn bind(&mut self, operands: &mut [Access]) {
        for operand in operands {
            if operand.written.is_some() {
                self.begin_write(operand.id);
            }
            let unpacked = self.unpacked_at(operand.id);
            let weight = &mut self.weights[operand.id];
            self.streams_trained |= operand.trains && !weight.stays && !weight.choice.resident;
            weight.stays |= operand.trains;
            weight.is_bound = true;
            let lent = weight.loan.as_ref().map(|loan| loan.span().address);
            let address = lent.or(unpacked).or(weight.spot.as_ref().map(|spot| spot.address));
            operand.address = address.expect("a held weight is on the device");
        }
    }

    /// Ends a hold. Says whether a slot in the ring came free.
    pub fn let_go(&mut self, operands: &[Access]) -> Result<bool> {
        let mut shared = SmallVec::<usize, 4>::new();
        for operand in operands {
            let weight = &mut self.weights[operand.id];
            weight.holds -= 1;
            if weight.holds == 0 {
                (weight.is_bound, weight.loan) = (false, None);
            }
            if weight.spot.as_ref().is_some_and(|spot| spot.packed.is_some() || matches!(spot.place, Place::Ring(_))) {
                shared.push(operand.id);
            }
        }
        let mut frees_slot = false;
        for id in shared {
            let Some(spot) = &mut self.weights[id].spot else { continue };
            if spot.packed.is_some() {
                self.device.compute_after(&self.scratch.fence)?;
            }
            let fence = self.device.fence(spot.fence.take())?;
            if spot.packed.is_some() {
                self.scratch.fence = fence.clone();
            }
            if matches!(spot.place, Place::Ring(_)) {
                (spot.fence, frees_slot) = (fence, true);
            }
        }
        Ok(frees_slot)
    }

    /// Undoes a hold whose preparation failed, so that the next attempt starts afresh.
    pub fn give_up(&mut self, operands: &[Access]) -> Result<()> {
        self.let_go(operands)?;
        self.scratch.contents.retain(|(id, _)| self.weights[*id].holds > 0);
        for operand in operands {
            let weight = &self.weights[operand.id];
            if weight.holds == 0 && weight.raw.is_some() {
                self.discard(operand.id)?;
            }
        }
        Ok(())
    }
}
