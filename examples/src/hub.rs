//! Finds a model: a local path, or files from the Hugging Face Hub.

use anyhow::{Context, Result, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use indicatif::{ProgressBar, ProgressStyle};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let (done, total) = match event {
            DownloadEvent::Progress { files } => {
                files.first().map_or((0, 0), |file| (file.bytes_completed, file.total_bytes))
            }
            DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. } => (*bytes_completed, *total_bytes),
            _ => return,
        };
        self.0.set_length(total);
        self.0.set_position(done);
    }
}

/// The local path of a model. For a Hub id, this fetches the weights and `others` unless they are in the cache, and those of
/// the `optional` files that the model has.
pub fn locate(model: &str, others: &[&str], optional: &[&str]) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.exists() {
        // A model's folder in the cache holds its snapshots.
        let revision = std::fs::read_to_string(path.join("refs/main"));
        return Ok(revision.map_or_else(|_| path.to_owned(), |revision| path.join("snapshots").join(revision.trim())));
    }
    let is_name = |part: &str| part.starts_with(char::is_alphanumeric) && !part.contains('/');
    let Some((owner, name)) = model.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name)) else {
        bail!("{model} does not exist, and is not a Hub id such as HuggingFaceTB/SmolLM2-360M-Instruct");
    };
    let repository = HFClientSync::new()?.model(owner, name);
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta}")?;
    let cached = |file: &str| repository.download_file().filename(file).local_files_only(true).send();
    let fetch = |file: &str| {
        cached(file).or_else(|_| {
            let bar = ProgressBar::no_length().with_style(style.clone()).with_message(file.to_owned());
            let fetched = repository.download_file().filename(file).progress(Bar(bar.clone())).send();
            bar.finish_and_clear();
            fetched
        })
    };
    let failed = |file: &str| format!("{model} is not a local path, and fetching its {file} from the Hub failed");
    others.iter().try_for_each(|file| fetch(file).map(drop).with_context(|| failed(file)))?;
    // Without a network, a model that has been fetched before goes on working with the files that it had.
    let is_known = optional.iter().any(|file| cached(file).is_ok());
    for file in optional {
        match fetch(file) {
            Err(error) if !is_known && !matches!(error, HFError::EntryNotFound { .. }) => {
                return Err(error).context(failed(file));
            }
            _ => {}
        }
    }
    let found = match cached(INDEX).or_else(|_| fetch(WEIGHTS)) {
        Err(HFError::EntryNotFound { .. }) => fetch(INDEX),
        found => found,
    };
    let found = found.with_context(|| failed("safetensors files"))?;
    if found.ends_with(INDEX) {
        let index = read_json(&found)?;
        let shards =
            index["weight_map"].as_object().into_iter().flat_map(|map| map.values()).filter_map(|shard| shard.as_str());
        shards
            .collect::<BTreeSet<_>>()
            .into_iter()
            .try_for_each(|shard| fetch(shard).map(drop).with_context(|| failed(shard)))?;
    }
    Ok(found.parent().unwrap_or(&found).to_owned())
}

/// The tokenizer in a model's folder.
pub fn tokenizer(folder: &Path) -> Result<tokenizers::Tokenizer> {
    let path = folder.join("tokenizer.json");
    tokenizers::from_file(&path).map_err(|error| anyhow::anyhow!("cannot read {}: {error}", path.display()))
}

/// The ids of a text's tokens.
pub fn encode(tokenizer: &tokenizers::Tokenizer, text: &str) -> Result<Vec<i64>> {
    encode_with(tokenizer, text, true)
}

/// The same, with or without the special tokens that the tokenizer puts around a text.
pub fn encode_with(tokenizer: &tokenizers::Tokenizer, text: &str, adds_special_tokens: bool) -> Result<Vec<i64>> {
    let mut options = tokenizers::EncodeOptions::default();
    options.add_special_tokens = adds_special_tokens;
    let encoded = tokenizer.encode(text, &options).wait().map_err(|error| anyhow::anyhow!("{error}"))?;
    Ok(encoded[0].ids().iter().map(|&id| i64::from(id)).collect())
}

/// A text file of a model.
pub fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// A JSON file of a model.
pub fn read_json(path: &Path) -> Result<serde_json::Value> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("cannot use {}", path.display()))
}
