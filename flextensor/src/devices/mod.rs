//! The devices, behind one trait. They move bytes when told to, and know nothing of plans or tensors.

mod cpu;
pub mod cuda;
mod host;
mod probe;
mod rows;

pub use cpu::{Cpu, hide_addresses, poison_evicted_memory, poisons_evicted_memory};
pub use cuda::{Cuda, Mark};
pub use host::{host_allocations_can_fail, host_memory};
pub use probe::probe_link;

use crate::codec::Shape;
use crate::error::Result;
use crate::planner::{Link, Unpacking};
use crate::residency::{Region, Size};
use crate::sources::{Form, Home, HostBytes, Span, Turn, Usage};
use crate::torch::Rows;
use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

/// What a device is like. The planner assumes its rates until it has measurements.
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
    /// Bytes a second at which a weight that arrives misaligned is moved into place.
    pub shift_rate: f64,
    /// Transfers take a second from compute for each so many bytes, where the two share cores and memory.
    pub interference_rate: f64,
    /// Its memory is the host's, so direct reads of a tensor can go to it.
    pub is_host: bool,
    /// What so many bytes cost. Slots keep each other aligned.
    pub size: fn(usize) -> Size,
    /// What its allocator may take beyond the sizes of all that is allocated, for weights of so many bytes.
    pub overhead: fn(u64) -> u64,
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

/// A request for memory on the device.
pub enum Wanted {
    /// So many bytes for one resident weight.
    Weight(usize),
    /// So many bytes for anything else.
    Buffer(usize),
    /// Memory that someone else has allocated there.
    Adopted(Box<dyn Buffer>),
}

/// Where a spill puts the bytes.
pub enum Destination<'a> {
    New,
    /// Only the pages of these bytes, into a home that has the others. The rest of the memory need not exist.
    Existing(&'a Home, Region),
    /// A new home, whose bytes this buffer's address goes on showing even after the buffer is dropped. Nothing may be
    /// writing to any resident weight.
    Remapped(&'a dyn Buffer),
}

/// One of the two sequences of work on a device.
pub enum Queue {
    Fetches,
    /// Those of this thread.
    Operators,
}

/// The host's part in feeding a device.
#[derive(Default)]
pub struct Statistics {
    /// Host memory that is held for streaming.
    pub host_bytes: u64,
    /// The most that may be held for copies of weights, unless the host's memory is the device's own.
    pub host_budget: Option<u64>,
    /// Whether such copies can be fetched from directly, which lets packed weights stream without a cache.
    pub can_mirror: bool,
    /// Bytes that timed fetches have moved in all, and the seconds for which they kept the link busy.
    pub link: (u64, f64),
    /// Fallbacks that users should know of.
    pub notes: Vec<String>,
}

/// One request to fill memory on the device.
pub struct Fetch<'a> {
    pub form: &'a Arc<Form>,
    /// At least as long as the form. The fetch may use all of it.
    pub into: Span,
    /// Set if only this part of it may be filled so far. The result is then abandoned, or passed on as `begun`.
    pub free: Option<Span>,
    /// The least that the bytes' address must be a multiple of, up to 64.
    pub alignment: usize,
    /// When it should begin. A device may begin it sooner.
    pub turn: Turn,
    /// The form will be fetched again, so a faster way to it pays.
    pub recurs: bool,
    /// What a partial fetch has done for this form and this memory.
    pub begun: Option<Begun>,
}

pub struct Begun {
    /// Where the form's bytes will be or, for a partial fetch, the memory that it fills.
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

pub trait Unpacker {
    /// Unpacks in the order of this thread's operators.
    ///
    /// # Safety
    ///
    /// `packed` holds the bytes of `shape`, and `into` is a slot for the raw bytes that nothing else uses.
    unsafe fn unpack(&self, shape: &Shape, packed: usize, into: Span) -> Result<()>;
}

/// A device that runs operators one after another on the calling thread needs none of the methods that have a default.
pub trait Device: Send + Sync {
    fn traits(&self) -> &Traits;
    fn capacity(&self) -> Result<Capacity>;
    fn statistics(&self) -> Statistics;
    fn allocate(&self, wanted: Wanted) -> Result<Box<dyn Buffer>>;

    /// # Safety
    ///
    /// `fetch.into`, or its free part, is this device's memory. Nothing else uses it until the transfer has been waited for
    /// or abandoned, and fetches have been made to wait for its last readers.
    unsafe fn fetch(&self, fetch: Fetch) -> Result<Begun>;

    /// Copies memory one tier down. `None` if that cannot be done in this way, though a new home can always be made.
    ///
    /// # Safety
    ///
    /// `from` is this device's memory, and the destination's own condition holds.
    unsafe fn spill(&self, from: Span, to: Destination) -> Result<Option<Home>>;

    /// Where this device's code can read a weight's home. With `insists`, a copy is made if the home has no such place.
    fn address_of(&self, raw: &Arc<Form>, insists: bool) -> Result<Option<Address>>;

    /// Lets one operator use a weight in its home, which must be a writable one if the operator writes. `None` if this home
    /// does not allow that.
    fn map(&self, raw: &Arc<Form>, usage: Usage) -> Result<Option<Address>>;

    /// A home whose bytes may be changed where they lie: the weight's own if it is one, and else a copy.
    fn writable_home(&self, raw: &Form) -> Result<Home>;

    /// Copies rows of a table to host memory.
    ///
    /// # Safety
    ///
    /// The rows' output is memory that nothing else uses.
    unsafe fn gather(&self, table: Home, rows: Rows) -> Result<()>;

    /// Fails with the reason if packed weights cannot be unpacked here.
    fn unpacker(&self) -> Result<&dyn Unpacker>;

    /// Gives the pages that direct reads have brought in back to the system, which is cheap enough for each pass. With
    /// `is_thorough`, freed memory goes back too.
    fn trim(&self, is_thorough: bool);

    /// Makes shared memory quick to fetch from.
    fn prepare_segment(&self, segment: Arc<dyn HostBytes>) -> Arc<dyn HostBytes> {
        segment
    }

    /// The point after this thread's operators so far, unless those have all ended by now.
    fn mark(&self) -> Result<Option<Mark>> {
        Ok(None)
    }

    /// Holds back a queue's later work until the mark is reached. The host does not wait.
    fn wait(&self, _queue: Queue, _mark: &Mark) -> Result<()> {
        Ok(())
    }

    fn stamp(&self) -> Stamp {
        Stamp::Host(Instant::now())
    }
}
