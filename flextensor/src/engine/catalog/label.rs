//! What the engine is told of a weight when it takes it over.

use crate::codec::Layout;
use crate::planner::Placement;
use tch::Kind;

/// libtorch aligns its own memory on the CPU to this.
pub const ALIGNMENT: usize = 64;

/// Packing a smaller weight saves less than unpacking it costs.
const SMALLEST_PACKED: usize = 128 << 10;

/// A smaller weight always moves whole.
const SMALLEST_DIVIDED: usize = 512 << 10;

/// The catalog corrects it as operators show how the weight is used.
#[derive(Clone, Default)]
pub struct Label {
    pub name: String,
    pub len: usize,
    /// It is bf16 or f16, and has met only kernels that give the same bits at any address. Others take other paths on
    /// memory that is less aligned than libtorch's own, or crash.
    pub takes_any_alignment: bool,
    /// How it could be packed.
    pub layout: Option<Layout>,
    pub fixed: Option<Placement>,
    /// No operator has needed all of it so far, so the ring need not have room for it: a table that is looked up by rows, a
    /// stack of experts, or a stashed tensor.
    pub is_cold: bool,
    /// The latest operators needed only a little of it, as of a cache, so it is not prefetched.
    pub is_used_in_part: bool,
    /// Chosen at run time, so never fetched on a guess.
    pub on_demand: bool,
    /// No field of its model shows it.
    pub is_hidden: bool,
    /// Weights of one model with the same number are used by one operator.
    pub group: Option<u32>,
}

impl Label {
    /// Whether operators may get parts of it, or use it in its home.
    pub fn is_divisible(&self) -> bool {
        self.len >= SMALLEST_DIVIDED
    }

    /// What its address on the CPU must be a multiple of.
    pub fn alignment(&self) -> usize {
        if self.takes_any_alignment { 2 } else { ALIGNMENT }
    }

    pub fn is_worth_packing(len: usize) -> bool {
        len >= SMALLEST_PACKED
    }

    /// Whether an operator will probably need all of it.
    pub fn is_needed_whole(&self) -> bool {
        !self.is_cold && !self.is_used_in_part
    }

    /// The label for so many bytes of this dtype.
    pub fn with_elements(self, len: usize, kind: Option<Kind>) -> Self {
        let layout = match kind {
            Some(Kind::BFloat16) => Some(Layout::Brain),
            Some(Kind::Half) => Some(Layout::Half),
            Some(Kind::Float) => Some(Layout::Single),
            _ => None,
        };
        Self {
            len,
            takes_any_alignment: matches!(kind, Some(Kind::BFloat16 | Kind::Half)),
            layout: layout.filter(|layout| Self::is_worth_packing(len) && len.is_multiple_of(layout.element_bytes())),
            ..self
        }
    }
}
