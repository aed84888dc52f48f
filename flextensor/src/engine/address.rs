//! Keeps each storage's own pointer leading to its current bytes, for whatever reads it outside an operator.
//!
//! | The weight | Its pointer leads to |
//! |---|---|
//! | has a home that is current | a view of that home, never the device's copy, which may be evicted at any moment |
//! | is resident on the CPU, and has been written or has no home | its resident bytes, which are retired if it is evicted |
//! | streams, and is written | its home, to which each write is passed on when its operator ends |
//! | is converted as it streams, or is on a GPU | nothing, until it is exposed |

use super::store::Store;
use super::weight::Place;
use crate::error::{Error, Result};
use crate::sources::{Home, Span};
use crate::torch::Pointer;
use std::ops::Range;

impl Store {
    pub fn attach(&mut self, id: usize, pointer: Option<Pointer>) {
        self.weights[id].pointer = pointer;
        if self.is_read_in_place(id) && self.weights[id].raw.is_none() {
            self.move_into_arena(id);
        }
        // Only exposing a weight can fail, and the storage then has no address.
        let _ = self.publish(id);
    }

    /// Makes a storage readable for good. No operator may be writing it.
    pub fn expose(&mut self, id: usize) -> Result<()> {
        if !self.is_read_in_place(id) {
            self.write_back(id)?;
        }
        self.weights[id].is_exposed = true;
        let outcome = self.publish(id).and_then(|has_address| {
            let name = &self.weights[id].label.name;
            let no_room = || Error::Device(format!("there is no room to make `{name}` readable outside an operator"));
            has_address.then_some(()).ok_or_else(no_room)
        });
        outcome.inspect_err(|_| self.weights[id].is_exposed = false)
    }

    /// Whether direct reads go to the device's copy while that is the only one.
    fn is_read_in_place(&self, id: usize) -> bool {
        let weight = &self.weights[id];
        let is_own = weight.spot.as_ref().is_some_and(|spot| matches!(spot.place, Place::Own(_)));
        is_own && weight.pointer.is_some() && self.device.traits().is_host
    }

    fn writes_through(&self, id: usize) -> bool {
        let weight = &self.weights[id];
        let has_address = weight.pointer.is_some() && (self.device.traits().is_host || weight.is_exposed);
        has_address && !self.is_read_in_place(id)
    }

    /// libtorch's own memory cannot be retired, so a weight that came in it is copied. Without room it stays there.
    fn move_into_arena(&mut self, id: usize) {
        let len = self.weights[id].label.len;
        let (Some(spot), Ok(block)) = (&mut self.weights[id].spot, self.device.allocate_resident(len)) else { return };
        // SAFETY: both are host memory of that length, and nothing else can reach either yet.
        unsafe { block.span().part(0, len).as_mut().copy_from_slice(Span { address: spot.address, len }.as_ref()) };
        (spot.address, spot.place) = (block.span().address, Place::Own(block));
    }

    /// Points a storage at the weight's current bytes. Says whether they have an address.
    fn publish(&mut self, id: usize) -> Result<bool> {
        let (is_in_place, weight) = (self.is_read_in_place(id), &mut self.weights[id]);
        let Some(pointer) = &mut weight.pointer else { return Ok(false) };
        let found = match &weight.raw {
            Some(raw) => self.device.address_of(raw, weight.is_exposed),
            None => Ok(weight.spot.as_ref().filter(|_| is_in_place).map(|spot| (spot.address, None))),
        };
        let address = found.as_ref().ok().and_then(|found| Some(found.as_ref()?.0));
        // SAFETY: a home and its pointee stay until the weight is written, and resident bytes are retired.
        unsafe { pointer.set(address) };
        weight.pointee = found?.and_then(|(_, pointee)| pointee);
        Ok(address.is_some())
    }

    /// Gives a weight another home, or none. The old one stays until the pointer has left it.
    fn move_home(&mut self, id: usize, home: Option<Home>) {
        let _old = self.weights[id].raw.take();
        home.into_iter().for_each(|home| self.weights[id].set_home(home));
        let _ = self.publish(id);
    }

    /// An operator that holds the weight is about to write it.
    pub fn begin_write(&mut self, id: usize) {
        self.weights[id].mark_written();
        if self.weights[id].raw.is_some() && !self.writes_through(id) {
            self.move_home(id, None);
        }
    }

    /// An operator that holds the weight has written these bytes. If they cannot be passed on, the device has the only copy,
    /// and the cause is reported when that is next in the way.
    pub fn end_write(&mut self, id: usize, bytes: Range<usize>) {
        let weight = &self.weights[id];
        let Some(spot) = weight.spot.as_ref().filter(|_| self.writes_through(id)) else { return };
        let all = Span { address: spot.address, len: weight.label.len };
        let update = |home: Home| {
            // SAFETY: the spot holds the raw bytes. An operator that is writing others will pass those on itself.
            unsafe { self.device.update(&home, all, bytes.clone()) }.is_ok_and(|is_updated| is_updated).then_some(home)
        };
        let updated = weight.raw.as_ref().and_then(|raw| update(raw.raw_home()));
        self.counters.spilled_bytes += if updated.is_some() { bytes.len() } else { all.len } as u64;
        // SAFETY: as above.
        self.move_home(id, updated.or_else(|| unsafe { self.device.store(all) }.ok()));
    }

    /// Gives a weight a home if the device has its only copy. No operator may be writing it, or any if it is resident.
    pub fn write_back(&mut self, id: usize) -> Result<()> {
        if self.weights[id].raw.is_some() {
            return Ok(());
        }
        let is_in_place = self.is_read_in_place(id);
        if is_in_place {
            self.finish_loading();
        }
        let weight = &self.weights[id];
        let Some(spot) = &weight.spot else { return Ok(()) };
        let retired = match &spot.place {
            // SAFETY: by the contract, and no transfer is under way to a resident weight.
            Place::Own(buffer) if is_in_place => unsafe { self.device.retire(&**buffer)? },
            _ => None,
        };
        let (all, must_stay) =
            (Span { address: spot.address, len: weight.label.len }, is_in_place && retired.is_none());
        // SAFETY: the spot holds the raw bytes, since a packed weight has a home; and by the contract.
        let home = retired.map_or_else(|| unsafe { self.device.store(all) }, Ok)?;
        self.counters.spilled_bytes += all.len as u64;
        self.move_home(id, Some(home));
        // Memory that cannot be retired, such as a shared segment's, is kept for the readers that may be in it.
        if must_stay && let Some(Place::Own(buffer)) = self.weights[id].spot.take().map(|spot| spot.place) {
            self.held -= self.device.size(all.len).kept;
            self.weights[id].pointee = Some(buffer);
        }
        Ok(())
    }

    /// Waits for the transfers into resident weights, which may share pages with one that is to be retired.
    fn finish_loading(&mut self) {
        if std::mem::take(&mut self.is_loading) {
            let spots = self.weights.iter().filter_map(|(_, weight)| weight.spot.as_ref());
            let loads =
                spots.filter(|spot| matches!(spot.place, Place::Own(_))).filter_map(|spot| spot.transfer.as_ref());
            // The operator that needs the weight reports a failure.
            loads.for_each(|transfer| drop(transfer.wait()));
        }
    }
}
