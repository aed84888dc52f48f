//! Picks the known word that a misspelt one most likely means. `const`, for compile errors too.

const LONGEST: usize = 64;

/// The closest of the words offered so far.
pub struct Nearest<'a> {
    wanted: &'a [u8],
    best: Option<&'a [u8]>,
    distance: usize,
}

impl<'a> Nearest<'a> {
    /// Words that differ from `wanted` in more than about half of it are never suggested.
    pub const fn to(wanted: &'a [u8]) -> Self {
        Self { wanted, best: None, distance: wanted.len() / 2 + 2 }
    }

    pub const fn offer(&mut self, word: &'a [u8]) {
        if word.len() < LONGEST && word.len().abs_diff(self.wanted.len()) < self.distance {
            let distance = edits(self.wanted, word);
            if distance < self.distance && distance < word.len() {
                (self.best, self.distance) = (Some(word), distance);
            }
        }
    }

    pub const fn best(&self) -> Option<&'a [u8]> {
        self.best
    }
}

/// "; did you mean `word`?" for the nearest of `words`, or nothing.
pub fn did_you_mean<'a>(wanted: &'a str, words: impl IntoIterator<Item = &'a str>) -> String {
    let mut nearest = Nearest::to(wanted.as_bytes());
    words.into_iter().for_each(|word| nearest.offer(word.as_bytes()));
    nearest.best().map_or_else(String::new, |word| format!("; did you mean `{}`?", String::from_utf8_lossy(word)))
}

/// Whether `word` is `known`, or a slip of the fingers away from it.
pub fn is_slip_for(word: &str, known: &str) -> bool {
    known.len() < LONGEST && edits(word.as_bytes(), known.as_bytes()) <= 2
}

/// Levenshtein distance, blind to case.
const fn edits(a: &[u8], b: &[u8]) -> usize {
    let mut row = [0; LONGEST];
    let mut i = 0;
    while i <= a.len() {
        let (mut diagonal, mut j) = (row[0], 1);
        row[0] = i;
        while j <= b.len() {
            let above = row[j];
            row[j] = row[j - 1] + 1;
            if i > 0 {
                let replace = diagonal + !a[i - 1].eq_ignore_ascii_case(&b[j - 1]) as usize;
                let cheaper = if replace <= above { replace } else { above + 1 };
                if cheaper < row[j] {
                    row[j] = cheaper;
                }
            }
            (diagonal, j) = (above, j + 1);
        }
        i += 1;
    }
    row[b.len()]
}
