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

use super::{Address, Buffer, Capacity, Device, Fence, Fetch, Slabs, Stamp, Traits, Transfer};
use crate::codec::{self, Isa, Layout, Shape};
use crate::error::{Error, Result};
use crate::planner::{Link, Size, Unpacking};
use crate::sources::{Cargo, Home, HostBytes, Span, Spill};
use cudarc::driver::result;
use driver::{CopyStream, failed};
use feed::{Feed, Upload};
use std::sync::atomic::Ordering;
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
    buffer: Box<dyn Buffer>,
    context: Arc<Context>,
}

impl Buffer for Allocation {
    fn span(&self) -> Span {
        self.buffer.span()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _ = self.context.synchronize();
    }
}

/// A mirror, as kernels see it.
struct Mapped(Span);

impl Buffer for Mapped {
    fn span(&self) -> Span {
        self.0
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
            link: Link { rate: 25e9, latency: 10e-6, bundled_rate: 0.0, slack: 0.3e-3, has_head_starts: false },
            compute_rate: 1.5e12,
            unpacking: Unpacking { rate: 1e12, latency: 5e-6 },
            interference: 0.0,
            is_host: false,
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
        let (input, output) = (self.allocate(packed.len())?, self.allocate(raw.len())?);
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

impl Device for Cuda {
    fn traits(&self) -> &Traits {
        &self.traits
    }

    fn capacity(&self) -> Result<Capacity> {
        capacity(&self.context, &*self.compute)
    }

    fn size(&self, len: usize) -> Size {
        let aligned = len.next_multiple_of(ALIGNMENT) as u64;
        // A weight in a slab bears its share of the slab's rounding.
        let share = aligned * ROUNDING / (SLABS.most - SLABS.below) as u64;
        let kept = if len < SLABS.below { aligned + (share >> 14 << 14) } else { aligned.next_multiple_of(ROUNDING) };
        Size { moved: len as u64, kept, slot: aligned }
    }

    fn overhead(&self, weight_bytes: u64) -> u64 {
        if weight_bytes >= LEAST_WITH_OVERHEAD { OVERHEAD } else { 0 }
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Buffer>> {
        let buffer = self.compute.allocate(len.next_multiple_of(ALIGNMENT))?;
        // Kernels that are still queued may be using the memory for its last owner.
        self.reuse_after(&self.fence(None)?)?;
        Ok(self.adopt(buffer))
    }

    fn adopt(&self, buffer: Box<dyn Buffer>) -> Box<dyn Buffer> {
        Box::new(Allocation { buffer, context: self.context.clone() })
    }

    fn host_room(&self) -> Option<u64> {
        Some(self.feed.mirror_budget.saturating_sub(self.host_bytes()))
    }

    fn prepare_segment(&self, segment: Arc<dyn HostBytes>) -> Arc<dyn HostBytes> {
        Arc::new(self.feed.lock_in_place(segment))
    }

    unsafe fn fetch(&self, fetch: Fetch) -> Result<(usize, Arc<dyn Transfer>)> {
        let (address, events) = (fetch.into.address, Arc::default());
        // SAFETY: passed on to the caller.
        let batch = unsafe { self.feed.start(fetch, &events)? };
        Ok((address, Arc::new(Upload { batch, events, compute: self.compute.clone() })))
    }

    unsafe fn store(&self, from: Span) -> Result<Home> {
        self.context.synchronize()?;
        // SAFETY: by the contract, and the GPU is idle.
        let download =
            |start: usize, out: &mut [u8]| unsafe { self.download(from.part(start, out.len()).address, out) };
        match self.feed.home(from.len, |out| download(0, out))? {
            Some(home) => Ok(home),
            None => self.spill.write(from.len, &mut { download }).map(Home::File),
        }
    }

    fn address_of(&self, raw: &Arc<Cargo>, insists: bool) -> Result<Option<Address>> {
        let address = if insists { self.feed.mapped(raw)? } else { None };
        Ok(address.map(|address| (address, Some(Box::new(raw.mirror.lock().clone()) as _))))
    }

    fn lend(&self, table: &Arc<Cargo>) -> Result<Option<Box<dyn Buffer>>> {
        Ok(self.feed.mapped(table)?.map(|address| Box::new(Mapped(Span { address, len: table.len })) as _))
    }

    fn check_unpacking(&self) -> Result<()> {
        self.kernels().map(drop)
    }

    fn can_mirror(&self, bytes: u64) -> bool {
        self.feed.can_mirror(bytes)
    }

    unsafe fn unpack(&self, shape: &Shape, packed: usize, into: Span) -> Result<()> {
        // SAFETY: by the contract; slots are aligned and padded to 512 bytes.
        unsafe { self.kernels()?.launch(self.compute.stream()?, shape, packed, into.address) }
    }

    fn fence(&self, previous: Fence) -> Result<Fence> {
        self.compute_after(&previous)?;
        let stream = self.compute.stream()?;
        Ok(Some(Mark { event: Arc::new(self.context.record(stream, false)?), stream }))
    }

    fn reuse_after(&self, fence: &Fence) -> Result<()> {
        fence.as_ref().map_or(Ok(()), |mark| mark.event.hold_back(self.feed.stream().handle))
    }

    fn compute_after(&self, fence: &Fence) -> Result<()> {
        let Some(mark) = fence else { return Ok(()) };
        let stream = self.compute.stream()?;
        if stream == mark.stream { Ok(()) } else { mark.event.hold_back(stream) }
    }

    fn stamp(&self) -> Stamp {
        let event = self.compute.stream().and_then(|stream| self.context.record(stream, true));
        event.map_or_else(|_| Stamp::Host(Instant::now()), |event| Stamp::Stream(Arc::new(event)))
    }

    fn take_link_time(&self) -> (u64, f64) {
        self.feed.take_link_time()
    }

    fn host_bytes(&self) -> u64 {
        self.context.host_bytes.load(Ordering::Relaxed)
    }

    fn notes(&self) -> Vec<String> {
        self.feed.notes()
    }

    fn trim(&self) {
        self.compute.empty_cache();
    }
}
