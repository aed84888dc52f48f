//! What each operator does to the memory of its arguments, read from its schema.

use super::call::Call;
use rustc_hash::FxHashMap;
use std::cell::RefCell;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// Touches no memory itself. Any copy that it makes comes to the hook as an operator of its own.
    PassesThrough,
    /// Makes a tensor from nothing, on the device that the argument at this position names.
    Factory(usize),
    /// Reads rows of its first argument, chosen by its second.
    Lookup,
    /// Copies its first argument to another dtype or device.
    Converts,
    /// Moves a recurrent layer's weights into one buffer, which is only an optimisation.
    FlattensWeights,
    Computes,
}

#[derive(Clone, Copy)]
pub struct Rule {
    pub class: Class,
    /// One bit for each parameter that the schema marks as written.
    written: u64,
    /// Running statistics, which normalisation writes without saying so.
    statistics: u64,
    /// The parameter that turns those writes on.
    training: Option<usize>,
    /// Parameters that must be on the device of the weights, and are only read.
    pub movable: u64,
}

impl Rule {
    pub fn of(call: &Call, schema: usize) -> Self {
        thread_local!(static RULES: RefCell<FxHashMap<usize, Rule>> = RefCell::default());
        let cached = RULES.try_with(|rules| *rules.borrow_mut().entry(schema).or_insert_with(|| Self::read(call)));
        cached.unwrap_or_else(|_| Self::read(call))
    }

    fn read(call: &Call) -> Self {
        let (name, changes_only_metadata) = call.name();
        let (mut written, mut statistics, mut training, mut device, mut is_view) = (0, 0, None, None, false);
        let mut on_any_device = if ["copy_", "copy", "type_as"].contains(&name.as_str()) { u64::MAX } else { 0 };
        for (index, parameter) in call.parameters().enumerate() {
            is_view |= parameter.aliased;
            written |= if parameter.written { bit(index) } else { 0 };
            match parameter.name.as_str() {
                "running_mean" | "running_var" => statistics |= bit(index),
                "training" | "use_input_stats" => training = Some(index),
                "device" => device = Some(index),
                "batch_sizes" | "lengths" | "input_lengths" | "target_lengths" | "tensor_indices_or_sections" => {
                    on_any_device |= bit(index)
                }
                _ => {}
            }
        }
        let needs_only_shape = name.ends_with("_like") || name.starts_with("new_");
        let class = match (name.as_str(), device) {
            ("embedding", _) => Class::Lookup,
            ("_to_copy", _) => Class::Converts,
            ("_cudnn_rnn_flatten_weight", _) => Class::FlattensWeights,
            ("zeros" | "ones" | "empty" | "empty_strided" | "full" | "rand" | "randn", Some(at)) => Class::Factory(at),
            ("_has_compatible_shallow_copy_type" | "_backward" | "set_data" | "_version", _) => Class::PassesThrough,
            // These may copy the old contents to new memory.
            ("resize_" | "resize_as_", _) => Class::Computes,
            _ if changes_only_metadata || (written == 0 && (is_view || needs_only_shape)) => Class::PassesThrough,
            _ => Class::Computes,
        };
        let movable = !(written | statistics | on_any_device);
        Self { class, written, movable, statistics: if name.contains("backward") { 0 } else { statistics }, training }
    }

    /// Says, for the position of an argument, whether this call writes it.
    pub fn writes(&self, call: &Call) -> impl Fn(usize) -> bool + use<> {
        let trains = self.statistics != 0 && self.training.is_none_or(|index| call.is_set(index));
        let written = self.written | if trains { self.statistics } else { 0 };
        move |index| written & bit(index) != 0
    }
}

fn bit(index: usize) -> u64 {
    1 << index.min(63)
}
