//! The options that say where and how a model runs.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use flextensor::{Budget, Checkpoint, Config, Offloadable, Offloaded, Runtime};
use std::collections::HashSet;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use tch::{Device, Kind, nn};

/// Flags that every example takes, besides `--budget`.
#[derive(clap::Args)]
pub struct Offloading {
    /// auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long, value_parser = flextensor::parse_device)]
    device: Option<Device>,
    /// The most host memory for feeding a GPU; the rest streams from disk
    #[arg(long, value_name = "SIZE")]
    host_budget: Option<Budget>,
    /// Stream only the weights that match; may be repeated
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Keep the weights that match resident; may be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Whether weights may be packed, losslessly [default: auto]
    #[arg(long, value_parser = ["auto", "off"])]
    packing: Option<String>,
    /// Keep packed weights in this folder
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// Keep the profile in this folder, and start from it next time
    #[arg(long, value_name = "DIR")]
    profile: Option<PathBuf>,
    /// Hold reads to this many bytes a second, to simulate a slower disk
    #[arg(long, value_name = "SIZE")]
    read_rate: Option<ByteSize>,
    /// Keep one copy of the weights for all processes that run this model with this flag
    #[arg(long)]
    shared: bool,
    /// Write a timeline for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write an SVG of predicted time against budget
    #[arg(long, value_name = "FILE")]
    curve: Option<PathBuf>,
}

/// The value of `--budget`. `None` is plain tch.
#[derive(Clone, Copy)]
pub struct BudgetFlag(pub Option<Budget>);

impl std::str::FromStr for BudgetFlag {
    type Err = flextensor::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(match text.trim() {
            none if none.eq_ignore_ascii_case("none") => None,
            other => Some(other.parse()?),
        }))
    }
}

/// A model, offloaded or not.
pub enum Loaded<M> {
    /// Plain tch, with no runtime: the reference.
    Plain(M, nn::VarStore),
    /// Under a budget.
    Offloaded(Offloaded<M>),
}

impl<M> Deref for Loaded<M> {
    type Target = M;

    fn deref(&self) -> &M {
        match self {
            Self::Plain(model, _) => model,
            Self::Offloaded(model) => model,
        }
    }
}

impl<M> DerefMut for Loaded<M> {
    fn deref_mut(&mut self) -> &mut M {
        match self {
            Self::Plain(model, _) => model,
            Self::Offloaded(model) => model,
        }
    }
}

impl<M: Offloadable> Loaded<M> {
    /// Stops its variables from having gradients.
    pub fn freeze(&mut self) {
        match self {
            Self::Plain(_, vars) => vars.freeze(),
            Self::Offloaded(model) => model.var_store_mut().freeze(),
        }
    }

    /// The size of its variables.
    pub fn bytes(&self) -> u64 {
        let vars = match self {
            Self::Plain(_, vars) => vars.variables(),
            Self::Offloaded(model) => model.var_store().variables(),
        };
        vars.values().map(|it| (it.numel() * it.kind().elt_size_in_bytes()) as u64).sum()
    }

    /// Its runtime, if it has one.
    pub fn runtime(&self) -> Option<&Runtime> {
        if let Self::Offloaded(model) = self { Some(model.runtime()) } else { None }
    }

    /// Where its inputs belong.
    pub fn device(&self) -> Device {
        match self {
            Self::Plain(_, vars) => vars.device(),
            Self::Offloaded(model) => model.runtime().device(),
        }
    }
}

impl Offloading {
    /// Loads a model in the dtype `kind`, or else in that of its file.
    pub fn load<M: Offloadable>(
        &self,
        budget: BudgetFlag,
        path: &Path,
        kind: Option<Kind>,
        new: impl FnOnce(&nn::Path) -> M,
    ) -> Result<Loaded<M>> {
        let Some(budget) = budget.0 else {
            ensure!(self.trace.is_none() && self.curve.is_none(), "--trace and --curve need a budget other than none");
            return self.load_resident(path, kind, new);
        };
        let checkpoint = kind.into_iter().fold(Checkpoint::new(path), Checkpoint::kind);
        Ok(Loaded::Offloaded(Runtime::new(self.config(budget))?.load(checkpoint, new)?))
    }

    /// Loads a model with plain tch.
    pub fn load_resident<M>(
        &self,
        path: &Path,
        kind: Option<Kind>,
        new: impl FnOnce(&nn::Path) -> M,
    ) -> Result<Loaded<M>> {
        let device = self.device.unwrap_or_else(Device::cuda_if_available);
        if let Device::Cuda(index) = device {
            ensure!(
                (index as i64) < tch::Cuda::device_count(),
                "libtorch finds no cuda:{index}; is there an NVIDIA driver?"
            );
        }
        load_plainly(path, device, kind, new)
    }

    /// Only the flags that were given, so that `FT_*` variables can set the rest.
    fn config(&self, budget: Budget) -> Config {
        let mut config = Config::new().budget(budget);
        config = self.device.into_iter().fold(config, Config::device);
        config = self.host_budget.into_iter().fold(config, Config::host_budget);
        config = self.include.chunks(1).fold(config, Config::include);
        config = self.exclude.chunks(1).fold(config, Config::exclude);
        config = self.packing.iter().map(|packing| packing == "auto").fold(config, Config::packing);
        config = self.shared.then_some(true).into_iter().fold(config, Config::shm_enabled);
        config = self.cache.iter().fold(config, Config::cache_dir);
        config = self.profile.iter().fold(config, Config::profile_storage_dir);
        self.read_rate.iter().map(|rate| rate.0).fold(config, Config::max_read_rate)
    }

    /// Writes the files that `--trace` and `--curve` ask for.
    pub fn export(&self, runtime: &Runtime) -> Result<()> {
        let write = |path: &PathBuf, text| {
            std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
        };
        self.trace.iter().try_for_each(|path| write(path, runtime.timeline().to_chrome_trace()))?;
        self.curve.iter().try_for_each(|path| write(path, runtime.curve().to_svg()))
    }
}

fn load_plainly<M>(
    path: &Path,
    device: Device,
    kind: Option<Kind>,
    new: impl FnOnce(&nn::Path) -> M,
) -> Result<Loaded<M>> {
    let mut vars = nn::VarStore::new(device);
    kind.into_iter().for_each(|kind| vars.set_kind(kind));
    let model = new(&vars.root());
    let mut missing: HashSet<_> = vars.variables().into_keys().collect();
    for file in safetensors_files(path)? {
        let not_in_file = vars.load_partial(&file).with_context(|| format!("cannot load {}", file.display()))?;
        missing = &missing & &not_in_file.into_iter().collect();
    }
    ensure!(missing.is_empty(), "{} lacks {missing:?}", path.display());
    kind.into_iter().for_each(|kind| vars.set_kind(kind));
    Ok(Loaded::Plain(model, vars))
}

/// The files that an index in the folder lists, or else all that are there.
fn safetensors_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    if path.join("model.safetensors").exists() {
        return Ok(vec![path.join("model.safetensors")]);
    }
    let index = std::fs::read_to_string(path.join("model.safetensors.index.json")).ok();
    let mut files = Vec::new();
    for entry in path.read_dir()? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".safetensors") && index.as_ref().is_none_or(|index| index.contains(&format!("\"{name}\""))) {
            files.push(path.join(name));
        }
    }
    ensure!(!files.is_empty(), "{} holds no .safetensors file", path.display());
    Ok(files)
}
