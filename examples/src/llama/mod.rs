//! An ordinary tch Llama. Apart from its attributes it knows nothing of offloading.

mod shape;

pub use shape::Shape;

use flextensor::{Offloadable, offload_block};
use tch::{Kind, Tensor, nn};

/// The keys and values of the tokens so far, for each layer.
pub type Cache = Vec<Option<(Tensor, Tensor)>>;

/// Every weight is loaded from a checkpoint, so none needs a random start.
const ZEROS: nn::Init = nn::Init::Const(0.0);

fn linear(vs: nn::Path, inputs: i64, outputs: i64, bias: bool) -> nn::Linear {
    nn::linear(vs, inputs, outputs, nn::LinearConfig { ws_init: ZEROS, bs_init: Some(ZEROS), bias })
}

#[derive(Offloadable)]
struct RmsNorm {
    weight: Tensor,
    epsilon: f64,
}

impl RmsNorm {
    fn new(vs: nn::Path, shape: &Shape) -> Self {
        Self { weight: vs.var("weight", &[shape.hidden_size], ZEROS), epsilon: shape.rms_norm_eps }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let wide = x.to_kind(Kind::Float);
        let scale = (wide.square().mean_dim(-1, true, None) + self.epsilon).rsqrt();
        &self.weight * (wide * scale).to_kind(x.kind())
    }
}

/// The rotary embedding at the positions of one step.
struct Rotation {
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    fn new(frequencies: &Tensor, first: i64, count: i64, kind: Kind) -> Self {
        let angles = Tensor::arange_start(first, first + count, (Kind::Float, frequencies.device())).outer(frequencies);
        let angles = Tensor::cat(&[&angles, &angles], -1);
        Self { cos: angles.cos().to_kind(kind), sin: angles.sin().to_kind(kind) }
    }

    fn apply(&self, x: &Tensor) -> Tensor {
        let halves = x.chunk(2, -1);
        x * &self.cos + Tensor::cat(&[&-&halves[1], &halves[0]], -1) * &self.sin
    }
}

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
struct Attention {
    q_proj: nn::Linear,
    k_proj: nn::Linear,
    v_proj: nn::Linear,
    o_proj: nn::Linear,
    q_adapter: Option<Adapter>,
    v_adapter: Option<Adapter>,
    head_size: i64,
}

impl Attention {
    fn new(vs: nn::Path, shape: &Shape) -> Self {
        let (hidden, head_size, bias) = (shape.hidden_size, shape.head_size(), shape.attention_bias);
        let (queries, keys) = (shape.num_attention_heads * head_size, shape.key_value_heads() * head_size);
        Self {
            q_proj: linear(&vs / "q_proj", hidden, queries, bias),
            k_proj: linear(&vs / "k_proj", hidden, keys, bias),
            v_proj: linear(&vs / "v_proj", hidden, keys, bias),
            o_proj: linear(&vs / "o_proj", queries, hidden, bias),
            q_adapter: None,
            v_adapter: None,
            head_size,
        }
    }

    #[offload_block]
    fn forward(&self, x: &Tensor, rotation: &Rotation, cache: &mut Option<(Tensor, Tensor)>) -> Tensor {
        let (batch, tokens) = (x.size()[0], x.size()[1]);
        let heads = |x: Tensor| x.view([batch, tokens, -1, self.head_size]).transpose(1, 2);
        let query = rotation.apply(&heads(adapted(x, &self.q_proj, &self.q_adapter)));
        let (mut key, mut value) =
            (rotation.apply(&heads(x.apply(&self.k_proj))), heads(adapted(x, &self.v_proj, &self.v_adapter)));
        if let Some((keys, values)) = cache.take() {
            (key, value) = (Tensor::cat(&[keys, key], 2), Tensor::cat(&[values, value], 2));
        }
        let is_grouped = query.size()[1] != key.size()[1];
        // libtorch's causal mask starts at the first key, so it is right only while the cache is empty.
        let seen = key.size()[2] - tokens;
        let mask = (tokens > 1 && seen > 0)
            .then(|| Tensor::ones([tokens, seen + tokens], (Kind::Bool, x.device())).tril(seen));
        let is_causal = tokens > 1 && seen == 0;
        let mixed = Tensor::scaled_dot_product_attention(&query, &key, &value, mask, 0.0, is_causal, None, is_grouped);
        *cache = Some((key, value));
        mixed.transpose(1, 2).reshape([batch, tokens, -1]).apply(&self.o_proj)
    }
}

#[derive(Offloadable)]
struct Mlp {
    gate_proj: nn::Linear,
    up_proj: nn::Linear,
    down_proj: nn::Linear,
}

impl Mlp {
    fn new(vs: nn::Path, shape: &Shape) -> Self {
        let (hidden, wide, bias) = (shape.hidden_size, shape.intermediate_size, shape.mlp_bias);
        Self {
            gate_proj: linear(&vs / "gate_proj", hidden, wide, bias),
            up_proj: linear(&vs / "up_proj", hidden, wide, bias),
            down_proj: linear(&vs / "down_proj", wide, hidden, bias),
        }
    }

    #[offload_block]
    fn forward(&self, x: &Tensor) -> Tensor {
        (x.apply(&self.gate_proj).silu() * x.apply(&self.up_proj)).apply(&self.down_proj)
    }
}

#[derive(Offloadable)]
struct Layer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

impl Layer {
    fn new(vs: nn::Path, shape: &Shape) -> Self {
        Self {
            input_layernorm: RmsNorm::new(&vs / "input_layernorm", shape),
            self_attn: Attention::new(&vs / "self_attn", shape),
            post_attention_layernorm: RmsNorm::new(&vs / "post_attention_layernorm", shape),
            mlp: Mlp::new(&vs / "mlp", shape),
        }
    }

    #[offload_block]
    fn forward(&self, x: &Tensor, rotation: &Rotation, cache: &mut Option<(Tensor, Tensor)>) -> Tensor {
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x), rotation, cache);
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x))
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
            frequencies: shape.frequencies().to_device(vs.device()),
            layers: (0..shape.num_hidden_layers).map(|index| Layer::new(&model / "layers" / index, shape)).collect(),
            norm: RmsNorm::new(&model / "norm", shape),
            lm_head: if shape.tie_word_embeddings {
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
            self_attn.q_adapter = Some(Adapter::new(vs / index / "q_proj", &self_attn.q_proj, rank));
            self_attn.v_adapter = Some(Adapter::new(vs / index / "v_proj", &self_attn.v_proj, rank));
        }
    }

    /// The logits after the last of `tokens`, which is `[batch, count]`.
    #[offload_block]
    pub fn forward(&self, tokens: &Tensor, cache: &mut Cache) -> Tensor {
        self.norm.forward(&self.hidden(tokens, cache).select(1, -1)).apply(&self.lm_head)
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
