//! Says which tensor of an open checkpoint a variable gets, and in which dtype.

use super::checkpoint::Rules;
use super::filling::{Filling, is_float};
use super::origin::Scale;
use crate::error::Result;
use crate::patterns::{Name, Selection};
use crate::sources::{Catalog, Entry};
use std::borrow::Cow;
use std::slice;
use tch::{Kind, Tensor};

#[derive(Default)]
pub struct Mapping {
    pub catalog: Catalog,
    rules: Rules,
}

fn name_of(variable: &str) -> Name {
    Name { path: variable.to_owned(), classes: Vec::new() }
}

fn matches(patterns: &[String], variable: &str) -> bool {
    !patterns.is_empty() && Selection::parse(patterns, &[]).is_ok_and(|it| it.selects(&[name_of(variable)]))
}

impl Mapping {
    pub fn new(catalog: Catalog, rules: Rules) -> Self {
        Self { catalog, rules }
    }

    /// Fails for a pattern that is malformed, or matches none of these variables.
    pub fn check_patterns<'a>(&self, variables: impl Iterator<Item = &'a str>) -> Result<()> {
        let typed = self.rules.kinds.iter().map(|(pattern, _)| pattern);
        let patterns: Vec<_> = typed.chain(&self.rules.optional).cloned().collect();
        let names: Vec<_> = variables.take_while(|_| !patterns.is_empty()).map(name_of).collect();
        Selection::parse(&patterns, &[])?.require_matches(names.iter())
    }

    pub fn key_of<'a>(&self, variable: &'a str) -> Cow<'a, str> {
        self.rules.key_of.iter().fold(variable.into(), |name, key_of| key_of(&name).into())
    }

    pub fn entry_of(&self, variable: &str) -> Option<&Entry> {
        self.catalog.entries.get(&*self.key_of(variable))
    }

    /// Whether a variable is not in the checkpoint, and may keep its initial values.
    pub fn keeps_initial_values(&self, variable: &str) -> bool {
        matches(&self.rules.optional, variable) && self.entry_of(variable).is_none()
    }

    /// The dtype that the user has asked for, for the floating-point variables of one storage.
    pub fn kind_of<'a>(&self, variables: impl Iterator<Item = &'a str> + Clone) -> Option<Kind> {
        let own = self
            .rules
            .kinds
            .iter()
            .find(|(pattern, _)| variables.clone().any(|it| matches(slice::from_ref(pattern), it)));
        own.map(|(_, kind)| *kind).or(self.rules.kind)
    }

    /// `None` if the checkpoint lacks the variable. The error completes a sentence about that.
    pub fn filling(&self, name: &str, variable: &Tensor, kind: Option<Kind>) -> Option<Result<Filling, String>> {
        let entry = self.entry_of(name)?;
        let is_quantised = entry.has_eight_bits();
        let is_scaled = self.rules.applies_scales && is_quantised && variable.f_kind().is_ok_and(is_float);
        let scale = is_scaled.then(|| self.scale_of(&self.key_of(name))).flatten();
        let scale = scale.map(|key| {
            Scale::new(&self.catalog.entries[&key], &entry.shape).map_err(|it| format!("has the scale `{key}`, {it}"))
        });
        Some(scale.transpose().and_then(|scale| Filling::new(variable, entry, kind, scale)))
    }

    /// The key of the factor by which quantisers have a weight multiplied.
    pub fn scale_of(&self, key: &str) -> Option<String> {
        let has_zero_point = self.catalog.entries.contains_key(&format!("{key}_zero_point"));
        Scale::keys(key).into_iter().find(|key| !has_zero_point && self.catalog.entries.contains_key(key))
    }
}
