//! A mixture of experts, which a checkpoint may hold as separate tensors or stacked.

use super::layers::{Mlp, ZEROS, linear};
use super::shape::{Layout, Routing, Shape};
use flextensor::{Block, Offloadable};
use std::collections::BTreeMap;
use tch::{Kind, Tensor, nn};

#[derive(Offloadable)]
pub struct Mixture {
    gate: nn::Linear,
    #[offload(on_demand)]
    experts: Vec<Mlp>,
    /// Instead of those: every expert's gate and up matrices, and every one's down matrix.
    #[offload(on_demand)]
    stacks: Option<[Tensor; 2]>,
    #[offload(skip)]
    routing: Routing,
}

impl Mixture {
    /// `layer` is the path of the whole layer.
    pub fn new(layer: &nn::Path, routing: Routing, shape: &Shape) -> Self {
        let (Routing { experts: count, width, .. }, hidden) = (routing, shape.hidden_size);
        let (vs, names) = match shape.layout {
            Layout::Mixtral => (layer / "block_sparse_moe", ["w1", "w3", "w2"]),
            _ => (layer / "mlp", Mlp::NAMES),
        };
        let (experts, is_stacked) = (&vs / "experts", shape.layout == Layout::Stacked);
        let stack = |(name, rows, columns)| experts.var(name, &[count, rows, columns], ZEROS);
        Self {
            gate: linear(&vs / "gate", hidden, count, false),
            experts: (0..count)
                .filter(|_| !is_stacked)
                .map(|at| Mlp::new(&experts / at, names, width, shape))
                .collect(),
            stacks: is_stacked.then(|| [("gate_up_proj", 2 * width, hidden), ("down_proj", hidden, width)].map(stack)),
            routing,
        }
    }

    fn matrices(&self, expert: i64) -> Vec<Tensor> {
        match &self.stacks {
            Some(stacks) => stacks.iter().map(|stack| stack.get(expert)).collect(),
            None => self.experts[expert as usize].matrices(),
        }
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let (rows, Routing { chosen, normalises, .. }) = (x.flatten(0, -2), self.routing);
        let (mut weights, choices) = rows.apply(&self.gate).softmax(-1, Kind::Float).topk(chosen, -1, true, true);
        if normalises {
            weights = &weights / weights.sum_dim_intlist(-1, true, None);
        }
        // For each expert, the choices that fell on it.
        let mut picks = BTreeMap::<i64, Vec<i64>>::new();
        let choices = Vec::try_from(choices.view(-1)).expect("indices are integers");
        choices.into_iter().zip(0..).for_each(|(expert, at)| picks.entry(expert).or_default().push(at));
        let experts: Vec<_> = picks.keys().map(|&expert| self.matrices(expert)).collect();
        // Told of all the chosen ones at once, the runtime reads the later ones while the earlier ones compute.
        let _block = Block::enter("experts", &experts);

        let apply = |x: &Tensor, matrix: &Tensor| x.linear(matrix, None::<Tensor>);
        let (mut sum, weights) = (rows.zeros_like(), weights.view([-1, 1]));
        for (matrices, picks) in experts.iter().zip(picks.values()) {
            let picks = Tensor::from_slice(picks).to_device(x.device());
            let (tokens, (down, first)) =
                (picks.floor_divide_scalar(chosen), matrices.split_last().expect("it has two or three"));
            let input = rows.index_select(0, &tokens);
            let halves: Vec<_> =
                first.iter().flat_map(|it| apply(&input, it).chunk(3 - first.len() as i64, -1)).collect();
            let output = apply(&(halves[0].silu() * &halves[1]), down) * weights.index_select(0, &picks);
            let _ = sum.index_add_(0, &tokens, &output.to_kind(x.kind()));
        }
        sum.view_as(x)
    }
}
