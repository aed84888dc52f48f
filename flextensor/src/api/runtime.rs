//! The runtime: its device, its budget, and what it can tell of them.

use super::config::{Budget, Config, device_name};
use super::model::{self, Adopter, Findings, Inventory};
use crate::devices::{self, Cpu, Cuda, cuda, host_memory};
use crate::engine::{Controller, Engine, Limit, Settings, Sharing};
use crate::error::{Error, Result};
use crate::report::{Counters, Curve, Forecast, Report, Timeline};
use crate::sources::{Cache, Caching, DataFile, Spill, Throttle};
use crate::sync::Mutex;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;
use tch::Device;

/// By default, this share of the host's free memory may be page-locked to feed a GPU.
const HOST_SHARE: f64 = 0.8;
/// The first pass loads, the second is typical, and the third shows that the second has ended.
const WARM_UP_PASSES: usize = 3;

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
    spill: Arc<Spill>,
    findings: Arc<Mutex<Vec<Weak<Findings>>>>,
}

impl Runtime {
    /// Opens the device. Allocates nothing on it.
    ///
    /// # Errors
    ///
    /// If an option is invalid, in code, the environment or the file, the device is not there, or `spill_dir`
    /// cannot be written.
    pub fn new(config: Config) -> Result<Self> {
        crate::torch::check_version()?;
        let config = config.resolved()?;
        let options = &config.options;
        config.selection()?;
        if options.max_slowdown.is_some_and(|slowdown| !(0.0..f64::INFINITY).contains(&slowdown)) {
            return Err(Error::Config("`max_slowdown` must be 0 or more".into()));
        }
        if options.max_read_rate == Some(0) {
            return Err(Error::Config("`max_read_rate` must be over 0".into()));
        }
        let mut device = options.device.unwrap_or_else(Device::cuda_if_available);
        let throttle = options.max_read_rate.map(|rate| Arc::new(Throttle::new(rate)));
        let is_enabled = options.enabled != Some(false);
        let spill = Arc::new(Spill::new(options.spill_dir.clone(), throttle.clone()));
        if is_enabled && options.spill_dir.is_some() {
            spill.new_file()?;
        }
        let cache = options.cache_dir.clone().filter(|_| is_enabled && options.packing != Some(false));
        let cache = cache.map(|directory| Cache { directory, throttle: throttle.clone() });
        // One that is filled can be read all the same.
        let cache_failure = cache.as_ref().and_then(|cache| cache.check_writable().err());
        let opened: Result<Arc<dyn devices::Device>> = match device {
            Device::Cpu => Ok(Arc::new(Cpu::new(spill.clone()))),
            Device::Cuda(index) => open_cuda(index, &config, spill.clone()).map(|cuda| Arc::new(cuda) as _),
            other => {
                Err(Error::Device(format!("weights cannot be streamed to {}; use the CPU or CUDA", device_name(other))))
            }
        };
        let (driver, fallback) = match opened {
            Err(Error::Device(cause)) if options.cpu_fallback == Some(true) => {
                device = Device::Cpu;
                (Arc::new(Cpu::new(spill.clone())) as _, Some(format!("running on the CPU, since {cause}")))
            }
            opened => (opened?, None),
        };
        // A GPU's weights are meant to be in RAM, unless the user has limited that.
        let caching = match (device != Device::Cpu && options.host_budget.is_none(), options.direct_io) {
            (_, Some(true)) | (false, None) => Caching::Bypass,
            (true, _) => Caching::Keep,
            (false, Some(false)) => Caching::Drop,
        };
        let settings = Settings {
            budget: if is_enabled { limit(options.budget.unwrap_or_default(), &*driver)? } else { Limit::Share(2.0) },
            max_slowdown: options.max_slowdown.filter(|_| is_enabled),
            discovery_iters: options.discovery_iters.unwrap_or(1).min(1 << 30),
            profiling_iters: options.profiling_iters.unwrap_or(10).min(1 << 30),
            packing: options.packing.unwrap_or(true),
            cache,
            spill: Some(spill.clone()),
            profile_dir: options.profile_storage_dir.clone().filter(|_| is_enabled),
            profile_read_only: options.profile_read_only.unwrap_or(false),
            sharing: (is_enabled && options.shm_enabled == Some(true)).then(|| Sharing {
                namespace: options.shm_namespace.clone(),
                timeout: options.shm_wait_timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(Duration::MAX),
            }),
        };
        let engine = Engine::new(driver, settings)?;
        let cache_note = cache_failure.map(|error| format!("packed weights are not cached: {}", error.in_full()));
        let controller = engine.controller()?;
        fallback.into_iter().chain(cache_note).for_each(|note| controller.note(note));
        Ok(Self(Arc::new(Shared { engine, device, config, caching, throttle, spill, findings: Arc::default() })))
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(super) fn open(&self, path: &Path) -> Result<Arc<DataFile>> {
        let (file, spill) = (DataFile::open(path, self.0.caching, self.0.throttle.clone())?, self.spill());
        Ok(file.guarded(Box::new(move || spill.new_file().map(|(file, _)| file))))
    }

    pub(super) fn spill(&self) -> Arc<Spill> {
        self.0.spill.clone()
    }

    /// Takes over tensors outside any model. Stashed ones leave the device.
    pub(super) fn admit(&self, inventory: &Inventory, is_stashed: bool) -> Result<()> {
        if self.is_enabled() {
            self.adopter().admit(inventory, is_stashed)
        } else {
            model::release(inventory, self.0.device)
        }
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.0.config.options.enabled != Some(false)
    }

    pub(super) fn adopter(&self) -> Adopter<'_> {
        Adopter { engine: &self.0.engine, device: self.0.device, config: &self.0.config }
    }

