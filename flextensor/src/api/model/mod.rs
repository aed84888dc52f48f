//! Taking a model over, from a checkpoint or from memory, and giving it back.

mod adopt;
mod checkpoint;
mod filling;
mod inventory;
mod load;
mod mapping;
mod matching;
mod origin;
mod release;
mod revert;
mod save;
mod supplier;
mod take_over;

pub(crate) use adopt::{Adopter, Findings};
pub use checkpoint::Checkpoint;
pub(crate) use inventory::{Inventory, share};
pub(crate) use load::load;
pub(crate) use release::release;
pub(crate) use save::{save, save_archive};
pub(crate) use supplier::Arrivals;
pub(crate) use take_over::take_over;
