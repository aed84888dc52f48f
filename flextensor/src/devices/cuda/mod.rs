//! NVIDIA GPUs: streams from page-locked RAM, or from disk through staging buffers.
//!
//! One copy stream runs beside libtorch's, ordered by events in both directions. Compute waits for the copy of a weight,
//! and the refill of a slot waits for the last kernel that read it. The host waits for neither.

mod compute;
mod driver;
mod feed;
mod unpack;

pub use compute::{Compute, Libtorch};
pub use driver::{Context, Event};

use super::{
    Address, Begun, Buffer, Capacity, Destination, Device, Fetch, Queue, Slabs, Stamp, Statistics, Traits, Unpacker,
    Wanted, rows,
};
use crate::codec::{self, Isa, Layout, Shape};
use crate::error::{Error, Result};
use crate::planner::{Link, Unpacking};
use crate::residency::Size;
use crate::sources::{Fill, Form, Home, HostBytes, Span, Spill, Usage};
use crate::torch::Rows;
use cudarc::driver::result;
use driver::{CopyStream, failed};
use feed::{Feed, Upload};
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Instant;
use unpack::Kernels;

/// libtorch aligns to this, and alignment enters cuBLAS's choice of kernel, and so the bits.
const ALIGNMENT: usize = 512;

/// libtorch's caching allocator serves 1 to 10 MiB from segments of 20 MiB, and rounds larger requests up to 2 MiB.
const ROUNDING: u64 = 2 << 20;
const SLABS: Slabs = Slabs { below: 10 << 20, most: 128 << 20 };
/// What the rounding of the ring, the scratch and the last slab may come to: most of a segment, and three times 2 MiB.
const OVERHEAD: u64 = 25 << 20;
/// The budget of a smaller model could not spare that.
const LEAST_WITH_OVERHEAD: u64 = 256 << 20;

/// An event on a compute stream.
#[derive(Clone)]
pub struct Mark {
    event: Arc<Event>,
    stream: usize,
}

pub struct Cuda {
    traits: Traits,
    feed: Feed,
    compute: Arc<dyn Compute>,
    context: Arc<Context>,
    spill: Arc<Spill>,
    kernels: OnceLock<Result<Kernels>>,
}

/// The allocator knows only of its own stream, so the memory goes back to it when all streams are idle.
struct Allocation {
    _wait: Wait,
    buffer: Box<dyn Buffer>,
}

/// Waits for all streams when it is dropped.
struct Wait(Arc<Context>);

impl Buffer for Allocation {
    fn span(&self) -> Span {
        self.buffer.span()
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        let _ = self.0.synchronize();
    }
}

impl Cuda {
    pub fn new(
        context: Arc<Context>,
        compute: Arc<dyn Compute>,
        host_budget: u64,
        may_lock: bool,
        spill: Arc<Spill>,
    ) -> Result<Self> {
        let traits = Traits {
            model: context.name()?,
            source: "host memory",
            link: Link { rate: 25e9, latency: 10e-6, bundled_rate: 0.0, slack: 0.3e-3, smallest_partial: None },
            compute_rate: 1.5e12,
            unpacking: Unpacking { rate: 1e12, latency: 5e-6 },
            shift_rate: f64::INFINITY,
            interference_rate: f64::INFINITY,
            is_host: false,
            size,
            overhead: |weight_bytes| if weight_bytes >= LEAST_WITH_OVERHEAD { OVERHEAD } else { 0 },
            slabs: Some(SLABS),
        };
        let feed = Feed::new(CopyStream::new(context.clone())?, host_budget, may_lock);
        Ok(Self { traits, feed, compute, context, spill, kernels: OnceLock::new() })
    }

