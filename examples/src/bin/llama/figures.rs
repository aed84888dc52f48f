//! What a run has measured.

use anyhow::Result;
use flextensor::Report;
use flextensor::memory::Usage;
use flextensor_examples::fingerprint::Fingerprint;
use flextensor_examples::generation::Generator;
use flextensor_examples::process;
use serde_json::{Value, json};
use tch::{Device, Tensor};

#[derive(Default)]
pub struct Figures {
    pub load_s: f64,
    pub tokens: Vec<i64>,
    hash: Fingerprint,
    first_token_s: Option<f64>,
    prefills: Vec<f64>,
    /// The seconds of each later pass, and the tokens that it gave.
    steps: Vec<(f64, usize)>,
    peak_gpu_bytes: Option<u64>,
}

impl Figures {
    pub fn note_pass(&mut self, seconds: f64, tokens: usize, is_prefill: bool, device: Device) -> Result<()> {
        if is_prefill {
            self.prefills.push(seconds)
        } else {
            self.steps.push((seconds, tokens))
        }
        self.first_token_s = self.first_token_s.or_else(process::age);
        let usage = device.is_cuda().then(|| Usage::of(device)).transpose()?;
        self.peak_gpu_bytes = self.peak_gpu_bytes.max(usage.map(|usage| usage.reserved_bytes));
        Ok(())
    }

    pub fn note_token(&mut self, token: i64, logits: &Tensor) -> Result<()> {
        self.tokens.push(token);
        self.hash.add(logits)
    }

    /// After the first of each answer.
    fn tokens_per_s(&self) -> Option<f64> {
        let (seconds, tokens) = self.steps.iter().fold((0.0, 0), |sum, step| (sum.0 + step.0, sum.1 + step.1));
        (tokens > 0).then(|| tokens as f64 / seconds)
    }

    pub fn to_json(&self, generator: &Generator, report: Option<Report>) -> Value {
        let steps_ms: Vec<_> =
            self.steps.iter().map(|&(seconds, tokens)| (seconds * 1e5 / tokens as f64).round() / 1e2).collect();
        json!({
            "tokens": self.tokens,
            "logits_hash": self.hash.hex(),
            "first_token_s": self.first_token_s,
            "load_s": self.load_s,
            "prefill_s": process::median(self.prefills.clone()),
            "token_ms": process::median(steps_ms.clone()),
            "tokens_per_s": self.tokens_per_s(),
            "steps_ms": steps_ms,
            "proposed_tokens": generator.proposals[0],
            "accepted_tokens": generator.proposals[1],
            "budget_bytes": report.as_ref().map(|report| report.memory.budget_bytes),
            "peak_held_bytes": report.as_ref().map(|report| report.memory.peak_held_bytes),
            "streamed_bytes": report.as_ref().map_or(0, |report| report.counters.streamed_bytes),
            "peak_rss_bytes": process::peak_rss_bytes(),
            "peak_gpu_bytes": self.peak_gpu_bytes,
            "report": report,
        })
    }

    pub fn summary(&self, generator: &Generator) -> String {
        let [proposed, accepted] = generator.proposals;
        let parts = [
            Some(format!("{} tokens read, and {} written", generator.target.fed, self.tokens.len())),
            self.prefills.first().map(|seconds| format!("the first after {:.2} s", self.load_s + seconds)),
            self.tokens_per_s().map(|speed| format!("then {speed:.2} a second")),
            (proposed > 0).then(|| format!("{accepted} of {proposed} proposals accepted")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join("; ") + "."
    }
}
