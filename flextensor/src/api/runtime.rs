//! The runtime, and the models that it has taken over.

use super::annotate::{Offloadable, Visitor};
use super::config::{Budget, Config, device_name};
use super::model::{self, Adopter, Checkpoint, Findings, Inventory};
use crate::devices::{self, Cpu, Cuda, cuda, host_memory};
use crate::engine::{Engine, Limit, Settings};
use crate::error::{Error, Result};
use crate::report::{Curve, Forecast, Report, Timeline};
use crate::sources::{Cache, Caching, DataFile, Spill, Throttle};
use parking_lot::Mutex;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::{Arc, Weak};
use tch::Device;
use tch::nn::{self, VarStore};

/// By default, this share of the host's free memory may be page-locked to feed a GPU.
const HOST_SHARE: f64 = 0.8;

/// One device and one budget, for any number of models. Clones are handles to the same runtime.
///
/// A model goes on working after its runtime is dropped.
#[derive(Clone)]
pub struct Runtime(Arc<Shared>);

#[derive(Clone)]
struct Shared {
    engine: Arc<Engine>,
    device: Device,
    config: Config,
    caching: Caching,
    throttle: Option<Arc<Throttle>>,
    findings: Arc<Mutex<Vec<Weak<Findings>>>>,
}

impl Runtime {
    /// Opens the device. Allocates nothing on it.
    ///
    /// # Errors
    ///
    /// If an option is invalid, in code, the environment or the file, or the device is not there.
    pub fn new(config: Config) -> Result<Self> {
        let config = config.resolved()?;
        let options = &config.options;
        config.selection()?;
        if options.max_slowdown.is_some_and(|slowdown| !(0.0..f64::INFINITY).contains(&slowdown)) {
            return Err(Error::Config("`max_slowdown` must be 0 or more".into()));
        }
        if options.max_read_rate == Some(0) {
            return Err(Error::Config("`max_read_rate` must be over 0".into()));
        }
        let device = options.device.unwrap_or_else(Device::cuda_if_available);
        let throttle = options.max_read_rate.map(|rate| Arc::new(Throttle::new(rate)));
        let spill = Spill::new(options.spill_dir.clone(), throttle.clone());
        let driver: Arc<dyn devices::Device> = match device {
            Device::Cpu => Arc::new(Cpu::new(spill)),
            Device::Cuda(index) => Arc::new(open_cuda(index, &config, spill)?),
            other => {
                return Err(Error::Config(format!("{} is not supported; use the CPU or CUDA", device_name(other))));
            }
        };
        // A GPU's weights are meant to be in RAM, unless the user has limited that.
        let caching = match (device != Device::Cpu && options.host_budget.is_none(), options.direct_io) {
            (_, Some(true)) | (false, None) => Caching::Bypass,
            (true, _) => Caching::Keep,
            (false, Some(false)) => Caching::Drop,
        };
        let is_enabled = options.enabled != Some(false);
        let settings = Settings {
            budget: if is_enabled { limit(options.budget.unwrap_or_default(), &*driver)? } else { Limit::Share(2.0) },
            max_slowdown: options.max_slowdown.filter(|_| is_enabled),
            discovery_iters: options.discovery_iters.unwrap_or(1).min(1 << 30),
            profiling_iters: options.profiling_iters.unwrap_or(10).min(1 << 30),
            packing: options.packing.unwrap_or(true),
            cache: options.cache_dir.clone().map(|directory| Cache { directory, throttle: throttle.clone() }),
            profile_dir: options.profile_storage_dir.clone().filter(|_| is_enabled),
            profile_read_only: options.profile_read_only.unwrap_or(false),
        };
        let engine = Engine::new(driver, settings)?;
        Ok(Self(Arc::new(Shared { engine, device, config, caching, throttle, findings: Arc::default() })))
    }

