//! Small pieces of syntax that the macros share.

use quote::ToTokens;
use syn::Member;
use syn::ext::IdentExt;
use syn::meta::ParseNestedMeta;

/// A field's name or position, without `r#`.
pub fn member_name(member: &Member) -> String {
    match member {
        Member::Named(name) => name.unraw().to_string(),
        Member::Unnamed(index) => index.index.to_string(),
    }
}

/// The name of an option.
pub fn key(meta: &ParseNestedMeta) -> String {
    meta.path.to_token_stream().to_string()
}

/// The value of `crate = path`, which may be quoted as serde's is.
pub fn crate_path(meta: &ParseNestedMeta) -> syn::Result<syn::Path> {
    let value = meta.value()?;
    if value.peek(syn::LitStr) { value.parse::<syn::LitStr>()?.parse() } else { value.parse() }
}

pub fn default_crate_path() -> syn::Path {
    syn::parse_quote!(::flextensor)
}
