//! The CPU: streams from disk to RAM.

use super::{Buffer, Capacity, Device, Fetch, Stamp, Traits, Transfer, host_memory};
use crate::codec::{self, Isa, Shape};
use crate::error::{Error, Result};
use crate::planner::{Link, Size, Unpacking};
use crate::sources::{
    Batch, Cargo, Extent, Gatherer, Home, HostBytes, Job, Memory, PAGE, Pool, STRETCH, Span, Spill, Supply,
};
use crate::sync::Mutex;
use crate::torch::{self, Rows};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Enough to keep a disk's queue filled while some wait for a core.
const READERS: usize = 4;
/// From this size on, a slot has room for the whole pages around a weight, so that it can be read straight in.
const SMALLEST_IN_PLACE: usize = 256 << 10;
/// Shorter reads say more about latency than about the rate.
const SMALLEST_METERED: usize = 64 << 10;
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
    gatherer: Mutex<Gatherer>,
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

struct Read {
    address: usize,
    /// `None` if it was done at once.
    batch: Option<Arc<Batch>>,
}

impl Transfer for Read {
    fn address(&self) -> usize {
        self.address
    }

    fn wait(&self) -> Result<()> {
        self.batch.as_deref().map_or(Ok(()), Batch::wait)
    }

    fn has_arrived(&self) -> bool {
        self.batch.as_deref().is_none_or(Batch::has_succeeded)
    }

    fn abandon(&self) {
        self.batch.iter().for_each(|batch| batch.abandon());
    }

    fn times(&self) -> Option<[Stamp; 2]> {
        self.batch.as_ref()?.times().map(|times| times.map(Stamp::Host))
    }
}

impl Cpu {
    pub fn new(spill: Spill) -> Self {
        let traits = Traits {
            model: "cpu".into(),
            source: "disk",
            link: Link { rate: 5e9, latency: 15e-6, gathered_rate: 4e9, slack: 2e-3 },
            compute_rate: 20e9,
            unpacking: Unpacking { rate: 11e9 * f64::from(tch::get_num_threads().clamp(1, 6)), latency: 10e-6 },
            interference: 0.1,
        };
        Self { traits, pool: Pool::new("flextensor-read", READERS), gatherer: Mutex::default(), spill }
    }
}

/// Jobs that read the pages around an extent into `into`, and where its bytes then start; `None` if they would not fit
/// or would be misaligned.
fn read_in_place(extent: &Extent, cargo: &Cargo, into: Span) -> Option<(Vec<Job>, usize)> {
    let skew = extent.offset as usize % PAGE;
    let (start, needed) = (into.address.next_multiple_of(PAGE), skew + cargo.len);
    let pages = Span { address: start, len: needed.next_multiple_of(PAGE) };
    if extent.conversion.is_some()
        || !skew.is_multiple_of(cargo.alignment)
        || start + pages.len > into.address + into.len
    {
        return None;
    }
    let job = |at: usize| -> Job {
        let (extent, part) = (extent.clone(), pages.part(at, STRETCH.min(pages.len - at)));
        let offset = extent.offset - skew as u64 + at as u64;
        // SAFETY: the jobs' parts are disjoint, and `fetch`'s caller leaves the memory to them.
        Box::new(move || extent.file.read(offset, unsafe { part.as_mut() }, part.len.min(needed - at)))
    };
    Some(((0..pages.len).step_by(STRETCH).map(job).collect(), start + skew))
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

    fn in_place(&self, cargo: &Cargo) -> Option<Box<dyn Buffer>> {
        Some(Box::new(cargo.mirror.lock().clone().filter(|mirror| mirror.is_shared())?))
    }

    unsafe fn fetch(&self, Fetch { cargo, into, urgent, recurs }: Fetch) -> Result<Arc<dyn Transfer>> {
        let (supply, len) = (cargo.supply(), cargo.len);
        if let Supply::Stored(Home::File(extent)) = &supply
            // SAFETY: the caller leaves the memory to us. A failure here comes again in the background, and is reported.
            && self.gatherer.lock().read(extent, unsafe { into.part(0, len).as_mut() }).unwrap_or(false)
        {
            return Ok(Arc::new(Read { address: into.address, batch: None }));
        }
        let in_place = match &supply {
            Supply::Stored(Home::File(extent)) if recurs => read_in_place(extent, cargo, into),
            _ => None,
        };
        // SAFETY: passed on to the caller.
        let (jobs, address) = in_place.unwrap_or_else(|| (unsafe { supply.jobs(into.part(0, len)) }, into.address));
        Ok(Arc::new(Read {
            address,
            batch: Some(self.pool.submit(jobs, None, urgent, (len >= SMALLEST_METERED).then_some(len))),
        }))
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