    /// Builds a model whose variables stream from a checkpoint.
    ///
    /// `construct` is the model's ordinary constructor. It allocates no variable and runs no initialiser. Constants
    /// that it computes keep their values, though random ones are drawn in another order than usual.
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
        let open = |path: &Path| DataFile::open(path, self.0.caching, self.0.throttle.clone());
        let check = |inventory: &Inventory| self.check_patterns(inventory);
        let (model, vars, findings) = model::load(&self.adopter(), &checkpoint.into(), &open, construct, check)?;
        if !self.is_enabled() {
            model::release(&Inventory::of(&model, &vars), self.0.device)?;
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
        self.offload_with(model, &VarStore::new(self.0.device))
    }

    /// Like [`offload`](Self::offload), and also takes over the variables that only `vars` knows, such as those of
    /// closures and recurrent layers. [`Offloaded::save`] uses the names in `vars`.
    ///
    /// # Errors
    ///
    /// As for [`offload`](Self::offload).
    pub fn offload_with<M: Offloadable>(&self, model: M, vars: &VarStore) -> Result<Offloaded<M>> {
        let mut shared = VarStore::new(self.0.device);
        shared.variables_ = vars.variables_.clone();
        let (inventory, mut findings) = (Inventory::of(&model, &shared), Findings::default());
        if let Some(holding) = inventory.holdings.iter().find(|holding| holding.facts().is_managed) {
            return Err(Error::Model(format!("`{}` is offloaded already", holding.name())));
        }
        if inventory.holdings.is_empty() {
            return Err(Error::Model("it shows no tensors; pass its VarStore to `offload_with`".into()));
        }
        self.check_patterns(&inventory)?;
        if self.is_enabled() {
            self.adopter().adopt(&inventory, Default::default(), &mut findings)?;
        } else {
            model::release(&inventory, self.0.device)?;
        }
        drop(inventory);
        self.0.engine.device().trim();
        Ok(self.wrap(model, shared, findings))
    }

    fn is_enabled(&self) -> bool {
        self.0.config.options.enabled != Some(false)
    }

    fn adopter(&self) -> Adopter<'_> {
        Adopter { engine: &self.0.engine, device: self.0.device, config: &self.0.config }
    }

    fn check_patterns(&self, inventory: &Inventory) -> Result<()> {
        let names = inventory.holdings.iter().flat_map(|holding| &holding.places).map(|(at, _)| &at.name);
        self.0.config.selection()?.require_matches(names)
    }

    fn wrap<M>(&self, model: M, vars: VarStore, findings: Findings) -> Offloaded<M> {
        let (findings, mut all) = (Arc::new(findings), self.0.findings.lock());
        all.retain(|findings| findings.strong_count() > 0);
        all.push(Arc::downgrade(&findings));
        Offloaded { model, vars, runtime: self.clone(), _findings: findings }
    }

    /// A handle to this runtime that applies other patterns to the models that it takes over.
    ///
    /// Every pattern must match in each model, so models with different paths need their own.
    pub fn with_patterns(&self, include: &[&str], exclude: &[&str]) -> Self {
        let mut config = self.0.config.clone();
        (config.options.include, config.options.exclude) = (None, None);
        let config = config.include(include.iter().copied()).exclude(exclude.iter().copied());
        Self(Arc::new(Shared { config, ..(*self.0).clone() }))
    }

    /// The device on which the models run. Their inputs belong there.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Changes the budget of live models. What no longer fits is freed before this returns.
    ///
    /// # Errors
    ///
    /// If the budget is too small, or weights that must leave the device cannot be stored. The old budget then stands.
    pub fn set_budget(&self, budget: Budget) -> Result<()> {
        self.0.engine.set_budget(limit(budget, self.0.engine.device())?)
    }

    /// What a budget of this many bytes would cost, without running anything.
    ///
    /// # Errors
    ///
    /// If the budget is too small.
    pub fn forecast(&self, budget_bytes: u64) -> Result<Forecast> {
        self.0.engine.forecast(budget_bytes)
    }

    /// Forecasts over the whole range of budgets.
    pub fn curve(&self) -> Curve {
        self.0.engine.curve()
    }

    /// Where the memory and the time went.
    pub fn report(&self) -> Report {
        let mut report = self.0.engine.report(device_name(self.0.device));
        for findings in self.0.findings.lock().iter().filter_map(Weak::upgrade) {
            report.unmanaged.extend(findings.unmanaged.iter().cloned());
            report.unused.extend(findings.unused.iter().cloned());
        }
        report.memory.unmanaged_bytes = report.unmanaged.iter().map(|tensor| tensor.bytes).sum();
        report
    }

    /// The latest timed passes, for a trace viewer.
    pub fn timeline(&self) -> Timeline {
        self.0.engine.timeline()
    }

    /// Stops timing passes and changing the plan, as around a warm-up that is unlike the real work.
    pub fn pause_profiling(&self) {
        self.0.engine.pause_profiling(true);
    }

    /// Undoes [`pause_profiling`](Self::pause_profiling).
    pub fn resume_profiling(&self) {
        self.0.engine.pause_profiling(false);
    }

    /// Forgets the measurements, and times the next passes. The plan stands until they give a better one.
    pub fn clear_profile(&self) {
        self.0.engine.clear_profile();
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime")
            .field("device", &self.0.device)
            .field("config", &self.0.config)
            .finish_non_exhaustive()
    }
}

