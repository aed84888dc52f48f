//! The public API, as users call it. Most tests run on the CPU and, if there is one, on a GPU.

mod blocks;
mod budgets;
mod checkpoints;
mod chunks;
mod constructors;
mod derive;
mod gpu;
mod lifetimes;
mod managed;
mod memory;
mod order;
mod packing;
mod processes;
mod profiles;
mod property;
mod reports;
mod saving;
mod sharing;
mod tensors;
mod training;
mod unmodified;
