//! Reads the order in which a body uses the fields of `self`.
//!
//! A field that is only passed to a call is used when the call happens, after the call's other operands: in
//! `self.down.forward(&self.up.forward(x))`, `up` comes first.

use crate::syntax::member_name;
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Expr, Stmt, Token};

/// Each field's path once. The empty path is all of `self`.
pub fn fields_in_order_of_use(body: &[Stmt]) -> Vec<Vec<String>> {
    let mut uses = Uses(Vec::new());
    body.iter().for_each(|statement| uses.visit_stmt(statement));
    uses.0
}

struct Uses(Vec<Vec<String>>);

/// A part of `self` that an expression names without computing anything.
struct Place {
    path: Vec<String>,
    /// False once a method or a variable index hides which part is meant.
    exact: bool,
}

fn place(expr: &Expr) -> Option<Place> {
    let extend = |base: &Expr, segment: Option<String>| {
        let Place { mut path, exact } = place(base)?;
        let segment = segment.filter(|_| exact);
        let exact = segment.is_some();
        path.extend(segment);
        Some(Place { path, exact })
    };
    match expr {
        Expr::Path(name) if name.path.is_ident("self") => Some(Place { path: Vec::new(), exact: true }),
        Expr::Field(field) => extend(&field.base, Some(member_name(&field.member))),
        Expr::Index(index) => match &*index.index {
            Expr::Lit(syn::ExprLit { lit: syn::Lit::Int(number), .. }) => {
                extend(&index.expr, Some(number.base10_digits().to_owned()))
            }
            Expr::MethodCall(_) | Expr::Call(_) => None,
            _ => extend(&index.expr, None),
        },
        // `iter`, `as_ref`, `unwrap`, `tr` and their kin lend the same weights.
        Expr::MethodCall(call) if call.args.is_empty() => extend(&call.receiver, None),
        Expr::Reference(syn::ExprReference { expr, .. })
        | Expr::Paren(syn::ExprParen { expr, .. })
        | Expr::Group(syn::ExprGroup { expr, .. })
        | Expr::Try(syn::ExprTry { expr, .. })
        | Expr::Unary(syn::ExprUnary { expr, .. }) => place(expr),
        // `Some(&self.bias)`
        Expr::Call(call) if call.args.len() == 1 && matches!(&*call.func, Expr::Path(f) if f.path.is_ident("Some")) => {
            place(&call.args[0])
        }
        _ => None,
    }
}

impl Uses {
    fn record(&mut self, Place { path, .. }: Place) {
        if !self.0.iter().any(|earlier| path.starts_with(earlier)) {
            self.0.push(path);
        }
    }

    fn operation<'a>(&mut self, operands: impl Iterator<Item = &'a Expr>) {
        let (mut places, mut closures) = (Vec::new(), Vec::new());
        for operand in operands {
            match place(operand) {
                Some(place) => places.push(place),
                None if matches!(operand, Expr::Closure(_)) => closures.push(operand),
                None => self.visit_expr(operand),
            }
        }
        // A call on the whole of `self` says nothing of which fields it needs; the callee can be a block itself.
        places.into_iter().filter(|place| !place.path.is_empty()).for_each(|place| self.record(place));
        closures.into_iter().for_each(|closure| self.visit_expr(closure));
    }
}

impl<'a> Visit<'a> for Uses {
    fn visit_expr(&mut self, expr: &'a Expr) {
        match (expr, place(expr)) {
            (_, Some(Place { path, exact: false })) if path.is_empty() => {}
            (_, Some(place)) => self.record(place),
            (Expr::MethodCall(call), _) => self.operation([&*call.receiver].into_iter().chain(&call.args)),
            (Expr::Call(call), _) => self.operation([&*call.func].into_iter().chain(&call.args)),
            (Expr::Binary(binary), _) => self.operation([&*binary.left, &*binary.right].into_iter()),
            (Expr::Index(index), _) => self.operation([&*index.expr, &*index.index].into_iter()),
            _ => visit::visit_expr(self, expr),
        }
    }

    fn visit_macro(&mut self, call: &'a syn::Macro) {
        if let Ok(operands) = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated) {
            self.operation(operands.iter());
        }
    }

    /// A nested item has a `self` of its own.
    fn visit_item(&mut self, _: &'a syn::Item) {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use syn::parse::Parser;

    #[test]
    fn fields_come_in_order_of_evaluation() {
        for (body, expected) in [
            ("self.down.forward(&self.up.forward(x))", "up down"),
            ("x.apply(&self.norm).apply(&self.up).gelu().apply(&self.down)", "norm up down"),
            ("f(&self.a, g(&self.b))", "b a"),
            ("&self.gamma * self.mlp.forward(x)", "mlp gamma"),
            ("self.layers.iter().fold(self.embed.forward(x), |x, l| l.forward(&self.norm.f(x)))", "embed layers norm"),
            ("for layer in &self.layers { x = layer.forward(&x) } self.head.forward(&x)", "layers head"),
            ("x.linear(&self.child.ws, Some(&self.child.bs))", "child.ws child.bs"),
            ("self.layers[1].f(&self.layers[0].f(x)); self.experts[i].up.f(x)", "layers.0 layers.1 experts"),
            ("self.a.f(x); self.a.b.f(x); self.r#type.f(x); self.0.f(x)", "a type 0"),
            ("self.helper(x); self.size(); vec![self.b.f(x), self.a.f(x)]", "b a"),
            ("impl A { fn f(&self) { self.inner } } self.outer.f(x)", "outer"),
        ] {
            let fields = fields_in_order_of_use(&syn::Block::parse_within.parse_str(body).unwrap());
            assert_eq!(fields.iter().map(|path| path.join(".")).collect::<Vec<_>>().join(" "), expected, "{body}");
        }
    }

    #[test]
    fn matching_on_self_uses_all_of_it() {
        let body = syn::Block::parse_within.parse_str("match self { Self::A(a) => a.f(x) }").unwrap();
        assert_eq!(fields_in_order_of_use(&body), [Vec::<String>::new()]);
    }
}
