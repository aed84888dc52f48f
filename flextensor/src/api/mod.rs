//! The public API.

pub mod annotate;
pub mod config;
pub mod model;
pub mod runtime;
