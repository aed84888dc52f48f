//! One weight's way into the CPU's memory.

use crate::devices::{Fetch, Stamp, Transfer};
use crate::error::Result;
use crate::sources::{Batch, Extent, Home, Job, PAGE, Pool, STRETCH, Span, Supply};
use crate::sync::Mutex;
use crate::torch;
use std::sync::Arc;

/// Bytes that one thread moves into alignment at a time.
const SHIFTED_PART: usize = 256 << 10;

pub struct Read {
    /// Where the bytes will be.
    pub address: usize,
    batch: Arc<Batch>,
    /// Where they land, if that is elsewhere, until they have been moved.
    misplaced: Mutex<Option<Span>>,
}

impl Read {
    /// # Safety
    ///
    /// As for `Device::fetch`.
    pub unsafe fn start(pool: &Pool, Fetch { cargo, into, turn, recurs }: Fetch, metered: usize) -> Self {
        let supply = cargo.supply();
        if let Supply::Stored(Home::File(extent)) = &supply
            && recurs
            && extent.conversion.is_none()
            // SAFETY: passed on to the caller.
            && let Some((jobs, landed)) = unsafe { in_place(extent, cargo.len, into) }
        {
            let turn = if extent.file.is_direct() { turn } else { turn.for_busy_jobs() };
            let excess = landed.address % cargo.alignment;
            let misplaced = Mutex::new((excess > 0).then_some(landed));
            return Self { address: landed.address - excess, batch: pool.submit(jobs, None, turn, metered), misplaced };
        }
        // SAFETY: passed on to the caller.
        let jobs = unsafe { supply.jobs(into.part(0, cargo.len)) };
        let batch = pool.submit(jobs, None, turn.for_busy_jobs(), metered);
        Self { address: into.address, batch, misplaced: Mutex::new(None) }
    }
}

/// Jobs that read the whole pages around an extent straight into `into`, and where its `len` bytes land. `None` if the
/// pages would not fit.
///
/// # Safety
///
/// `into` is host memory that is left to the jobs until they have run or been dropped.
unsafe fn in_place(extent: &Extent, len: usize, into: Span) -> Option<(Vec<Job>, Span)> {
    let skew = extent.offset as usize % PAGE;
    let (start, needed) = (into.address.next_multiple_of(PAGE), skew + len);
    let pages = Span { address: start, len: needed.next_multiple_of(PAGE) };
    let job = |at: usize| -> Job {
        let (extent, part) = (extent.clone(), pages.part(at, STRETCH.min(pages.len - at)));
        let offset = extent.offset - skew as u64 + at as u64;
        // SAFETY: by the contract, and the jobs' parts are disjoint.
        Box::new(move || extent.file.read(offset, unsafe { part.as_mut() }, part.len.min(needed - at)))
    };
    let fits = start + pages.len <= into.address + into.len;
    fits.then(|| ((0..pages.len).step_by(STRETCH).map(job).collect(), pages.part(skew, len)))
}

impl Transfer for Read {
    fn wait(&self) -> Result<()> {
        self.batch.wait()?;
        let mut misplaced = self.misplaced.lock();
        if let Some(landed) = *misplaced {
            // SAFETY: the reads have ended, and no operator sees the bytes before this returns.
            unsafe { shift(landed, landed.address - self.address)? };
            *misplaced = None;
        }
        Ok(())
    }

    fn has_arrived(&self) -> bool {
        self.batch.has_succeeded() && self.misplaced.lock().is_none()
    }

    fn abandon(&self) {
        self.batch.abandon();
    }

    fn times(&self) -> Option<[Stamp; 2]> {
        self.batch.times().map(|times| times.map(Stamp::Host))
    }
}

/// Moves bytes down by a few places, on libtorch's threads. Other threads would take cores from an operator, whose
/// threads all wait for the slowest. These also leave the bytes in the cache for it.
///
/// # Safety
///
/// `bytes` and the `by` bytes before them are host memory that nothing else uses.
unsafe fn shift(bytes: Span, by: usize) -> Result<()> {
    let part = |index: usize| {
        let start = index * SHIFTED_PART;
        Span { address: bytes.address - by + start, len: SHIFTED_PART.min(bytes.len - start) }
    };
    let count = bytes.len.div_ceil(SHIFTED_PART);
    // The bytes that end up last in one part lie at first in the next, where another thread may overwrite them.
    let tail = |part: Span| Span { address: part.address + part.len.max(by), len: by.min(part.len) };
    // SAFETY: by the contract.
    let tails: Vec<u8> = (0..count).flat_map(|index| unsafe { tail(part(index)).as_ref() }).copied().collect();
    torch::parallel(count, |indices| {
        for index in indices {
            // SAFETY: by the contract, and the parts are disjoint.
            let part = unsafe { part(index).as_mut() };
            let tail = by.min(part.len());
            part.copy_within(tail.., 0);
            let start = part.len() - tail;
            part[start..].copy_from_slice(&tails[index * by..][..tail]);
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shifting_keeps_every_byte_whatever_the_last_part_holds() {
        for (len, by) in
            [0, 1, 5, 63, 64, 1000].into_iter().flat_map(|rest| [1, 8, 63].map(|by| (3 * SHIFTED_PART + rest, by)))
        {
            let original: Vec<_> = (0..by + len).map(|at| (at % 251) as u8).collect();
            let mut memory = original.clone();
            // SAFETY: the memory is ours.
            unsafe { shift(Span { address: memory.as_mut_ptr() as usize + by, len }, by) }.unwrap();
            assert!(memory[..len] == original[by..], "{len} bytes by {by}");
        }
    }
}
