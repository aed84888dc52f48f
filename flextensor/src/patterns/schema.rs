//! What a type looks like to `patterns!`.

use std::marker::PhantomData;

/// The shape of a type's paths.
pub enum Schema {
    /// Holds no tensor.
    Empty,
    /// A tensor.
    Tensor,
    /// Not known until run time, so any pattern may match inside.
    Opaque,
    /// Named parts. An empty name is a flattened field, and an empty class an anonymous tuple.
    #[expect(missing_docs)]
    Module { class: &'static str, fields: &'static [(&'static str, &'static Schema)] },
    /// Numbered parts.
    List(&'static Schema),
    /// Parts under any key.
    Map(&'static Schema),
}

/// A type whose paths are known at compile time. It stands apart from `Offloadable` to keep that usable with `dyn`.
#[diagnostic::on_unimplemented(
    message = "the paths of `{Self}` are not known at compile time",
    label = "patterns cannot be checked against this",
    note = "add `#[derive(Offloadable)]` to it, or pass plain strings, which are checked when the model is loaded"
)]
pub trait Described {
    /// The shape of the type's paths.
    const SCHEMA: &'static Schema;
}

/// `SchemaOf::<T>::SCHEMA` is the inherent constant where `T` is [`Described`], and [`Undescribed`]'s otherwise.
pub struct SchemaOf<T: ?Sized>(PhantomData<T>);

impl<T: Described + ?Sized> SchemaOf<T> {
    /// The type's own schema.
    pub const SCHEMA: &'static Schema = T::SCHEMA;
}

/// The fallback for trait objects and hand-written impls.
pub trait Undescribed {
    /// Any pattern may match inside.
    const SCHEMA: &'static Schema = &Schema::Opaque;
}

impl<T: ?Sized> Undescribed for SchemaOf<T> {}
