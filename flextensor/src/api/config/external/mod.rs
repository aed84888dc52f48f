//! Options from `FT_*` variables and from a file.

use super::{Budget, Options, parse_device};
use crate::error::{Error, Result, shorten};
use crate::patterns::{did_you_mean, is_slip_for};
use crate::text::read_text;
use bytesize::ByteSize;
use config::{FileFormat, Format, Map, Value, ValueKind};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use tch::Device;

const LONGEST_FILE: u64 = 4 << 20;
/// Counted with every alias expanded.
const MOST_YAML_NODES: usize = 200_000;
/// The slowdown that stands for FlexTensor's latency mode.
const LATENCY_MODE: f64 = 0.01;

type Setter = fn(&mut Options, Value) -> Result<(), Box<dyn std::error::Error>>;

macro_rules! set {
    ($field:ident = |$value:ident| $parse:expr) => {
        |options, $value| match options.$field.replace($parse) {
            Some(_) => Err(concat!("another option has set the ", stringify!($field), " already").into()),
            None => Ok(()),
        }
    };
}

const KEYS: &[(&str, Setter)] = &[
    ("enabled", set!(enabled = |value| value.into_bool()?)),
    ("device", set!(device = |value| parse_device(&value.into_string()?)?)),
    ("cpu_fallback", set!(cpu_fallback = |value| value.into_bool()?)),
    ("gpu_device", set!(device = |value| Device::Cuda(count(value)? as usize))),
    ("budget", set!(budget = |value| value.into_string()?.parse()?)),
    ("max_gpu_mem_fraction", |options, value| {
        let is_null = ["none", "null"].contains(&value.to_string().to_lowercase().as_str());
        if is_null || value.kind == ValueKind::Nil {
            options.max_slowdown.get_or_insert(LATENCY_MODE);
            return Ok(());
        }
        let set: Setter = set!(budget = |value| Budget::OfDevice(value.into_float()?).checked()?);
        set(options, value)
    }),
    ("host_budget", set!(host_budget = |value| value.into_string()?.parse()?)),
    ("max_slowdown", |options, value| {
        options.max_slowdown = Some(value.into_float()?);
        Ok(())
    }),
    ("pinned_memory", set!(pinned_memory = |value| value.into_bool()?)),
    ("include_patterns", set!(include = |value| list(value)?)),
    ("exclude_patterns", set!(exclude = |value| list(value)?)),
    ("discovery_iters", set!(discovery_iters = |value| count(value)?)),
    ("profiling_iters", set!(profiling_iters = |value| count(value)?)),
    ("profile_storage_dir", set!(profile_storage_dir = |value| value.into_string()?.into())),
    ("profile_read_only", set!(profile_read_only = |value| value.into_bool()?)),
    ("packing", set!(packing = |value| value.to_string() == "auto" || value.into_bool()?)),
    ("cache_dir", set!(cache_dir = |value| value.into_string()?.into())),
    ("spill_dir", set!(spill_dir = |value| value.into_string()?.into())),
    ("direct_io", set!(direct_io = |value| value.into_bool()?)),
    ("max_read_rate", set!(max_read_rate = |value| value.into_string()?.trim_end_matches("/s").parse::<ByteSize>()?.0)),
    ("shm_enabled", set!(shm_enabled = |value| value.into_bool()?)),
    ("shm_namespace", set!(shm_namespace = |value| value.into_string()?)),
    ("shm_wait_timeout", set!(shm_wait_timeout = |value| std::time::Duration::try_from_secs_f64(value.into_float()?)?)),
];

/// FlexTensor's options that have no counterpart, and what replaces them.
const REPLACED: &[(&[&str], &str)] = &[
    (
        &["pinned_memory_mode"],
        "host memory is always allocated at its exact size and then page-locked; see `pinned_memory`",
    ),
    (&["skip_discovery"], "the first pass is already overlapped; `profile_storage_dir` keeps what it learns"),
    (&["external_compile"], "tch has no `torch.compile`"),
    (&["transfer_budget_scale"], "the link's rate is measured; `max_slowdown` trades time for memory"),
    (
        &["transfer_mode", "num_blocks", "min_blocks"],
        "one ring serves every model, and the planner sizes it from `budget`",
    ),
    (&["load_strategy"], "pass a `Strategy` to `Config::strategy`"),
    (&["profile_mode"], "passes are timed as they run, within the budget; see `profiling_iters`"),
    (&["piecewise_prefetch"], "weights are always prefetched one by one"),
    (&["offload_timing", "enable_diagnostics"], "`Runtime::report` is always available"),
    (&["enable_instrumentation", "instrumentation_output_dir"], "use `Runtime::timeline` and a `tracing` subscriber"),
];

fn count(value: Value) -> Result<u32, String> {
    value.to_string().trim().parse().map_err(|_| format!("`{value}` is not a whole number of 0 or more"))
}

