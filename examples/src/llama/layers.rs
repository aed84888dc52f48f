//! The small layers that the others are made of.

use super::Shape;
use flextensor::{Offloadable, offload_block};
use tch::{Kind, Tensor, nn};

/// Every weight is loaded from a checkpoint, so none needs a random start.
pub const ZEROS: nn::Init = nn::Init::Const(0.0);

pub fn linear(vs: nn::Path, inputs: i64, outputs: i64, bias: bool) -> nn::Linear {
    nn::linear(vs, inputs, outputs, nn::LinearConfig { ws_init: ZEROS, bs_init: Some(ZEROS), bias })
}

#[derive(Offloadable)]
pub struct RmsNorm {
    weight: Tensor,
    epsilon: f64,
}

impl RmsNorm {
    pub fn new(vs: nn::Path, width: i64, shape: &Shape) -> Self {
        Self { weight: vs.var("weight", &[width], ZEROS), epsilon: shape.epsilon() }
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let wide = x.to_kind(Kind::Float);
        let scale = (wide.square().mean_dim(-1, true, None) + self.epsilon).rsqrt();
        &self.weight * (wide * scale).to_kind(x.kind())
    }
}

#[derive(Offloadable)]
pub struct Mlp {
    gate_proj: nn::Linear,
    up_proj: nn::Linear,
    down_proj: nn::Linear,
}

impl Mlp {
    pub const NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

    pub fn new(vs: nn::Path, [gate, up, down]: [&str; 3], wide: i64, shape: &Shape) -> Self {
        let (hidden, bias) = (shape.hidden_size, shape.mlp_bias == Some(true));
        Self {
            gate_proj: linear(&vs / gate, hidden, wide, bias),
            up_proj: linear(&vs / up, hidden, wide, bias),
            down_proj: linear(&vs / down, wide, hidden, bias),
        }
    }

    pub fn matrices(&self) -> Vec<Tensor> {
        [&self.gate_proj, &self.up_proj, &self.down_proj].map(|layer| layer.ws.shallow_clone()).into()
    }

    #[offload_block]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        (x.apply(&self.gate_proj).silu() * x.apply(&self.up_proj)).apply(&self.down_proj)
    }
}
