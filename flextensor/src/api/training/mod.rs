//! Fine-tuning in little memory: gradient accumulation and mixed precision.
//!
//! Frozen weights need nothing from here. They stream through the backward pass as they do through the forward pass.

mod accumulation;
mod autocast;
mod scaler;

pub use accumulation::{Accumulation, MicroBatch};
pub use autocast::autocast;
pub use scaler::GradScaler;
