//! The public API.

pub mod annotate;
pub mod config;
pub mod managed;
pub mod memory;
pub mod model;
pub mod offloaded;
pub mod runtime;
pub mod training;
pub mod variables;