    pub(super) fn check_patterns(&self, inventory: &Inventory) -> Result<()> {
        let names = inventory.holdings.iter().flat_map(|holding| &holding.places).map(|(at, _)| &at.name);
        self.0.config.selection()?.require_matches(names)
    }

    /// Reports show the findings while the result lives.
    pub(super) fn publish(&self, findings: Findings) -> Arc<Findings> {
        let (findings, mut all) = (Arc::new(findings), self.0.findings.lock());
        all.retain(|findings| findings.strong_count() > 0);
        all.push(Arc::downgrade(&findings));
        findings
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

    /// Changes the budget of live models. What no longer fits is freed before this returns, and what now fits begins to load.
    ///
    /// # Errors
    ///
    /// If the budget is too small, or weights that must leave the device cannot be stored. The old budget then stands.
    pub fn set_budget(&self, budget: Budget) -> Result<()> {
        self.0.engine.controller()?.set_budget(limit(budget, self.0.engine.device())?)
    }

    /// Brings the models to their full speed: runs `pass` a few times to measure it, then plans, packs and loads.
    ///
    /// `pass` should be like the real work, such as one whole request. With `|| ()`, what is known already is used.
    ///
    /// ```
    /// # use tch::{Tensor, nn};
    /// # let vars = nn::VarStore::new(tch::Device::Cpu);
    /// # let config = flextensor::Config::new().device(tch::Device::Cpu);
    /// # let model = flextensor::offload(nn::linear(vars.root(), 4, 4, Default::default()), config)?;
    /// let x = Tensor::ones([1, 4], tch::kind::FLOAT_CPU);
    /// model.runtime().warm_up(|| x.apply(&*model))?;
    /// # Ok::<(), flextensor::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a weight cannot be read or stored, or the device is full.
    pub fn warm_up<T>(&self, mut pass: impl FnMut() -> T) -> Result<()> {
        (0..WARM_UP_PASSES).for_each(|_| drop(pass()));
        self.0.engine.controller()?.warm_up()?;
        // This one allocates the ring, and leaves it filled for the next.
        drop(pass());
        Ok(())
    }

    /// What a budget would cost, without running anything. A plain number is one of bytes.
    ///
    /// # Errors
    ///
    /// If the budget is too small.
    pub fn forecast(&self, budget: impl Into<Budget>) -> Result<Forecast> {
        self.0.engine.controller()?.forecast(limit(budget.into(), self.0.engine.device())?)
    }

    /// Forecasts over the whole range of budgets.
    pub fn curve(&self) -> Curve {
        self.0.engine.controller().map(Controller::curve).unwrap_or_default()
    }

    /// Where the memory and the time went.
    pub fn report(&self) -> Report {
        let device = device_name(self.0.device);
        let mut report = match self.0.engine.controller() {
            Ok(controller) => controller.report(device),
            Err(error) => return Report { device, verdict: error.to_string(), ..Report::default() },
        };
        for findings in self.0.findings.lock().iter().filter_map(Weak::upgrade) {
            report.unmanaged.extend(findings.unmanaged.iter().cloned());
            report.unused.extend(findings.unused.iter().cloned());
        }
        report.memory.unmanaged_bytes = report.unmanaged.iter().map(|tensor| tensor.bytes).sum();
        report
    }

    /// The totals of a [`report`](Self::report) alone. They cost next to nothing, so another thread may poll them for a
    /// progress bar.
    pub fn counters(&self) -> Counters {
        self.0.engine.controller().map(Controller::counters).unwrap_or_default()
    }

    /// The latest timed passes, for a trace viewer.
    pub fn timeline(&self) -> Timeline {
        self.0.engine.controller().map(Controller::timeline).unwrap_or_default()
    }

    /// Stops timing passes and changing the plan, as around a warm-up that is unlike the real work.
    pub fn pause_profiling(&self) {
        self.0.engine.controller().into_iter().for_each(|controller| controller.pause_profiling(true));
    }

    /// Undoes [`pause_profiling`](Self::pause_profiling).
    pub fn resume_profiling(&self) {
        self.0.engine.controller().into_iter().for_each(|controller| controller.pause_profiling(false));
    }

    /// Forgets the measurements, and times the next passes. The plan stands until they give a better one.
    pub fn clear_profile(&self) {
        self.0.engine.controller().into_iter().for_each(Controller::clear_profile);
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

fn open_cuda(index: usize, config: &Config, spill: Arc<Spill>) -> Result<Cuda> {
    let context = cuda::open(index)?;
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
