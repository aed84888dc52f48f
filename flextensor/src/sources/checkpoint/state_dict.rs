//! Finds the tensors in a pickle that PyTorch, TorchScript or tch has written.
#![forbid(unsafe_code)]

use super::pickle::{Id, Pickle, Value};

pub const MOST_TENSORS: usize = 300_000;
/// libtorch's kernels take no more.
pub const MOST_DIMENSIONS: usize = 64;
const MOST_DEPTH: usize = 64;
/// A container that others hold many times over is gone through each time, and each of its keys is spelt out.
const MOST_KEY_BYTES: usize = 128 << 20;
/// Training scripts keep the model's state dict under one of these keys.
const NESTS: [&str; 4] = ["state_dict.", "model_state_dict.", "model.", "module."];

/// The classes of storages, each with the name of its dtype and the bytes of an element.
const DTYPES: [(&str, &str, u64); 23] = [
    ("FloatStorage", "float32", 4),
    ("BFloat16Storage", "bfloat16", 2),
    ("HalfStorage", "float16", 2),
    ("DoubleStorage", "float64", 8),
    ("LongStorage", "int64", 8),
    ("IntStorage", "int32", 4),
    ("ShortStorage", "int16", 2),
    ("CharStorage", "int8", 1),
    ("ByteStorage", "uint8", 1),
    ("BoolStorage", "bool", 1),
    ("ComplexFloatStorage", "complex64", 8),
    ("ComplexDoubleStorage", "complex128", 16),
    ("Float8_e5m2Storage", "float8_e5m2", 1),
    ("Float8_e4m3fnStorage", "float8_e4m3fn", 1),
    ("Float8_e5m2fnuzStorage", "float8_e5m2fnuz", 1),
    ("Float8_e4m3fnuzStorage", "float8_e4m3fnuz", 1),
    ("Float8_e8m0fnuStorage", "float8_e8m0fnu", 1),
    ("ComplexHalfStorage", "complex32", 4),
    ("Float4_e2m1fn_x2Storage", "float4_e2m1fn_x2", 1),
    ("UInt16Storage", "uint16", 2),
    ("UInt32Storage", "uint32", 4),
    ("UInt64Storage", "uint64", 8),
    ("UntypedStorage", "uint8", 1),
];

/// A view of a storage, which the archive holds as a record of its own.
#[derive(Debug)]
pub struct View {
    pub key: String,
    /// The state dict that has it is nested, and its key within that starts at this byte.
    pub nested_key: Option<usize>,
    pub record: String,
    pub dtype: &'static str,
    /// The bytes of the record from its first element to its last.
    pub bytes: std::ops::Range<u64>,
    pub shape: Vec<i64>,
    /// `None` if it is contiguous.
    pub strides: Option<Vec<i64>>,
}

/// Every tensor, under the dotted keys of the containers around it. The error completes a sentence about the file.
pub fn views_in(bytes: &[u8]) -> Result<Vec<View>, String> {
    let pickle = Pickle::read(bytes, check)?;
    let mut walk = Walk { pickle: &pickle, views: Vec::new(), key: String::new(), key_bytes: 0, nests: Vec::new() };
    walk.visit(pickle.root, 0)?;
    // With two of them, nobody can tell which is meant.
    if let [nest] = walk.nests[..] {
        walk.views.iter_mut().for_each(|view| view.nested_key = view.key.starts_with(nest).then_some(nest.len()));
    }
    Ok(walk.views)
}

/// Refuses whatever is not a tensor or a plain container. The classes of a TorchScript module only hold attributes.
fn check(module: &str, name: &str) -> Result<(), String> {
    let is_plain = match module {
        "collections" => name == "OrderedDict",
        "builtins" | "__builtin__" => ["set", "frozenset", "bytearray", "complex"].contains(&name),
        "_codecs" => name == "encode",
        "torch._utils" => matches!(
            name,
            "_rebuild_tensor_v2" | "_rebuild_tensor_v3" | "_rebuild_parameter" | "_rebuild_parameter_with_state"
        ),
        "torch" | "torch.storage" => ["Size", "device"].contains(&name) || dtype(name).is_some(),
        "torch.jit._pickle" => name.starts_with("build_") || name == "restore_type_tag",
        _ => module.split('.').next() == Some("__torch__"),
    };
    let advice = "only tensors and plain containers are read, so save the `state_dict()` alone";
    is_plain.then_some(()).ok_or_else(|| format!("asks for `{module}.{name}`; {advice}"))
}

fn dtype(name: &str) -> Option<(&'static str, u64)> {
    DTYPES.iter().find(|(class, dtype, _)| [class, dtype].contains(&&name)).map(|&(_, dtype, bytes)| (dtype, bytes))
}

