//! Attention with grouped queries, and optionally a sliding window, normalised heads and adapters.

use super::Shape;
use super::layers::{RmsNorm, linear};
use super::rope::Rotation;
use flextensor::{Offloadable, offload_block};
use tch::{Kind, Tensor, nn};

/// A low-rank change to a layer, trained in f32.
#[derive(Offloadable)]
struct Adapter {
    down: nn::Linear,
    up: nn::Linear,
}

impl Adapter {
    fn new(vs: nn::Path, layer: &nn::Linear, rank: i64) -> Self {
        let (outputs, inputs) = (layer.ws.size()[0], layer.ws.size()[1]);
        let down = nn::linear(&vs / "down", inputs, rank, nn::LinearConfig { bias: false, ..Default::default() });
        Self { down, up: linear(&vs / "up", rank, outputs, false) }
    }
}

fn adapted(x: &Tensor, layer: &nn::Linear, adapter: &Option<Adapter>) -> Tensor {
    let change = |Adapter { down, up }: &Adapter| x.to_kind(Kind::Float).apply(down).apply(up).to_kind(x.kind());
    adapter.iter().fold(x.apply(layer), |y, adapter| y + change(adapter))
}

#[derive(Offloadable)]
pub struct Attention {
    q_proj: nn::Linear,
    q_norm: Option<RmsNorm>,
    k_proj: nn::Linear,
    k_norm: Option<RmsNorm>,
    v_proj: nn::Linear,
    o_proj: nn::Linear,
    q_adapter: Option<Adapter>,
    v_adapter: Option<Adapter>,
    head_size: i64,
    window: Option<i64>,
}

impl Attention {
    pub fn new(vs: nn::Path, layer: i64, shape: &Shape) -> Self {
        let (hidden, head_size, (bias, output_bias)) = (shape.hidden_size, shape.head_size(), shape.attention_biases());
        let (queries, keys) = (shape.num_attention_heads * head_size, shape.key_value_heads() * head_size);
        let norm = |name| shape.normalises_heads().then(|| RmsNorm::new(&vs / name, head_size, shape));
        Self {
            q_proj: linear(&vs / "q_proj", hidden, queries, bias),
            q_norm: norm("q_norm"),
            k_proj: linear(&vs / "k_proj", hidden, keys, bias),
            k_norm: norm("k_norm"),
            v_proj: linear(&vs / "v_proj", hidden, keys, bias),
            o_proj: linear(&vs / "o_proj", queries, hidden, output_bias),
            q_adapter: None,
            v_adapter: None,
            head_size,
            window: shape.window(layer),
        }
    }

    pub fn add_adapters(&mut self, vs: nn::Path, rank: i64) {
        self.q_adapter = Some(Adapter::new(&vs / "q_proj", &self.q_proj, rank));
        self.v_adapter = Some(Adapter::new(&vs / "v_proj", &self.v_proj, rank));
    }

    #[offload_block]
    pub fn forward(&self, x: &Tensor, rotation: &Rotation, cache: &mut Option<(Tensor, Tensor)>) -> Tensor {
        let (batch, tokens) = (x.size()[0], x.size()[1]);
        let heads = |x: Tensor, norm: &Option<RmsNorm>| {
            norm.iter().fold(x.view([batch, tokens, -1, self.head_size]), |x, norm| norm.forward(&x)).transpose(1, 2)
        };
        let query = rotation.apply(&heads(adapted(x, &self.q_proj, &self.q_adapter), &self.q_norm));
        let mut key = rotation.apply(&heads(x.apply(&self.k_proj), &self.k_norm));
        let mut value = heads(adapted(x, &self.v_proj, &self.v_adapter), &None);
        if let Some((keys, values)) = cache.take() {
            (key, value) = (Tensor::cat(&[keys, key], 2), Tensor::cat(&[values, value], 2));
        }
        let (is_grouped, seen) = (query.size()[1] != key.size()[1], key.size()[2] - tokens);
        let window = self.window.filter(|window| *window < seen + tokens);
        // libtorch's causal mask starts at the first key, so it is right only while the cache is empty.
        let mask = (window.is_some() || (tokens > 1 && seen > 0)).then(|| {
            let causal = Tensor::ones([tokens, seen + tokens], (Kind::Bool, x.device())).tril(seen);
            window.into_iter().fold(causal, |mask, window| mask.triu(seen + 1 - window))
        });
        let is_causal = tokens > 1 && mask.is_none();
        let mixed = Tensor::scaled_dot_product_attention(&query, &key, &value, mask, 0.0, is_causal, None, is_grouped);
        *cache = Some((key, value));
        mixed.transpose(1, 2).reshape([batch, tokens, -1]).apply(&self.o_proj)
    }
}