/// A list, or text that holds one in JSON or with commas.
fn list(value: Value) -> Result<Vec<String>, Box<dyn std::error::Error>> {
    match &value.kind {
        ValueKind::String(text) if text.trim_start().starts_with('[') => Ok(serde_json::from_str(text)?),
        ValueKind::String(text) => {
            Ok(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect())
        }
        _ => Ok(value.try_deserialize()?),
    }
}

/// The variables' options over the file's. `file` takes the place of `FT_CONFIG_FILE`.
pub fn options(variables: impl Iterator<Item = (String, OsString)>, mut file: Option<PathBuf>) -> Result<Options> {
    let mut options = Options::default();
    for (name, value) in variables.filter(|(_, value)| !value.is_empty()).collect::<BTreeMap<_, _>>() {
        let Some(key) = name.strip_prefix("FT_").map(str::to_lowercase) else { continue };
        if key == "config_file" {
            file.get_or_insert(value.into());
            continue;
        }
        // Other programs use the prefix too, so only a near miss of ours is an error.
        let mut known =
            KEYS.iter().map(|(key, _)| *key).chain(REPLACED.iter().flat_map(|(keys, _)| keys.iter().copied()));
        if known.any(|known| is_slip_for(&key, known))
            || is_slip_for(&key, "config_file")
            || ["include", "exclude"].contains(&key.as_str())
        {
            let text = value.to_str().ok_or_else(|| Error::Config(format!("{name} is not UTF-8")))?;
            set(&mut options, &key, text.trim().into())
                .map_err(|problem| Error::Config(format!("{name}: {problem}")))?;
        }
    }
    Ok(options.over(file.map_or(Ok(Options::default()), |path| from_file(&path))?))
}

fn from_file(path: &Path) -> Result<Options> {
    let format = match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
        "toml" => Some(FileFormat::Toml),
        "json" => Some(FileFormat::Json),
        "ini" | "cfg" | "conf" => Some(FileFormat::Ini),
        "yaml" | "yml" => None,
        _ => return Err(Error::file(path, "must end in .toml, .json, .yaml or .ini")),
    };
    let text = read_text(path, LONGEST_FILE, "a configuration")?;
    let table = format.map_or_else(|| parse_yaml(&text), |format| format.parse(None, &text));
    let mut table = table.map_err(|error| Error::file(path, format!("is not valid: {error}")))?;
    if let Some(section) = table.remove("flextensor") {
        table.extend(section.into_table().map_err(|error| Error::file(path, format!("is not valid: {error}")))?);
    }
    let mut options = Options::default();
    for (key, mut value) in table.into_iter().collect::<BTreeMap<_, _>>() {
        // The INI parser leaves a comment that follows a value in it.
        if let (Some(FileFormat::Ini), ValueKind::String(text)) = (format, &mut value.kind)
            && let Some((comment, _)) =
                text.match_indices([';', '#']).find(|(at, _)| text[..*at].ends_with(char::is_whitespace))
        {
            text.truncate(text[..comment].trim_end().len());
        }
        let invalid = |problem| Error::Config(shorten(format!("`{key}` in {}: {problem}", path.display())));
        set(&mut options, &key.to_lowercase(), value).map_err(invalid)?;
    }
    Ok(options)
}

fn parse_yaml(text: &str) -> Result<Map<String, Value>, Box<dyn std::error::Error + Send + Sync>> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_nodes: MOST_YAML_NODES, max_depth: 16, max_total_scalar_bytes: 2 * LONGEST_FILE as usize },
        strict_booleans: true,
        with_snippet: false,
    };
    Ok(serde_saphyr::from_str_with_options::<Option<_>>(text, options)
        .map_err(|error| error.to_string())?
        .unwrap_or_default())
}

fn set(options: &mut Options, key: &str, value: Value) -> Result<(), String> {
    if let Some((_, replacement)) = REPLACED.iter().find(|(keys, _)| keys.contains(&key)) {
        return Err(format!("this option of FlexTensor has no counterpart: {replacement}"));
    }
    let Some((_, setter)) = KEYS.iter().find(|(known, _)| *known == key) else {
        let longer = KEYS.iter().map(|(known, _)| *known).find(|known| key.len() > 3 && known.starts_with(key));
        let known = KEYS.iter().map(|(known, _)| *known).chain(["config_file"]);
        return Err(format!("there is no such option{}", did_you_mean(longer.unwrap_or(key), known)));
    };
    if value.kind == ValueKind::Nil && key != "max_gpu_mem_fraction" {
        return Ok(());
    }
    setter(options, value).map_err(|error| match error.downcast::<Error>().map(|error| *error) {
        Ok(Error::Config(problem)) => problem,
        Ok(other) => other.to_string(),
        Err(other) => other.to_string(),
    })
}

#[cfg(test)]
mod tests;
