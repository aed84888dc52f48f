//! A model that a runtime has taken over.

use super::annotate::{Found, Offloadable, Visitor};
use super::config::Config;
use super::model::{self, Checkpoint, Findings, Inventory};
use super::runtime::Runtime;
use super::variables::Variables;
use crate::error::{Error, Result};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;
use tch::Device;
use tch::nn::{self, VarStore};

impl Runtime {
    /// Builds a model whose variables stream from a checkpoint.
    ///
    /// `construct` is the model's ordinary constructor. It allocates no variable and runs no initialiser. What it computes
    /// from a variable has the checkpoint's values, and its other constants have those that they would have without `load`.
    ///
    /// # Errors
    ///
    /// If the checkpoint cannot be read or does not fit the model, a pattern matches nothing, or the budget is too
    /// small.
    pub fn load<M: Offloadable>(
        &self,
        checkpoint: impl Into<Checkpoint>,
        construct: impl FnOnce(&nn::Path<'_>) -> M,
    ) -> Result<Offloaded<M>> {
        let open = |path: &Path| self.open(path);
        let check = |inventory: &Inventory| self.check_patterns(inventory);
        let (model, vars, findings) =
            model::load(&self.adopter(), &checkpoint.into(), (&open, self.spill()), construct, check)?;
        if !self.is_enabled() {
            model::release(&Inventory::of(&model, &vars), self.device())?;
        }
        Ok(self.wrap(model, vars, findings))
    }

    /// Takes over a model that is in memory, on any device, and frees what does not fit the budget.
    ///
    /// `model` may be a reference, or a `&VarStore` for a model without annotations. Its tensors then stay managed for
    /// as long as they live. Pass a reference if the model must survive an error.
    ///
    /// # Errors
    ///
    /// If the model is offloaded already or shows no tensors, a pattern matches nothing, the budget is too small, or
    /// the spill file cannot be written. Its tensors are then unchanged.
    pub fn offload<M: Offloadable>(&self, model: M) -> Result<Offloaded<M>> {
        self.offload_with(model, &VarStore::new(self.device()))
    }

    /// Like [`offload`](Self::offload), and also takes over the variables that only `vars` knows, such as those of
    /// closures and recurrent layers. [`Offloaded::save`] uses the names in `vars`.
    ///
    /// # Errors
    ///
    /// As for [`offload`](Self::offload).
    pub fn offload_with<M: Offloadable>(&self, model: M, vars: &VarStore) -> Result<Offloaded<M>> {
        let shared = model::share(vars, self.device());
        let (inventory, mut findings) = (Inventory::of(&model, &shared), Findings::default());
        if let Some(holding) = inventory.holdings.iter().find(|holding| holding.facts().is_managed) {
            return Err(Error::Model(format!("`{}` is offloaded already", holding.name())));
        }
        if inventory.holdings.is_empty() {
            return Err(Error::Model("it shows no tensors; pass its VarStore to `offload_with`".into()));
        }
        self.check_patterns(&inventory)?;
        if self.is_enabled() {
            self.adopter().adopt::<M>(&inventory, Default::default(), &mut findings)?;
        } else {
            model::release(&inventory, self.device())?;
        }
        drop(inventory);
        Ok(self.wrap(model, shared, findings))
    }

    fn wrap<M>(&self, model: M, vars: VarStore, findings: Findings) -> Offloaded<M> {
        self.engine().trim();
        Offloaded { model, vars: Variables { store: vars, runtime: self.clone() }, _findings: self.publish(findings) }
    }
}

/// Takes over a model that is in memory, with a runtime of its own. See [`Runtime::offload`].
///
/// # Errors
///
/// As for [`Runtime::new`] and [`Runtime::offload`].
pub fn offload<M: Offloadable>(model: M, config: Config) -> Result<Offloaded<M>> {
    Runtime::new(config)?.offload(model)
}

/// A model whose weights a [`Runtime`] manages. It dereferences to the model.
///
/// Its tensors do all that ordinary ones do, with the same bits.
pub struct Offloaded<M> {
    model: M,
    vars: Variables,
    _findings: Arc<Findings>,
}

impl<M: Offloadable> Offloaded<M> {
    /// The runtime that manages it.
    pub fn runtime(&self) -> &Runtime {
        &self.vars.runtime
    }

    /// Its variables, as for an optimiser. It is empty for a model that was offloaded without its `VarStore`.
    pub fn var_store(&self) -> &Variables {
        &self.vars
    }

    /// Its variables, as for `freeze`.
    pub fn var_store_mut(&mut self) -> &mut Variables {
        &mut self.vars
    }

    /// Writes a safetensors file of its variables or, if it has none, of its tensors by path. It stays within the
    /// budget, and the file appears whole or not at all. It may replace the checkpoint that the model streams from.
    ///
    /// # Errors
    ///
    /// If a weight cannot be read, or the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        model::save(&Inventory::of(&self.model, &self.vars), path.as_ref())
    }

    /// Makes its tensors ordinary ones on `device`, where they then take their full size, outside any budget.
    ///
    /// # Errors
    ///
    /// If a weight cannot be read, or the device is full. Every tensor keeps its values, and the call can be repeated.
    pub fn release(&mut self, device: Device) -> Result<()> {
        model::release(&Inventory::of(&self.model, &self.vars), device)
    }

    /// The model and its variables. Tensors that have not been released stay managed.
    pub fn into_parts(self) -> (M, VarStore) {
        (self.model, self.vars.store)
    }
}

impl<M> Deref for Offloaded<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.model
    }
}

impl<M> DerefMut for Offloaded<M> {
    fn deref_mut(&mut self) -> &mut M {
        &mut self.model
    }
}

impl<M: Offloadable> Offloadable for Offloaded<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.model.visit(visitor);
        visitor.report(Found::Variables(&self.vars));
    }
}

impl<M> fmt::Debug for Offloaded<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offloaded").field("model", &std::any::type_name::<M>()).finish_non_exhaustive()
    }
}
