//! The engine with pretend operators: with the real CUDA code on the stand-in driver, and on scheduled threads.

mod ordering;
mod rig;
mod segments;
mod threads;
