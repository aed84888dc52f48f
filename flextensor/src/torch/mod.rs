//! The glue to libtorch: storages whose bytes move, the operator hook, and deferred construction.
//! It decides nothing about memory, and knows the engine only as a [`Keeper`].

pub mod accelerator;
pub mod allocations;
pub mod autocast;
mod call;
mod compare;
pub mod deferred;
mod entry;
mod ffi;
mod generator;
mod handover;
mod hook;
mod keeper;
mod lookup;
mod mode;
mod parallel;
mod retry;
mod rule;
mod storage;
mod version;

pub use compare::Start;
pub use handover::{copy_of, release};
#[cfg(test)]
pub use keeper::Lease;
pub use keeper::{Access, Keeper, Pointer, Rows};
pub use mode::suspend;
pub use parallel::{is_in_parallel_region, parallel};
pub use storage::{Facts, Storage, Tag, base_of};
pub use version::check_version;
