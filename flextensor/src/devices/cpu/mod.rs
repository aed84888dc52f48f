//! The CPU: streams from disk to RAM.

mod bundle;
mod read;

use super::{Address, Begun, Buffer, Capacity, Device, Fetch, Traits, Transfer, host_memory, rows};
use crate::codec::{self, Isa, Shape};
use crate::error::{Error, Result};
use crate::planner::{Link, Size, Unpacking};
use crate::sources::{
    Arena, Block, Cargo, DataFile, Extent, Home, HostBytes, Memory, PAGE, Pool, Span, Spill, TINY, Turn, trim_heap,
};
use crate::sync::Mutex;
use crate::torch::{self, Rows};
use bundle::Bundler;
use read::Read;
use rustc_hash::FxHashMap;
use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// Enough to keep a disk's queue filled while some wait for a core.
const READERS: usize = 4;
/// From this size on, a slot has room for the whole pages around a weight, so that it can be read straight in.
const SMALLEST_IN_PLACE: usize = 256 << 10;
/// How long the pages of direct reads may stay, while passes run.
const TRIM_INTERVAL: Duration = Duration::from_millis(200);

static POISONS: AtomicBool = AtomicBool::new(false);

/// From now on, fills evicted memory with NaNs, so that a stale read cannot give the right result by luck.
pub fn poison_evicted_memory() {
    POISONS.store(true, Ordering::Relaxed);
}

static HIDES_ADDRESSES: AtomicBool = AtomicBool::new(false);

/// From now on, gives weights an address only when they are exposed, as a GPU does.
pub fn hide_addresses() {
    HIDES_ADDRESSES.store(true, Ordering::Relaxed);
}

pub struct Cpu {
    traits: Traits,
    pool: Pool,
    bundler: Bundler,
    spill: Arc<Spill>,
    arena: Arena,
    viewed: Mutex<Viewed>,
}

/// The files that direct reads may go to, by their address, and when their pages were last dropped.
#[derive(Default)]
struct Viewed {
    files: FxHashMap<usize, Weak<DataFile>>,
    trimmed: Option<Instant>,
}

impl Buffer for Block {
    fn span(&self) -> Span {
        self.span()
    }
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
    pub fn new(spill: Arc<Spill>) -> Self {
        let traits = Traits {
            model: "cpu".into(),
            source: "disk",
            link: Link { rate: 5e9, latency: 15e-6, bundled_rate: 4e9, slack: 0.5e-3, has_head_starts: true },
            compute_rate: 20e9,
            unpacking: Unpacking { rate: 11e9 * f64::from(tch::get_num_threads().clamp(1, 6)), latency: 10e-6 },
            interference: 0.1,
            is_host: true,
            slabs: None,
        };
        let pool = Pool::of_readers("flextensor-read", READERS);
        Self { traits, pool, bundler: Bundler::new(), spill, arena: Arena::default(), viewed: Mutex::default() }
    }

    fn view(&self, Extent { file, offset, .. }: &Extent, len: usize) -> Option<usize> {
        self.viewed.lock().files.entry(Arc::as_ptr(file).addr()).or_insert_with(|| Arc::downgrade(file));
        file.address(*offset, len)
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

    fn allocate_resident(&self, len: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(self.arena.allocate(len)?))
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
        // SAFETY: passed on to the caller.
        unsafe { self.spill.write_from(from) }.map(Home::File)
    }

    unsafe fn update(&self, home: &Home, from: Span, bytes: Range<usize>) -> Result<bool> {
        let Home::File(extent) = home else { return Ok(false) };
        // SAFETY: passed on to the caller.
        unsafe { self.spill.rewrite(extent, from, bytes) }
    }

    unsafe fn retire(&self, buffer: &dyn Buffer) -> Result<Option<Home>> {
        let block = (buffer as &dyn Any).downcast_ref::<Block>();
        // SAFETY: passed on to the caller.
        block.map(|block| unsafe { block.retire(&self.spill) }.map(Home::File)).transpose()
    }

    fn address_of(&self, raw: &Arc<Cargo>, insists: bool) -> Result<Option<Address>> {
        Ok(match raw.raw_home() {
            _ if !insists && HIDES_ADDRESSES.load(Ordering::Relaxed) => None,
            Home::Memory(memory) => Some((HostBytes::span(&*memory).address, None)),
            Home::File(extent) if extent.conversion.is_none() => self.view(&extent, raw.len).map(|at| (at, None)),
            home if insists => {
                let converted = self.spill.write(raw.len, &mut |start, out| home.read(start, out))?;
                self.view(&converted, raw.len).map(|address| (address, Some(Box::new(converted) as _)))
            }
            _ => None,
        })
    }

    unsafe fn gather(&self, table: Home, rows: Rows) -> Result<()> {
        // SAFETY: passed on to the caller, and `run` waits for the jobs.
        self.pool.run(unsafe { rows::jobs(table, rows, 4 * READERS) })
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

    fn trim(&self) {
        self.arena.trim();
        self.viewed.lock().trimmed = None;
        self.trim_views();
        trim_heap();
    }

    fn trim_views(&self) {
        let Viewed { files, trimmed } = &mut *self.viewed.lock();
        if trimmed.is_none_or(|trimmed| trimmed.elapsed() >= TRIM_INTERVAL) {
            files.retain(|_, file| file.upgrade().inspect(|file| file.trim_views()).is_some());
            *trimmed = Some(Instant::now());
        }
    }
}
