//! `patterns!`: one `const` item per literal, which `cargo check` evaluates.

use proc_macro2::{TokenStream, TokenTree};
use quote::{quote, quote_spanned};
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{LitStr, Token, Type};

struct Input {
    krate: TokenTree,
    model: Type,
    patterns: Punctuated<LitStr, Token![,]>,
}

impl Parse for Input {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let usage = |error: syn::Error| {
            syn::Error::new(
                error.span(),
                "expected a model's type and string literals: `patterns!(Model, \"layers.*\")`",
            )
        };
        let krate = input.parse()?;
        let model = input.parse().map_err(usage)?;
        input.parse::<Token![,]>().map_err(usage)?;
        Ok(Self { krate, model, patterns: Punctuated::parse_terminated(input).map_err(usage)? })
    }
}

pub fn expand(input: TokenStream) -> TokenStream {
    let Input { krate, model, patterns } = match syn::parse2(input) {
        Ok(input) => input,
        Err(error) => return error.to_compile_error(),
    };
    let schema = quote_spanned!(model.span()=> <#model as #krate::__private::Described>::SCHEMA);
    let checks = patterns.iter().map(|pattern| {
        // The `panic!` stands here, not in `check`, so that the error points at the literal.
        quote_spanned! {pattern.span()=>
            const _: () = if let ::core::option::Option::Some(message) =
                #krate::__private::check(__FLEXTENSOR_SCHEMA, #pattern)
            {
                ::core::panic!("{}", message.as_str())
            };
        }
    });
    let patterns = patterns.iter();
    quote! {{
        const __FLEXTENSOR_SCHEMA: &#krate::__private::Schema = #schema;
        #(#checks)*
        [#(#patterns),*]
    }}
}
