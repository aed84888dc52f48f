//! Chooses how many tokens a draft proposes, from how often it has been right and how long passes have taken.

const MOST_PROPOSALS: usize = 12;
/// How much of what has been seen counts after another round.
const MEMORY: f64 = 0.95;
/// A draft that does not pay is tried again after this many rounds.
const REST: u32 = 64;
/// The gain is judged after this many rounds, and again after each as many.
const TRIAL: u32 = 8;

#[derive(Default)]
pub struct Pace {
    /// Proposals that were accepted, and that were looked at.
    accepted: f64,
    judged: f64,
    /// The seconds of one proposal, and of the target's pass for each number of them.
    draft_seconds: Option<f64>,
    pass_seconds: [Option<f64>; MOST_PROPOSALS + 1],
    rounds: u32,
}

impl Pace {
    /// Notes a round. `seconds` are those of the draft and of the target, unless they also read a prompt.
    pub fn note(&mut self, proposed: usize, accepted: usize, seconds: Option<[f64; 2]>) {
        if proposed > 0 {
            self.accepted = MEMORY * self.accepted + accepted as f64;
            self.judged = MEMORY * self.judged + proposed.min(accepted + 1) as f64;
        }
        let Some([drafting, pass]) = seconds else { return };
        // Noise only ever adds time, so a shorter one is believed at once.
        let update =
            |known: &mut Option<f64>, new: f64| *known = Some(known.map_or(new, |old| new.min(0.8 * old + 0.2 * new)));
        if proposed > 0 {
            update(&mut self.draft_seconds, drafting / proposed as f64);
        }
        update(&mut self.pass_seconds[proposed], pass);
        self.rounds += 1;
    }

    /// Tokens a second with so many proposals. A pass that has not been timed is taken to be like the next shorter one.
    fn speed(&self, proposals: usize) -> f64 {
        let chance = (self.accepted + 1.0) / (self.judged + 2.0);
        let tokens: f64 = (0..=proposals).map(|right| chance.powi(right as i32)).sum();
        let shorter = self.pass_seconds[..=proposals].iter().rev().flatten().next();
        // More tokens never make a pass quicker, so an older time gives way to that of a longer pass.
        let pass = shorter
            .into_iter()
            .chain(self.pass_seconds[proposals..].iter().flatten())
            .copied()
            .fold(f64::INFINITY, f64::min);
        tokens / (pass + proposals as f64 * self.draft_seconds.unwrap_or(0.0))
    }

    fn best(&self) -> usize {
        (0..=MOST_PROPOSALS).rev().max_by(|a, b| self.speed(*a).total_cmp(&self.speed(*b))).unwrap_or(0)
    }

    /// How many tokens to propose next.
    pub fn proposals(&self) -> usize {
        match (self.draft_seconds, self.pass_seconds[0]) {
            (None, _) => 2,
            (_, None) => 0,
            _ => self.best().max(usize::from(self.rounds.is_multiple_of(REST))),
        }
    }

    /// How many times as fast the draft makes the target, at the moments when that should be looked at.
    pub fn settled_gain(&self) -> Option<f64> {
        (self.rounds > 0 && self.rounds.is_multiple_of(TRIAL)).then(|| self.speed(self.best()) / self.speed(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulated tokens a second, where a pass takes a second and `slope` more for each proposal.
    fn speed(chance: f64, draft: f64, slope: f64) -> f64 {
        let (mut pace, mut random, mut tokens, mut seconds) = (Pace::default(), fastrand::Rng::with_seed(1), 0, 0.0);
        while tokens < 400 {
            let proposed = pace.proposals();
            let accepted = (0..proposed).take_while(|_| random.f64() < chance).count();
            let times = [draft * proposed as f64, 1.0 + slope * proposed as f64];
            pace.note(proposed, accepted, Some(times));
            (tokens, seconds) = (tokens + accepted + 1, seconds + times[0] + times[1]);
        }
        tokens as f64 / seconds
    }

    #[test]
    fn a_good_draft_gains_nearly_all_that_it_can_and_a_bad_one_costs_under_five_percent() {
        assert!(speed(0.7, 0.02, 0.0) > 2.5 && speed(0.95, 0.02, 0.0) > 6.0);
        for (chance, draft, slope) in
            [(0.0, 0.02, 0.0), (0.1, 0.3, 0.0), (0.5, 1.0, 0.0), (0.6, 0.05, 0.9), (0.3, 0.1, 0.3)]
        {
            assert!(speed(chance, draft, slope) > 0.95, "{chance}, {draft}, {slope}: {}", speed(chance, draft, slope));
        }
    }
}
