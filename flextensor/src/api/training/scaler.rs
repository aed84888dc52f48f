//! Keeps small gradients from vanishing in half precision.

use crate::error::{Error, Result};
use serde::{Deserialize, Serialize};
use tch::nn::Optimizer;
use tch::{Kind, Tensor};

/// Scales losses up and gradients down, and skips steps that overflow, as PyTorch's `GradScaler` does with one
/// optimiser. It serialises, to be kept with a checkpoint.
///
/// ```
/// # use tch::{Device, Tensor, nn, nn::OptimizerConfig};
/// # let vars = nn::VarStore::new(Device::Cpu);
/// # let loss = vars.root().ones("w", &[3]).sum(None);
/// # let mut optimizer = nn::Sgd::default().build(&vars, 0.1)?;
/// let mut scaler = flextensor::training::GradScaler::default();
/// optimizer.zero_grad();
/// scaler.scale(&loss).backward();
/// let has_stepped = scaler.step(&mut optimizer)?;
/// # assert!(has_stepped);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GradScaler {
    scale: f32,
    growth_factor: f64,
    backoff_factor: f64,
    growth_interval: u32,
    /// Steps since the scale last changed.
    growth_tracker: u32,
    /// Whether the gradients were finite, once they are unscaled.
    #[serde(skip)]
    unscaled: Option<bool>,
}

impl Default for GradScaler {
    /// PyTorch's defaults: 65,536, doubled after 2,000 good steps and halved on an overflow.
    fn default() -> Self {
        Self {
            scale: 65536.0,
            growth_factor: 2.0,
            backoff_factor: 0.5,
            growth_interval: 2000,
            growth_tracker: 0,
            unscaled: None,
        }
    }
}

impl GradScaler {
    /// The arguments are PyTorch's.
    ///
    /// # Errors
    ///
    /// Unless the scale and the interval are over 0, the growth over 1, and the backoff between 0 and 1.
    pub fn new(scale: f32, growth_factor: f64, backoff_factor: f64, growth_interval: u32) -> Result<Self> {
        if !(scale > 0.0 && growth_interval > 0 && growth_factor > 1.0 && backoff_factor > 0.0 && backoff_factor < 1.0)
        {
            return Err(Error::Argument(
                "a scaler needs a scale and an interval over 0, a growth over 1, and a backoff between 0 and 1".into(),
            ));
        }
        Ok(Self { scale, growth_factor, backoff_factor, growth_interval, ..Self::default() })
    }

    /// The factor in force.
    pub fn factor(&self) -> f32 {
        self.scale
    }

    /// The loss to call `backward` on.
    pub fn scale(&self, loss: &Tensor) -> Tensor {
        loss * Tensor::scalar_tensor(f64::from(self.scale), (Kind::Float, loss.device()))
    }

    /// Divides the gradients by the factor, once in a step, as before clipping them. Says whether all are finite.
    ///
    /// # Errors
    ///
    /// If a gradient is `Half`, in which the result would vanish, or is sparse.
    pub fn unscale(&mut self, optimizer: &Optimizer) -> Result<bool> {
        if let Some(are_finite) = self.unscaled {
            return Ok(are_finite);
        }
        let variables = optimizer.trainable_variables();
        let gradients: Vec<_> = variables.iter().map(Tensor::grad).filter(Tensor::defined).collect();
        if gradients.iter().any(|gradient| gradient.kind() == Kind::Half || gradient.is_sparse()) {
            return Err(Error::Argument(
                "Half and sparse gradients cannot be unscaled; keep trained weights in Float".into(),
            ));
        }
        let (inverse, mut flags) = ((1.0 / f64::from(self.scale)) as f32, Vec::<Tensor>::new());
        for mut gradient in gradients {
            let flag = gradient.f_isfinite()?.f_all()?;
            flags.push(flag.f_to_device(flags.first().unwrap_or(&flag).device())?);
            drop(tch::no_grad(|| gradient.f_mul_scalar_(f64::from(inverse)))?);
        }
        Ok(*self.unscaled.insert(flags.is_empty() || bool::try_from(Tensor::f_stack(&flags, 0)?.f_all()?)?))
    }

    /// Unscales, steps unless a gradient has overflowed, and updates the factor. Says whether it stepped.
    ///
    /// # Errors
    ///
    /// As for [`unscale`](Self::unscale).
    pub fn step(&mut self, optimizer: &mut Optimizer) -> Result<bool> {
        let are_finite = self.unscale(optimizer)?;
        let times = |factor: f64| (f64::from(self.scale) * factor) as f32;
        (self.scale, self.growth_tracker) = match (are_finite, self.growth_tracker + 1) {
            (false, _) => (times(self.backoff_factor), 0),
            (true, steps) if steps < self.growth_interval => (self.scale, steps),
            (true, _) => (Some(times(self.growth_factor)).filter(|scale| scale.is_finite()).unwrap_or(self.scale), 0),
        };
        self.unscaled = None;
        if are_finite {
            optimizer.step();
        }
        Ok(are_finite)
    }
}
