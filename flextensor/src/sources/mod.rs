//! Where the bytes of weights are kept when they are not on the device: checkpoints, the spill file, and host memory, shared or not.

mod bundle;
mod cache;
mod cargo;
mod checkpoint;
mod file;
mod header;
mod home;
mod memory;
mod pool;
mod segment;
mod spill;

pub use bundle::{TINY, read_bundle};
pub use cache::{Cache, pack};
pub use cargo::{Cargo, STRETCH, Supply};
pub use checkpoint::{Catalog, Entry};
pub use file::{Caching, DataFile, Throttle};
pub use header::header_for;
pub use home::{Conversion, Extent, Home, HostBytes};
pub use memory::{Memory, PAGE, Span};
pub use pool::{Batch, Job, Pool, Turn};
pub use segment::{Part, Request, Segment};
pub use spill::Spill;
