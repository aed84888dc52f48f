//! The engine and the real CUDA code, against the stand-in driver. libtorch takes no part.

mod ordering;
mod rig;
