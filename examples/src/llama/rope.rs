//! The rotary position embedding.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use std::f64::consts::TAU;
use tch::{Kind, Tensor};

/// `rope_scaling` or `rope_parameters` in `config.json`.
#[derive(Debug, Default, Deserialize)]
pub struct Parameters {
    rope_type: Option<String>,
    r#type: Option<String>,
    pub rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    partial_rotary_factor: Option<f64>,
    #[serde(flatten)]
    others: serde_json::Map<String, serde_json::Value>,
}

impl Parameters {
    /// The angle for each position, for each pair in a head. On the CPU.
    pub fn frequencies(&self, theta: f64, head_size: i64) -> Result<Tensor> {
        let exponents = Tensor::arange_start_step(0, head_size, 2, tch::kind::FLOAT_CPU) / head_size;
        let plain = Tensor::pow_scalar(theta, &exponents).reciprocal();
        let need = |value: Option<f64>, name| value.with_context(|| format!("the rotary scaling lacks its {name}"));
        let frequencies = match self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default") {
            "default" => plain,
            "linear" => plain / need(self.factor, "factor")?,
            "llama3" => {
                let (low, high) =
                    (need(self.low_freq_factor, "low_freq_factor")?, need(self.high_freq_factor, "high_freq_factor")?);
                let context = need(self.original_max_position_embeddings, "original_max_position_embeddings")?;
                // Short waves stay, long ones are stretched by the factor, and those between are blended.
                let kept = ((&plain * (context / TAU) - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - &kept) * &plain / need(self.factor, "factor")? + kept * plain
            }
            other => bail!("the rotary scaling {other} is not implemented"),
        };
        ensure!(
            self.partial_rotary_factor.is_none_or(|factor| factor == 1.0),
            "partial_rotary_factor is not implemented"
        );
        if let Some((key, _)) = self.others.iter().find(|(_, value)| !value.is_null()) {
            bail!("the rotary parameter {key} is not implemented");
        }
        Ok(frequencies)
    }
}

/// The embedding at the positions of one step.
pub struct Rotation {
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    pub fn new(frequencies: &Tensor, first: i64, count: i64, kind: Kind) -> Self {
        let angles = Tensor::arange_start(first, first + count, (Kind::Float, frequencies.device())).outer(frequencies);
        let angles = Tensor::cat(&[&angles, &angles], -1);
        Self { cos: angles.cos().to_kind(kind), sin: angles.sin().to_kind(kind) }
    }

    pub fn apply(&self, x: &Tensor) -> Tensor {
        let halves = x.chunk(2, -1);
        x * &self.cos + Tensor::cat(&[&-&halves[1], &halves[0]], -1) * &self.sin
    }
}
