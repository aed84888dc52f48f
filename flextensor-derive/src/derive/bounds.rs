//! Reads field types: which type parameters need a bound, and which fields recurse.

use super::input::Model;
use proc_macro2::TokenStream;
use syn::visit::{self, Visit};
use syn::{Generics, Ident, TypePath, parse_quote};

/// Every path that stands as a type in `ty`, except inside `PhantomData`, which holds no value.
fn type_paths(ty: &syn::Type) -> Vec<&TypePath> {
    struct Paths<'a>(Vec<&'a TypePath>);
    impl<'a> Visit<'a> for Paths<'a> {
        fn visit_type_path(&mut self, ty: &'a TypePath) {
            if ty.path.segments.last().is_some_and(|last| last.ident == "PhantomData") {
                return;
            }
            self.0.push(ty);
            if ty.qself.is_none() {
                visit::visit_type_path(self, ty);
            }
        }
    }
    let mut paths = Paths(Vec::new());
    paths.visit_type(ty);
    paths.0
}

/// Whether `ty` names the type being derived, whose schema would then contain itself.
pub fn recurses(ty: &syn::Type, name: &Ident) -> bool {
    type_paths(ty)
        .iter()
        .any(|ty| ty.path.segments.last().is_some_and(|last| last.ident == *name || last.ident == "Self"))
}

/// The user's generics, with `bound` on each parameter or associated type (`T::Layer`) that a visited field uses.
pub fn inferred(model: &Model, bound: &TokenStream) -> Generics {
    let is_parameter = |ty: &TypePath| {
        let first = ty.path.segments.first();
        first.is_some_and(|first| model.generics.type_params().any(|parameter| parameter.ident == first.ident))
    };
    let mut generics = model.generics.clone();
    for ty in model.fields().flat_map(|field| type_paths(field.ty)) {
        let root = match ty.qself.as_ref().map(|qself| &*qself.ty) {
            Some(syn::Type::Path(root)) => root,
            _ => ty,
        };
        if is_parameter(root) {
            generics.make_where_clause().predicates.push(parse_quote!(#ty: #bound));
        }
    }
    generics
}
