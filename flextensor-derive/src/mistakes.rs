//! Collects every mistake in a macro's input, so that one compilation reports them all.

use crate::syntax::key;
use proc_macro2::TokenStream;
use quote::ToTokens;
use std::fmt::Display;
use syn::meta::ParseNestedMeta;

#[derive(Default)]
pub struct Mistakes(Vec<syn::Error>);

impl Mistakes {
    pub fn add(&mut self, at: impl ToTokens, message: impl Display) {
        self.0.push(syn::Error::new_spanned(at, message));
    }

    pub fn check(&mut self, result: syn::Result<()>) {
        self.0.extend(result.err());
    }

    /// Stores an option's value, unless the option was given before.
    pub fn set_once<T>(&mut self, slot: &mut Option<T>, meta: &ParseNestedMeta, value: T) {
        if slot.replace(value).is_some() {
            self.add(&meta.path, format!("`{}` is given twice; remove one", key(meta)));
        }
    }

    /// Reports an unknown option and skips its value, so that the options after it are still read.
    pub fn unknown(&mut self, meta: &ParseNestedMeta, known: &str) -> syn::Result<()> {
        self.add(&meta.path, format!("unknown option `{}`; expected {known}", key(meta)));
        while !meta.input.is_empty() && !meta.input.peek(syn::Token![,]) {
            meta.input.parse::<proc_macro2::TokenTree>()?;
        }
        Ok(())
    }

    /// The compile errors, if there are any.
    pub fn into_errors(self) -> Option<TokenStream> {
        (!self.0.is_empty()).then(|| self.0.iter().map(syn::Error::to_compile_error).collect())
    }
}
