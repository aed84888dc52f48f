//! Turns logits into a distribution, and draws from it.

use super::Settings;
use tch::{Kind, Tensor};

/// The tokens that may come, each with its probability.
pub type Distribution = Vec<(i64, f64)>;

/// Chooses tokens. Its draws depend only on its seed.
pub struct Sampler {
    settings: Settings,
    random: fastrand::Rng,
}

impl Sampler {
    /// Without a seed, each run has its own.
    pub fn new(settings: Settings, seed: Option<u64>) -> Self {
        Self { settings, random: seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed) }
    }

    /// What may follow the tokens `before`, in transformers' order of steps.
    pub(super) fn distribution(&self, logits: &Tensor, before: &[i64]) -> Distribution {
        let Settings { do_sample, temperature, top_k, top_p, min_p, repetition_penalty, .. } = self.settings;
        let mut logits = logits.to_kind(Kind::Float);
        if let Some(penalty) = repetition_penalty {
            let tokens = Tensor::from_slice(before);
            let old = logits.index_select(0, &tokens);
            logits = logits.index_copy(0, &tokens, &(&old * penalty).where_self(&old.lt(0.0), &(&old / penalty)));
        }
        let temperature = temperature.unwrap_or(1.0);
        if do_sample != Some(true) || temperature == 0.0 {
            return vec![(logits.argmax(0, false).int64_value(&[]), 1.0)];
        }
        let count = top_k.filter(|count| *count > 0).unwrap_or(i64::MAX).min(logits.size()[0]);
        let (logits, tokens) = logits.topk(count, 0, true, true);
        let chances = Vec::<f64>::try_from((logits.to_kind(Kind::Double) / temperature).softmax(0, None))
            .expect("it has one dimension");
        let (least, mut sum) = (chances[0] * min_p.unwrap_or(0.0), 0.0);
        let is_kept = |&(_, chance): &(i64, f64)| {
            let is_kept = sum == 0.0 || (sum < top_p.unwrap_or(1.0) && chance >= least);
            sum += if is_kept { chance } else { 0.0 };
            is_kept
        };
        let tokens = Vec::<i64>::try_from(tokens).expect("it has one dimension");
        let kept: Vec<_> = tokens.into_iter().zip(chances).take_while(is_kept).collect();
        kept.into_iter().map(|(token, chance)| (token, chance / sum)).collect()
    }

    /// The probabilities need not add up to one.
    pub(super) fn draw(&mut self, from: &Distribution) -> i64 {
        let mut left = self.random.f64() * from.iter().map(|(_, chance)| chance).sum::<f64>();
        let has_come = |(_, chance): &&(i64, f64)| {
            left -= chance;
            left < 0.0
        };
        from.iter().find(has_come).unwrap_or(&from[0]).0
    }

    /// Keeps a token that was drawn from `guess`, or replaces it, so that the result is distributed as `wanted` is
    /// (Leviathan et al., 2023).
    pub(super) fn correct(&mut self, token: i64, guess: &Distribution, wanted: &Distribution) -> i64 {
        let guessed: std::collections::HashMap<_, _> = guess.iter().copied().collect();
        let chance = wanted.iter().find(|(other, _)| *other == token).map_or(0.0, |(_, chance)| *chance);
        if self.random.f64() * guessed[&token] < chance {
            return token;
        }
        let lacking = |&(token, chance): &(i64, f64)| (token, (chance - guessed.get(&token).unwrap_or(&0.0)).max(0.0));
        self.draw(&wanted.iter().map(lacking).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampler(settings: serde_json::Value) -> Sampler {
        Sampler::new(serde_json::from_value(settings).unwrap(), Some(1))
    }

    #[test]
    fn each_option_narrows_the_distribution_as_in_transformers() {
        let logits = Tensor::from_slice(&[0.1_f32, 0.5, 0.15, 0.25]).log();
        let cases = [
            (serde_json::json!({}), vec![(1, 1.0)]),
            (serde_json::json!({ "repetition_penalty": 3.0 }), vec![(3, 1.0)]),
            (serde_json::json!({ "do_sample": true, "top_p": 0.6 }), vec![(1, 2.0 / 3.0), (3, 1.0 / 3.0)]),
            (serde_json::json!({ "do_sample": true, "top_k": 2, "temperature": 0.5 }), vec![(1, 0.8), (3, 0.2)]),
            (
                serde_json::json!({ "do_sample": true, "min_p": 0.25 }),
                vec![(1, 0.5 / 0.9), (3, 0.25 / 0.9), (2, 0.15 / 0.9)],
            ),
        ];
        for (settings, expected) in cases {
            let found = sampler(settings).distribution(&logits, &[1, 1]);
            let is_near = |(a, b): (&(i64, f64), &(i64, f64))| a.0 == b.0 && (a.1 - b.1).abs() < 1e-6;
            assert!(found.len() == expected.len() && found.iter().zip(&expected).all(is_near), "{found:?}");
        }
    }

    #[test]
    fn corrected_guesses_have_the_wanted_distribution() {
        let (guess, wanted) = (vec![(0, 0.6), (1, 0.1), (3, 0.3)], vec![(1, 0.5), (0, 0.3), (2, 0.2)]);
        let (mut sampler, mut shares) = (sampler(serde_json::json!({})), [0.0_f64; 4]);
        for _ in 0..40_000 {
            let token = sampler.draw(&guess);
            shares[sampler.correct(token, &guess, &wanted) as usize] += 1.0 / 40_000.0;
        }
        assert!(
            shares.iter().zip([0.3, 0.5, 0.2, 0.0]).all(|(found, wanted)| (found - wanted).abs() < 0.01),
            "{shares:?}"
        );
    }
}
