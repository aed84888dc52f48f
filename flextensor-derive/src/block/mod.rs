//! `#[offload_block]`: puts a guard in front of a method's body, which stays as it was written.

mod options;
mod order;

use crate::mistakes::Mistakes;
use options::Options;
use proc_macro2::{Delimiter, Group, Ident, Span, TokenStream, TokenTree};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream, Parser};
use syn::{Attribute, FnArg, Pat, Signature, Visibility};

/// A function whose body is kept as tokens, since it may be half written.
struct Function {
    attrs: Vec<Attribute>,
    vis: Visibility,
    sig: Signature,
    body: Group,
}

impl Parse for Function {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let (attrs, vis, sig) = (input.call(Attribute::parse_outer)?, input.parse()?, input.parse()?);
        let mut body = input.parse()?;
        // A `$body:block` from a `macro_rules!` macro arrives inside an invisible group.
        while let TokenTree::Group(group) = &body
            && group.delimiter() == Delimiter::None
        {
            body = syn::parse2(group.stream().into_iter().take(1).collect())?;
        }
        match body {
            TokenTree::Group(body) if body.delimiter() == Delimiter::Brace => Ok(Self { attrs, vis, sig, body }),
            other => Err(syn::Error::new(other.span(), "expected a body")),
        }
    }
}

pub fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut mistakes = Mistakes::default();
    let options = Options::parse(options, &mut mistakes);
    let function = syn::parse2::<Function>(item.clone()).ok();
    validate(function.as_ref(), &mut mistakes);
    let split = function.as_ref().map(|function| split_parameters(&options, &function.sig, &mut mistakes));
    match (mistakes.into_errors(), function) {
        (None, Some(function)) => guarded(&options, &function, &split.unwrap_or_default()).unwrap_or(item),
        (errors, _) => quote!(#errors #item),
    }
}

fn validate(function: Option<&Function>, mistakes: &mut Mistakes) {
    let Some(Function { sig, .. }) = function else {
        return mistakes.add(TokenStream::new(), "`#[offload_block]` belongs on a method with a body");
    };
    if sig.receiver().is_none() {
        mistakes
            .add(&sig.ident, "a block finds its weights through `self`; without one, call `flextensor::block` instead");
    }
    if let Some(token) = &sig.constness {
        mistakes.add(token, "a block runs at run time; remove `const`");
    }
    if let Some(token) = &sig.asyncness {
        mistakes.add(token, "a block cannot span an `await`; annotate the synchronous method that runs the layers");
    }
}

/// The parameters that `chunks` splits: those in `split`, or else the first.
fn split_parameters(options: &Options, sig: &Signature, mistakes: &mut Mistakes) -> Vec<Ident> {
    let names = sig.inputs.iter().filter_map(|input| match input {
        FnArg::Typed(parameter) => {
            Some(if let Pat::Ident(pattern) = &*parameter.pat { Some(&pattern.ident) } else { None })
        }
        FnArg::Receiver(_) => None,
    });
    let first = || names.clone().take(1).flatten().cloned().collect();
    let split: Vec<_> = options.split.clone().unwrap_or_else(first);
    match (&options.chunks, options.split.iter().flatten().next()) {
        (None, Some(name)) => mistakes.add(name, "`split` needs `chunks`, such as `chunks = Chunks::count(8)`"),
        (Some(chunks), _) if split.is_empty() => {
            mistakes.add(chunks, "`chunks` needs a named `&Tensor` parameter to split")
        }
        _ => {}
    }
    for unknown in split.iter().filter(|name| !names.clone().any(|parameter| parameter == Some(name))) {
        mistakes.add(unknown, format!("the method has no parameter `{unknown}`"));
    }
    split
}

/// The function with its guard; `None` if the body does not parse, which the compiler then reports by itself.
fn guarded(options: &Options, function: &Function, inputs: &[Ident]) -> Option<TokenStream> {
    let Function { attrs, vis, sig, body } = function;
    let split = |input: ParseStream| Ok((input.call(Attribute::parse_inner)?, input.parse::<TokenStream>()?));
    let (inner_attrs, statements) = split.parse2(body.stream()).ok()?;
    let parsed = syn::Block::parse_within.parse2(statements.clone()).ok()?;

    let on_demand: Vec<_> = options.on_demand.iter().map(options::FieldPath::segments).collect();
    let mut fields = match &options.fields {
        Some(fields) => fields.iter().map(options::FieldPath::segments).collect(),
        None => order::fields_in_order_of_use(&parsed),
    };
    fields.retain(|field| !on_demand.iter().any(|chosen| field.starts_with(chosen)));

    let krate = &options.krate;
    let receiver = sig.receiver()?.self_token;
    let name = options.name.as_ref().map_or_else(|| sig.ident.unraw().to_string(), syn::LitStr::value);
    // Never called: it makes the compiler check the names that the options give.
    let named: Vec<_> = options.fields.iter().flatten().chain(&options.on_demand).collect();
    let check = (!named.is_empty()).then(|| quote!(let _ = || { #(let _ = &#receiver.#named;)* };));
    let (guard, site) = (Ident::new("__block", Span::mixed_site()), Ident::new("__SITE", Span::mixed_site()));
    let this = quote_spanned!(receiver.span=> &#receiver);
    let statements = match &options.chunks {
        Some(chunks) => quote!(#krate::memory::Chunks::run(#chunks, [#(#inputs),*], |[#(#inputs),*]| { #statements })),
        None => statements,
    };
    let statements = quote! {
        #(#inner_attrs)*
        let #guard = {
            static #site: #krate::__private::Site = #krate::__private::Site {
                name: #name,
                fields: &[#(&[#(#fields),*]),*],
                on_demand: &[#(&[#(#on_demand),*]),*],
            };
            #check
            #site.enter(#this)
        };
        #statements
    };
    let mut braced = Group::new(Delimiter::Brace, statements);
    braced.set_span(body.span());
    Some(quote!(#(#attrs)* #vis #sig #braced))
}
