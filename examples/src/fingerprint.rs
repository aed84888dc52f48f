//! A hash by which two runs can be compared bit for bit.

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::Xxh3;

/// A hash over the values of some tensors, as f32.
#[derive(Default)]
pub struct Fingerprint(Xxh3);

impl Fingerprint {
    /// Adds a tensor's values.
    pub fn add(&mut self, tensor: &Tensor) -> Result<()> {
        let values = Vec::<f32>::try_from(tensor.to_device(Device::Cpu).to_kind(Kind::Float).reshape(-1))?;
        self.0.update(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
        Ok(())
    }

    /// The hash so far.
    pub fn hex(&self) -> String {
        format!("{:016x}", self.0.digest())
    }
}
