//! Keeps each storage's own pointer leading to its current bytes, for whatever reads it outside an operator.
//!
//! | The weight | Its pointer leads to |
//! |---|---|
//! | has a home that is current | a view of that home, never the device's copy, which may be evicted at any moment |
//! | is resident on the CPU, and is dirty | its resident bytes, which a spill remaps onto the spill file |
//! | streams, and is written | its home, to which each write is passed on when its operator ends |
//! | is converted as it streams, or is on a GPU | nothing, until it is exposed |
//!
//! Functions that take the lock must run in turn with the pool's commands, except `begin_write`.

use super::{Copy, Locked, Place, Transfers};
use crate::devices::{Address, Destination, Wanted};
use crate::error::{Error, Result};
use crate::residency::{RangeId, Region};
use crate::sources::{Home, Span};
use crate::torch::Pointer;
use std::any::Any;

pub(super) struct Direct {
    pointer: Pointer,
    /// What the place that it leads to needs, besides the home.
    pointee: Option<Box<dyn Any + Send>>,
    /// It must always lead somewhere, even if that takes a copy.
    is_exposed: bool,
}

impl Transfers {
    pub fn has_pointer(&self, id: RangeId) -> bool {
        self.direct.contains_key(id)
    }

    pub fn is_exposed(&self, id: RangeId) -> bool {
        self.direct.get(id).is_some_and(|direct| direct.is_exposed)
    }

    /// Whether direct reads go to the device's copy while that is the only one.
    pub fn is_read_in_place(&self, id: RangeId) -> bool {
        let is_own = self.copies.get(id).is_some_and(|copy| matches!(copy.place, Place::Own(_)));
        is_own && self.has_pointer(id) && self.device.traits().is_host
    }

    /// Whether each write must be passed on to the home at once.
    pub fn writes_through(&self, id: RangeId) -> bool {
        let has_address = self.direct.get(id).is_some_and(|direct| direct.is_exposed || self.device.traits().is_host);
        let is_streamed = self.copies.get(id).is_some_and(|copy| !matches!(copy.place, Place::Own(_)));
        is_streamed || (has_address && !self.is_read_in_place(id))
    }

    /// Takes charge of a storage's pointer, or gives it up.
    pub fn attach(lock: &mut impl Locked, id: RangeId, pointer: Option<Pointer>) {
        let (this, catalog) = lock.parts();
        let Some(pointer) = pointer else { return drop(this.direct.remove(id)) };
        this.direct.insert(id, Direct { pointer, pointee: None, is_exposed: false });
        // libtorch's own memory cannot be remapped, so a weight that came in it is copied. Without room it stays there.
        if this.is_read_in_place(id)
            && catalog[id].raw.is_none()
            && let Copy { place: Place::Own(memory), address, .. } = &this.copies[id]
        {
            let (memory, old) = (memory.clone(), Span { address: *address, len: memory.len() });
            lock.parts().0.copies[id].address = lock.unlocked(|device| {
                let Ok(block) = device.allocate(Wanted::Weight(old.len)) else { return old.address };
                let new = block.span().part(0, old.len);
                // SAFETY: both are host memory of that length, and no operator can reach either yet.
                unsafe { new.as_mut().copy_from_slice(old.as_ref()) };
                memory.swap(Some(block));
                new.address
            });
        }
        // Only exposing a weight can fail.
        let _ = Self::publish(lock, id);
    }

    /// Makes a storage readable for good. It must be read in place, or clean.
    pub fn expose(lock: &mut impl Locked, id: RangeId) -> Result<()> {
        let set = |this: &mut Self, value| this.direct.get_mut(id).into_iter().for_each(|it| it.is_exposed = value);
        set(lock.parts().0, true);
        let outcome = Self::publish(lock, id);
        let (this, catalog) = lock.parts();
        set(this, matches!(outcome, Ok(true)));
        let name = &catalog[id].label.name;
        let no_room = || Error::Device(format!("there is no room to make `{name}` readable outside an operator"));
        outcome?.then_some(()).ok_or_else(no_room)
    }

    /// Points a storage at the weight's current bytes. Says whether they have an address.
    fn publish(lock: &mut impl Locked, id: RangeId) -> Result<bool> {
        let (this, catalog) = lock.parts();
        let found: Result<Option<Address>> = match catalog[id].raw.clone().filter(|_| this.has_pointer(id)) {
            Some(raw) if this.is_exposed(id) => lock.unlocked(|device| device.address_of(&raw, true)),
            Some(raw) => this.device.address_of(&raw, false),
            None => Ok(this.is_read_in_place(id).then(|| (this.copies[id].address, None))),
        };
        let Some(direct) = lock.parts().0.direct.get_mut(id) else { return Ok(false) };
        let address = found.as_ref().ok().and_then(|found| Some(found.as_ref()?.0));
        // SAFETY: a home and its pointee stay until the weight is written, and resident bytes are remapped.
        unsafe { direct.pointer.set(address) };
        direct.pointee = found?.and_then(|(_, pointee)| pointee);
        Ok(address.is_some())
    }

