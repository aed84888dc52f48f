//! Working memory: how much a device has, how much a batch will need, and how to need less.

mod chunks;
mod estimate;
mod usage;

pub use chunks::{ChunkResult, Chunks};
pub use estimate::{Estimate, peak_bytes};
pub use usage::Usage;
