//! What the example programs share: an ordinary tch Llama, downloads, and command-line options.

pub mod fingerprint;
pub mod hub;
pub mod llama;
pub mod options;
pub mod process;
