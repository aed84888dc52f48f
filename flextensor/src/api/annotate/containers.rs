//! [`Offloadable`] for the standard library's types.

use super::{Offloadable, Visitor};
use crate::patterns::{Described, Schema};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::Display;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, atomic};

/// Types that hold no tensor.
macro_rules! empty {
    ($([$($generics:tt)*] $type:ty),* $(,)?) => {$(
        impl<$($generics)*> $crate::Offloadable for $type {
            fn visit(&self, _: &mut $crate::Visitor<'_>) {}
        }

        impl<$($generics)*> $crate::patterns::Described for $type {
            const SCHEMA: &'static $crate::patterns::Schema = &$crate::patterns::Schema::Empty;
        }
    )*};
}

macro_rules! plain {
    ($($type:ty),* $(,)?) => { $($crate::api::annotate::empty!([] $type);)* };
}
pub(crate) use {empty, plain};

plain!((), bool, char, f32, f64, i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize, str, String);
plain!(std::path::PathBuf, std::time::Duration, atomic::AtomicBool, atomic::AtomicI32, atomic::AtomicI64);
plain!(atomic::AtomicIsize, atomic::AtomicU32, atomic::AtomicU64, atomic::AtomicUsize);
empty!([T: ?Sized] PhantomData<T>, [T: Copy] Cell<T>, [T] std::ops::Range<T>);

/// Types that add nothing to the path.
macro_rules! wrapper {
    ($($type:ty $([$($unsized:tt)*])?: |$this:ident, $path:ident, $visitor:ident| $visit:expr;)*) => {$(
        impl<T: Offloadable $($($unsized)*)?> Offloadable for $type {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                self.visit_field(&[], visitor);
            }

            fn visit_field(&self, $path: &[&str], $visitor: &mut Visitor<'_>) {
                let $this = self;
                $visit;
            }
        }

        impl<T: Described $($($unsized)*)?> Described for $type {
            const SCHEMA: &'static Schema = T::SCHEMA;
        }
    )*};
}

// A block's caller may well hold a lock already, so hints skip what is locked.
wrapper! {
    &T [+ ?Sized]: |this, path, visitor| visitor.within(*this, path);
    &mut T [+ ?Sized]: |this, path, visitor| visitor.within(&**this, path);
    Box<T> [+ ?Sized]: |this, path, visitor| visitor.within(&**this, path);
    Rc<T> [+ ?Sized]: |this, path, visitor| visitor.shared(&**this, path);
    Arc<T> [+ ?Sized]: |this, path, visitor| visitor.shared(&**this, path);
    Option<T>: |this, path, visitor| this.iter().for_each(|part| visitor.within(part, path));
    OnceCell<T>: |this, path, visitor| this.get().into_iter().for_each(|part| visitor.within(part, path));
    OnceLock<T>: |this, path, visitor| this.get().into_iter().for_each(|part| visitor.within(part, path));
    RefCell<T> [+ ?Sized]: |this, path, visitor| this.try_borrow().into_iter().for_each(|part| visitor.within(&*part, path));
    Mutex<T> [+ ?Sized]: |this, path, visitor| {
        let part = if visitor.is_thorough() { Some(this.lock().unwrap_or_else(PoisonError::into_inner)) } else { this.try_lock().ok() };
        part.into_iter().for_each(|part| visitor.within(&*part, path))
    };
    RwLock<T> [+ ?Sized]: |this, path, visitor| {
        let part = if visitor.is_thorough() { Some(this.read().unwrap_or_else(PoisonError::into_inner)) } else { this.try_read().ok() };
        part.into_iter().for_each(|part| visitor.within(&*part, path))
    };
    parking_lot::Mutex<T> [+ ?Sized]: |this, path, visitor| {
        let part = if visitor.is_thorough() { Some(this.lock()) } else { this.try_lock() };
        part.into_iter().for_each(|part| visitor.within(&*part, path))
    };
    parking_lot::RwLock<T> [+ ?Sized]: |this, path, visitor| {
        let part = if visitor.is_thorough() { Some(this.read()) } else { this.try_read() };
        part.into_iter().for_each(|part| visitor.within(&*part, path))
    };
}

macro_rules! list {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Offloadable, $($generics)*> Offloadable for $type {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                for (index, item) in self.iter().enumerate() {
                    if visitor.is_done() {
                        break;
                    }
                    visitor.field(index, item);
                }
            }

            fn visit_field(&self, path: &[&str], visitor: &mut Visitor<'_>) {
                match path.split_first().and_then(|(index, rest)| Some((self.get(index.parse::<usize>().ok()?)?, rest))) {
                    Some((item, rest)) => visitor.within(item, rest),
                    None => self.visit(visitor),
                }
            }
        }

        impl<T: Described, $($generics)*> Described for $type {
            const SCHEMA: &'static Schema = &if matches!(T::SCHEMA, Schema::Empty) { Schema::Empty } else { Schema::List(T::SCHEMA) };
        }
    )*};
}

list!([] [T], [const N: usize] [T; N], [] Vec<T>, [] VecDeque<T>);

impl<K: Display, T: Offloadable> Offloadable for BTreeMap<K, T> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.iter().for_each(|(key, item)| visitor.field(key, item));
    }
}

impl<K: Display, T: Offloadable, S> Offloadable for HashMap<K, T, S> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        if visitor.is_thorough() {
            // In a fixed order, so that plans are the same from run to run.
            self.iter().map(|(key, item)| (key.to_string(), item)).collect::<BTreeMap<_, _>>().visit(visitor);
        } else {
            self.iter().for_each(|(key, item)| visitor.field(key, item));
        }
    }
}

impl<K, T: Described> Described for BTreeMap<K, T> {
    const SCHEMA: &'static Schema =
        &if matches!(T::SCHEMA, Schema::Empty) { Schema::Empty } else { Schema::Map(T::SCHEMA) };
}

impl<K, T: Described, S> Described for HashMap<K, T, S> {
    const SCHEMA: &'static Schema = BTreeMap::<K, T>::SCHEMA;
}

macro_rules! tuples {
    ($(($($index:tt $type:ident),+))*) => {$(
        impl<$($type: Offloadable),+> Offloadable for ($($type,)+) {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                $(visitor.field($index, &self.$index);)+
            }

            fn visit_field(&self, path: &[&str], visitor: &mut Visitor<'_>) {
                match path {
                    $([stringify!($index), rest @ ..] => visitor.within(&self.$index, rest),)+
                    _ => self.visit(visitor),
                }
            }
        }

        impl<$($type: Described),+> Described for ($($type,)+) {
            const SCHEMA: &'static Schema = &Schema::Module { class: "", fields: &[$((stringify!($index), $type::SCHEMA)),+] };
        }
    )*};
}

tuples! {
    (0 A)
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H)
}