struct Walk<'a> {
    pickle: &'a Pickle<'a>,
    views: Vec<View>,
    /// That of the value that is being visited.
    key: String,
    key_bytes: usize,
    nests: Vec<&'static str>,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, id: Id, depth: usize) -> Result<(), String> {
        self.key_bytes += self.key.len() + 8;
        if depth > MOST_DEPTH || self.key_bytes > MOST_KEY_BYTES {
            return Err(format!("has containers nested over the limit of {MOST_DEPTH} deep, or keys of over 128 MiB"));
        }
        match &self.pickle[id] {
            Value::List(items) => (0..).zip(items).try_for_each(|(at, &item)| self.enter(&at.to_string(), item, depth)),
            Value::Dict(items) => self.visit_items(items, depth),
            Value::Object { function, arguments, items, state } => {
                match (&self.pickle[*function], self.list(*arguments)) {
                    (Value::Global(_, "_rebuild_tensor_v2" | "_rebuild_tensor_v3"), Some(arguments)) => {
                        self.add(arguments)
                    }
                    (Value::Global("torch._utils" | "torch.jit._pickle", _), Some([inner, ..])) => {
                        self.visit(*inner, depth + 1)
                    }
                    (Value::Global("collections", _), _) => self.visit_items(items, depth),
                    _ => state.map_or(Ok(()), |state| self.visit(state, depth + 1)),
                }
            }
            _ => Ok(()),
        }
    }

    fn visit_items(&mut self, items: &[Id], depth: usize) -> Result<(), String> {
        items.as_chunks().0.iter().try_for_each(|&[key, value]| match self.pickle[key] {
            // tch writes the dots of a variable's name as bars.
            Value::Text(key) => self.enter(&String::from_utf8_lossy(key).replace('|', "."), value, depth),
            Value::Integer(key) => self.enter(&key.to_string(), value, depth),
            _ => self.enter("", value, depth),
        })
    }

    fn enter(&mut self, segment: &str, value: Id, depth: usize) -> Result<(), String> {
        let (len, before) = (self.key.len(), self.views.len());
        self.key.extend([if len > 0 { "." } else { "" }, segment]);
        self.visit(value, depth + 1)?;
        let is_dict = depth == 0 && self.views.get(before).is_some_and(|first| first.key != segment);
        self.nests.extend(NESTS.into_iter().filter(|nest| is_dict && nest.strip_suffix('.') == Some(segment)));
        self.key.truncate(len);
        Ok(())
    }

    fn add(&mut self, arguments: &[Id]) -> Result<(), String> {
        if self.views.len() == MOST_TENSORS {
            return Err(format!("has more than the limit of {MOST_TENSORS} tensors"));
        }
        let has_flags = |id: &Id| matches!(&self.pickle[*id], Value::Dict(flags) if !flags.is_empty());
        if arguments.iter().skip(6).any(has_flags) {
            return Err(format!(
                "has `{}` as a conjugate or negative view; save it after `resolve_conj().resolve_neg()`",
                self.key
            ));
        }
        let view = self.view(arguments).ok_or_else(|| format!("has a damaged tensor `{}`", self.key))?;
        self.key_bytes += view.record.len();
        self.views.push(view);
        Ok(())
    }

    fn list(&self, id: Id) -> Option<&'a [Id]> {
        if let Value::List(items) = &self.pickle[id] { Some(items) } else { None }
    }

    fn count(&self, id: Id) -> Option<i64> {
        if let Value::Integer(count @ 0..) = self.pickle[id] { Some(count) } else { None }
    }

    fn counts(&self, id: Id) -> Option<Vec<i64>> {
        self.list(id).filter(|items| items.len() <= MOST_DIMENSIONS)?.iter().map(|&id| self.count(id)).collect()
    }

    fn view(&self, arguments: &[Id]) -> Option<View> {
        let (pickle, &[storage, offset, shape, strides, ..]) = (self.pickle, arguments) else { return None };
        let Value::Persistent(storage) = pickle[storage] else { return None };
        let &[_, class, record, ..] = self.list(storage)? else { return None };
        // Newer dtypes have no class of storage, and are named after the hooks.
        let named = |&id: &Id| if let Value::Global(_, name) = pickle[id] { dtype(name) } else { None };
        let (dtype, item_bytes) = arguments.get(6).and_then(named).or_else(|| named(&class))?;
        let Value::Text(record) = pickle[record] else { return None };
        let (shape, strides) = (self.counts(shape)?, self.counts(strides)?);
        let (mut elements, mut last, mut is_contiguous) = (1_i64, 0_i64, true);
        for (&size, &stride) in shape.iter().zip(&strides).rev() {
            is_contiguous &= size == 1 || stride == elements;
            (elements, last) = (elements.checked_mul(size)?, last.checked_add((size - 1).max(0).checked_mul(stride)?)?);
        }
        let start = (self.count(offset)? as u64).checked_mul(item_bytes)?;
        let bytes =
            if elements == 0 { 0..0 } else { start..start.checked_add((last as u64 + 1).checked_mul(item_bytes)?)? };
        let (key, record) = (self.key.clone(), String::from_utf8_lossy(record).into_owned());
        let is_whole = shape.len() == strides.len();
        let strides = (!is_contiguous && elements > 0).then_some(strides);
        is_whole.then_some(View { key, nested_key: None, record, dtype, bytes, shape, strides })
    }
}
