//! Skips ahead in the stream of MT19937, the CPU's generator, without drawing the numbers in between.
//!
//! Its words obey a linear recurrence over GF(2). So the state `n` words on is a sum of the next 19,937 states, and the
//! terms of that sum are those of x^n modulo the recurrence's characteristic polynomial.
#![forbid(unsafe_code)]

use super::super::ffi::Twister;

const BLOCK: usize = 624;
const DEGREE: usize = 19_937;
/// Up to this many blocks, generating them is quicker than a jump.
const MOST_GENERATED: u64 = 4096;

/// The exponents of the characteristic polynomial, below its degree.
const TERMS: [usize; 134] = [
    0, 1189, 1416, 1585, 1643, 1870, 2493, 2773, 3000, 3227, 3454, 3681, 3908, 4135, 4362, 4753, 5661, 6337, 6569,
    7129, 7477, 7525, 7583, 7752, 7979, 8206, 9505, 9901, 9969, 10128, 10693, 10761, 10920, 11089, 11147, 11157, 11215,
    11321, 11374, 11384, 11485, 11611, 11712, 11717, 11838, 11881, 11944, 11997, 12277, 12335, 12393, 12504, 12509,
    12620, 12673, 12731, 12736, 12789, 12905, 12958, 12963, 13137, 13185, 13190, 13243, 13301, 13412, 13528, 13533,
    13639, 13697, 13760, 13813, 13866, 14093, 14151, 14209, 14320, 14325, 14436, 14547, 14552, 14605, 14721, 14774,
    14779, 14953, 15001, 15006, 15059, 15117, 15228, 15344, 15349, 15455, 15513, 15576, 15629, 15682, 15909, 15967,
    16025, 16136, 16141, 16252, 16363, 16368, 16421, 16537, 16590, 16595, 16817, 16822, 16875, 16933, 17044, 17160,
    17271, 17329, 17445, 17498, 17725, 17783, 17841, 17952, 18068, 18179, 18237, 18406, 18633, 18691, 18860, 19087,
    19314,
];

/// The state after `words` more have been drawn.
pub fn skip(twister: Twister, words: u64) -> Twister {
    let total = u64::from(twister.used) + words;
    let (blocks, mut state) = (total.saturating_sub(1) / BLOCK as u64, twister.words);
    if blocks > MOST_GENERATED {
        // A jump gets the low bits of the first word wrong, and the next block does not depend on those.
        state = generate(&jump(&state, (blocks - 1) * BLOCK as u64));
    } else {
        (0..blocks).for_each(|_| state = generate(&state));
    }
    Twister { words: state, used: (total - blocks * BLOCK as u64) as u32 }
}

/// The block that follows.
fn generate(state: &[u32; BLOCK]) -> [u32; BLOCK] {
    let mut words = [*state, [0; BLOCK]];
    let sequence = words.as_flattened_mut();
    for at in 0..BLOCK {
        let joined = sequence[at] & 0x8000_0000 | sequence[at + 1] & 0x7fff_ffff;
        sequence[at + BLOCK] = sequence[at + 397] ^ joined >> 1 ^ ((joined & 1) * 0x9908_b0df);
    }
    words[1]
}

fn jump(state: &[u32; BLOCK], words: u64) -> [u32; BLOCK] {
    let blocks = std::iter::successors(Some(*state), |state| Some(generate(state)));
    let sequence: Vec<_> = blocks.flatten().take(DEGREE + BLOCK).collect();
    let (terms, mut sum) = (power_of_x(words), [0; BLOCK]);
    for exponent in (0..DEGREE).filter(|exponent| terms[exponent / 64] >> (exponent % 64) & 1 == 1) {
        sum.iter_mut().zip(&sequence[exponent..]).for_each(|(sum, word)| *sum ^= word);
    }
    sum
}

/// x to this power, modulo the characteristic polynomial, with a bit for each term.
fn power_of_x(exponent: u64) -> Vec<u64> {
    let mut power = vec![1_u64];
    for place in (0..exponent.bit_width()).rev() {
        // Squaring doubles every exponent, and a factor of x adds one.
        let spread =
            |half: u64| (0..32).fold(0, |wide, bit| wide | (half >> bit & 1) << (2 * bit)) << (exponent >> place & 1);
        power = power.iter().flat_map(|&word| [spread(word), spread(word >> 32)]).collect();
        reduce(&mut power);
    }
    power.resize(DEGREE.div_ceil(64), 0);
    power
}

/// Replaces x^DEGREE by the lower terms, 64 bits at a time. Those all lie more than 64 places down.
fn reduce(polynomial: &mut Vec<u64>) {
    for at in (DEGREE / 64..polynomial.len()).rev() {
        let kept = DEGREE.saturating_sub(64 * at);
        let high = polynomial[at] >> kept;
        polynomial[at] ^= high << kept;
        for place in TERMS.map(|term| 64 * at + kept - DEGREE + term) {
            let shifted = u128::from(high) << (place % 64);
            polynomial[place / 64] ^= shifted as u64;
            polynomial[place / 64 + 1] ^= (shifted >> 64) as u64;
        }
    }
    polynomial.truncate(DEGREE.div_ceil(64));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_ends_where_many_short_skips_do() {
        let start = Twister { words: std::array::from_fn(|at| (at as u32 + 1).wrapping_mul(0x9e37_79b9)), used: 17 };
        let step = MOST_GENERATED * BLOCK as u64 / 2 + 5;
        assert!(skip(start.clone(), 3 * step) == (0..3).fold(start.clone(), |twister, _| skip(twister, step)));
        assert!(skip(start.clone(), 1 << 40) == skip(skip(start, 1 << 39), 1 << 39));
    }
}
