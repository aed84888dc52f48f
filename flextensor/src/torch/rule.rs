//! What each operator does to the memory of its arguments, read from its schema.

use super::call::{Call, Operator};
use super::ffi;
use parking_lot::Mutex;
use std::cell::Cell;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// Touches no memory itself. Any copy that it makes comes to the hook as an operator of its own.
    PassesThrough,
    /// Changes the size of its first argument, whose storage tells us if it must grow.
    Resizes,
    /// Makes its first argument a view of its second.
    Replaces,
    /// Asks whether `set_data` may do that.
    PrecedesSetData,
    /// Makes a tensor from nothing, on the device that the argument at this position names.
    Factory(usize),
    /// Fills its first argument with random numbers, from the generator that is its last.
    Draws,
    /// Copies rows of its first argument, chosen by its second.
    Embeds,
    /// Copies slices of its first argument along the dimension that is its second, chosen by its third.
    Selects,
    /// Copies parts of its first argument, chosen by a list with an index for each dimension.
    Indexes,
    /// Combines rows of its first argument, chosen by its second.
    SumsRows,
    /// Says whether its two arguments are equal.
    Compares,
    /// Fills its first argument with its second.
    Copies,
    /// Copies its first argument to another dtype or device.
    Converts,
    /// Moves a recurrent layer's weights into one buffer, which is only an optimisation.
    FlattensWeights,
    Computes,
}

/// When an operator looks at its arguments' pointers before the hook has seen it, or after.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadsPointers {
    Never,
    Always,
    /// cuDNN's recurrent layers check whether their weights lie in one buffer.
    OfViews,
}

/// Each `u64` has a bit for each parameter.
#[derive(Clone, Copy)]
pub struct Rule {
    pub class: Class,
    /// Those that the schema marks as written.
    written: u64,
    /// Running statistics, which normalisation writes without saying so.
    statistics: u64,
    /// The parameter that turns those writes on.
    training: Option<usize>,
    /// Those of which the kernel may touch more than the view that it is given.
    whole: u64,
    /// Those that must be on the device of the weights, and are only read.
    pub movable: u64,
    pub reads_pointers: ReadsPointers,
    /// Its kernels for bf16 and f16 are known to give the same bits at any address. They are what large weights meet.
    pub takes_any_alignment: bool,
    pub is_random: bool,
}

impl Rule {
    /// `schema` is the address of the operator's schema, which stays where it is.
    #[inline]
    pub fn of(call: &Call, schema: usize) -> &'static Self {
        // Each thread keeps the rules of its latest operators where it needs no lock.
        thread_local!(static RECENT: [Cell<Option<&'static (usize, Rule)>>; 256] = const { [const { Cell::new(None) }; _] });
        RECENT.with(|recent| {
            let slot = &recent[schema.wrapping_mul(0x9e37_79b9) >> 16 & 0xff];
            let found = slot.get().filter(|(known, _)| *known == schema).unwrap_or_else(|| Self::look_up(call, schema));
            slot.set(Some(found));
            &found.1
        })
    }

    #[cold]
    fn look_up(call: &Call, schema: usize) -> &'static (usize, Self) {
        static ALL: Mutex<BTreeMap<usize, &(usize, Rule)>> = Mutex::new(BTreeMap::new());
        ALL.lock().entry(schema).or_insert_with(|| Box::leak(Box::new((schema, Self::read(&call.operator())))))
    }

