//! Patterns that name weights, at compile time and at run time. Knows nothing of tensors or devices.
#![forbid(unsafe_code)]

mod check;
mod matcher;
mod schema;
mod suggest;
#[cfg(test)]
mod tests;

pub use check::check;
pub use schema::{Described, Schema, SchemaOf, Undescribed};
pub use suggest::{did_you_mean, is_slip_for};

use crate::error::{Error, Result};
use matcher::{NamePattern, Pattern, Progress, START, Segment};

/// One name of a weight: its dotted path, and the classes of the modules above it.
#[derive(Debug, Clone, Default)]
pub struct Name {
    pub path: String,
    pub classes: Vec<&'static str>,
}

/// Parsed include and exclude patterns.
pub struct Selection<'a> {
    include: Vec<(&'a str, Pattern<'a>)>,
    exclude: Vec<(&'a str, Pattern<'a>)>,
}

impl<'a> Selection<'a> {
    pub fn parse(include: &'a [String], exclude: &'a [String]) -> Result<Self> {
        let parse = |text: &'a String| match Pattern::parse(text) {
            Ok(pattern) => Ok((text.as_str(), pattern)),
            Err(reason) => {
                let pattern = text.chars().take(80).collect();
                Err(Error::Pattern { pattern, problem: format!("is not valid: {reason}") })
            }
        };
        let parse_all = |texts: &'a [String]| texts.iter().map(parse).collect::<Result<_>>();
        Ok(Self { include: parse_all(include)?, exclude: parse_all(exclude)? })
    }

    /// Whether the weight with these names may be streamed. No include pattern means every weight.
    pub fn selects(&self, names: &[Name]) -> bool {
        let any = |patterns: &[(&str, Pattern)]| {
            patterns.iter().any(|(_, pattern)| names.iter().any(|name| matches(pattern, name)))
        };
        (self.include.is_empty() || any(&self.include)) && !any(&self.exclude)
    }

    /// Fails on the first pattern that matches none of `names`.
    pub fn require_matches<'n>(&self, names: impl Iterator<Item = &'n Name> + Clone) -> Result<()> {
        let mut patterns = self.include.iter().chain(&self.exclude);
        let Some((text, pattern)) = patterns.find(|(_, pattern)| !names.clone().any(|name| matches(pattern, name)))
        else {
            return Ok(());
        };
        let hint = match pattern {
            Pattern::Class(class) => {
                let classes = names.flat_map(|name| &name.classes).map(|class| matcher::short_name(class));
                did_you_mean(&String::from_utf8_lossy(class), classes.filter_map(|class| str::from_utf8(class).ok()))
            }
            Pattern::Name(pattern) => name_hint(pattern, names),
        };
        Err(Error::Pattern { pattern: (*text).to_owned(), problem: format!("matches no weight{hint}") })
    }
}

fn matches(pattern: &Pattern, name: &Name) -> bool {
    match pattern {
        Pattern::Class(class) => name.classes.iter().any(|name| matcher::class_matches(class, name)),
        Pattern::Name(pattern) => steps(pattern, &name.path).any(|(_, _, after)| pattern.is_complete(after)),
    }
}

/// Each segment of `path` with the progress before and after it, for as long as the path can match.
fn steps<'a>(pattern: &NamePattern, path: &'a str) -> impl Iterator<Item = (Progress, &'a str, Progress)> {
    path.split('.').scan(START, |progress, segment| {
        let before = *progress;
        *progress = pattern.step(before, Segment::Name(segment.as_bytes()));
        (before != 0).then_some((before, segment, *progress))
    })
}

/// Suggests a segment from where the pattern got furthest, or else shows what paths look like.
fn name_hint<'n>(pattern: &NamePattern, names: impl Iterator<Item = &'n Name> + Clone) -> String {
    let tried = || names.clone().flat_map(|name| steps(pattern, &name.path));
    let Some(depth) = tried().map(|(before, ..)| before.ilog2()).max() else { return String::new() };
    let wanted = String::from_utf8_lossy(pattern.segment(depth as usize));
    let there = tried().filter(|(before, ..)| before.ilog2() == depth).map(|(_, segment, _)| segment);
    let suggestion = did_you_mean(&wanted, there);
    if !suggestion.is_empty() {
        return format!(": there is no `{wanted}`{suggestion}");
    }
    let alike = names.clone().find(|name| name.path.split('.').any(|segment| segment == wanted));
    alike.or(names.clone().next()).map_or_else(String::new, |name| format!("; paths look like `{}`", name.path))
}
