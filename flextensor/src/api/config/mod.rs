//! Options, from code, the environment and a file.

mod budget;
mod external;

pub(crate) use budget::device_name;
pub use budget::{Budget, parse_device};

use crate::error::Result;
use crate::patterns::Selection;
use crate::planner::Placement;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tch::Device;

/// Places weights by the user's own rule. The planner places the rest, and keeps the budget.
///
/// ```
/// use flextensor::{Config, Placement, WeightInfo};
///
/// let config = Config::new().strategy(|weight: &WeightInfo| (weight.bytes < 1 << 20).then_some(Placement::Resident));
/// ```
pub trait Strategy: Send + Sync {
    /// Where this weight must live, or `None` to leave it to the planner. It is asked once for each weight that
    /// patterns and attributes leave free.
    fn place(&self, weight: &WeightInfo<'_>) -> Option<Placement>;
}

impl<F: Fn(&WeightInfo<'_>) -> Option<Placement> + Send + Sync> Strategy for F {
    fn place(&self, weight: &WeightInfo<'_>) -> Option<Placement> {
        self(weight)
    }
}

/// What a [`Strategy`] is told of a weight.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct WeightInfo<'a> {
    /// Its path in the model.
    pub name: &'a str,
    /// The size of its storage.
    pub bytes: u64,
    /// Its position among the model's weights, in the declared order.
    pub index: usize,
    /// How many weights the model has.
    pub count: usize,
}

/// How far a load has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes moved so far.
    pub done_bytes: u64,
    /// Bytes to move.
    pub total_bytes: u64,
}

/// Declares the options that code, variables and files can all set.
macro_rules! options {
    ($($name:ident: $type:ty,)*) => {
        /// Options that have been set.
        #[derive(Debug, Clone, Default, PartialEq)]
        pub(crate) struct Options {
            $(pub $name: Option<$type>,)*
        }

        impl Options {
            fn over(self, weaker: Self) -> Self {
                Self { $($name: self.$name.or(weaker.$name),)* }
            }
        }
    };
}

options! {
    enabled: bool,
    device: Device,
    cpu_fallback: bool,
    budget: Budget,
    host_budget: Budget,
    max_slowdown: f64,
    pinned_memory: bool,
    include: Vec<String>,
    exclude: Vec<String>,
    discovery_iters: u32,
    profiling_iters: u32,
    profile_storage_dir: PathBuf,
    profile_read_only: bool,
    packing: bool,
    cache_dir: PathBuf,
    spill_dir: PathBuf,
    direct_io: bool,
    max_read_rate: u64,
    shm_enabled: bool,
    shm_namespace: String,
    shm_wait_timeout: Duration,
}

/// The options of a [`Runtime`](crate::Runtime).
///
#[doc = include_str!("../../../options.md")]
#[derive(Clone, Default)]
#[must_use]
pub struct Config {
    pub(crate) options: Options,
    file: Option<PathBuf>,
    ignores_environment: bool,
    pub(crate) strategy: Option<Arc<dyn Strategy>>,
    pub(crate) on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("options", &self.options).field("file", &self.file).finish_non_exhaustive()
    }
}

macro_rules! setters {
    ($($name:ident: $type:ty $(as $convert:ident)?,)*) => {$(
        #[doc = concat!("Sets the [option](Self#options) `", stringify!($name), "`.")]
        pub fn $name(mut self, $name: $type) -> Self {
            self.options.$name = Some($name $(.$convert())?);
            self
        }
    )*};
}

impl Config {
    /// No option set.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        enabled: bool,
        device: Device,
        cpu_fallback: bool,
        budget: Budget,
        host_budget: Budget,
        max_slowdown: f64,
        pinned_memory: bool,
        discovery_iters: u32,
        profiling_iters: u32,
        profile_storage_dir: impl Into<PathBuf> as into,
        profile_read_only: bool,
        packing: bool,
        cache_dir: impl Into<PathBuf> as into,
        spill_dir: impl Into<PathBuf> as into,
        direct_io: bool,
        max_read_rate: u64,
        shm_enabled: bool,
        shm_namespace: impl Into<String> as into,
        shm_wait_timeout: Duration,
    }

    /// Adds to the [option](Self#options) `include_patterns`.
    pub fn include(mut self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.include.get_or_insert_default().extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Adds to the [option](Self#options) `exclude_patterns`.
    pub fn exclude(mut self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.exclude.get_or_insert_default().extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Reads this TOML, JSON, YAML or INI file instead of the one that `FT_CONFIG_FILE` names.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.file = Some(path.into());
        self
    }

    /// Leaves out all `FT_*` variables, as a library may want to for a runtime of its own. A file named in code still counts.
    pub fn ignore_environment(mut self) -> Self {
        self.ignores_environment = true;
        self
    }

    /// Places weights by a rule of your own.
    pub fn strategy(mut self, strategy: impl Strategy + 'static) -> Self {
        self.strategy = Some(Arc::new(strategy));
        self
    }

    /// Is told how a load proceeds. With it, `load` brings in the resident weights before it returns, and not during
    /// the first pass. It may use the runtime and its other models.
    pub fn on_progress(mut self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.on_progress = Some(Arc::new(callback));
        self
    }

    pub(crate) fn selection(&self) -> Result<Selection<'_>> {
        Selection::parse(
            self.options.include.as_deref().unwrap_or_default(),
            self.options.exclude.as_deref().unwrap_or_default(),
        )
    }

    /// Fills in what variables and the file say.
    pub(crate) fn resolved(mut self) -> Result<Self> {
        let variables = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        let variables = variables.filter(|_| !self.ignores_environment);
        self.options = self.options.over(external::options(variables, self.file.take())?);
        Ok(self)
    }
}