fn limit(budget: Budget, device: &dyn devices::Device) -> Result<Limit> {
    Ok(match budget.checked()? {
        Budget::Auto => Limit::Auto,
        Budget::Bytes(bytes) => Limit::Bytes(bytes),
        Budget::OfDevice(share) => Limit::Bytes((device.capacity()?.total as f64 * share) as u64),
        Budget::OfWeights(share) => Limit::Share(share),
    })
}

fn open_cuda(index: usize, config: &Config, spill: Spill) -> Result<Cuda> {
    let context = cuda::Context::new(index)?;
    if tch::Cuda::device_count() <= index as i64 {
        return Err(Error::Device(format!(
            "the driver has cuda:{index}, but this libtorch cannot use it: it has no CUDA, or needs a newer driver"
        )));
    }
    // libtorch sets its allocator up on first use.
    drop(tch::Tensor::f_empty([0], (tch::Kind::Uint8, Device::Cuda(index)))?);
    let host = host_memory();
    let host_budget = match config.options.host_budget.unwrap_or_default().checked()? {
        Budget::Auto => (host.free as f64 * HOST_SHARE) as u64,
        Budget::Bytes(bytes) => bytes,
        Budget::OfDevice(share) => (host.total as f64 * share) as u64,
        Budget::OfWeights(_) => {
            return Err(Error::Config("`host_budget` must be `auto`, a size or a share of the host's memory".into()));
        }
    };
    Cuda::new(
        context,
        Arc::new(cuda::Libtorch(index)),
        host_budget,
        config.options.pinned_memory.unwrap_or(true),
        spill,
    )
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
/// Its tensors work in every operator, but their memory cannot be read directly: `Vec::try_from(&weight)` and
/// `VarStore::save` fail. Use `weight.copy()` and [`save`](Self::save).
pub struct Offloaded<M> {
    model: M,
    vars: VarStore,
    runtime: Runtime,
    _findings: Arc<Findings>,
}

impl<M: Offloadable> Offloaded<M> {
    /// The runtime that manages it.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Its variables, as for an optimiser. It is empty for a model that was offloaded without its `VarStore`.
    pub fn var_store(&self) -> &VarStore {
        &self.vars
    }

    /// Its variables, as for `freeze`.
    pub fn var_store_mut(&mut self) -> &mut VarStore {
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
        (self.model, self.vars)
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
    }
}

impl<M> fmt::Debug for Offloaded<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offloaded").field("model", &std::any::type_name::<M>()).finish_non_exhaustive()
    }
}
