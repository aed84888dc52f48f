//! What the macros' output calls: the trait that walks a model, and blocks.

mod block;
mod containers;
mod layers;
mod visitor;

pub use block::{Block, Site, block};
pub(crate) use containers::{empty, plain};
pub(crate) use layers::LAYER_TENSORS;
pub use layers::Opaque;
pub(crate) use visitor::{Found, Position};
pub use visitor::{Offloadable, Visitor};
