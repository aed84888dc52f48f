//! Checks a pattern against a [`Schema`] while the user's crate compiles.

use super::matcher::{NamePattern, Pattern, Progress, START, Segment, class_matches, short_name};
use super::schema::Schema;
use super::suggest::Nearest;

const MESSAGE_BYTES: usize = 2048;
const MOST_NAMES: usize = 256;
const MOST_NAMES_SHOWN: usize = 24;

/// The text of a compile error.
pub struct Message {
    bytes: [u8; MESSAGE_BYTES],
    len: usize,
}

impl Message {
    const fn about(pattern: &str) -> Self {
        let mut message = Self { bytes: [0; MESSAGE_BYTES], len: 0 };
        message.push(b"the pattern `").push(pattern.as_bytes()).push(b"` ");
        message
    }

    const fn push(&mut self, text: &[u8]) -> &mut Self {
        if text.len() <= MESSAGE_BYTES - self.len {
            self.bytes.split_at_mut(self.len).1.split_at_mut(text.len()).0.copy_from_slice(text);
            self.len += text.len();
        }
        self
    }

    /// The message.
    pub const fn as_str(&self) -> &str {
        match str::from_utf8(self.bytes.split_at(self.len).0) {
            Ok(text) => text,
            Err(_) => "the pattern matches nothing",
        }
    }
}

/// Why `text` can match nothing in `model`; `None` if it can match.
pub const fn check(model: &'static Schema, text: &str) -> Option<Message> {
    let pattern = match Pattern::parse(text) {
        Ok(pattern) => pattern,
        Err(reason) => {
            let mut message = Message::about(text);
            message.push(b"is not valid: ").push(reason.as_bytes());
            return Some(message);
        }
    };
    // The first walk only looks for a match. Names are gathered by a second one, and only for an error.
    if walk(&pattern, model, &mut None) {
        return None;
    }
    let mut names = Some(Names { names: [&[]; MOST_NAMES], len: 0, depth: 0 });
    walk(&pattern, model, &mut names);
    let Some(names) = names else { return None };

    let mut message = Message::about(text);
    let (wanted, what): (_, &[u8]) = match &pattern {
        Pattern::Name(name) => (name.segment(names.depth), b"field"),
        Pattern::Class(class) => (*class, b"class"),
    };
    message.push(b"matches nothing: there is no ").push(what).push(b" `").push(wanted).push(b"`");
    let (mut nearest, mut index) = (Nearest::to(wanted), 0);
    while index < names.len {
        nearest.offer(names.names[index]);
        if index < MOST_NAMES_SHOWN {
            message.push(if index == 0 { b" among `" } else { b", `" }).push(names.names[index]).push(b"`");
        } else if index == MOST_NAMES_SHOWN {
            message.push(b" and others");
        }
        index += 1;
    }
    if let Some(word) = nearest.best() {
        message.push(b"; did you mean `").push(word).push(b"`?");
    }
    Some(message)
}

/// The names that exist where a pattern got furthest.
struct Names {
    names: [&'static [u8]; MOST_NAMES],
    len: usize,
    depth: usize,
}

const fn note(names: &mut Option<Names>, progress: Progress, name: &'static [u8]) {
    let Some(names) = names else { return };
    let depth = progress.ilog2() as usize;
    if depth > names.depth {
        (names.depth, names.len) = (depth, 0);
    }
    let mut index = 0;
    while index < names.len && !equal(names.names[index], name) {
        index += 1;
    }
    if depth == names.depth && index == names.len && index < MOST_NAMES && !name.is_empty() {
        names.names[index] = name;
        names.len += 1;
    }
}

const fn equal(mut a: &[u8], mut b: &[u8]) -> bool {
    while let ([x, a_rest @ ..], [y, b_rest @ ..]) = (a, b)
        && *x == *y
    {
        (a, b) = (a_rest, b_rest);
    }
    a.is_empty() && b.is_empty()
}

const fn walk(pattern: &Pattern, model: &'static Schema, names: &mut Option<Names>) -> bool {
    match pattern {
        Pattern::Name(name) => has_name(name, model, START, names),
        Pattern::Class(class) => has_class(class, model, true, names),
    }
}

const fn has_name(
    pattern: &NamePattern,
    schema: &'static Schema,
    progress: Progress,
    names: &mut Option<Names>,
) -> bool {
    if progress == 0 || matches!(schema, Schema::Empty) {
        return false;
    }
    if pattern.is_complete(progress) {
        return true;
    }
    match *schema {
        Schema::Opaque => true,
        Schema::Empty | Schema::Tensor => {
            note(names, progress, b"");
            false
        }
        Schema::List(item) => {
            note(names, progress, b"*");
            has_name(pattern, item, pattern.step(progress, Segment::AnyIndex), names)
        }
        Schema::Map(item) => has_name(pattern, item, pattern.step(progress, Segment::AnyKey), names),
        Schema::Module { mut fields, .. } => {
            while let [(name, field), rest @ ..] = fields {
                fields = rest;
                let next = match name.as_bytes() {
                    _ if matches!(field, Schema::Empty) => continue,
                    [] => progress,
                    name => {
                        note(names, progress, name);
                        pattern.step(progress, Segment::Name(name))
                    }
                };
                if has_name(pattern, field, next, names) {
                    return true;
                }
            }
            false
        }
    }
}

/// The model's own class does not count: a class pattern names modules inside it.
const fn has_class(pattern: &[u8], schema: &'static Schema, is_root: bool, names: &mut Option<Names>) -> bool {
    match *schema {
        Schema::Opaque => true,
        Schema::Empty | Schema::Tensor => false,
        Schema::List(item) | Schema::Map(item) => has_class(pattern, item, false, names),
        Schema::Module { class, mut fields } => {
            if !is_root && !class.is_empty() {
                if class_matches(pattern, class) {
                    return true;
                }
                if names.is_some() {
                    note(names, START, short_name(class));
                }
            }
            while let [(name, field), rest @ ..] = fields {
                if has_class(pattern, field, is_root && name.is_empty(), names) {
                    return true;
                }
                fields = rest;
            }
            false
        }
    }
}
