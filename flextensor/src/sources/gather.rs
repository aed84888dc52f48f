//! Serves runs of tiny weights from a few larger reads, since a read of 4 KiB costs nearly as much as one of 256.

use super::file::DataFile;
use super::home::Extent;
use super::memory::{Memory, PAGE};
use crate::error::Result;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

const LARGEST_WEIGHT: usize = 32 << 10;
const STRETCH: usize = 256 << 10;
/// A model's order may run through this many places in its files at once.
const PLACES: usize = 4;

/// A stretch of a file, which is read once a second weight in it is wanted.
struct Place {
    file: Weak<DataFile>,
    start: u64,
    bytes: Option<Memory>,
}

#[derive(Default)]
pub struct Gatherer {
    /// The most recently used first.
    places: VecDeque<Place>,
    spare: Option<Memory>,
}

impl Gatherer {
    /// Fills `out` if it is tiny and lies near a recent one. Otherwise it is better read in the background.
    pub fn read(&mut self, extent: &Extent, out: &mut [u8]) -> Result<bool> {
        // The spill file's ranges are written again.
        if out.len() > LARGEST_WEIGHT || extent.conversion.is_some() || extent.lease.is_some() {
            return Ok(false);
        }
        let (file, start) = (Arc::downgrade(&extent.file), extent.offset / STRETCH as u64 * STRETCH as u64);
        let at = self.places.iter().position(|place| place.start == start && place.file.ptr_eq(&file));
        let Some(mut place) = at.and_then(|at| self.places.remove(at)) else {
            let oldest = (self.places.len() == PLACES).then(|| self.places.pop_back()).flatten();
            self.spare = oldest.and_then(|oldest| oldest.bytes).or(self.spare.take());
            self.places.push_front(Place { file, start, bytes: None });
            return Ok(false);
        };
        if place.bytes.is_none() {
            let mut bytes = self.spare.take().map_or_else(|| Memory::pages(STRETCH + LARGEST_WEIGHT), Ok)?;
            let len = (STRETCH + LARGEST_WEIGHT).min((extent.file.len() - start) as usize);
            extent.file.read(start, &mut bytes.as_mut()[..len.next_multiple_of(PAGE)], len)?;
            place.bytes = Some(bytes);
        }
        let skew = (extent.offset - start) as usize;
        place.bytes.iter_mut().for_each(|bytes| out.copy_from_slice(&bytes.as_mut()[skew..skew + out.len()]));
        self.places.push_front(place);
        Ok(true)
    }
}
