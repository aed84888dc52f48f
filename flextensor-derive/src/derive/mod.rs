//! `#[derive(Offloadable)]`: parse and validate into [`input::Model`], then expand.

mod bounds;
mod input;
mod output;

use crate::mistakes::Mistakes;
use proc_macro2::TokenStream;

pub fn expand(input: TokenStream) -> TokenStream {
    let item: syn::DeriveInput = match syn::parse2(input) {
        Ok(item) => item,
        Err(error) => return error.to_compile_error(),
    };
    let mut mistakes = Mistakes::default();
    let model = input::Model::parse(&item, &mut mistakes);
    match mistakes.into_errors() {
        None => output::impls(&model),
        Some(errors) => errors.into_iter().chain(output::stubs(&model)).collect(),
    }
}
