//! Walking the tensors of a model.

use crate::patterns::Name;
use std::fmt::{Display, Write};
use std::ops::ControlFlow;
use tch::Tensor;
use tch::nn::VarStore;

/// A model, or a part of one, whose tensors can be found. Derive it with [`Offloadable`](macro@crate::Offloadable).
///
/// A hand-written impl passes each part to the visitor:
///
/// ```
/// use flextensor::{Offloadable, Visitor};
///
/// struct Gate(tch::Tensor);
///
/// impl Offloadable for Gate {
///     fn visit(&self, visitor: &mut Visitor<'_>) {
///         visitor.field("weight", &self.0);
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "flextensor cannot find the tensors in `{Self}`",
    label = "this is not `Offloadable`",
    note = "add `#[derive(Offloadable)]` to the type; or, for a field that holds no weights, `#[offload(skip)]`",
    note = "for a type that is not yours, wrap the value in `flextensor::Opaque`: its weights are then found through the `VarStore`"
)]
pub trait Offloadable {
    /// Passes every part that may hold tensors to the visitor, in the order in which they are likely to be used.
    fn visit(&self, visitor: &mut Visitor<'_>);

    /// Visits only the part at this path of Rust field names. Blocks use it to announce one field.
    fn visit_field(&self, _path: &[&str], visitor: &mut Visitor<'_>) {
        self.visit(visitor);
    }
}

/// Where in a model the visitor is.
#[derive(Default, Clone)]
pub(crate) struct Position {
    pub name: Name,
    pub resident: bool,
    pub on_demand: bool,
    /// In an embedding.
    pub by_rows: bool,
    /// In a `VarStore`, so the name is the one that checkpoints use.
    pub is_variable: bool,
}

pub(crate) enum Found<'a> {
    Tensor(&'a Tensor),
    /// A part that hides its tensors.
    Opaque,
    /// The variables of an offloaded model.
    Variables(&'a VarStore),
}

/// Walks a model. [`Offloadable::visit`] tells it what is there.
pub struct Visitor<'a> {
    sink: &'a mut dyn FnMut(Found, &Position) -> ControlFlow<()>,
    position: Position,
    /// It is taking a model over, so it needs names and may wait for locks. Otherwise it gathers a block's hints.
    is_thorough: bool,
    is_done: bool,
    /// The shared pointers that it is inside of.
    within: Vec<usize>,
}

impl<'a> Visitor<'a> {
    pub(crate) fn new(is_thorough: bool, sink: &'a mut dyn FnMut(Found, &Position) -> ControlFlow<()>) -> Self {
        Self { sink, position: Position::default(), is_thorough, is_done: false, within: Vec::new() }
    }

    /// Visits a part, which adds `name` to the path.
    pub fn field<T: Offloadable + ?Sized>(&mut self, name: impl Display, part: &T) {
        if self.is_thorough {
            let Name { path, classes } = &mut self.position.name;
            let (path_len, classes_len) = (path.len(), classes.len());
            let _ = write!(path, "{}{name}", if path_len == 0 { "" } else { "." });
            part.visit(self);
            self.position.name.path.truncate(path_len);
            self.position.name.classes.truncate(classes_len);
        } else if !self.is_done {
            part.visit(self);
        }
    }

    /// Visits a part that adds nothing to the path.
    pub fn flatten<T: Offloadable + ?Sized>(&mut self, part: &T) {
        let classes = self.position.name.classes.len();
        part.visit(self);
        self.position.name.classes.truncate(classes);
    }

    /// Names the type being visited, for `class:` patterns. The model's own class does not count.
    pub fn class(&mut self, qualified_name: &'static str) {
        if !self.position.name.path.is_empty() {
            self.position.name.classes.push(qualified_name);
        }
    }

    /// Goes on with [`Offloadable::visit_field`] in a part.
    pub fn within<T: Offloadable + ?Sized>(&mut self, part: &T, path: &[&str]) {
        if !self.is_done {
            part.visit_field(path, self);
        }
    }

    /// What `visit` finds is never streamed.
    pub fn resident(&mut self, visit: impl FnOnce(&mut Self)) {
        self.with(|position| &mut position.resident, visit);
    }

    /// What `visit` finds is chosen at run time, so it is fetched only when its own block or operator asks.
    pub fn on_demand(&mut self, visit: impl FnOnce(&mut Self)) {
        if self.is_thorough {
            self.with(|position| &mut position.on_demand, visit);
        }
    }

    pub(super) fn with(&mut self, flag: fn(&mut Position) -> &mut bool, visit: impl FnOnce(&mut Self)) {
        let before = std::mem::replace(flag(&mut self.position), true);
        visit(self);
        *flag(&mut self.position) = before;
    }

    /// Visits a `VarStore`'s variable, which goes by its own name wherever the store is.
    pub(super) fn variable(&mut self, name: &str, tensor: &Tensor) {
        let outer = std::mem::replace(&mut self.position.name, Name { path: name.to_owned(), classes: Vec::new() });
        self.with(|position| &mut position.is_variable, |visitor| visitor.report(Found::Tensor(tensor)));
        self.position.name = outer;
    }

    pub(crate) fn report(&mut self, found: Found) {
        self.is_done = self.is_done || (self.sink)(found, &self.position).is_break();
    }

    /// Visits what a shared pointer owns, unless that would go round in a circle.
    pub(super) fn shared<T: Offloadable + ?Sized>(&mut self, part: &T, path: &[&str]) {
        let address = std::ptr::from_ref(part).addr();
        if !self.within.contains(&address) {
            self.within.push(address);
            self.within(part, path);
            self.within.pop();
        }
    }

    pub(super) fn is_thorough(&self) -> bool {
        self.is_thorough
    }

    pub(super) fn is_done(&self) -> bool {
        self.is_done
    }
}
