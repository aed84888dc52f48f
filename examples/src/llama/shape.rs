//! A decoder's `config.json`, as old and new versions of transformers write it.

use super::{family, rope};
use crate::hub;
use anyhow::{Context, Result, bail, ensure};
use flextensor::Checkpoint;
use serde::Deserialize;
use serde_json::Value;
use std::path::Path;
use tch::{Kind, Tensor};

/// The sizes and options of one model.
#[derive(Debug, Deserialize)]
#[expect(missing_docs, reason = "the names are those of transformers")]
pub struct Shape {
    model_type: String,
    pub vocab_size: i64,
    pub hidden_size: i64,
    pub intermediate_size: i64,
    pub num_hidden_layers: i64,
    pub num_attention_heads: i64,
    pub max_position_embeddings: usize,
    num_key_value_heads: Option<i64>,
    head_dim: Option<i64>,
    rms_norm_eps: Option<f64>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    pub(super) mlp_bias: Option<bool>,
    hidden_act: Option<String>,
    rope_theta: Option<f64>,
    rope_scaling: Option<rope::Parameters>,
    rope_parameters: Option<rope::Parameters>,
    sliding_window: Option<i64>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<i64>,
    layer_types: Option<Vec<String>>,
    num_experts: Option<i64>,
    num_local_experts: Option<i64>,
    num_experts_per_tok: Option<i64>,
    moe_intermediate_size: Option<i64>,
    norm_topk_prob: Option<bool>,
    decoder_sparse_step: Option<i64>,
    mlp_only_layers: Option<Vec<i64>>,
    dtype: Option<String>,
    torch_dtype: Option<String>,
    /// One id, or a list.
    #[serde(default)]
    pub eos_token_id: Value,
    /// How the checkpoint holds its experts.
    #[serde(skip)]
    pub layout: Layout,
}

/// The names of experts' weights.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// `mlp.experts.0.gate_proj`
    #[default]
    Separate,
    /// `block_sparse_moe.experts.0.w1`
    Mixtral,
    /// `mlp.experts.gate_up_proj`, with all experts in one tensor.
    Stacked,
}

/// The options of a layer that is a mixture of experts.
#[derive(Clone, Copy)]
pub(super) struct Routing {
    pub experts: i64,
    pub chosen: i64,
    pub width: i64,
    /// The chosen experts' weights are scaled to a sum of one.
    pub normalises: bool,
}

impl Shape {
    /// Reads `config.json` in a folder, and refuses what [`Llama`](super::Llama) does not implement.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let mut shape =
            Self::parse(hub::read_json(&path)?).with_context(|| format!("cannot use {}", path.display()))?;
        if (0..shape.num_hidden_layers).any(|layer| shape.routing(layer).is_some()) {
            let keys = Checkpoint::new(folder).keys()?;
            let has = |part: &str| keys.iter().any(|key| key.contains(part));
            let layouts = [(".experts.gate_up_proj", Layout::Stacked), (".block_sparse_moe.", Layout::Mixtral)];
            shape.layout =
                layouts.into_iter().find(|(part, _)| has(part)).map_or(Layout::Separate, |(_, layout)| layout);
        }
        Ok(shape)
    }

    /// The same for a configuration in memory, with separate experts.
    pub fn parse(mut json: Value) -> Result<Self> {
        family::complete(json.as_object_mut().context("it is not a JSON object")?)?;
        let shape: Self = serde_json::from_value(json)?;
        let activation = shape.hidden_act.as_deref().unwrap_or("silu");
        ensure!(["silu", "swish"].contains(&activation), "the activation {activation} is not implemented");
        let (heads, groups) = (shape.num_attention_heads, shape.key_value_heads());
        let optional = [shape.head_dim, shape.moe_intermediate_size, shape.decoder_sparse_step, shape.sliding_window];
        let sizes = [shape.vocab_size, shape.hidden_size, shape.intermediate_size, heads, groups];
        let mut sizes = sizes.into_iter().chain(optional.into_iter().flatten());
        ensure!(sizes.all(|size| (1..1 << 24).contains(&size)), "a size is not between 1 and 16 million");
        ensure!((1..=4096).contains(&shape.num_hidden_layers), "num_hidden_layers is not between 1 and 4096");
        ensure!(heads % groups == 0, "num_key_value_heads does not divide num_attention_heads");
        ensure!(shape.head_size() > 0 && shape.head_size() % 2 == 0, "the size of a head is not even");
        for layer in 0..shape.num_hidden_layers {
            let is_possible = |it: Routing| it.experts <= 4096 && (1..=it.experts).contains(&it.chosen);
            ensure!(
                shape.routing(layer).is_none_or(is_possible),
                "num_experts_per_tok is not between 1 and the number of experts, at most 4096"
            );
            match shape.layer_type(layer) {
                None | Some("full_attention") => {}
                Some("sliding_attention") if shape.window(layer).is_some() => {}
                Some(other) => bail!("layer_types has {other}, which is not implemented as it is configured"),
            }
        }
        shape.frequencies().map(drop)?;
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

    pub(super) fn epsilon(&self) -> f64 {
        self.rms_norm_eps.unwrap_or(1e-6)
    }

    pub(super) fn ties_embeddings(&self) -> bool {
        self.tie_word_embeddings == Some(true)
    }

    /// Whether queries, keys and values have a bias; and whether attention's output has.
    pub(super) fn attention_biases(&self) -> (bool, bool) {
        let has_both = self.attention_bias == Some(true);
        (has_both || self.model_type == "qwen2", has_both)
    }

    /// Whether each head's queries and keys are normalised.
    pub(super) fn normalises_heads(&self) -> bool {
        self.model_type.starts_with("qwen3")
    }

    fn layer_type(&self, layer: i64) -> Option<&str> {
        self.layer_types.as_ref().map(|types| types.get(layer as usize).map_or("too few entries", String::as_str))
    }

    /// How many of the latest tokens a layer attends to, if not to all.
    pub(super) fn window(&self, layer: i64) -> Option<i64> {
        let first = if self.model_type == "qwen3_moe" { 0 } else { self.max_window_layers.unwrap_or(0) };
        let slides = self.layer_type(layer).map_or(layer >= first, |kind| kind == "sliding_attention");
        self.sliding_window.filter(|_| slides && self.use_sliding_window != Some(false))
    }

    /// `None` for a layer with one MLP.
    pub(super) fn routing(&self, layer: i64) -> Option<Routing> {
        let is_dense = self.mlp_only_layers.iter().flatten().any(|dense| *dense == layer)
            || (layer + 1) % self.decoder_sparse_step.unwrap_or(1) != 0;
        Some(Routing {
            experts: self.num_local_experts.or(self.num_experts).filter(|experts| *experts != 0 && !is_dense)?,
            chosen: self.num_experts_per_tok.unwrap_or(0),
            width: self.moe_intermediate_size.unwrap_or(self.intermediate_size),
            normalises: self.norm_topk_prob != Some(false) || self.model_type == "mixtral",
        })
    }

    /// The rotary embedding's angle for each position, for each pair in a head. On the CPU.
    pub(super) fn frequencies(&self) -> Result<Tensor> {
        let (mut given, plain) = (self.rope_scaling.iter().chain(&self.rope_parameters), Default::default());
        let theta = given.clone().find_map(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(10_000.0);
        given.next().unwrap_or(&plain).frequencies(theta, self.head_size())
    }
}
