//! Gives variables that have been written the values that they were loaded with.

use super::filling::Filling;
use super::origin::Origin;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::residency::RangeId;
use tch::nn::VarStore;

/// Where each variable's values came from, and the weight that it was on then.
#[derive(Default)]
pub struct Origins(Vec<(String, Origin, Option<RangeId>)>);

impl Origins {
    pub fn new(fillings: impl Iterator<Item = (String, Filling)>) -> Self {
        Self(fillings.map(|(name, it)| (name, it.origin, Engine::with(&it.variable, |_, id| id))).collect())
    }

    pub fn revert(&self, vars: &VarStore) -> Result<()> {
        if self.0.is_empty() {
            return Err(Error::Argument("only a model from `load` has a checkpoint to revert to".into()));
        }
        let (variables, mut written) = (vars.variables(), Vec::new());
        for (name, origin, weight) in &self.0 {
            let variable = variables.get(name).filter(|variable| variable.size() == origin.entry.shape);
            let variable =
                variable.ok_or_else(|| Error::Argument(format!("`{name}` no longer has the checkpoint's shape")))?;
            let is_as_loaded = Engine::with(variable, |engine, id| Some(id) == *weight && !engine.is_written(id));
            written.extend((is_as_loaded != Some(true)).then_some((origin, variable)));
        }
        written.into_iter().try_for_each(|(origin, variable)| origin.copy_into(variable))
    }
}
