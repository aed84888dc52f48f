//! The CPU: streams from disk to RAM.

mod bundle;
mod read;

use super::{
    Address, Begun, Buffer, Capacity, Destination, Device, Fetch, Statistics, Traits, Unpacker, Wanted, host_memory,
    rows,
};
use crate::codec::{self, Isa, Shape};
use crate::error::{Error, Result};
use crate::planner::{Link, Unpacking};
use crate::residency::Size;
use crate::sources::{
    Arena, Block, DataFile, Extent, Form, Home, HostBytes, Memory, PAGE, Paged, Pool, Span, Spill, TINY, Turn, Usage,
    copy_of, trim_heap,
};
use crate::sync::Mutex;
use crate::torch::{self, Rows};
use bundle::Bundler;
use read::Read;
use rustc_hash::FxHashMap;
use std::any::Any;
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

pub fn poisons_evicted_memory() -> bool {
    POISONS.load(Ordering::Relaxed)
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
        // More threads than this only wait for memory.
        let threads = f64::from(tch::get_num_threads().clamp(1, 6));
        let traits = Traits {
            model: "cpu".into(),
            source: "disk",
            link: Link {
                rate: 5e9,
                latency: 15e-6,
                bundled_rate: 4e9,
                slack: 0.5e-3,
                smallest_partial: Some(SMALLEST_IN_PLACE + 2 * PAGE),
            },
            compute_rate: 20e9,
            unpacking: Unpacking { rate: Isa::best().usual_rate() * threads, latency: 10e-6 },
            shift_rate: 5.5e9 * threads,
            interference_rate: 7e9 * std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64),
            is_host: true,
            size,
            overhead: |_| 0,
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

fn size(len: usize) -> Size {
    let slot = if len < SMALLEST_IN_PLACE { len.next_multiple_of(64) } else { len.next_multiple_of(PAGE) + 2 * PAGE };
    Size { moved: len as u64, kept: len as u64, slot: slot as u64 }
}

impl Device for Cpu {
    fn traits(&self) -> &Traits {
        &self.traits
    }

    fn capacity(&self) -> Result<Capacity> {
        Ok(host_memory())
    }

    fn statistics(&self) -> Statistics {
        Statistics { link: self.pool.meter(), ..Statistics::default() }
    }

    fn allocate(&self, wanted: Wanted) -> Result<Box<dyn Buffer>> {
        Ok(match wanted {
            Wanted::Weight(len) => Box::new(self.arena.allocate(len)?),
            Wanted::Buffer(len) => Box::new(Memory::for_reads(len)?),
            Wanted::Adopted(buffer) => buffer,
        })
    }

    unsafe fn fetch(&self, fetch: Fetch) -> Result<Begun> {
        let Fetch { form, into, turn, .. } = fetch;
        let part = into.part(0, form.len);
        // SAFETY: passed on to the caller.
        unsafe {
            if let Some(free) = fetch.free {
                return Ok(Read::begin(&self.pool, form, into, free, fetch.begun));
            }
            // One that an operator waits for must not be held up by others.
            if form.len < TINY && turn != Turn::First {
                return Ok(Begun { part, transfer: Arc::new(self.bundler.add(form, part)) });
            }
            // A tiny read says more about latency than about the rate, and a load about the cost of fresh memory.
            let metered = if form.len < TINY || !fetch.recurs { 0 } else { form.len };
            let read = Read::start(&self.pool, fetch, metered);
            Ok(Begun { part: Span { address: read.address, ..part }, transfer: Arc::new(read) })
        }
    }

    unsafe fn spill(&self, from: Span, to: Destination) -> Result<Option<Home>> {
        // SAFETY: passed on to the caller.
        let extent = unsafe {
            match to {
                Destination::New => Some(self.spill.write_from(from)?),
                Destination::Existing(Home::File(extent), bytes) => {
                    self.spill.rewrite(extent, from.len, bytes, &mut copy_of(from))?.then(|| extent.clone())
                }
                Destination::Existing(..) => None,
                Destination::Remapped(buffer) => {
                    (buffer as &dyn Any).downcast_ref().map(|block: &Block| block.remap(&self.spill)).transpose()?
                }
            }
        };
        Ok(extent.map(Home::File))
    }

    fn address_of(&self, raw: &Arc<Form>, insists: bool) -> Result<Option<Address>> {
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

    fn map(&self, raw: &Arc<Form>, usage: Usage) -> Result<Option<Address>> {
        Ok(match raw.raw_home() {
            Home::Memory(memory) => Some((HostBytes::span(&*memory).address, Some(Box::new(memory)))),
            Home::File(extent) => {
                Paged::new(&extent, raw.len, usage)?.map(|it| (it.address(), Some(Box::new(it) as _)))
            }
        })
    }

    fn writable_home(&self, raw: &Form) -> Result<Home> {
        match raw.raw_home() {
            Home::File(extent) if Spill::can_rewrite(&extent) => Ok(Home::File(extent)),
            home => self.spill.copy(&home, raw.len),
        }
    }

    unsafe fn gather(&self, table: Home, rows: Rows) -> Result<()> {
        // SAFETY: passed on to the caller, and `run` waits for the jobs.
        self.pool.run(unsafe { rows::jobs(table, rows, 4 * READERS) })
    }

    fn unpacker(&self) -> Result<&dyn Unpacker> {
        Ok(self)
    }

    fn trim(&self, is_thorough: bool) {
        let Viewed { files, trimmed } = &mut *self.viewed.lock();
        if is_thorough || trimmed.is_none_or(|trimmed| trimmed.elapsed() >= TRIM_INTERVAL) {
            files.retain(|_, file| file.upgrade().inspect(|file| file.trim_views()).is_some());
            *trimmed = Some(Instant::now());
        }
        if is_thorough {
            self.arena.trim();
            trim_heap();
        }
    }
}

impl Unpacker for Cpu {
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
}
