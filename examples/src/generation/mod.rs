//! Generating tokens: one for each pass, or several with a draft model.

mod pace;
mod sampler;
mod settings;

pub use sampler::Sampler;
pub use settings::Settings;

use crate::llama::{self, Cache, Llama};
use crate::options::Loaded;
use anyhow::Result;
use flextensor::Budget;
use pace::Pace;
use std::time::Instant;
use tch::{Device, Tensor};

/// A model with the cache of the tokens that it has last seen.
pub struct Runner {
    /// The model.
    pub model: Loaded<Llama>,
    /// How many tokens it has been fed in all.
    pub fed: usize,
    vocabulary: i64,
    cache: Cache,
    seen: Vec<i64>,
}

impl Runner {
    /// One with an empty cache.
    pub fn new(model: Loaded<Llama>, vocabulary: i64) -> Self {
        Self { model, fed: 0, vocabulary, cache: Cache::new(), seen: Vec::new() }
    }

    /// The logits after each of the last `count` tokens, on the CPU. The cache serves as far as the tokens are those that it has.
    pub fn logits(&mut self, tokens: &[i64], count: usize) -> Tensor {
        let kept =
            self.seen.iter().zip(&tokens[..tokens.len() - count]).take_while(|(seen, token)| seen == token).count();
        llama::truncate(&mut self.cache, kept);
        // A draft may lack some of the tokens that pad the vocabulary.
        let new = Tensor::from_slice(&tokens[kept..])
            .clamp_max(self.vocabulary - 1)
            .unsqueeze(0)
            .to_device(self.model.device());
        (self.seen, self.fed) = (tokens.to_vec(), self.fed + tokens.len() - kept);
        tch::no_grad(|| self.model.forward_last(&new, count as i64, &mut self.cache).get(0).to_device(Device::Cpu))
    }

    /// Empties the cache.
    pub fn forget(&mut self) {
        self.seen.clear();
    }
}

/// A small model that proposes tokens.
struct Draft {
    runner: Runner,
    pace: Pace,
    /// The budget that the other model has without it, if it has taken part of that.
    whole_budget: Option<u64>,
}

/// Continues sequences of tokens.
pub struct Generator {
    /// The model whose tokens come out.
    pub target: Runner,
    /// How many tokens a draft has proposed, and how many of those were accepted.
    pub proposals: [usize; 2],
    sampler: Sampler,
    draft: Option<Draft>,
}

impl Generator {
    /// One without a draft.
    pub fn new(target: Runner, sampler: Sampler) -> Self {
        Self { target, proposals: [0; 2], sampler, draft: None }
    }

    /// Lets a resident model propose tokens. It is dropped if it does not pay, and the target then gets `whole_budget`.
    pub fn set_draft(&mut self, runner: Runner, whole_budget: Option<u64>) {
        self.draft = Some(Draft { runner, pace: Pace::default(), whole_budget });
    }

    /// Runs one pass of the target. Returns between one and `most` tokens that follow, each with the target's logits for it.
    pub fn step(&mut self, tokens: &[i64], most: usize) -> Result<Vec<(i64, Tensor)>> {
        let (mut all, mut guesses, began) = (tokens.to_vec(), Vec::new(), Instant::now());
        let is_prefill = !tokens.starts_with(&self.target.seen[..self.target.seen.len().min(tokens.len() - 1)])
            || self.target.seen.len() + 1 < tokens.len();
        if let Some(Draft { runner, pace, .. }) = &mut self.draft {
            for _ in 0..pace.proposals().min(most - 1) {
                let logits = runner.logits(&all, 1).get(0);
                let logits = logits.constant_pad_nd([0, self.target.vocabulary - runner.vocabulary]);
                guesses.push(self.sampler.distribution(&logits, &all));
                all.extend(guesses.last().map(|guess| self.sampler.draw(guess)));
            }
        }
        let drafting = began.elapsed();
        let (logits, mut new) = (self.target.logits(&all, guesses.len() + 1), Vec::new());
        for (at, logits) in (tokens.len()..).zip(logits.unbind(0)) {
            let wanted = self.sampler.distribution(&logits, &all[..at]);
            let token = match guesses.get(new.len()) {
                Some(guess) => self.sampler.correct(all[at], guess, &wanted),
                None => self.sampler.draw(&wanted),
            };
            new.push((token, logits));
            if all.get(at) != Some(&token) {
                break;
            }
        }
        self.proposals = [self.proposals[0] + guesses.len(), self.proposals[1] + new.len() - 1];
        if let Some(Draft { pace, .. }) = &mut self.draft {
            let seconds = (!is_prefill).then(|| [drafting, began.elapsed() - drafting].map(|time| time.as_secs_f64()));
            pace.note(guesses.len(), new.len() - 1, seconds);
        }
        self.review_draft().map(|()| new)
    }

    /// Drops a draft that gains less than its memory would.
    fn review_draft(&mut self) -> Result<()> {
        let Some((draft, gain)) = self.draft.as_ref().and_then(|draft| Some((draft, draft.pace.settled_gain()?)))
        else {
            return Ok(());
        };
        let shared = self.target.model.runtime().zip(draft.whole_budget);
        let forgone = match shared {
            Some((runtime, whole)) if gain < 1.5 => {
                let now = runtime.report().memory.budget_bytes;
                runtime.forecast(now)?.pass_seconds / runtime.forecast(whole)?.pass_seconds
            }
            _ => 1.0,
        };
        // One that takes no memory from the target only rests.
        if gain < forgone && forgone > 1.03 {
            self.draft = None;
            shared.map_or(Ok(()), |(runtime, whole)| runtime.set_budget(Budget::Bytes(whole)))?;
        }
        Ok(())
    }
}