    /// # Safety
    ///
    /// `from` is device memory of `out`'s length, and the GPU is idle.
    unsafe fn download(&self, from: usize, out: &mut [u8]) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: by the contract.
        unsafe { result::memcpy_dtoh_sync(out, from as u64) }.map_err(failed("copy a weight to the host"))
    }

    /// In host memory if the host budget has room, and else in the spill file.
    fn new_home(&self, len: usize, fill: Fill) -> Result<Home> {
        self.feed.home(len, |out| fill(0, out))?.map_or_else(|| self.spill.write(len, fill).map(Home::File), Ok)
    }

    /// Unpacks `raw`'s packed form `runs` times, fails unless that gives `raw`, and returns the seconds of a run.
    pub fn time_unpacking(&self, layout: Layout, raw: &[u8], runs: u32) -> Result<f64> {
        self.try_kernel(self.kernels()?, layout, raw, runs)
    }

    fn kernels(&self) -> Result<&Kernels> {
        let checked = || {
            let kernels = Kernels::load(&self.context)?;
            let layouts = [Layout::Brain, Layout::Half, Layout::Single, Layout::Widened];
            layouts
                .into_iter()
                .try_for_each(|layout| self.try_kernel(&kernels, layout, &codec::known_block(layout), 1).map(drop))?;
            Ok(kernels)
        };
        self.kernels.get_or_init(checked).as_ref().map_err(Clone::clone)
    }

    fn try_kernel(&self, kernels: &Kernels, layout: Layout, raw: &[u8], runs: u32) -> Result<f64> {
        let (shape, packed) = codec::encode_whole(Isa::best(), layout, raw)?;
        let (input, output) = (self.allocate(Wanted::Buffer(packed.len()))?, self.allocate(Wanted::Buffer(raw.len()))?);
        let (mut unpacked, stream) = (vec![0; raw.len()], self.compute.stream()?);
        // SAFETY: both buffers are new and large enough, and each step is waited for.
        let seconds = unsafe {
            self.feed
                .stream()
                .copy(Span { address: packed.as_ptr() as usize, len: packed.len() }, input.span().address)?;
            self.context.synchronize()?;
            let began = self.stamp();
            (0..runs).try_for_each(|_| kernels.launch(stream, &shape, input.span().address, output.span().address))?;
            let ended = self.stamp();
            self.context.synchronize()?;
            self.download(output.span().address, &mut unpacked)?;
            ended.seconds_since(&began).unwrap_or(0.0) / f64::from(runs)
        };
        if unpacked == raw {
            Ok(seconds)
        } else {
            Err(Error::Device("the unpacking kernel gave wrong bytes on this GPU".into()))
        }
    }
}

/// The context of a GPU that libtorch can use.
pub fn open(index: usize) -> Result<Arc<Context>> {
    let context = Context::new(index)?;
    if tch::Cuda::device_count() <= index as i64 {
        return Err(Error::Device(format!(
            "the driver has cuda:{index}, but this libtorch cannot use it: it has no CUDA, or needs a newer driver"
        )));
    }
    // libtorch sets its allocator up on first use.
    Libtorch(index).allocate(0)?;
    Ok(context)
}

pub fn capacity(context: &Context, compute: &dyn Compute) -> Result<Capacity> {
    let _entered = context.enter()?;
    let (free, total) = result::mem_get_info().map_err(failed("measure free memory"))?;
    let ours = compute.allocator_bytes()?;
    let free = free as u64 + ours.reserved.saturating_sub(ours.allocated);
    Ok(Capacity { total: total as u64, free, used: ours.allocated, reserved: ours.reserved, peak: ours.peak })
}

/// The seconds in which the first GPU unpacks these bytes, for benchmarks.
pub fn time_gpu_unpacking(layout: Layout, raw: &[u8]) -> Result<f64> {
    let cuda = Cuda::new(open(0)?, Arc::new(Libtorch(0)), 0, false, Arc::new(Spill::new(None, None)))?;
    cuda.time_unpacking(layout, raw, 50)
}

fn size(len: usize) -> Size {
    let aligned = len.next_multiple_of(ALIGNMENT) as u64;
    // A weight in a slab bears its share of the slab's rounding.
    let share = aligned * ROUNDING / (SLABS.most - SLABS.below) as u64;
    let kept = if len < SLABS.below { aligned + (share >> 14 << 14) } else { aligned.next_multiple_of(ROUNDING) };
    Size { moved: len as u64, kept, slot: aligned }
}

impl Device for Cuda {
    fn traits(&self) -> &Traits {
        &self.traits
    }

    fn capacity(&self) -> Result<Capacity> {
        capacity(&self.context, &*self.compute)
    }

    fn statistics(&self) -> Statistics {
        self.feed.statistics()
    }

    fn allocate(&self, wanted: Wanted) -> Result<Box<dyn Buffer>> {
        let buffer = match wanted {
            Wanted::Adopted(buffer) => buffer,
            Wanted::Weight(len) | Wanted::Buffer(len) => {
                let buffer = self.compute.allocate(len.next_multiple_of(ALIGNMENT))?;
                // Kernels that are still queued may be using the memory for its last owner.
                self.mark()?.iter().try_for_each(|mark| self.wait(Queue::Fetches, mark))?;
                buffer
            }
        };
        Ok(Box::new(Allocation { _wait: Wait(self.context.clone()), buffer }))
    }

