//! The devices, behind one trait. They move bytes when told to, and know nothing of plans or tensors.

mod cpu;
pub mod cuda;
mod host;
mod rows;

pub use cpu::{Cpu, hide_addresses, poison_evicted_memory};
pub use cuda::Cuda;
pub use host::{host_allocations_can_fail, host_memory};

use crate::codec::Shape;
use crate::error::Result;
use crate::planner::{Link, Size, Unpacking};
use crate::sources::{Cargo, Home, HostBytes, Span, Turn};
use crate::torch::Rows;
use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

/// What the planner assumes until it has measurements.
#[derive(Debug, Clone)]
pub struct Traits {
    /// The kind of device, such as `NVIDIA H100`. Profiles are kept by it.
    pub model: String,
    /// What weights are streamed from, for reports.
    pub source: &'static str,
    pub link: Link,
    /// Bytes of weights that compute gets through in a second.
    pub compute_rate: f64,
    pub unpacking: Unpacking,
    pub interference: f64,
    /// Its memory is the host's, so direct reads of a tensor can go to it.
    pub is_host: bool,
    /// Set if its allocator wastes memory on small requests.
    pub slabs: Option<Slabs>,
}

/// Resident weights under `below` bytes are allocated together, up to `most` bytes at a time.
#[derive(Debug, Clone, Copy)]
pub struct Slabs {
    pub below: usize,
    pub most: usize,
}

/// An address at which a weight can be read outside any operator, and what must be kept for that besides its home.
pub type Address = (usize, Option<Box<dyn Any + Send>>);

/// A device's memory, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Capacity {
    pub total: u64,
    /// What this process could still get, counting other processes and its cgroup.
    pub free: u64,
    /// What this process uses.
    pub used: u64,
    /// That, and what its allocator keeps for later.
    pub reserved: u64,
    /// The most that it has used.
    pub peak: u64,
}

/// Memory that operators can read. Dropping it waits for whatever the device still does with it.
pub trait Buffer: Any + Send {
    fn span(&self) -> Span;
}

/// One request to fill memory on the device.
pub struct Fetch<'a> {
    pub cargo: &'a Arc<Cargo>,
    /// At least as long as the cargo. The fetch may use all of it.
    pub into: Span,
    /// The least that the bytes' address must be a multiple of, up to 64.
    pub alignment: usize,
    /// When it should begin. A device may begin it sooner.
    pub turn: Turn,
    /// The cargo will be fetched again, so a faster way to it pays.
    pub recurs: bool,
    /// What `begin_fetch` has done for this cargo and this memory.
    pub begun: Option<Begun>,
}

/// The part of a fetch that has been begun ahead of the rest.
pub struct Begun {
    pub part: Span,
    pub transfer: Arc<dyn Transfer>,
}

/// A fetch under way.
pub trait Transfer: Send + Sync {
    /// Makes this thread's later operators see the bytes. It blocks the thread only if it must.
    fn wait(&self) -> Result<()>;
    /// Whether the bytes are there for every thread.
    fn has_arrived(&self) -> bool;
    /// After this, the transfer cannot disturb a later fetch into the same memory.
    fn abandon(&self);
    /// When it began and ended, if that was recorded. Only after `wait`.
    fn times(&self) -> Option<[Stamp; 2]>;
}

/// A point in a stream of operators that the host does not wait for.
pub type Fence = Option<cuda::Mark>;

/// A moment on the device's clock.
#[derive(Clone)]
pub enum Stamp {
    Host(Instant),
    Stream(Arc<cuda::Event>),
}

impl Stamp {
    /// Negative if `earlier` is the later one; `None` while the device has not reached both.
    pub fn seconds_since(&self, earlier: &Self) -> Option<f64> {
        match (self, earlier) {
            (Self::Host(now), Self::Host(earlier)) => {
                Some((*now - *earlier).as_secs_f64() - (*earlier - *now).as_secs_f64())
            }
            (Self::Stream(now), Self::Stream(earlier)) => now.seconds_since(earlier),
            _ => Some(0.0),
        }
    }
}

pub trait Device: Send + Sync {
    fn traits(&self) -> &Traits;
    fn capacity(&self) -> Result<Capacity>;
    /// What `len` bytes cost. Slots keep each other aligned.
    fn size(&self, len: usize) -> Size;
    fn allocate(&self, len: usize) -> Result<Box<dyn Buffer>>;

    /// Memory for one resident weight.
    fn allocate_resident(&self, len: usize) -> Result<Box<dyn Buffer>> {
        self.allocate(len)
    }

    /// What its allocator may take beyond the sizes of all that is allocated, for weights of so many bytes.
    fn overhead(&self, _weight_bytes: u64) -> u64 {
        0
    }

    /// Takes over memory on this device that libtorch allocated.
    fn adopt(&self, buffer: Box<dyn Buffer>) -> Box<dyn Buffer> {
        buffer
    }

