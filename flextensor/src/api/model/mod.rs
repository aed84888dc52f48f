//! Taking a model over, from a checkpoint or from memory, and giving it back.

mod adopt;
mod checkpoint;
mod inventory;
mod load;
mod release;
mod save;

pub(crate) use adopt::{Adopter, Findings};
pub use checkpoint::Checkpoint;
pub(crate) use inventory::Inventory;
pub(crate) use load::load;
pub(crate) use release::release;
pub(crate) use save::save;
