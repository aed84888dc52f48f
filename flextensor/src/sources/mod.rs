//! Where the bytes of weights are kept when they are not on the device: checkpoints, the spill file, and host memory, shared or not.

mod arena;
mod bundle;
mod cache;
mod checkpoint;
mod exit;
mod file;
mod form;
mod home;
mod mapping;
mod memory;
mod paging;
mod pool;
mod segment;
mod spill;
mod throttle;
mod version;
mod watch;

pub use arena::{Arena, Block};
pub use bundle::{TINY, read_bundle};
pub use cache::{Cache, pack, store_packed};
pub use checkpoint::{Catalog, Entry, Open, Skeleton, header_for};
pub use exit::hold_off as hold_off_exit;
pub use file::{Caching, DataFile};
pub use form::{Form, STRETCH, Supply};
pub use home::{BOUNCE, Conversion, Extent, Home, HostBytes, Part};
pub use memory::{HeapTrimmer, Memory, PAGE, Span, trim_heap};
pub use paging::{Paged, Usage};
pub use pool::{Batch, Job, Pool, Turn};
pub use segment::{Request, Segment};
pub use spill::{Fill, Spill, copy_of};
pub use throttle::Throttle;
