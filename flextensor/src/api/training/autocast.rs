//! Mixed precision.

use crate::api::config::device_name;
use crate::error::{Error, Result};
use crate::torch::autocast::Scope;
use tch::{Device, Kind};

/// Runs `work` with operators on this kind of device in `Half` or `BFloat16` where libtorch holds that safe, or with
/// autocast off for `Float`. The mode before returns afterwards, also on a panic. Call `backward` outside.
///
/// The casts of streamed weights are not kept for the backward pass, which makes them again.
///
/// ```
/// use tch::{Device, Kind, Tensor};
///
/// let x = Tensor::ones([2, 2], (Kind::Float, Device::Cpu));
/// let y = flextensor::training::autocast(Device::Cpu, Kind::BFloat16, || x.matmul(&x))?;
/// assert_eq!(y.kind(), Kind::BFloat16);
/// # Ok::<(), flextensor::Error>(())
/// ```
///
/// # Errors
///
/// For any other dtype, or a device other than the CPU and CUDA.
pub fn autocast<T>(device: Device, kind: Kind, work: impl FnOnce() -> T) -> Result<T> {
    if !matches!(kind, Kind::Half | Kind::BFloat16 | Kind::Float) || !(device.is_cuda() || device == Device::Cpu) {
        return Err(Error::Argument(format!(
            "autocast takes Half, BFloat16 or Float on the CPU or CUDA, not {kind:?} on {}",
            device_name(device)
        )));
    }
    let _scope = Scope::enter(device.is_cuda(), (kind != Kind::Float).then_some(kind));
    Ok(work())
}
