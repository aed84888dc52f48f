//! The memory of one device.

use crate::api::config::device_name;
use crate::devices::{Capacity, cuda, host_memory};
use crate::error::{Error, Result};
use bytesize::ByteSize;
use serde::Serialize;
use std::fmt;
use tch::Device;

/// A device's memory at one moment. It prints as one line, and serialises.
///
/// ```
/// tracing::info!("{}", flextensor::memory::Usage::of(tch::Device::Cpu)?);
/// # Ok::<(), flextensor::Error>(())
/// ```
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// The device, such as `cuda:1`.
    pub device: String,
    /// All that there is. On the CPU, a cgroup's limit counts.
    pub total_bytes: u64,
    /// What this process could still get. Other processes count as using theirs, and caches as free.
    pub free_bytes: u64,
    /// This process's tensors on a GPU, or its resident set on the CPU.
    pub allocated_bytes: u64,
    /// That, and what libtorch's allocator keeps for later tensors.
    pub reserved_bytes: u64,
    /// The most that has been allocated.
    pub peak_bytes: u64,
}

impl Usage {
    /// Measures the CPU or a CUDA device.
    ///
    /// # Errors
    ///
    /// If the device is missing, or of another kind.
    pub fn of(device: Device) -> Result<Self> {
        let Capacity { total, free, used, reserved, peak } = match device {
            Device::Cpu => host_memory(),
            Device::Cuda(index) => cuda::capacity(&*cuda::open(index)?, &cuda::Libtorch(index))?,
            other => return Err(Error::Device(format!("the memory of {} cannot be measured", device_name(other)))),
        };
        Ok(Self {
            device: device_name(device),
            total_bytes: total,
            free_bytes: free,
            allocated_bytes: used,
            reserved_bytes: reserved,
            peak_bytes: peak,
        })
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [total, free, allocated, reserved, peak] =
            [self.total_bytes, self.free_bytes, self.allocated_bytes, self.reserved_bytes, self.peak_bytes]
                .map(ByteSize);
        write!(f, "{}: {free} free of {total}; {allocated} allocated, {reserved} reserved, peak {peak}", self.device)
    }
}
