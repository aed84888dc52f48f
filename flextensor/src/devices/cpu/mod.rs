//! The CPU: streams from disk to RAM.

mod bundle;
mod read;

use super::{Begun, Buffer, Capacity, Device, Fetch, Traits, Transfer, host_memory};
use crate::codec::{self, Isa, Shape};
use crate::error::{Error, Result};
use crate::planner::{Link, Size, Unpacking};
use crate::sources::{Cargo, Home, HostBytes, Job, Memory, PAGE, Pool, Span, Spill, TINY, Turn};
use crate::torch::{self, Rows};
use bundle::Bundler;
use read::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Enough to keep a disk's queue filled while some wait for a core.
const READERS: usize = 4;
/// From this size on, a slot has room for the whole pages around a weight, so that it can be read straight in.
const SMALLEST_IN_PLACE: usize = 256 << 10;

/// Rows nearer to each other than this are fetched by one read.
const ROW_GAP: usize = 32 << 10;

static POISONS: AtomicBool = AtomicBool::new(false);

/// From now on, fills evicted memory with NaNs, so that a stale read cannot give the right result by luck.
pub fn poison_evicted_memory() {
    POISONS.store(true, Ordering::Relaxed);
}

pub struct Cpu {
    traits: Traits,
    pool: Pool,
    bundler: Bundler,
    spill: Spill,
}

impl Buffer for Memory {
    fn span(&self) -> Span {
        self.span()
    }
}

impl Buffer for Arc<dyn HostBytes> {
    fn span(&self) -> Span {
        HostBytes::span(&**self)
    }
}

impl Cpu {
    pub fn new(spill: Spill) -> Self {
        let traits = Traits {
            model: "cpu".into(),
            source: "disk",
            link: Link { rate: 5e9, latency: 15e-6, bundled_rate: 4e9, slack: 0.5e-3, has_head_starts: true },
            compute_rate: 20e9,
            unpacking: Unpacking { rate: 11e9 * f64::from(tch::get_num_threads().clamp(1, 6)), latency: 10e-6 },
            interference: 0.1,
        };
        Self { traits, pool: Pool::of_readers("flextensor-read", READERS), bundler: Bundler::new(), spill }
    }
}

impl Device for Cpu {
    fn traits(&self) -> &Traits {
        &self.traits
    }

    fn capacity(&self) -> Result<Capacity> {
        Ok(host_memory())
    }

    fn size(&self, len: usize) -> Size {
        let slot =
            if len < SMALLEST_IN_PLACE { len.next_multiple_of(64) } else { len.next_multiple_of(PAGE) + 2 * PAGE };
        Size { moved: len as u64, kept: len as u64, slot: slot as u64 }
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(Memory::new(len)?))
    }

    fn shared_pages(&self, cargo: &Cargo) -> Option<Box<dyn Buffer>> {
        Some(Box::new(cargo.shared_pages()?))
    }

    unsafe fn fetch(&self, fetch: Fetch) -> Result<(usize, Arc<dyn Transfer>)> {
        let Fetch { cargo, into, turn, .. } = fetch;
        // One that an operator waits for must not be held up by others.
        if cargo.len < TINY && turn != Turn::First && fetch.begun.is_none() {
            // SAFETY: passed on to the caller.
            return Ok((into.address, Arc::new(unsafe { self.bundler.add(cargo, into.part(0, cargo.len)) })));
        }
        // A tiny read says more about latency than about the rate.
        let metered = if cargo.len < TINY { 0 } else { cargo.len };
        // SAFETY: passed on to the caller.
        let read = unsafe { Read::start(&self.pool, fetch, metered) };
        Ok((read.address, Arc::new(read)))
    }

    unsafe fn begin_fetch(&self, cargo: &Cargo, into: Span, free: Span, begun: Option<Begun>) -> Option<Begun> {
        // SAFETY: passed on to the caller.
        unsafe { Read::begin(&self.pool, cargo, into, free, begun) }
    }

    unsafe fn store(&self, from: Span) -> Result<Home> {
        let extent = self.spill.write(from.len, |start, out| {
            // SAFETY: by the contract.
            out.copy_from_slice(unsafe { from.part(start, out.len()).as_ref() });
            Ok(())
        });
        extent.map(Home::File)
    }

    fn lend(&self, table: &Arc<Cargo>, rows: Rows) -> Result<Option<Box<dyn Buffer>>> {
        let (memory, home, rows) = (Memory::sparse(table.len)?, table.raw_home(), rows()?);
        let job = |near: &[std::ops::Range<usize>]| -> Job {
            let (start, home) = (near[0].start, home.clone());
            let part = memory.span().part(start, near[near.len() - 1].end - start);
            // SAFETY: the parts are disjoint, and the memory outlives the wait below.
            Box::new(move || home.read(start, unsafe { part.as_mut() }))
        };
        // Bytes between rows take memory too, so rows are read together only where that at most doubles it.
        let jobs = rows.chunk_by(|a, b| b.start - a.end <= ROW_GAP.min(a.len().max(PAGE))).map(job).collect();
        self.pool.run(jobs)?;
        Ok(Some(Box::new(memory)))
    }

    fn check_unpacking(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn unpack(&self, shape: &Shape, packed: usize, into: Span) -> Result<()> {
        let (isa, packed) = (Isa::best(), Span { address: packed, len: shape.packed_bytes() });
        torch::parallel(shape.chunks(), |chunks| {
            let start = chunks.start * shape.chunk_bytes();
            let part = into.part(start, (chunks.end * shape.chunk_bytes()).min(shape.raw_bytes) - start);
            // SAFETY: by the contract, and the threads' parts are disjoint.
            let decoded = unsafe { codec::decode(isa, shape, packed.as_ref(), chunks.start, part.as_mut()) };
            decoded.map_err(|_| Error::Device("a packed weight is damaged".into()))
        })
    }

    unsafe fn poison(&self, slot: Span) {
        if POISONS.load(Ordering::Relaxed) {
            // SAFETY: by the contract.
            unsafe { slot.as_mut() }.fill(0xff);
        }
    }

    fn take_link_time(&self) -> (u64, f64) {
        self.pool.take_meter()
    }
}
