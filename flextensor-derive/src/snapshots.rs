//! What the macros expand to, recovery included.

use proc_macro2::TokenStream;
use quote::quote;

fn pretty(tokens: TokenStream) -> String {
    prettyplease::unparse(&syn::parse2(tokens).unwrap())
}

#[test]
fn derive_on_a_generic_struct() {
    insta::assert_snapshot!(pretty(crate::derive::expand(quote! {
        struct Layer<M, S> {
            #[offload(resident)] norm: nn::LayerNorm,
            #[offload(rename = "mlp")] inner: M,
            #[offload(skip)] scale: S,
            next: Option<Box<Self>>,
        }
    })));
}

#[test]
fn derive_with_mistakes_leaves_stubs() {
    insta::assert_snapshot!(pretty(crate::derive::expand(quote! {
        struct Layer { #[offload(skipp, rename = "a.b")] up: nn::Linear }
    })));
}

#[test]
fn block_on_a_method() {
    let method = crate::block::expand(
        quote!(on_demand(experts)),
        quote! {
            fn forward(&self, x: &Tensor) -> Tensor {
                self.down.forward(&self.experts[self.router.choose(x)].forward(&self.up.forward(x)))
            }
        },
    );
    insta::assert_snapshot!(pretty(quote!(impl Layer { #method })));
}

#[test]
fn unfinished_body_passes_through_untouched() {
    let method = quote!(fn forward(&self) { self.up. });
    assert_eq!(crate::block::expand(quote!(), method.clone()).to_string(), method.to_string());
}
