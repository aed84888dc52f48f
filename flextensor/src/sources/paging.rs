//! Lets a kernel use a weight where it lies in its file. The operating system pages it in, and a thread takes the pages out
//! of the process's memory again as the kernel goes.

use super::home::Extent;
use super::mapping::Mapping;
use super::memory::{PAGE, Span};
use crate::error::Result;
use rustix::mm::{self, Advice};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// A kernel gets through a few megabytes in this time.
const TRIM_INTERVAL: Duration = Duration::from_micros(500);

/// What an operator does with a weight that stays in its home.
#[derive(Clone, Copy)]
pub struct Usage {
    /// The bytes that it goes through. `None` if it picks a few rows.
    pub bytes: Option<usize>,
    pub is_written: bool,
    /// What the weight's address must be a multiple of, up to 64.
    pub alignment: usize,
}

pub struct Paged {
    address: usize,
    extent: Extent,
    len: usize,
    /// The whole pages around the weight.
    pages: Span,
    /// Set if the weight is written. Reads go through the view that the file keeps.
    writable: Option<Mapping>,
    /// What stops the thread when it is dropped, and what waits for that.
    trimmer: Option<(Sender<()>, JoinHandle<()>)>,
    may_end: Option<Instant>,
}

impl Paged {
    /// `None` unless the file has the bytes as the kernel needs them, and can be mapped. One that is written must be in the
    /// spill file.
    pub fn new(extent: &Extent, len: usize, usage: Usage) -> Result<Option<Self>> {
        let Extent { file, offset, conversion, .. } = extent;
        if conversion.is_some() || !offset.is_multiple_of(usage.alignment as u64) || !file.is_protected() {
            return Ok(None);
        }
        let writable = usage.is_written.then(|| file.writable_view(*offset, len)).transpose()?;
        let address = writable.as_ref().map(|view| view.span().address).or_else(|| file.address(*offset, len));
        let Some(address) = address else { return Ok(None) };
        let pages = Span { address: address / PAGE * PAGE, len: (address % PAGE + len).next_multiple_of(PAGE) };
        // With huge pages, reads are larger and faults fewer.
        let advice = match usage.bytes {
            Some(bytes) if bytes >= len / 2 => [Advice::Sequential, Advice::LinuxHugepage],
            Some(_) => [Advice::Normal, Advice::LinuxNoHugepage],
            None => [Advice::Random, Advice::LinuxNoHugepage],
        };
        advice.into_iter().for_each(|advice| advise(pages, advice));
        let (stop, stopped) = mpsc::channel();
        let trim = move || {
            crate::sync::prefer_short_slices();
            while stopped.recv_timeout(TRIM_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                advise(pages, Advice::LinuxDontNeed);
            }
        };
        let trimmer =
            thread::Builder::new().name("flextensor-page".into()).spawn(trim).ok().map(|thread| (stop, thread));
        let may_end = usage.bytes.and_then(|bytes| file.book(bytes));
        Ok(Some(Self { address, extent: extent.clone(), len, pages, writable, trimmer, may_end }))
    }

    pub fn address(&self) -> usize {
        self.address
    }
}

fn advise(pages: Span, advice: Advice) {
    // SAFETY: the pages are a shared view of a file, which keeps their bytes. The view outlives the thread that trims it.
    let _ = unsafe { mm::madvise(pages.address as _, pages.len, advice) };
}

impl Drop for Paged {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.trimmer.take() {
            drop(stop);
            let _ = thread.join();
        }
        for advice in [Advice::LinuxDontNeed, Advice::Normal, Advice::LinuxNoHugepage] {
            advise(self.pages, advice);
        }
        // Pages that cannot be written stay in the page cache, where later reads find them.
        let _ = self.extent.file.flush(self.extent.offset, self.len, self.writable.is_some());
        thread::sleep(self.may_end.map_or(Duration::ZERO, |end| end.saturating_duration_since(Instant::now())));
    }
}
