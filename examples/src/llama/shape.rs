//! A Llama's `config.json`, as old and new versions of transformers write it.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use std::f64::consts::TAU;
use std::path::Path;
use tch::{Kind, Tensor};

/// The sizes and options of one model.
#[derive(Debug, Deserialize)]
#[expect(missing_docs, reason = "the names are those of transformers")]
pub struct Shape {
    pub vocab_size: i64,
    pub hidden_size: i64,
    pub intermediate_size: i64,
    pub num_hidden_layers: i64,
    pub num_attention_heads: i64,
    num_key_value_heads: Option<i64>,
    head_dim: Option<i64>,
    #[serde(default = "default_epsilon")]
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    hidden_act: Option<String>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    dtype: Option<String>,
    torch_dtype: Option<String>,
    /// One id, or a list.
    #[serde(default)]
    eos_token_id: Value,
}

fn default_epsilon() -> f64 {
    1e-6
}

#[derive(Debug, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    partial_rotary_factor: Option<f64>,
}

enum Scaling {
    None,
    Linear(f64),
    Llama3 { factor: f64, low: f64, high: f64, context: f64 },
}

impl Shape {
    /// Reads `config.json` in a folder, and refuses what [`Llama`](super::Llama) does not implement.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(text.trim_start_matches('\u{feff}')).with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(text)?;
        let model_type = &json["model_type"];
        ensure!(
            model_type.is_null() || model_type == "llama",
            "its model_type is {model_type}, and only \"llama\" is implemented"
        );
        for key in ["quantization_config", "sliding_window", "partial_rotary_factor", "rope_interleaved"] {
            let value = &json[key];
            ensure!(value.is_null() || *value == false || *value == 1.0, "{key} is not implemented");
        }
        let shape: Self = serde_json::from_str(text)?;
        let activation = shape.hidden_act.as_deref().unwrap_or("silu");
        ensure!(["silu", "swish"].contains(&activation), "the activation {activation} is not implemented");
        let (heads, groups) = (shape.num_attention_heads, shape.key_value_heads());
        let sizes =
            [shape.vocab_size, shape.hidden_size, shape.intermediate_size, heads, groups, shape.head_dim.unwrap_or(1)];
        ensure!(sizes.iter().all(|size| (1..1 << 24).contains(size)), "a size is not between 1 and 16 million");
        ensure!((1..=4096).contains(&shape.num_hidden_layers), "num_hidden_layers is not between 1 and 4096");
        ensure!(heads % groups == 0, "num_key_value_heads does not divide num_attention_heads");
        ensure!(shape.head_size() > 0 && shape.head_size() % 2 == 0, "the size of a head is not even");
        shape.scaling()?;
        shape.kind()?;
        Ok(shape)
    }

    /// The width of one head.
    pub fn head_size(&self) -> i64 {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// How many heads have keys and values of their own.
    pub fn key_value_heads(&self) -> i64 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    /// The dtype in which the model runs, if the file says.
    pub fn kind(&self) -> Result<Option<Kind>> {
        Ok(match self.dtype.as_deref().or(self.torch_dtype.as_deref()) {
            None => None,
            Some("float32") => Some(Kind::Float),
            Some("float16") => Some(Kind::Half),
            Some("bfloat16") => Some(Kind::BFloat16),
            Some(other) => bail!("the dtype {other} is not implemented"),
        })
    }

    /// Whether a token ends the text.
    pub fn is_end(&self, token: i64) -> bool {
        self.eos_token_id == token || self.eos_token_id.as_array().is_some_and(|ids| ids.iter().any(|id| *id == token))
    }

    fn rope(&self) -> Option<&Rope> {
        self.rope_scaling.as_ref().or(self.rope_parameters.as_ref())
    }

    fn scaling(&self) -> Result<Scaling> {
        let Some(rope) = self.rope() else { return Ok(Scaling::None) };
        ensure!(
            rope.partial_rotary_factor.is_none_or(|factor| factor == 1.0),
            "partial_rotary_factor is not implemented"
        );
        let need = |value: Option<f64>, name| value.with_context(|| format!("the rotary scaling lacks its {name}"));
        Ok(match rope.rope_type.as_deref().or(rope.r#type.as_deref()).unwrap_or("default") {
            "default" => Scaling::None,
            "linear" => Scaling::Linear(need(rope.factor, "factor")?),
            "llama3" => Scaling::Llama3 {
                factor: need(rope.factor, "factor")?,
                low: need(rope.low_freq_factor, "low_freq_factor")?,
                high: need(rope.high_freq_factor, "high_freq_factor")?,
                context: need(rope.original_max_position_embeddings, "original_max_position_embeddings")?,
            },
            other => bail!("the rotary scaling {other} is not implemented"),
        })
    }

    /// The rotary embedding's angle for each position, for each pair in a head. On the CPU.
    pub fn frequencies(&self) -> Tensor {
        let thetas =
            [&self.rope_scaling, &self.rope_parameters].map(|rope| rope.as_ref().and_then(|rope| rope.rope_theta));
        let theta = thetas[0].or(thetas[1]).or(self.rope_theta).unwrap_or(10_000.0);
        let exponents = Tensor::arange_start_step(0, self.head_size(), 2, tch::kind::FLOAT_CPU) / self.head_size();
        let plain = Tensor::pow_scalar(theta, &exponents).reciprocal();
        match self.scaling().unwrap_or(Scaling::None) {
            Scaling::None => plain,
            Scaling::Linear(factor) => plain / factor,
            Scaling::Llama3 { factor, low, high, context } => {
                // Short waves stay, long ones are stretched by the factor, and those between are blended.
                let kept = ((&plain * (context / TAU) - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - &kept) * &plain / factor + kept * plain
            }
        }
    }
}