    fn read(operator: &Operator) -> Self {
        let traits = operator.traits();
        let name = traits.name;
        let (mut written, mut statistics, mut training, mut device, mut is_view) = (0, 0, None, None, false);
        let mut on_any_device = if ["copy_", "copy", "type_as"].contains(&name) { u64::MAX } else { 0 };
        let keeps_whole_storage = name.starts_with("as_strided")
            || name.ends_with("_scatter")
            || ["_reshape_alias_copy", "copy", "set", "resize", "_cudnn_rnn", "_cudnn_rnn_backward"].contains(&name);
        let resizes_self = ["addbmm_", "_resize_output_"].contains(&name);
        let mut whole = if keeps_whole_storage { u64::MAX } else { u64::from(resizes_self) };
        for (index, parameter) in operator.parameters().enumerate() {
            is_view |= parameter.is_aliased;
            written |= if parameter.is_written || parameter.name == "noise" { bit(index) } else { 0 };
            whole |= if parameter.is_out { bit(index) } else { 0 };
            match parameter.name {
                "running_mean" | "running_var" => statistics |= bit(index),
                "training" | "use_input_stats" => training = Some(index),
                "device" => device = Some(index),
                "batch_sizes" | "lengths" | "input_lengths" | "target_lengths" | "tensor_indices_or_sections" => {
                    on_any_device |= bit(index)
                }
                _ => {}
            }
        }
        if name == "record_stream" || (name.contains("rrelu") && name.contains("backward")) {
            written = 0;
        }
        let builds_sparse = name.contains("sparse_") && (name.contains("_tensor") && !name.contains("validate"));
        let needs_only_shape = name.ends_with("_like") || name.starts_with("new_");
        let class = match (name, device) {
            ("embedding", _) if written == 0 => Class::Embeds,
            ("index_select", _) if written == 0 => Class::Selects,
            ("index", _) if written == 0 => Class::Indexes,
            ("_embedding_bag" | "_embedding_bag_forward_only", _) if written == 0 => Class::SumsRows,
            ("_to_copy", _) => Class::Converts,
            ("copy_", _) => Class::Copies,
            ("equal", _) => Class::Compares,
            ("_cudnn_rnn_flatten_weight", _) => Class::FlattensWeights,
            ("zeros" | "ones" | "empty" | "empty_strided" | "full", Some(at)) => Class::Factory(at),
            ("normal_" | "uniform_", _) => Class::Draws,
            ("resize_" | "resize_as_", _) => Class::Resizes,
            ("set_", _) => Class::Replaces,
            ("_has_compatible_shallow_copy_type", _) => Class::PrecedesSetData,
            ("rand" | "randn", Some(_)) => Class::PassesThrough,
            ("_backward" | "set_data" | "_version" | "is_set_to" | "is_same_size", _) => Class::PassesThrough,
            ("_unsafe_view" | "unsafe_split" | "unsafe_split_with_sizes" | "unsafe_chunk", _) if written == 0 => {
                Class::PassesThrough
            }
            _ if traits.changes_only_metadata => Class::PassesThrough,
            _ if written == 0 && traits.results > 0 && (is_view || needs_only_shape || builds_sparse) => {
                Class::PassesThrough
            }
            _ => Class::Computes,
        };
        let reads_pointers = match name {
            "ctc_loss" | "max_pool1d" | "quantile" | "nanquantile" | "_sparse_mm" => ReadsPointers::Always,
            "tensor_split" if on_any_device != 0 => ReadsPointers::Always,
            "lstm" | "gru" | "rnn_tanh" | "rnn_relu" => ReadsPointers::OfViews,
            _ if builds_sparse => ReadsPointers::Always,
            _ => ReadsPointers::Never,
        };
        let products = ["mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution"];
        Self {
            class,
            written,
            statistics: if name.contains("backward") { 0 } else { statistics },
            training,
            whole,
            movable: !(written | statistics | on_any_device),
            reads_pointers,
            takes_any_alignment: products.contains(&name)
                || ["embedding", "_to_copy", "clone", "copy_"].contains(&name),
            is_random: traits.is_random,
        }
    }

    /// Whether its kernel reads or writes the bytes of its arguments.
    pub fn touches_memory(&self) -> bool {
        use Class::*;
        !matches!(self.class, PassesThrough | Resizes | Replaces | PrecedesSetData | Factory(_))
    }

    /// Whether this call reads only those rows of its first argument that an index names.
    pub fn is_lookup(&self, call: &Call) -> bool {
        match self.class {
            Class::Embeds | Class::SumsRows => true,
            Class::Selects => {
                call.number(1) == 0 || call.argument(0).is_some_and(|it| call.number(1) == -(it.dim() as i64))
            }
            Class::Indexes => call.number(1) == 1,
            _ => false,
        }
    }

    /// Whether the operator can be run a second time after a failure.
    pub fn may_repeat(&self) -> bool {
        self.written | self.statistics == 0 && !matches!(self.class, Class::PassesThrough | Class::PrecedesSetData)
    }

    /// Says, for the position of an argument, whether this call writes it.
    pub fn writes(&self, call: &Call) -> impl Fn(usize) -> bool + use<> {
        let trains = self.statistics != 0 && self.training.is_none_or(|index| call.is_set(index));
        let written = self.written | if trains { self.statistics } else { 0 };
        move |index| written & bit(index) != 0
    }

    pub fn needs_whole_storage(&self, index: usize) -> bool {
        self.whole & bit(index) != 0
    }
}

/// The glue asks this of every operator before `main`.
#[unsafe(no_mangle)]
extern "C" fn flextensor_needs_hook(operator: &ffi::Operator) -> bool {
    let rule = Rule::read(&Operator(operator));
    rule.touches_memory() || rule.class == Class::Replaces
}

fn bit(index: usize) -> u64 {
    1 << index.min(63)
}
