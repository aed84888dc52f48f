//! Gives variables that have been written the values that they were loaded with.

use super::filling::Filling;
use super::origin::Origin;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::residency::RangeId;
use tch::nn::VarStore;

/// Where each variable's values came from, and the weight that it was on then.
#[derive(Default)]
pub struct Origins {
    /// One after the other, since a model may have very many.
    names: Box<str>,
    /// Each with the length of its name.
    variables: Box<[(usize, Origin, Option<RangeId>)]>,
}

impl Origins {
    pub fn new(fillings: impl Iterator<Item = (String, Filling)>) -> Self {
        let mut names = String::new();
        let variables = fillings.map(|(name, it)| {
            names += &name;
            (name.len(), it.origin, Engine::with(&it.variable, |_, id| id))
        });
        Self { variables: variables.collect(), names: names.into() }
    }

    pub fn revert(&self, vars: &VarStore) -> Result<()> {
        if self.variables.is_empty() {
            return Err(Error::Argument("only a model from `load` has a checkpoint to revert to".into()));
        }
        let (variables, mut written, mut names) = (vars.variables(), Vec::new(), &*self.names);
        for (len, origin, weight) in &self.variables {
            let name;
            (name, names) = names.split_at(*len);
            let variable = variables.get(name).filter(|variable| variable.size() == origin.entry.shape);
            let variable =
                variable.ok_or_else(|| Error::Argument(format!("`{name}` no longer has the checkpoint's shape")))?;
            let is_as_loaded = Engine::with(variable, |engine, id| Some(id) == *weight && !engine.is_written(id));
            written.extend((is_as_loaded != Some(true)).then_some((origin, variable)));
        }
        written.into_iter().try_for_each(|(origin, variable)| origin.copy_into(variable))
    }
}
