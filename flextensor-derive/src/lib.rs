//! The macros of `flextensor`. Use them through that crate, which re-exports and documents them.

mod block;
mod derive;
mod mistakes;
mod patterns;
#[cfg(test)]
mod snapshots;
mod syntax;

use proc_macro::TokenStream;

#[expect(missing_docs, reason = "documented where flextensor re-exports it")]
#[proc_macro_derive(Offloadable, attributes(offload))]
pub fn derive_offloadable(input: TokenStream) -> TokenStream {
    derive::expand(input.into()).into()
}

#[expect(missing_docs, reason = "documented where flextensor re-exports it")]
#[proc_macro_attribute]
pub fn offload_block(options: TokenStream, item: TokenStream) -> TokenStream {
    block::expand(options.into(), item.into()).into()
}

#[doc(hidden)]
#[proc_macro]
pub fn checked_patterns(input: TokenStream) -> TokenStream {
    patterns::expand(input.into()).into()
}
