//! One weight's way into the CPU's memory.

use crate::devices::{Begun, Fetch, Stamp, Transfer};
use crate::error::Result;
use crate::sources::{Batch, Extent, Form, Home, Job, PAGE, Pool, STRETCH, Span, Supply, Turn};
use crate::sync::Mutex;
use crate::torch;
use std::sync::Arc;

/// Bytes that one thread moves into alignment at a time.
const SHIFTED_PART: usize = 256 << 10;

pub struct Read {
    /// Where the bytes will be.
    pub address: usize,
    batch: Arc<Batch>,
    /// Reads the part that the batch leaves out.
    earlier: Option<Arc<dyn Transfer>>,
    /// Where the bytes land, if that is elsewhere, until they have been moved.
    misplaced: Mutex<Option<Span>>,
}

impl Read {
    fn new(address: usize, batch: Arc<Batch>, begun: Option<Begun>) -> Self {
        Self { address, batch, earlier: begun.map(|begun| begun.transfer), misplaced: Mutex::new(None) }
    }

    /// # Safety
    ///
    /// As for `Device::fetch`.
    pub unsafe fn start(
        pool: &Pool,
        Fetch { form, into, alignment, turn, recurs, begun, .. }: Fetch,
        metered: usize,
    ) -> Self {
        let supply = form.supply();
        let Some(pages) = Pages::of(&supply, form.len, into).filter(|_| recurs) else {
            begun.iter().for_each(|begun| begun.transfer.abandon());
            // SAFETY: passed on to the caller.
            let jobs = unsafe { supply.jobs(into.part(0, form.len)) };
            return Self::new(into.address, pool.submit(jobs, None, turn.for_busy_jobs(), metered), None);
        };
        let done = begun.as_ref().map(|begun| begun.part);
        let turn = if pages.extent.file.is_direct() { turn } else { turn.for_busy_jobs() };
        let metered = metered.saturating_sub(done.map_or(0, |done| done.len));
        // SAFETY: passed on to the caller.
        let batch = pool.submit(unsafe { pages.jobs(pages.span, done) }, None, turn, metered);
        let excess = pages.landed.address % alignment;
        let misplaced = Mutex::new((excess > 0).then_some(pages.landed));
        Self { misplaced, ..Self::new(pages.landed.address - excess, batch, begun) }
    }

    /// Reads the whole pages that are `free` and have not been `begun`, if the form can be read straight in.
    ///
    /// # Safety
    ///
    /// As for `Device::fetch`.
    pub unsafe fn begin(pool: &Pool, form: &Form, into: Span, free: Span, begun: Option<Begun>) -> Begun {
        let (supply, done) = (form.supply(), begun.as_ref().map(|begun| begun.part));
        let wider = Pages::of(&supply, form.len, into).and_then(|pages| {
            let start = free.address.next_multiple_of(PAGE).max(pages.span.address);
            let len = (free.end() / PAGE * PAGE).min(pages.span.end()).saturating_sub(start);
            let more = len.checked_sub(done.map_or(0, |done| done.len)).filter(|more| *more > 0)?;
            let part = Span { address: start, len };
            // SAFETY: passed on to the caller.
            Some((part, unsafe { pages.jobs(part, done) }, more))
        });
        let (part, jobs, more) = wider.unwrap_or((done.unwrap_or(Span { len: 0, ..free }), Vec::new(), 0));
        Begun {
            part,
            transfer: Arc::new(Self::new(part.address, pool.submit(jobs, None, Turn::Behind(0), more), begun)),
        }
    }
}

/// The whole pages around an extent, as they lie in a slot into which they are read straight.
struct Pages<'a> {
    extent: &'a Extent,
    span: Span,
    /// The weight's own bytes.
    landed: Span,
}

impl<'a> Pages<'a> {
    /// `None` if a file does not hold the bytes as they are, or the pages would not fit.
    fn of(supply: &'a Supply, len: usize, into: Span) -> Option<Self> {
        let Supply::Stored(Home::File(extent @ Extent { conversion: None, .. })) = supply else { return None };
        let skew = extent.offset as usize % PAGE;
        let span = Span { address: into.address.next_multiple_of(PAGE), len: (skew + len).next_multiple_of(PAGE) };
        (span.end() <= into.end()).then(|| Self { extent, span, landed: span.part(skew, len) })
    }

    /// Jobs that read some of the pages, less those among them that are `done`.
    ///
    /// # Safety
    ///
    /// `wanted` is host memory that is left to the jobs until they have run or been dropped.
    unsafe fn jobs(&self, wanted: Span, done: Option<Span>) -> Vec<Job> {
        let done = done.filter(|done| done.len > 0).unwrap_or(Span { len: 0, ..wanted });
        let job = |part: Span| -> Job {
            let (extent, needed) = (self.extent.clone(), part.len.min(self.landed.end() - part.address));
            let offset = extent.offset + part.address as u64 - self.landed.address as u64;
            // SAFETY: by the contract, and the jobs' parts are disjoint.
            Box::new(move || extent.file.read(offset, unsafe { part.as_mut() }, needed))
        };
        let stretches = |(start, end): (usize, usize)| {
            (start..end).step_by(STRETCH).map(move |address| Span { address, len: STRETCH.min(end - address) })
        };
        [(wanted.address, done.address), (done.end(), wanted.end())].into_iter().flat_map(stretches).map(job).collect()
    }
}

impl Transfer for Read {
    fn wait(&self) -> Result<()> {
        self.earlier.iter().try_for_each(|earlier| earlier.wait())?;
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
        self.batch.has_succeeded()
            && self.earlier.iter().all(|earlier| earlier.has_arrived())
            && self.misplaced.lock().is_none()
    }

    fn abandon(&self) {
        self.batch.abandon();
        self.earlier.iter().for_each(|earlier| earlier.abandon());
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