    /// A resident weight's own shared pages, if operators can use those.
    fn shared_pages(&self, _cargo: &Cargo) -> Option<Box<dyn Buffer>> {
        None
    }

    /// How much host memory may hold weights, unless that is the device's own memory.
    fn host_room(&self) -> Option<u64> {
        None
    }

    /// Makes shared memory quick to fetch from.
    fn prepare_segment(&self, segment: Arc<dyn HostBytes>) -> Arc<dyn HostBytes> {
        segment
    }

    /// Also returns where the bytes will be.
    ///
    /// # Safety
    ///
    /// `fetch.into` is this device's memory. Nothing else uses it until the transfer has been waited for or abandoned,
    /// and its last readers have been passed to `reuse_after`.
    unsafe fn fetch(&self, fetch: Fetch) -> Result<(usize, Arc<dyn Transfer>)>;

    /// Begins a fetch into `into` of which only a part is free, or goes on with one in a larger part. Only a device whose
    /// link has head starts does anything.
    ///
    /// # Safety
    ///
    /// As for `fetch`, but only for `free`. The result is abandoned, or passed on with the same cargo and `into`.
    unsafe fn begin_fetch(&self, _cargo: &Cargo, _into: Span, _free: Span, begun: Option<Begun>) -> Option<Begun> {
        begun
    }

    /// Copies memory one tier down.
    ///
    /// # Safety
    ///
    /// `from` is this device's memory, and no operator on the host is writing it.
    unsafe fn store(&self, from: Span) -> Result<Home>;

    /// Brings some bytes of a home up to date with `from`. `false` if it cannot be changed in place.
    ///
    /// # Safety
    ///
    /// As for `store`.
    unsafe fn update(&self, _home: &Home, _from: Span, _bytes: Range<usize>) -> Result<bool> {
        Ok(false)
    }

    /// Like `store`, but the buffer's address goes on showing the bytes for as long as the home lives, even after the
    /// buffer is dropped. `None` if this buffer cannot do that.
    ///
    /// # Safety
    ///
    /// Nothing is writing to any resident weight.
    unsafe fn retire(&self, _buffer: &dyn Buffer) -> Result<Option<Home>> {
        Ok(None)
    }

    /// Where this device's code can read a weight's home. With `insists`, a copy is made if the home has no such place.
    fn address_of(&self, raw: &Arc<Cargo>, insists: bool) -> Result<Option<Address>>;

    /// Lets a kernel read a table where it lies in host memory. `None` if it cannot.
    fn lend(&self, _table: &Arc<Cargo>) -> Result<Option<Box<dyn Buffer>>> {
        Ok(None)
    }

    /// Copies rows of a table to host memory.
    ///
    /// # Safety
    ///
    /// The rows' output is memory that nothing else uses.
    unsafe fn gather(&self, table: Home, rows: Rows) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { rows::jobs(table, rows, 1) }.into_iter().try_for_each(|job| job())
    }

    /// Whether packed weights can be unpacked here, or why not.
    fn check_unpacking(&self) -> Result<()>;

    /// Whether this many bytes, once packed, can be streamed again and again without a cache.
    fn can_mirror(&self, _bytes: u64) -> bool {
        false
    }

    /// Unpacks in the order of this thread's operators.
    ///
    /// # Safety
    ///
    /// `packed` holds the bytes of `shape`, and `into` is a slot for the raw bytes that nothing else uses.
    unsafe fn unpack(&self, shape: &Shape, packed: usize, into: Span) -> Result<()>;

    /// A fence after this thread's operators so far, and after `previous`.
    fn fence(&self, _previous: Fence) -> Result<Fence> {
        Ok(None)
    }

    /// Holds back later fetches until the fence is reached.
    fn reuse_after(&self, _fence: &Fence) -> Result<()> {
        Ok(())
    }

    /// Holds back this thread's later operators until the fence is reached.
    fn compute_after(&self, _fence: &Fence) -> Result<()> {
        Ok(())
    }

    fn stamp(&self) -> Stamp {
        Stamp::Host(Instant::now())
    }

    /// Bytes that recurring fetches have moved since the last call, and the seconds for which they kept the link busy.
    fn take_link_time(&self) -> (u64, f64);

    /// The host memory that the device holds for streaming.
    fn host_bytes(&self) -> u64 {
        0
    }

    /// Fallbacks that users should know of.
    fn notes(&self) -> Vec<String> {
        Vec::new()
    }

    /// Spoils a slot that has been given up, if tests have asked for that.
    ///
    /// # Safety
    ///
    /// `slot` is this device's memory, and nothing uses it.
    unsafe fn poison(&self, _slot: Span) {}

    /// Gives freed memory back to the system.
    fn trim(&self) {}

    /// Gives back the pages that direct reads have brought in. It is cheap enough to call after each pass.
    fn trim_views(&self) {}
}
