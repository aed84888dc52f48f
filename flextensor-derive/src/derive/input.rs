//! What the derive knows of a type, and the checks on its attributes.

use crate::mistakes::Mistakes;
use crate::syntax::{crate_path, default_crate_path, key, member_name};
use quote::ToTokens;
use std::collections::HashSet;
use syn::punctuated::Punctuated;
use syn::{Attribute, Data, DeriveInput, Ident, LitStr, Member, Token, WherePredicate};

pub struct Model<'a> {
    pub name: &'a Ident,
    pub generics: &'a syn::Generics,
    pub krate: syn::Path,
    /// Replaces the inferred bounds.
    pub bound: Option<Punctuated<WherePredicate, Token![,]>>,
    /// A struct is one variant without a name.
    pub variants: Vec<Variant<'a>>,
}

pub struct Variant<'a> {
    pub name: Option<&'a Ident>,
    /// Skipped fields are left out.
    pub fields: Vec<Field<'a>>,
}

pub struct Field<'a> {
    pub member: Member,
    pub ty: &'a syn::Type,
    /// The field's part of a path; `None` if it is flattened.
    pub segment: Option<String>,
    pub resident: bool,
    pub on_demand: bool,
    pub opaque: bool,
}

impl Field<'_> {
    /// The name that function bodies use for the field.
    pub fn source_name(&self) -> String {
        member_name(&self.member)
    }
}

fn ours(attrs: &[Attribute]) -> impl Iterator<Item = &Attribute> {
    attrs.iter().filter(|attr| attr.path().is_ident("offload"))
}

impl<'a> Model<'a> {
    pub fn parse(item: &'a DeriveInput, mistakes: &mut Mistakes) -> Self {
        let (mut krate, mut bound) = (None, None);
        for attr in ours(&item.attrs) {
            let parsed = attr.parse_nested_meta(|meta| {
                match key(&meta).as_str() {
                    "crate" => mistakes.set_once(&mut krate, &meta, crate_path(&meta)?),
                    "bound" => {
                        let predicates = meta.value()?.parse::<LitStr>()?.parse_with(Punctuated::parse_terminated)?;
                        mistakes.set_once(&mut bound, &meta, predicates);
                    }
                    _ => mistakes.unknown(&meta, "`bound` or `crate` on a type")?,
                }
                Ok(())
            });
            mistakes.check(parsed);
        }
        let variants = match &item.data {
            Data::Struct(data) => vec![Variant::parse(None, &data.fields, mistakes)],
            Data::Enum(data) => (data.variants.iter())
                .map(|variant| {
                    for attr in ours(&variant.attrs) {
                        mistakes.add(attr, "a variant takes no options; put them on its fields");
                    }
                    Variant::parse(Some(&variant.ident), &variant.fields, mistakes)
                })
                .collect(),
            Data::Union(data) => {
                mistakes.add(data.union_token, "a union cannot be walked; use a struct or an enum");
                Vec::new()
            }
        };
        Self {
            name: &item.ident,
            generics: &item.generics,
            krate: krate.unwrap_or_else(default_crate_path),
            bound,
            variants,
        }
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field<'a>> {
        self.variants.iter().flat_map(|variant| &variant.fields)
    }
}

impl<'a> Variant<'a> {
    fn parse(name: Option<&'a Ident>, fields: &'a syn::Fields, mistakes: &mut Mistakes) -> Self {
        // `Dense(Mlp)` stands for the module that it holds, so it adds nothing to a path.
        let transparent = name.is_some() && matches!(fields, syn::Fields::Unnamed(_)) && fields.len() == 1;
        let mut taken = HashSet::new();
        let mut parse = |(field, member)| Field::parse(field, member, transparent, &mut taken, mistakes);
        Self { name, fields: fields.iter().zip(fields.members()).filter_map(&mut parse).collect() }
    }
}

impl<'a> Field<'a> {
    fn parse(
        field: &'a syn::Field,
        member: Member,
        transparent: bool,
        taken: &mut HashSet<String>,
        mistakes: &mut Mistakes,
    ) -> Option<Self> {
        let [mut skip, mut resident, mut on_demand, mut flatten, mut opaque] = [const { None::<syn::Path> }; 5];
        let mut rename: Option<LitStr> = None;
        for attr in ours(&field.attrs) {
            let parsed = attr.parse_nested_meta(|meta| {
                let flag = match key(&meta).as_str() {
                    "skip" => &mut skip,
                    "resident" => &mut resident,
                    "on_demand" => &mut on_demand,
                    "flatten" => &mut flatten,
                    "opaque" => &mut opaque,
                    "rename" => {
                        mistakes.set_once(&mut rename, &meta, meta.value()?.parse()?);
                        return Ok(());
                    }
                    _ => {
                        let known = "`skip`, `resident`, `on_demand`, `rename`, `flatten` or `opaque` on a field";
                        return mistakes.unknown(&meta, known);
                    }
                };
                mistakes.set_once(flag, &meta, meta.path.clone());
                Ok(())
            });
            mistakes.check(parsed);
        }

        if let Some(skip) = skip {
            if rename.is_some() || [resident, on_demand, flatten, opaque].iter().any(Option::is_some) {
                mistakes.add(skip, "a skipped field takes no other option; remove `skip` or the others");
            }
            return None;
        }
        if let (Some(_), Some(on_demand)) = (&resident, &on_demand) {
            mistakes.add(on_demand, "a resident field is never fetched; remove `resident` or `on_demand`");
        }
        if let Some(name) = &rename {
            if let Some(flatten) = &flatten {
                mistakes.add(flatten, "a flattened field has no name; remove `flatten` or `rename`");
            }
            if name.value().is_empty() || name.value().contains(['.', '*', '?', ':']) {
                mistakes.add(name, "a name is one segment of a path; it cannot be empty or hold `.`, `*`, `?` or `:`");
            }
        }
        let segment = match &rename {
            Some(name) => Some(name.value()),
            None => (flatten.is_none() && !transparent).then(|| member_name(&member)),
        };
        if let Some(segment) = &segment
            && !taken.insert(segment.clone())
        {
            let at = rename.map_or_else(|| member.to_token_stream(), |name| name.to_token_stream());
            mistakes.add(at, format!("two fields are named `{segment}`; rename one"));
        }
        let (resident, on_demand, opaque) = (resident.is_some(), on_demand.is_some(), opaque.is_some());
        Some(Self { member, ty: &field.ty, segment, resident, on_demand, opaque })
    }
}
