//! A model's `generation_config.json`.

use crate::hub;
use crate::llama::Shape;
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use std::path::Path;

/// Options that would change the text, each with the value at which it does not.
const UNIMPLEMENTED: [(&str, f64); 8] = [
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("penalty_alpha", 0.0),
    ("bad_words_ids", 0.0),
    ("suppress_tokens", 0.0),
];

/// How tokens are chosen, and which end an answer.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "the names are those of transformers")]
pub struct Settings {
    pub do_sample: Option<bool>,
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    eos_token_id: Value,
}

impl Settings {
    /// Reads the file in a model's folder. Without one, the choice is greedy.
    pub fn read(folder: &Path, shape: &Shape) -> Result<Self> {
        let path = folder.join("generation_config.json");
        let json = if path.exists() { hub::read_json(&path)? } else { serde_json::json!({}) };
        let mut settings = Self::parse(json).with_context(|| format!("cannot use {}", path.display()))?;
        if settings.eos_token_id.is_null() {
            settings.eos_token_id = shape.eos_token_id.clone();
        }
        Ok(settings)
    }

    fn parse(json: Value) -> Result<Self> {
        if let Some((key, _)) =
            UNIMPLEMENTED.iter().find(|(key, neutral)| !json[key].is_null() && json[key] != *neutral)
        {
            bail!("{key} is not implemented");
        }
        let mut settings: Self = serde_json::from_value(json)?;
        // As in transformers, for a model that samples.
        settings.top_k = settings.top_k.or((settings.do_sample == Some(true)).then_some(50));
        settings.check().map(|()| settings)
    }

    /// Fails for a value that is out of range.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.temperature.is_none_or(|it| (0.0..=100.0).contains(&it)),
            "the temperature is not between 0 and 100"
        );
        ensure!(
            self.top_p.iter().chain(&self.min_p).all(|it| (0.0..=1.0).contains(it)),
            "top_p or min_p is not between 0 and 1"
        );
        ensure!(self.repetition_penalty.is_none_or(|it| it > 0.0), "repetition_penalty is not over 0");
        Ok(())
    }

    /// The same end of an answer, with the likeliest token always chosen.
    pub fn greedy(&self) -> Self {
        Self { eos_token_id: self.eos_token_id.clone(), ..Self::default() }
    }

    /// Whether a token ends an answer.
    pub fn is_end(&self, token: i64) -> bool {
        self.eos_token_id == token || self.eos_token_id.as_array().is_some_and(|ids| ids.iter().any(|id| *id == token))
    }
}
