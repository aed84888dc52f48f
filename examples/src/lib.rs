//! What the example programs share: an ordinary tch decoder, generating text with it, downloads, and command-line options.

pub mod fingerprint;
pub mod generation;
pub mod hub;
pub mod llama;
pub mod options;
pub mod process;
pub mod text;
