//! The options of `#[offload_block(..)]`.

use crate::mistakes::Mistakes;
use crate::syntax::{crate_path, default_crate_path, key, member_name};
use proc_macro2::TokenStream;
use quote::ToTokens;
use syn::meta::ParseNestedMeta;
use syn::parse::{Parse, ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::{Ident, LitStr, Member, Token};

pub struct Options {
    pub name: Option<LitStr>,
    /// Replaces the order that is read from the body.
    pub fields: Option<Vec<FieldPath>>,
    pub on_demand: Vec<FieldPath>,
    pub chunks: Option<syn::Expr>,
    /// The parameters that are split into chunks.
    pub split: Option<Vec<Ident>>,
    pub krate: syn::Path,
}

/// A field of `self`, or one inside it: `attention.query`.
pub struct FieldPath(Punctuated<Member, Token![.]>);

impl FieldPath {
    pub fn segments(&self) -> Vec<String> {
        self.0.iter().map(member_name).collect()
    }
}

impl Parse for FieldPath {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        if input.peek(Token![self]) {
            return Err(input.error("name the field without `self.`"));
        }
        Punctuated::parse_separated_nonempty(input).map(Self)
    }
}

impl ToTokens for FieldPath {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        self.0.to_tokens(tokens);
    }
}

impl Options {
    pub fn parse(tokens: TokenStream, mistakes: &mut Mistakes) -> Self {
        let (mut name, mut fields, mut on_demand, mut krate) = (None, None, None, None);
        let (mut chunks, mut split) = (None, None);
        let parser = syn::meta::parser(|meta| {
            match key(&meta).as_str() {
                "name" => mistakes.set_once(&mut name, &meta, meta.value()?.parse()?),
                "fields" => mistakes.set_once(&mut fields, &meta, list(&meta)?),
                "on_demand" => mistakes.set_once(&mut on_demand, &meta, list(&meta)?),
                "chunks" => mistakes.set_once(&mut chunks, &meta, meta.value()?.parse()?),
                "split" => mistakes.set_once(&mut split, &meta, list(&meta)?),
                "crate" => mistakes.set_once(&mut krate, &meta, crate_path(&meta)?),
                _ => mistakes.unknown(&meta, "`name`, `fields`, `on_demand`, `chunks`, `split` or `crate`")?,
            }
            Ok(())
        });
        let parsed = parser.parse2(tokens);
        mistakes.check(parsed);
        Self {
            name,
            fields,
            chunks,
            split,
            on_demand: on_demand.unwrap_or_default(),
            krate: krate.unwrap_or_else(default_crate_path),
        }
    }
}

fn list<T: Parse>(meta: &ParseNestedMeta) -> syn::Result<Vec<T>> {
    if !meta.input.peek(syn::token::Paren) {
        return Err(meta.error(format!("list the names in parentheses: `{}(up, down)`", key(meta))));
    }
    let list;
    syn::parenthesized!(list in meta.input);
    Ok(list.parse_terminated(T::parse, Token![,])?.into_iter().collect())
}
