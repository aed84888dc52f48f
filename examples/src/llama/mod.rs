//! An ordinary tch decoder for Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE. Apart from its attributes and one hint, it
//! knows nothing of offloading.

mod attention;
mod experts;
mod family;
mod layers;
mod rope;
mod shape;

pub use shape::{Layout, Shape};

use attention::Attention;
use experts::Mixture;
use flextensor::{Offloadable, offload_block};
use layers::{Mlp, RmsNorm, ZEROS, linear};
use rope::Rotation;
use tch::{Tensor, nn};

/// The keys and values of the tokens so far, for each layer.
pub type Cache = Vec<Option<(Tensor, Tensor)>>;

/// Forgets all but the first so many tokens.
pub fn truncate(cache: &mut Cache, tokens: usize) {
    for (keys, values) in cache.iter_mut().flatten() {
        [*keys, *values] = [&*keys, &*values].map(|all| all.narrow(2, 0, tokens as i64));
    }
    cache.truncate(if tokens == 0 { 0 } else { usize::MAX });
}

/// It has either an MLP or a mixture of experts.
#[derive(Offloadable)]
struct Layer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Option<Mlp>,
    mixture: Option<Mixture>,
}

impl Layer {
    fn new(vs: nn::Path, index: i64, shape: &Shape) -> Self {
        let (routing, norm) = (shape.routing(index), |name| RmsNorm::new(&vs / name, shape.hidden_size, shape));
        Self {
            input_layernorm: norm("input_layernorm"),
            self_attn: Attention::new(&vs / "self_attn", index, shape),
            post_attention_layernorm: norm("post_attention_layernorm"),
            mlp: routing.is_none().then(|| Mlp::new(&vs / "mlp", Mlp::NAMES, shape.intermediate_size, shape)),
            mixture: routing.map(|routing| Mixture::new(&vs, routing, shape)),
        }
    }

    #[offload_block]
    fn forward(&self, x: &Tensor, rotation: &Rotation, cache: &mut Option<(Tensor, Tensor)>) -> Tensor {
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x), rotation, cache);
        let input = self.post_attention_layernorm.forward(&x);
        let output = self.mlp.as_ref().map(|mlp| mlp.forward(&input));
        output
            .into_iter()
            .chain(self.mixture.as_ref().map(|mixture| mixture.forward(&input)))
            .fold(x, |x, output| x + output)
    }
}

/// The whole model.
#[derive(Offloadable)]
pub struct Llama {
    embed_tokens: nn::Embedding,
    frequencies: Tensor,
    layers: Vec<Layer>,
    norm: RmsNorm,
    lm_head: nn::Linear,
}

impl Llama {
    /// Makes the variables under the names that transformers uses.
    pub fn new(vs: &nn::Path, shape: &Shape) -> Self {
        let (model, config) = (vs / "model", nn::EmbeddingConfig { ws_init: ZEROS, ..Default::default() });
        let embed_tokens = nn::embedding(&model / "embed_tokens", shape.vocab_size, shape.hidden_size, config);
        Self {
            frequencies: shape.frequencies().expect("a shape has been checked").to_device(vs.device()),
            layers: (0..shape.num_hidden_layers)
                .map(|index| Layer::new(&model / "layers" / index, index, shape))
                .collect(),
            norm: RmsNorm::new(&model / "norm", shape.hidden_size, shape),
            lm_head: if shape.ties_embeddings() {
                nn::Linear { ws: embed_tokens.ws.shallow_clone(), bs: None }
            } else {
                linear(vs / "lm_head", shape.hidden_size, shape.vocab_size, false)
            },
            embed_tokens,
        }
    }

    /// Adds LoRA adapters to the queries and values. They start as no change.
    pub fn add_adapters(&mut self, vs: &nn::Path, rank: i64) {
        for (index, Layer { self_attn, .. }) in self.layers.iter_mut().enumerate() {
            self_attn.add_adapters(vs / index, rank);
        }
    }

    /// The logits after the last of `tokens`, which is `[batch, count]`.
    #[offload_block]
    pub fn forward(&self, tokens: &Tensor, cache: &mut Cache) -> Tensor {
        self.norm.forward(&self.hidden(tokens, cache).select(1, -1)).apply(&self.lm_head)
    }

    /// The logits after each of the last so many of `tokens`.
    #[offload_block]
    pub fn forward_last(&self, tokens: &Tensor, count: i64, cache: &mut Cache) -> Tensor {
        self.norm.forward(&self.hidden(tokens, cache).narrow(1, -count, count)).apply(&self.lm_head)
    }

    /// The logits after each of `tokens`.
    #[offload_block]
    pub fn logits(&self, tokens: &Tensor) -> Tensor {
        self.norm.forward(&self.hidden(tokens, &mut Cache::new())).apply(&self.lm_head)
    }

    #[offload_block]
    fn hidden(&self, tokens: &Tensor, cache: &mut Cache) -> Tensor {
        let (mut x, count) = (tokens.apply(&self.embed_tokens), tokens.size()[1]);
        let seen = cache.first().and_then(Option::as_ref).map_or(0, |(keys, _)| keys.size()[2]);
        let rotation = Rotation::new(&self.frequencies, seen, count, x.kind());
        cache.resize_with(self.layers.len(), || None);
        for (layer, cache) in self.layers.iter().zip(cache) {
            x = layer.forward(&x, &rotation, cache);
        }
        x
    }
}
