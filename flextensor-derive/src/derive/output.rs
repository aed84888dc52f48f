//! The impls that the derive writes.

use super::bounds;
use super::input::{Field, Model, Variant};
use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;

pub fn impls(model: &Model) -> TokenStream {
    let Model { name, krate, .. } = model;
    let (visitor, path) = (local("visitor"), local("path"));
    let short_name = name.unraw().to_string();
    let class = quote!(::core::concat!(::core::module_path!(), "::", #short_name));

    let (walked, described) = match &model.bound {
        Some(predicates) => {
            let mut generics = model.generics.clone();
            generics.make_where_clause().predicates.extend(predicates.iter().cloned());
            (generics.clone(), generics)
        }
        None => (
            bounds::inferred(model, &quote!(#krate::Offloadable)),
            bounds::inferred(model, &quote!(#krate::__private::Described)),
        ),
    };
    let (impl_generics, type_generics, walked_where) = walked.split_for_impl();
    let described_where = &described.where_clause;

    let visits = model.variants.iter().map(|variant| {
        let pattern = destructure(variant);
        let visits = variant.fields.iter().enumerate().map(|(index, field)| visit(field, &binding(index, field)));
        quote!(#pattern => { #(#visits)* })
    });
    let lookups = model.variants.iter().map(|variant| {
        let (pattern, rest) = (destructure(variant), local("rest"));
        let arms = variant.fields.iter().enumerate().map(|(index, field)| {
            let (name, value) = (field.source_name(), binding(index, field));
            quote_spanned!(field.ty.span()=> [#name, #rest @ ..] => #visitor.within(#value, #rest),)
        });
        quote!(#pattern => match #path {
            #(#arms)*
            [] => #krate::Offloadable::visit(self, #visitor),
            _ => {}
        },)
    });
    let schemas = model.fields().map(|field| {
        let (segment, ty) = (field.segment.as_deref().unwrap_or_default(), field.ty);
        if field.opaque || bounds::recurses(ty, name) {
            quote!((#segment, &#krate::__private::Schema::Opaque))
        } else {
            quote!((#segment, #krate::__private::SchemaOf::<#ty>::SCHEMA))
        }
    });

    quote! {
        const _: () = {
            #[allow(unused_imports)]
            use #krate::__private::Undescribed as _;

            #[automatically_derived]
            impl #impl_generics #krate::Offloadable for #name #type_generics #walked_where {
                fn visit(&self, #visitor: &mut #krate::Visitor<'_>) {
                    #visitor.class(#class);
                    match *self { #(#visits)* }
                }

                fn visit_field(&self, #path: &[&::core::primitive::str], #visitor: &mut #krate::Visitor<'_>) {
                    match *self { #(#lookups)* }
                }
            }

            #[automatically_derived]
            impl #impl_generics #krate::__private::Described for #name #type_generics #described_where {
                const SCHEMA: &'static #krate::__private::Schema =
                    &#krate::__private::Schema::Module { class: #class, fields: &[#(#schemas),*] };
            }
        };
    }
}

/// Impls that do nothing, so that a mistake in an attribute causes no further errors where the type is used.
pub fn stubs(model: &Model) -> TokenStream {
    let Model { name, krate, .. } = model;
    let (impl_generics, type_generics, where_clause) = model.generics.split_for_impl();
    quote! {
        #[automatically_derived]
        impl #impl_generics #krate::Offloadable for #name #type_generics #where_clause {
            fn visit(&self, _: &mut #krate::Visitor<'_>) {}
        }

        #[automatically_derived]
        impl #impl_generics #krate::__private::Described for #name #type_generics #where_clause {
            const SCHEMA: &'static #krate::__private::Schema = &#krate::__private::Schema::Opaque;
        }
    }
}

/// Hygiene does not keep a binding from resolving to a user's constant or unit struct, hence the prefix.
fn local(name: &str) -> Ident {
    Ident::new(&format!("__{name}"), Span::mixed_site())
}

/// Located at the field's type, which is where a missing impl is then reported.
fn binding(index: usize, field: &Field) -> Ident {
    Ident::new(&format!("__field{index}"), field.ty.span())
}

fn destructure(variant: &Variant) -> TokenStream {
    let name = variant.name.iter();
    let members = variant.fields.iter().map(|field| &field.member);
    let bindings = variant.fields.iter().enumerate().map(|(index, field)| binding(index, field));
    quote!(Self #(::#name)* { #(#members: ref #bindings,)* .. })
}

fn visit(field: &Field, value: &Ident) -> TokenStream {
    let visitor = local("visitor");
    let call = match &field.segment {
        Some(segment) => quote_spanned!(field.ty.span()=> #visitor.field(#segment, #value)),
        None => quote_spanned!(field.ty.span()=> #visitor.flatten(#value)),
    };
    if field.resident {
        quote!(#visitor.resident(|#visitor| #call);)
    } else if field.on_demand {
        quote!(#visitor.on_demand(|#visitor| #call);)
    } else {
        quote!(#call;)
    }
}
