//! Lossless packing of floating-point weights. Knows nothing of tensors, files or devices.
//!
//! Trained weights use few exponents. Each exponent becomes a 3-bit code for one of the seven commonest, or the code 7
//! and an escaped byte. The other bits are stored as they are. A packed weight has three parts:
//!
//! 1. A record for each chunk of 1,024 elements: a byte of each element, then three bit planes of codes, then what the
//!    [`Layout`] adds.
//! 2. For each chunk, the position of its first escape, as a little-endian `u32`.
//! 3. The escaped bytes, and padding that lets a decoder read whole vectors.

mod decode;
mod encode;
mod lanes;
#[cfg(test)]
mod tests;

pub use decode::decode;
pub use encode::{Scan, Sink, encode_piece, encode_whole};
pub use lanes::Isa;

use serde::{Deserialize, Serialize};

/// Elements that decode independently of the others.
pub const CHUNK: usize = 1024;
/// Raw bytes that are scanned or encoded at a time.
pub const PIECE: usize = 2 << 20;
const PLANES: usize = 3 * CHUNK / 8;
const PADDING: usize = 64;

/// How an element's bits are divided. `unpack.cu` uses the same numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// bf16. The stored byte is the mantissa and the sign.
    Brain = 0,
    /// f16. The stored byte is the low mantissa; three more planes hold the high mantissa and the sign.
    Half = 1,
    /// f32. The high half is packed as bf16, and the low half follows as it is.
    Single = 2,
    /// f32 whose low halves are all zero, and so are not stored.
    Widened = 3,
}

impl Layout {
    /// The size of a raw element.
    pub fn element_bytes(self) -> usize {
        if matches!(self, Self::Brain | Self::Half) { 2 } else { 4 }
    }

    fn record_bytes(self) -> usize {
        match self {
            Self::Brain | Self::Widened => CHUNK + PLANES,
            Self::Half => CHUNK + 2 * PLANES,
            Self::Single => CHUNK + PLANES + 2 * CHUNK,
        }
    }

    /// The packed share of trained weights, for planning before any has been scanned.
    pub fn usual_ratio(self) -> f64 {
        (self.record_bytes() + CHUNK / 32) as f64 / (CHUNK * self.element_bytes()) as f64
    }
}

/// What must be known of a packed weight besides its bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub layout: Layout,
    pub raw_bytes: usize,
    /// The exponent for each code. The last is unused.
    pub table: [u8; 8],
    /// How many escapes precede each piece, and then how many there are in all.
    escapes_before: Vec<u32>,
}

/// The packed bytes do not belong to their shape.
#[derive(Debug, PartialEq, Eq)]
pub struct Damaged;

impl Shape {
    pub fn chunks(&self) -> usize {
        self.raw_bytes.div_ceil(self.chunk_bytes())
    }

    /// The raw bytes of a whole chunk.
    pub fn chunk_bytes(&self) -> usize {
        CHUNK * self.layout.element_bytes()
    }

    pub fn escapes(&self) -> usize {
        self.escapes_before.last().map_or(0, |&count| count as usize)
    }

    /// Where the second part starts.
    pub fn positions_at(&self) -> usize {
        self.chunks() * self.layout.record_bytes()
    }

    /// Where the third part starts.
    pub fn escapes_at(&self) -> usize {
        self.positions_at() + 4 * self.chunks()
    }

    pub fn packed_bytes(&self) -> usize {
        self.escapes_at() + self.escapes() + PADDING
    }
}

/// Raw bytes that exercise every path of a decoder.
pub fn known_block(layout: Layout) -> Vec<u8> {
    let element = |index: u32| {
        let noise = xxhash_rust::xxh3::xxh3_64(&index.to_le_bytes()) as u32;
        // Long stretches have few exponents, and the others have any.
        let high = if index / 700 % 3 == 2 { noise >> 16 } else { noise >> 16 & 0x81ff | 0x3c00 };
        let bits = high << 16 | if layout == Layout::Single { noise & 0xffff } else { 0 };
        bits.to_le_bytes().into_iter().skip(4 - layout.element_bytes())
    };
    (0..9 * CHUNK as u32 + 333).flat_map(element).collect()
}
