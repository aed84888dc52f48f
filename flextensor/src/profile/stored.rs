//! A profile as it is kept in a file. It holds measurements and no plan, so it serves any budget.

use crate::error::{Error, Result};
use crate::text::read_text;
use serde::{Deserialize, Serialize};
use std::io::Write;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::Xxh3;

const FORMAT: u64 = 1;
const LONGEST_FILE: u64 = 64 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    format: u64,
    /// A hash of the weights' names and sizes.
    pub model: String,
    pub device: String,
    pub link_bytes_per_second: Option<f64>,
    pub unpack_bytes_per_second: Option<f64>,
    /// How often a request runs the model, if it shares a runtime with others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub passes_per_request: Option<u32>,
    /// Each use of a weight in order: its name, and the seconds of compute until the next.
    pub steps: Vec<(String, f64)>,
}

#[derive(Deserialize)]
struct Version {
    format: u64,
}

impl Stored {
    /// A profile without measurements, for a model with these names and sizes.
    pub fn new<'a>(weights: impl Iterator<Item = (&'a str, usize)>, device: &str) -> Self {
        let (mut weights, mut hasher) = (weights.collect::<Vec<_>>(), Xxh3::new());
        weights.sort_unstable();
        weights.iter().for_each(|(name, len)| hasher.update(format!("{name}\0{len}\0").as_bytes()));
        let (model, device) = (format!("{:016x}", hasher.digest()), device.to_owned());
        Self {
            format: FORMAT,
            model,
            device,
            link_bytes_per_second: None,
            unpack_bytes_per_second: None,
            passes_per_request: None,
            steps: Vec::new(),
        }
    }

    pub fn path_in(&self, directory: &Path) -> PathBuf {
        let device = self.device.to_lowercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
        directory.join(format!("{}-{device}.json", self.model))
    }

    /// The profile of the same model and device in `directory`, if there is a file for it.
    pub fn read_from(&self, directory: &Path) -> Result<Option<Self>> {
        let path = self.path_in(directory);
        match std::fs::metadata(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            Ok(file) if !file.is_file() => return Err(Error::file(&path, "is not a regular file")),
            _ => {}
        }
        self.parse(&read_text(&path, LONGEST_FILE, "a profile")?)
            .map(Some)
            .map_err(|problem| Error::file(&path, problem))
    }

    /// A profile of the same model and device.
    pub fn parse(&self, text: &str) -> Result<Self, String> {
        let damaged = |error| format!("is damaged: {error}");
        match serde_json::from_str::<Version>(text).map_err(damaged)?.format {
            FORMAT => {}
            other => return Err(format!("has format {other}, and this version of flextensor reads format {FORMAT}")),
        }
        let found: Self = serde_json::from_str(text).map_err(damaged)?;
        let mut rates = found.link_bytes_per_second.iter().chain(&found.unpack_bytes_per_second);
        if found.model != self.model {
            Err("is a profile of another model".into())
        } else if found.device != self.device {
            Err(format!("is a profile of another device, {}", found.device))
        } else if !rates.all(|rate| (1.0..1e16).contains(rate))
            || !found.steps.iter().all(|(_, time)| (0.0..1e6).contains(time))
        {
            Err("is damaged: a time or rate is out of range".into())
        } else {
            Ok(found)
        }
    }

    /// Whether the file for this profile was written by a later version, and so must be left alone.
    pub fn is_superseded_in(&self, directory: &Path) -> bool {
        let text = self
            .path_in(directory)
            .is_file()
            .then(|| read_text(&self.path_in(directory), LONGEST_FILE, "a profile").ok());
        serde_json::from_str::<Version>(&text.flatten().unwrap_or_default())
            .is_ok_and(|version| version.format > FORMAT)
    }

    pub fn write_to(&self, directory: &Path) -> Result<()> {
        let path = self.path_in(directory);
        let write = || -> std::io::Result<()> {
            std::fs::create_dir_all(directory)?;
            let mut partial = crate::atomic::PartialFile::create(&path)?;
            partial.file.write_all(&serde_json::to_vec(self)?)?;
            partial.persist().map(drop)
        };
        write().map_err(Error::io("write", &path))
    }
}
