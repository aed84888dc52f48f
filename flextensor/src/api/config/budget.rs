//! Budgets and devices, as users write them.

use crate::error::{Error, Result};
use bytesize::ByteSize;
use std::str::FromStr;
use tch::Device;

/// How much of the device the runtime may fill with weights.
///
/// ```
/// use flextensor::Budget;
///
/// assert_eq!("2GB".parse::<Budget>()?, Budget::Bytes(2_000_000_000));
/// assert_eq!("2 GiB".parse::<Budget>()?, Budget::Bytes(2 << 30));
/// assert_eq!("50%".parse::<Budget>()?, Budget::OfDevice(0.5));
/// assert_eq!("25% of weights".parse::<Budget>()?, Budget::OfWeights(0.25));
/// # Ok::<(), flextensor::Error>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub enum Budget {
    /// What is really free, less room for working memory. It shrinks and grows with both.
    #[default]
    Auto,
    /// A size.
    Bytes(u64),
    /// A fraction of the device's memory, from 0 to 1.
    OfDevice(f64),
    /// A fraction of the weights of the runtime's models.
    OfWeights(f64),
}

impl Budget {
    pub(crate) fn checked(self) -> Result<Self> {
        match self {
            Self::OfDevice(share) if !(share > 0.0 && share <= 1.0) => Err(Error::Config(format!(
                "a budget must be over 0% and at most 100% of the device, not {}%",
                share * 100.0
            ))),
            Self::OfWeights(share) if !(share > 0.0 && share.is_finite()) => {
                Err(Error::Config(format!("a budget must be over 0% of the weights, not {}%", share * 100.0)))
            }
            _ => Ok(self),
        }
    }
}

impl From<u64> for Budget {
    fn from(bytes: u64) -> Self {
        Self::Bytes(bytes)
    }
}

impl FromStr for Budget {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_lowercase();
        let share = |percent: &str| percent.trim().parse::<f64>().ok().map(|percent| percent / 100.0);
        let budget = match lower.split_once('%').map(|(percent, of)| (percent, of.trim())) {
            Some((percent, "" | "of device")) => share(percent).map(Self::OfDevice),
            Some((percent, "of weights")) => share(percent).map(Self::OfWeights),
            Some(_) => None,
            None if lower == "auto" => Some(Self::Auto),
            // Whoever writes `0.5` does not mean half a byte.
            None if lower.parse::<f64>().is_ok_and(|number| number <= 1.0 || number.fract() != 0.0) => None,
            None => lower.parse::<ByteSize>().ok().map(|size| Self::Bytes(size.0)),
        };
        let usage =
            || Error::Config(format!("`{text}` is not a budget; write `auto`, `8GiB`, `50%` or `25% of weights`"));
        budget.ok_or_else(usage)?.checked()
    }
}

/// Reads `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. `auto` is the first of CUDA, MPS and the CPU that libtorch has.
///
/// # Errors
///
/// If the text is none of these. Whether the device exists is checked by [`Runtime::new`](crate::Runtime::new).
pub fn parse_device(text: &str) -> Result<Device> {
    let device = match text.trim().to_lowercase().as_str() {
        "auto" if tch::Cuda::is_available() => Some(Device::Cuda(0)),
        "auto" => Some(if tch::utils::has_mps() { Device::Mps } else { Device::Cpu }),
        "mps" => Some(Device::Mps),
        "cpu" => Some(Device::Cpu),
        "cuda" => Some(Device::Cuda(0)),
        other => other.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Device::Cuda),
    };
    device.ok_or_else(|| {
        Error::Config(format!("`{text}` is not a device; write `auto`, `cpu`, `cuda`, `cuda:N` or `mps`"))
    })
}

pub(crate) fn device_name(device: Device) -> String {
    match device {
        Device::Cuda(index) => format!("cuda:{index}"),
        other => format!("{other:?}").to_lowercase(),
    }
}
