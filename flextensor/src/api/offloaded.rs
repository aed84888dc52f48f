//! A model that a runtime has taken over.

use super::annotate::{Found, Offloadable, Opaque, Visitor};
use super::config::Config;
use super::model::{self, Arrivals, Checkpoint, Findings, Inventory};
use super::runtime::Runtime;
use super::variables::Variables;
use crate::error::{Error, Result};
use crate::sources::Skeleton;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;
use tch::nn::{self, VarStore};
use tch::{CModule, Device, Tensor};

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
        self.load_with(checkpoint.into(), |vs| Ok(construct(vs)))
    }

    /// Like [`load`](Self::load), for a constructor that may fail.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load), or [`Error::Constructor`] with the constructor's error as its source.
    pub fn try_load<M: Offloadable, E: Into<Box<dyn std::error::Error + Send + Sync>>>(
        &self,
        checkpoint: impl Into<Checkpoint>,
        construct: impl FnOnce(&nn::Path<'_>) -> Result<M, E>,
    ) -> Result<Offloaded<M>> {
        self.load_with(checkpoint.into(), |vs| construct(vs).map_err(Error::constructor))
    }

    fn load_with<M: Offloadable>(
        &self,
        checkpoint: Checkpoint,
        construct: impl FnOnce(&nn::Path<'_>) -> Result<M>,
    ) -> Result<Offloaded<M>> {
        let open = |path: &Path| self.open(path);
        let check = |inventory: &Inventory| self.check_patterns(inventory);
        self.wrap_loaded(model::load(&self.adopter(), checkpoint, (&open, self.spill()), construct, check)?)
    }

    /// Loads a TorchScript module, traced or scripted, whose tensors stream from its file. As with `CModule::load`, the
    /// module's own code may run, so the file must be one that you trust.
    ///
    /// ```no_run
    /// let runtime = flextensor::Runtime::new(flextensor::Config::new())?;
    /// let module = runtime.load_module("resnet50.pt")?;
    /// let logits = module.forward_ts(&[tch::Tensor::ones([1, 3, 224, 224], (tch::Kind::Float, runtime.device()))])?;
    /// # Ok::<(), flextensor::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the file cannot be read or holds no module, a pattern matches nothing, or the budget is too small.
    pub fn load_module(&self, path: impl AsRef<Path>) -> Result<Offloaded<Opaque<CModule>>> {
        let Skeleton { archive, storages } = Skeleton::of(&self.open(path.as_ref())?)?;
        let load = || Ok(CModule::load_data_on_device(&mut &archive[..], self.device())?);
        self.take_over_with(Arrivals::StandFor(storages), load, |module| module.named_parameters().unwrap_or_default())
    }

    /// Runs a closure that builds a model and loads its weights by itself, as a library's pipeline does, and takes over the
    /// tensors that it leaves alive on the runtime's device. [`Offloaded::var_store`] has them, under numbers.
    ///
    /// Each tensor that libtorch reads from an archive, such as a `.ot` file, goes to the spill file at once, so only one is
    /// in memory at a time. tch reads a safetensors file whole, which nothing here can prevent.
    ///
    /// ```no_run
    /// # struct Pipeline;
    /// # impl Pipeline { fn new(_: &str) -> std::io::Result<Self> { Ok(Self) } }
    /// let runtime = flextensor::Runtime::new(flextensor::Config::new())?;
    /// let pipeline = runtime.take_over(|| Pipeline::new("rust_model.ot"))?;
    /// # Ok::<(), flextensor::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the closure fails or leaves no tensors, the budget is too small, or the spill file cannot be written.
    pub fn take_over<M, E: Into<Box<dyn std::error::Error + Send + Sync>>>(
        &self,
        construct: impl FnOnce() -> Result<M, E>,
    ) -> Result<Offloaded<Opaque<M>>> {
        self.take_over_with(Arrivals::Spill, || construct().map_err(Error::constructor), |_| Vec::new())
    }

    fn take_over_with<M>(
        &self,
        arrivals: Arrivals,
        construct: impl FnOnce() -> Result<M>,
        names: impl FnOnce(&M) -> Vec<(String, Tensor)>,
    ) -> Result<Offloaded<Opaque<M>>> {
        let check = |inventory: &Inventory| self.check_patterns(inventory);
        let (model, vars, findings) =
            model::take_over(&self.adopter(), (arrivals, self.spill()), construct, names, check)?;
        self.wrap_loaded((Opaque(model), vars, findings))
    }

    fn wrap_loaded<M: Offloadable>(&self, (model, vars, findings): (M, VarStore, Findings)) -> Result<Offloaded<M>> {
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
        Offloaded { model, vars: Variables { store: vars, runtime: self.clone() }, findings: self.publish(findings) }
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
    findings: Arc<Findings>,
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

    /// The variables that the checkpoint lacked, and that [kept their initial values](Checkpoint::allow_missing), sorted.
    pub fn missing(&self) -> &[String] {
        &self.findings.missing
    }

    /// Gives every variable that has been written the bits that it was loaded with, within the budget. That undoes a merged
    /// LoRA exactly, as subtracting it again does not.
    ///
    /// # Errors
    ///
    /// If the model did not come from [`load`](Runtime::load), a variable has another shape now, or the checkpoint cannot be
    /// read. The call can be repeated.
    pub fn revert(&self) -> Result<()> {
        self.findings.origins.revert(&self.vars)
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
