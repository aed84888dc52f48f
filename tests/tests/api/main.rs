//! The public API, as users call it. Most tests have a twin on a GPU, which `--include-ignored` runs.

mod blocks;
mod budgets;
mod checkpoints;
mod chunks;
mod constructors;
mod derive;
mod direct;
mod footprint;
mod gpu;
mod interruptions;
mod lifetimes;
mod limits;
mod live_checkpoint;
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
