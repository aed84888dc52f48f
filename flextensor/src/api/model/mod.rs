//! Taking a model over, from a checkpoint or from memory, and giving it back.

mod adopt;
mod checkpoint;
mod filling;
mod inventory;
mod load;
mod matching;
mod release;
mod save;
mod supplier;

pub(crate) use adopt::{Adopter, Findings};
pub use checkpoint::Checkpoint;
pub(crate) use inventory::{Inventory, share};
pub(crate) use load::load;
pub(crate) use release::release;
pub(crate) use save::{save, save_archive};
