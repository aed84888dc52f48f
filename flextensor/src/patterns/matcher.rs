//! The pattern language. Everything here is `const`, so `patterns!` and the runtime share it.

/// The longest pattern, in bytes.
pub const MAX_BYTES: usize = 1024;
/// The most segments in a pattern.
pub const MAX_SEGMENTS: usize = 32;

/// How far a name pattern has matched: bit `i` is set if its first `i` segments match the path so far.
pub type Progress = u64;

/// The progress before the first segment.
pub const START: Progress = 1;

/// One segment of a path. A schema knows that a list has indices, but not how many.
#[derive(Clone, Copy)]
pub enum Segment<'a> {
    Name(&'a [u8]),
    AnyIndex,
    AnyKey,
}

/// A parsed pattern.
#[expect(clippy::large_enum_variant, reason = "a const cannot box")]
pub enum Pattern<'a> {
    Name(NamePattern<'a>),
    Class(&'a [u8]),
}

/// The segments of a name pattern.
pub struct NamePattern<'a> {
    segments: [&'a [u8]; MAX_SEGMENTS],
    len: usize,
    /// Bit `i` is set if segment `i` is a lone `*`.
    stars: Progress,
}

impl<'a> Pattern<'a> {
    /// Parses a pattern, or says what is wrong with it.
    pub const fn parse(text: &'a str) -> Result<Self, &'static str> {
        if text.len() > MAX_BYTES {
            return Err("it is longer than 1024 bytes");
        }
        let text = text.as_bytes().trim_ascii();
        let (is_class, body) = match text {
            [b'c', b'l', b'a', b's', b's', b':', body @ ..] => (true, body.trim_ascii()),
            [b'n', b'a', b'm', b'e', b':', body @ ..] => (false, body.trim_ascii()),
            _ => (false, text),
        };
        if body.is_empty() {
            return Err("it names nothing");
        }
        if is_class {
            return Ok(Self::Class(body));
        }
        let mut name = NamePattern { segments: [&[]; MAX_SEGMENTS], len: 0, stars: 0 };
        let (mut rest, mut end) = (body, 0);
        loop {
            if end < rest.len() && rest[end] != b'.' {
                if rest[end] == b':' {
                    return Err("the only prefixes are `class:` and `name:`");
                }
                end += 1;
                continue;
            }
            if end == 0 {
                return Err("it has an empty segment");
            }
            if name.len == MAX_SEGMENTS {
                return Err("it has more than 32 segments");
            }
            let (segment, tail) = rest.split_at(end);
            name.stars |= (matches!(segment, b"*") as Progress) << name.len;
            name.segments[name.len] = segment;
            name.len += 1;
            let [_, tail @ ..] = tail else { return Ok(Self::Name(name)) };
            (rest, end) = (tail, 0);
        }
    }
}

impl<'a> NamePattern<'a> {
    /// The progress after one more segment of a path; zero if the path can no longer match.
    pub const fn step(&self, progress: Progress, segment: Segment) -> Progress {
        // A lone `*` takes any segment, and having taken one it may take more.
        let mut next = (progress & self.stars) << 1 | (progress & self.stars << 1);
        let mut others = progress & !self.stars & ((1 << self.len) - 1);
        while others != 0 {
            let index = others.trailing_zeros();
            let matches = match segment {
                Segment::Name(name) => glob(self.segments[index as usize], name),
                Segment::AnyIndex => may_be_number(self.segments[index as usize]),
                Segment::AnyKey => true,
            };
            next |= (matches as Progress) << (index + 1);
            others &= others - 1;
        }
        next
    }

    /// Whether the whole pattern has matched.
    pub const fn is_complete(&self, progress: Progress) -> bool {
        progress >> self.len != 0
    }

    /// The segment at `index`.
    pub const fn segment(&self, index: usize) -> &'a [u8] {
        self.segments[index]
    }
}

const fn may_be_number(mut pattern: &[u8]) -> bool {
    while let [b'0'..=b'9' | b'*' | b'?', rest @ ..] = pattern {
        pattern = rest;
    }
    pattern.is_empty()
}

/// Matches `*` and `?` (one character, however many bytes), and takes `::` and `.` for the same separator.
const fn glob(mut pattern: &[u8], mut text: &[u8]) -> bool {
    // What follows the last `*`, and the text from which that has been tried.
    let mut retry: Option<(&[u8], &[u8])> = None;
    loop {
        (pattern, text) = match (pattern, text) {
            ([], []) | ([b'*'], _) => return true,
            ([b'*', pattern @ ..], _) => {
                retry = Some((pattern, text));
                (pattern, text)
            }
            ([b'?', pattern @ ..], [_, ..]) => (pattern, after_character(text)),
            ([b'.', pattern @ ..], [b':', b':', text @ ..]) | ([b':', b':', pattern @ ..], [b'.', text @ ..]) => {
                (pattern, text)
            }
            ([a, pattern @ ..], [b, text @ ..]) if *a == *b => (pattern, text),
            _ => match retry {
                Some((pattern, tried @ [_, ..])) => {
                    let text = after_character(tried);
                    retry = Some((pattern, text));
                    (pattern, text)
                }
                _ => return false,
            },
        };
    }
}

const fn after_character(text: &[u8]) -> &[u8] {
    let mut rest = text.split_at(1).1;
    while let [0x80..=0xbf, tail @ ..] = rest {
        rest = tail;
    }
    rest
}

/// Whether `pattern` matches the qualified name `class`, or what follows one of its separators.
pub const fn class_matches(pattern: &[u8], class: &str) -> bool {
    let mut rest = class.as_bytes();
    // Most classes fail here, which matters when the compiler interprets this for every module.
    if let ([.., wanted], [.., last]) = (pattern, rest)
        && !matches!(*wanted, b'*' | b'?')
        && *wanted != *last
    {
        return false;
    }
    while !glob(pattern, rest) {
        let Some(tail) = after_separator(rest) else { return false };
        rest = tail;
    }
    true
}

/// The last part of a qualified name.
pub const fn short_name(class: &str) -> &[u8] {
    let mut rest = class.as_bytes();
    while let Some(tail) = after_separator(rest) {
        rest = tail;
    }
    rest
}

const fn after_separator(mut name: &[u8]) -> Option<&[u8]> {
    loop {
        match name {
            [] => return None,
            [b'.', rest @ ..] | [b':', b':', rest @ ..] => return Some(rest),
            [_, rest @ ..] => name = rest,
        }
    }
}
