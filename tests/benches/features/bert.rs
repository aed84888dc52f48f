//! BERT's encoder, for a checkpoint from the Hub.

use flextensor::{Offloadable, offload_block};
use tch::{Tensor, nn};

const WIDTH: i64 = 768;

fn norm(vs: nn::Path) -> nn::LayerNorm {
    nn::layer_norm(vs / "LayerNorm", vec![WIDTH], nn::LayerNormConfig { eps: 1e-12, ..Default::default() })
}

#[derive(Offloadable)]
struct Layer {
    projections: [nn::Linear; 3],
    mix: (nn::Linear, nn::LayerNorm),
    up: nn::Linear,
    down: (nn::Linear, nn::LayerNorm),
}

impl Layer {
    fn new(vs: nn::Path) -> Self {
        let linear = |vs, inputs, outputs| nn::linear(vs, inputs, outputs, Default::default());
        let output =
            |vs: nn::Path<'_>, inputs| (nn::linear(&vs / "dense", inputs, WIDTH, Default::default()), norm(vs));
        Self {
            projections: ["query", "key", "value"].map(|name| linear(&vs / "attention" / "self" / name, WIDTH, WIDTH)),
            mix: output(&vs / "attention" / "output", WIDTH),
            up: linear(&vs / "intermediate" / "dense", WIDTH, 4 * WIDTH),
            down: output(&vs / "output", 4 * WIDTH),
        }
    }

    #[offload_block]
    fn forward(&self, x: &Tensor) -> Tensor {
        let [query, key, value] =
            self.projections.each_ref().map(|layer| x.apply(layer).view([1, -1, 12, 64]).transpose(1, 2));
        let mixed = Tensor::scaled_dot_product_attention(&query, &key, &value, None::<Tensor>, 0.0, false, None, false);
        let x = (x + mixed.transpose(1, 2).reshape([1, -1, WIDTH]).apply(&self.mix.0)).apply(&self.mix.1);
        (&x + x.apply(&self.up).gelu("none").apply(&self.down.0)).apply(&self.down.1)
    }
}

#[derive(Offloadable)]
pub struct Bert {
    tables: [nn::Embedding; 3],
    norm: nn::LayerNorm,
    layers: Vec<Layer>,
}

impl Bert {
    pub fn new(vs: &nn::Path) -> Self {
        let (embeddings, layers) = (vs / "bert" / "embeddings", vs / "bert" / "encoder" / "layer");
        let table =
            |(name, rows)| nn::embedding(&embeddings / format!("{name}_embeddings"), rows, WIDTH, Default::default());
        let tables = [("word", 30522), ("position", 512), ("token_type", 2)].map(table);
        Self { tables, norm: norm(embeddings), layers: (0..12).map(|index| Layer::new(&layers / index)).collect() }
    }

    #[offload_block]
    pub fn forward(&self, tokens: i64) -> Tensor {
        let positions = Tensor::arange(tokens, tch::kind::INT64_CPU).unsqueeze(0);
        let x = (&positions * 37 + 100).apply(&self.tables[0]) + positions.apply(&self.tables[1]);
        let x = (x + positions.zeros_like().apply(&self.tables[2])).apply(&self.norm);
        self.layers.iter().fold(x, |x, layer| layer.forward(&x))
    }
}
