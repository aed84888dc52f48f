//! The glue to libtorch: storages whose memory comes and goes, the operator hook, and deferred construction.
//! It decides nothing about memory, and knows the engine only as a [`Keeper`].

pub mod accelerator;
pub mod allocations;
pub mod autocast;
mod call;
pub mod deferred;
mod ffi;
mod hook;
mod parallel;
mod rule;
mod storage;
mod version;

pub use parallel::parallel;
pub use storage::{Facts, Keeper, Rows, Storage, Tag, Use, base_of};
pub use version::check_version;
