//! Predicts the working memory of a batch.

use super::Usage;
use crate::error::{Error, Result};
use crate::torch::allocations::{Change, logged, peak};
use std::fmt;
use tch::Device;

/// Runs `work`, and returns the most memory that the tensors it made took at once on `device`. Its backward passes
/// count. Managed weights, and what other threads do meanwhile, do not.
pub fn peak_bytes<T>(device: Device, work: impl FnOnce() -> T) -> (T, u64) {
    let (result, changes) = logged(device, work);
    (result, peak(&changes))
}

/// The peak working memory of some work, as a function of its size: rows, tokens or whatever the work counts in.
///
/// ```
/// use flextensor::memory::Estimate;
/// use tch::{Device, Tensor, kind::FLOAT_CPU};
///
/// let estimate = Estimate::probe(Device::Cpu, [8, 16], |tokens| {
///     let x = Tensor::ones([tokens as i64, 64], FLOAT_CPU);
///     x.matmul(&x.tr())
/// })?;
/// assert_eq!(estimate.bytes(1000), 4 * (1000 * 64 + 1000 * 1000));
/// println!("{} bytes to spare", estimate.safety_factor(1.2).remaining_bytes(Device::Cpu, 1000)?);
/// # Ok::<(), flextensor::Error>(())
/// ```
pub struct Estimate {
    formula: Box<dyn Fn(usize) -> u64 + Send + Sync>,
    safety_factor: f64,
}

impl Estimate {
    /// From a formula of your own, which must not fall as the size grows.
    pub fn formula(bytes: impl Fn(usize) -> u64 + Send + Sync + 'static) -> Self {
        Self { formula: Box::new(bytes), safety_factor: 1.0 }
    }

    /// From runs of `work` at two small sizes, after one to warm up.
    ///
    /// Each allocation is extrapolated by itself, so one that grows with the square of the size is seen even while it
    /// is small. If the two runs allocate in different patterns, a third at twice the larger size decides.
    ///
    /// # Errors
    ///
    /// Unless the sizes are over 0 and rising.
    pub fn probe<T>(device: Device, sizes: [usize; 2], mut work: impl FnMut(usize) -> T) -> Result<Self> {
        if sizes[0] == 0 || sizes[0] >= sizes[1] {
            return Err(Error::Argument(format!("the sizes of two probes must be over 0 and rising, not {sizes:?}")));
        }
        drop(work(sizes[0]));
        let mut probe = |size| Probe { size: size as f64, changes: logged(device, || drop(work(size))).1 };
        let (mut smaller, mut larger, mut first) = (probe(sizes[0]), probe(sizes[1]), None);
        if !smaller.is_like(&larger) {
            first = Some(std::mem::replace(&mut smaller, std::mem::replace(&mut larger, probe(2 * sizes[1]))));
        }
        Ok(match first.filter(|_| !smaller.is_like(&larger)) {
            None => Self::formula(move |size| smaller.replay(&larger, size as f64, device.is_cuda())),
            Some(first) => {
                let peaks = [first, smaller, larger].map(|probe| (probe.size, peak(&probe.changes) as f64));
                Self::formula(move |size| parabola(peaks, size as f64))
            }
        })
    }

    /// Multiplies every estimate. The default is 1.
    #[must_use]
    pub fn safety_factor(self, safety_factor: f64) -> Self {
        Self { safety_factor, ..self }
    }

    /// The peak at this size.
    pub fn bytes(&self, size: usize) -> u64 {
        ((self.formula)(size) as f64 * self.safety_factor).ceil() as u64
    }

    /// What would stay free on the device at that peak. It is negative if the work would not fit.
    ///
    /// # Errors
    ///
    /// As for [`Usage::of`].
    pub fn remaining_bytes(&self, device: Device, size: usize) -> Result<i64> {
        Ok((Usage::of(device)?.free_bytes as i64).saturating_sub_unsigned(self.bytes(size)))
    }

    /// The largest size, up to `most`, whose peak is within `bytes`. `None` if not even 1 is.
    pub fn largest_size(&self, bytes: u64, most: usize) -> Option<usize> {
        let (mut fits, mut limit) = (0, most);
        while fits < limit {
            let middle = limit - (limit - fits) / 2;
            if self.bytes(middle) <= bytes { fits = middle } else { limit = middle - 1 }
        }
        (fits > 0).then_some(fits)
    }
}

impl fmt::Debug for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Estimate").field("safety_factor", &self.safety_factor).finish_non_exhaustive()
    }
}

struct Probe {
    size: f64,
    changes: Vec<Change>,
}

impl Probe {
    fn is_like(&self, other: &Self) -> bool {
        let is_pair = |pair| matches!(pair, (&Change::Allocate(_), &Change::Allocate(_))) || pair.0 == pair.1;
        self.changes.len() == other.changes.len() && self.changes.iter().zip(&other.changes).all(is_pair)
    }

    /// The peak if each allocation is a power of the size times a line through both probes.
    fn replay(&self, larger: &Self, size: f64, is_rounded: bool) -> u64 {
        let (small, large) = (self.size, larger.size);
        let scaled = self.changes.iter().zip(&larger.changes).map(|pair| {
            let (&Change::Allocate(a), &Change::Allocate(b)) = pair else { return *pair.0 };
            // CUDA's allocator hands out large blocks up to 1 MiB too long, and others in steps of 512 bytes.
            let rounding = match b {
                _ if !is_rounded => (b / 8).clamp(1, 64),
                0..=0x10_0000 => 512,
                _ => 1 << 20,
            };
            if rounding > 512
                && (b as f64 - a as f64 * large / small).abs() <= rounding as f64 * large / small
                && b > a + rounding
            {
                return Change::Allocate(((a as f64 / small).min(b as f64 / large) * size) as u64);
            }
            let growth = (b.saturating_sub(rounding).max(1) as f64 / a as f64).log(large / small);
            let power = (growth.ceil() as i32 - 1).max(0);
            let (a, b) = (a as f64 / small.powi(power), b as f64 / large.powi(power));
            let slope = ((b - a) / (large - small)).max(0.0);
            Change::Allocate(((a.max(b) + slope * (size - large)) * size.powi(power)).round() as u64)
        });
        peak(&scaled.collect::<Vec<_>>())
    }
}

/// The curve through three peaks, which may bend upwards but not downwards.
fn parabola([(x0, y0), (x1, y1), (x2, y2)]: [(f64, f64); 3], x: f64) -> u64 {
    let (early, late) = ((y1 - y0) / (x1 - x0), ((y2 - y1) / (x2 - x1)).max(0.0));
    let bend = ((late - early) / (x2 - x0)).max(0.0);
    (y0.max(y1).max(y2) + (x - x2).max(0.0) * (late + bend * (x - x1))) as u64
}
