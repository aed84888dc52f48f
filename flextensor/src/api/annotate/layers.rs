//! [`Offloadable`] for tch's types. A layer's tensors go by the names that checkpoints give them.

use super::containers::{empty, plain};
use super::{Found, Offloadable, Visitor};
use crate::patterns::{Described, Schema};
use crate::torch::Facts;
use rustc_hash::FxHashMap;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use tch::{Tensor, nn};

plain!(tch::Kind, tch::Device, tch::Reduction, nn::Id, nn::Init, nn::PaddingMode, nn::BatchNormConfig);
plain!(nn::EmbeddingConfig, nn::GroupNormConfig, nn::LayerNormConfig, nn::LinearConfig, nn::RNNConfig);
empty!([N] nn::ConvConfigND<N>, [N] nn::ConvTransposeConfigND<N>);

impl Offloadable for Tensor {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.report(Found::Tensor(self));
    }
}

impl Described for Tensor {
    const SCHEMA: &'static Schema = &Schema::Tensor;
}

macro_rules! layers {
    ($($type:ty, $class:literal { $($field:ident: $name:literal),+ })*) => {$(
        impl Offloadable for $type {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                visitor.class(concat!("tch::nn::", $class));
                $(visitor.field($name, &self.$field);)+
            }

            fn visit_field(&self, path: &[&str], visitor: &mut Visitor<'_>) {
                match path {
                    $([stringify!($field), ..] => self.$field.visit(visitor),)+
                    [] => self.visit(visitor),
                    _ => {}
                }
            }
        }

        impl Described for $type {
            const SCHEMA: &'static Schema =
                &Schema::Module { class: concat!("tch::nn::", $class), fields: &[$(($name, &Schema::Tensor)),+] };
        }
    )*};
}

layers! {
    nn::Linear, "Linear" { ws: "weight", bs: "bias" }
    nn::Conv1D, "Conv1D" { ws: "weight", bs: "bias" }
    nn::Conv2D, "Conv2D" { ws: "weight", bs: "bias" }
    nn::Conv3D, "Conv3D" { ws: "weight", bs: "bias" }
    nn::ConvTranspose1D, "ConvTranspose1D" { ws: "weight", bs: "bias" }
    nn::ConvTranspose2D, "ConvTranspose2D" { ws: "weight", bs: "bias" }
    nn::ConvTranspose3D, "ConvTranspose3D" { ws: "weight", bs: "bias" }
    nn::LayerNorm, "LayerNorm" { ws: "weight", bs: "bias" }
    nn::GroupNorm, "GroupNorm" { ws: "weight", bs: "bias" }
    nn::BatchNorm, "BatchNorm" { ws: "weight", bs: "bias", running_mean: "running_mean", running_var: "running_var" }
}

impl Offloadable for nn::Embedding {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.class("tch::nn::Embedding");
        visitor.with(|position| &mut position.by_rows, |visitor| visitor.field("weight", &self.ws));
    }
}

impl Described for nn::Embedding {
    const SCHEMA: &'static Schema =
        &Schema::Module { class: "tch::nn::Embedding", fields: &[("weight", &Schema::Tensor)] };
}

/// Its variables go by their own names, module by module in the order of their creation.
impl Offloadable for nn::VarStore {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        if !visitor.is_thorough() {
            return;
        }
        let variables = self.variables_.lock().unwrap_or_else(PoisonError::into_inner);
        let identity = |tensor: &Tensor| Facts::of(tensor).map(|facts| facts.identity);
        let ranks: FxHashMap<_, _> =
            variables.trainable_variables.iter().map(|var| identity(&var.tensor)).zip(0..).collect();
        let rank = |tensor: &Tensor| ranks.get(&identity(tensor)).copied().unwrap_or(usize::MAX);
        let mut named: Vec<_> = (variables.named_variables.iter())
            .map(|(name, tensor)| (name.rsplit_once('.').unwrap_or(("", name)), rank(tensor), name, tensor))
            .collect();
        let mut module_ranks = FxHashMap::default();
        for &((module, _), rank, ..) in &named {
            module_ranks.entry(module).and_modify(|least| *least = rank.min(*least)).or_insert(rank);
        }
        named.sort_by_cached_key(|&((module, leaf), rank, ..)| {
            match LAYER_TENSORS.iter().position(|known| *known == leaf) {
                Some(position) => (module_ranks[module], module, position, leaf),
                None => (rank, module, 0, leaf),
            }
        });
        named.into_iter().for_each(|(.., name, tensor)| visitor.variable(name, tensor));
    }
}

/// The tensors of tch's layers, in the order in which their operators take them.
pub const LAYER_TENSORS: [&str; 4] = ["weight", "bias", "running_mean", "running_var"];

/// Lets any value stand in a model, or be one, without [`Offloadable`]. Its weights are found through the `VarStore`.
///
/// ```no_run
/// use flextensor::{Config, Opaque, Runtime};
///
/// let runtime = Runtime::new(Config::new())?;
/// let model = runtime.load("resnet50.safetensors", |vs| Opaque(tch::vision::resnet::resnet50(vs, 1000)))?;
/// # Ok::<(), flextensor::Error>(())
/// ```
#[derive(Debug, Clone, Copy, Default)]
pub struct Opaque<T>(pub T);

impl<T> Deref for Opaque<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Opaque<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

macro_rules! opaque {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)*> Offloadable for $type {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                visitor.report(Found::Opaque);
            }
        }

        impl<$($generics)*> Described for $type {
            const SCHEMA: &'static Schema = &Schema::Opaque;
        }
    )*};
}

opaque!([T] Opaque<T>, [] nn::Func<'_>, [] nn::FuncT<'_>, [] nn::Sequential, [] nn::SequentialT, [] nn::LSTM, [] nn::GRU);
opaque!([] dyn nn::Module + '_, [] dyn nn::ModuleT + '_, [] dyn nn::Module + Send + '_, [] dyn nn::ModuleT + Send + '_);