    unsafe fn fetch(&self, fetch: Fetch) -> Result<Begun> {
        let (part, events) = (fetch.into.part(0, fetch.form.len), Arc::default());
        // SAFETY: passed on to the caller.
        let batch = unsafe { self.feed.start(fetch, &events)? };
        Ok(Begun { part, transfer: Arc::new(Upload { batch, events, compute: self.compute.clone() }) })
    }

    unsafe fn spill(&self, from: Span, to: Destination) -> Result<Option<Home>> {
        self.context.synchronize()?;
        // SAFETY: by the contract, and the GPU is idle.
        let mut download =
            |start: usize, out: &mut [u8]| unsafe { self.download(from.part(start, out.len()).address, out) };
        match to {
            Destination::New => self.new_home(from.len, &mut download).map(Some),
            Destination::Existing(home @ Home::File(extent), bytes) => {
                Ok(self.spill.rewrite(extent, from.len, bytes, &mut download)?.then(|| home.clone()))
            }
            Destination::Existing(home @ Home::Memory(memory), bytes) if !memory.is_shared() => {
                let part = |run: &Range<usize>| HostBytes::span(&**memory).part(run.start, run.len());
                // SAFETY: no other process has the memory, and no other operator needs these bytes.
                bytes.runs().try_for_each(|run| download(run.start, unsafe { part(&run).as_mut() }))?;
                Ok(Some(home.clone()))
            }
            _ => Ok(None),
        }
    }

    fn address_of(&self, raw: &Arc<Form>, insists: bool) -> Result<Option<Address>> {
        let address = if insists { self.feed.mapped(raw)? } else { None };
        Ok(address.map(|address| (address, Some(Box::new(raw.mirror.lock().clone()) as _))))
    }

    fn map(&self, raw: &Arc<Form>, usage: Usage) -> Result<Option<Address>> {
        let wait = usage.is_written.then(|| Wait(self.context.clone()));
        Ok(self.address_of(raw, true)?.map(|(address, mirror)| (address, Some(Box::new((wait, mirror)) as _))))
    }

    fn writable_home(&self, raw: &Form) -> Result<Home> {
        match raw.home_to_write() {
            Some(Home::File(extent)) if Spill::can_rewrite(&extent) => Ok(Home::File(extent)),
            Some(Home::Memory(memory)) if !memory.is_shared() => Ok(Home::Memory(memory)),
            _ => self.new_home(raw.len, &mut |start, out| raw.raw_home().read(start, out)),
        }
    }

    unsafe fn gather(&self, table: Home, rows: Rows) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { rows::jobs(table, rows, 1) }.into_iter().try_for_each(|job| job())
    }

    fn unpacker(&self) -> Result<&dyn Unpacker> {
        self.kernels().map(|_| self as _)
    }

    fn trim(&self, is_thorough: bool) {
        if is_thorough {
            self.compute.empty_cache();
        }
    }

    fn prepare_segment(&self, segment: Arc<dyn HostBytes>) -> Arc<dyn HostBytes> {
        Arc::new(self.feed.lock_in_place(segment))
    }

    fn mark(&self) -> Result<Option<Mark>> {
        let stream = self.compute.stream()?;
        Ok(Some(Mark { event: Arc::new(self.context.record(stream, false)?), stream }))
    }

    fn wait(&self, queue: Queue, mark: &Mark) -> Result<()> {
        let stream = match queue {
            Queue::Fetches => self.feed.stream().handle,
            Queue::Operators => self.compute.stream()?,
        };
        if stream == mark.stream { Ok(()) } else { mark.event.hold_back(stream) }
    }

    fn stamp(&self) -> Stamp {
        let event = self.compute.stream().and_then(|stream| self.context.record(stream, true));
        event.map_or_else(|_| Stamp::Host(Instant::now()), |event| Stamp::Stream(Arc::new(event)))
    }
}

impl Unpacker for Cuda {
    unsafe fn unpack(&self, shape: &Shape, packed: usize, into: Span) -> Result<()> {
        // SAFETY: by the contract; slots are aligned and padded to 512 bytes.
        unsafe { self.kernels()?.launch(self.compute.stream()?, shape, packed, into.address) }
    }
}
