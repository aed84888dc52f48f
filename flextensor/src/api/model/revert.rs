//! Gives variables that have been written the values that they were loaded with.

use super::origin::{Compact, Origin};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::residency::RangeId;
use crate::torch::Facts;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;
use std::sync::PoisonError;
use tch::Tensor;
use tch::nn::VarStore;

/// Where each variable's values came from, and the weight that it was on then.
#[derive(Default)]
pub struct Origins {
    /// Names and shapes lie one after the other, since a model may have very many.
    names: Box<str>,
    shapes: Box<[i64]>,
    /// The lengths of each one's name and shape, and its origin.
    variables: Box<[([u32; 2], Compact)]>,
    places: Box<[Option<Place>]>,
}

/// The weight that a variable is on, and a hash of how its elements lie there.
type Place = (RangeId, u32);

fn place_of(variable: &Tensor) -> Option<Place> {
    let layout = FxBuildHasher.hash_one((variable.stride(), Facts::of(variable)?.offset));
    Engine::with(variable, |_, id| (id, layout as u32))
}

impl Origins {
    pub fn new(origins: impl Iterator<Item = (String, Origin)>) -> Self {
        let (mut names, mut shapes) = (String::new(), Vec::new());
        let variables = origins.map(|(name, origin)| {
            names += &name;
            shapes.extend(&origin.entry.shape);
            ([name.len() as u32, origin.entry.shape.len() as u32], Compact::new(origin))
        });
        Self { variables: variables.collect(), names: names.into(), shapes: shapes.into(), places: [].into() }
    }

    /// Notes the weights that the variables are on, once they are offloaded.
    pub fn on_weights_of(mut self, vars: &VarStore) -> Self {
        let variables = vars.variables_.lock().unwrap_or_else(PoisonError::into_inner);
        self.places = self.iter().map(|(name, ..)| place_of(variables.named_variables.get(name)?)).collect();
        self
    }

    /// Each variable's name, shape and origin.
    fn iter(&self) -> impl Iterator<Item = (&str, &[i64], &Compact)> {
        let (mut names, mut shapes) = (&*self.names, &*self.shapes);
        self.variables.iter().map(move |([name_len, rank], origin)| {
            let (name, shape);
            (name, names) = names.split_at(*name_len as usize);
            (shape, shapes) = shapes.split_at(*rank as usize);
            (name, shape, origin)
        })
    }

    pub fn revert(&self, vars: &VarStore) -> Result<()> {
        if self.variables.is_empty() {
            return Err(Error::Argument("only a model from `load` has a checkpoint to revert to".into()));
        }
        let (variables, mut written, mut owners) = (vars.variables(), Vec::new(), FxHashMap::default());
        for ((name, shape, origin), place) in self.iter().zip(&self.places) {
            let variable = variables.get(name).filter(|variable| variable.size() == shape);
            let variable =
                variable.ok_or_else(|| Error::Argument(format!("`{name}` no longer has the checkpoint's shape")))?;
            let (storage, weight) = (Facts::of(variable).map(|facts| facts.storage), place.map(|(id, _)| id));
            if let Some((other, _)) = owners.insert(storage, (name, weight)).filter(|(_, other)| *other != weight) {
                return Err(Error::Argument(format!("`{other}` and `{name}` have been tied since they were loaded")));
            }
            let is_as_loaded =
                place_of(variable) == *place && Engine::with(variable, Engine::is_written) == Some(false);
            written.extend((!is_as_loaded).then(|| (origin.with_shape(shape), variable)));
        }
        written.into_iter().try_for_each(|(origin, variable)| origin.copy_into(variable))
    }
}