    /// A weight's home lacks some of its bytes, so direct reads must fail until it has them.
    pub(super) fn withdraw_pointer(&mut self, id: RangeId) {
        // SAFETY: a pointer may always lead nowhere.
        self.direct.get_mut(id).into_iter().for_each(|direct| unsafe { direct.pointer.set(None) });
    }

    /// Lets `work` move a weight's home without a write. What the pointer led to stays until the next one, for its readers.
    pub(super) fn keeping_pointee<L: Locked, T>(lock: &mut L, id: RangeId, work: impl FnOnce(&mut L) -> T) -> T {
        let (this, catalog) = lock.parts();
        let kept = (catalog[id].raw.clone(), this.direct.get_mut(id).and_then(|direct| direct.pointee.take()));
        let outcome = work(lock);
        if let Some(direct) = lock.parts().0.direct.get_mut(id) {
            direct.pointee = Some(Box::new((kept, direct.pointee.take())));
        }
        outcome
    }

    /// Gives a weight another home, or none. The old one stays until the pointer has left it.
    pub(super) fn move_home(lock: &mut impl Locked, id: RangeId, home: Option<Home>) {
        let old = lock.parts().1.set_home(id, home);
        let _ = Self::publish(lock, id);
        old.into_iter().for_each(|old| lock.unlocked(|_| drop(old)));
    }

    /// An operator that has the weight pinned is about to write it, and it does not write through.
    pub fn begin_write(lock: &mut impl Locked, id: RangeId) {
        if lock.parts().1[id].raw.is_some() {
            Self::move_home(lock, id, None);
        }
    }

    /// Passes some bytes on to the home, or all if there is none. After an error the device has the only copy. If the weight
    /// is read in place, no operator may be running, and it must be evicted next.
    pub(super) fn spill(lock: &mut impl Locked, id: RangeId, bytes: Option<Region>) -> Result<()> {
        let (this, catalog) = lock.parts();
        let (raw, is_in_place) = (catalog[id].raw.as_ref(), this.is_read_in_place(id));
        let Some(copy) = this.copies.get(id).filter(|_| raw.is_none() || bytes.is_some()) else { return Ok(()) };
        let home = raw.and_then(|raw| raw.home_to_write());
        let all = Span { address: copy.address, len: catalog[id].label.len };
        let own = if let (Place::Own(memory), true) = (&copy.place, is_in_place) { Some(memory.clone()) } else { None };
        // Weights that are being loaded may share pages with one that is remapped.
        let loads = this.copies.values().filter(|copy| matches!(copy.place, Place::Own(_)));
        let loads = (is_in_place && std::mem::take(&mut this.is_loading)).then_some(loads).into_iter().flatten();
        let loads: Vec<_> = loads.filter_map(|copy| copy.transfer.clone()?.ok()).collect();
        let spilled = lock.unlocked(|device| {
            loads.iter().for_each(|load| drop(load.wait()));
            // SAFETY: the copy holds the raw bytes. An operator that is writing others will pass those on itself.
            let spill = |to: Destination| unsafe { device.spill(all, to) };
            if let Some((home, bytes)) = home.as_ref().zip(bytes)
                && let Ok(Some(home)) = spill(Destination::Existing(home, bytes))
            {
                return Ok((home, bytes.bytes(), None));
            }
            let remapped = own.as_ref().and_then(|own| own.with_buffer(|buffer| spill(Destination::Remapped(buffer))));
            match remapped.transpose()?.flatten() {
                Some(home) => Ok((home, all.len, None)),
                // Memory that cannot be remapped, such as a shared segment's, is kept for the readers that may be in it.
                None => spill(Destination::New).map(|home| {
                    (home.expect("a device can always make a new home"), all.len, own.and_then(|own| own.swap(None)))
                }),
            }
        });
        Self::move_home(lock, id, spilled.as_ref().ok().map(|(home, ..)| home.clone()));
        let ((_, len, kept), (this, _)) = (spilled?, lock.parts());
        this.counters.spilled_bytes += len as u64;
        this.direct.get_mut(id).zip(kept).into_iter().for_each(|(direct, kept)| direct.pointee = Some(kept));
        Ok(())
    }
}
