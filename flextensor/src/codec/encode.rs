//! Packing takes two passes. A scan finds the shape, and then each piece can be encoded by itself.

use super::lanes::{Isa, Kernel, Lanes};
use super::{CHUNK, Layout, PADDING, PIECE, PLANES, Shape};
use crate::error::{Error, Result};
use std::cmp::Reverse;

/// Takes output: given an offset and a length, it lends that many bytes to the function that fills them.
pub type Sink<'a> = dyn FnMut(usize, usize, &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> + 'a;

/// The table is chosen from about this many chunks of the first piece.
const SAMPLED_CHUNKS: usize = 64;
/// The bits of an f16's high byte that are its exponent.
const HALF_EXPONENT: u8 = 0x7c;

/// Finds the shape of a weight, given its pieces in order.
pub struct Scan {
    isa: Isa,
    shape: Shape,
    escapes: u64,
    has_low_halves: bool,
}

impl Scan {
    /// A scan that has seen nothing.
    pub fn new(isa: Isa, layout: Layout) -> Self {
        let shape = Shape { layout, raw_bytes: 0, table: [0; 8], escapes_before: vec![0] };
        Self { isa, shape, escapes: 0, has_low_halves: false }
    }

    /// Every piece but the last has `PIECE` bytes.
    pub fn add(&mut self, piece: &[u8]) {
        if self.shape.raw_bytes == 0 {
            self.shape.table = commonest(self.shape.layout, piece);
        }
        let (escapes, has_low_halves) = self.isa.run(Count { shape: &self.shape, piece });
        self.escapes += escapes;
        self.has_low_halves |= has_low_halves;
        self.shape.raw_bytes += piece.len();
        self.shape.escapes_before.push(self.escapes as u32);
    }

    /// `None` if the format cannot count so many escapes.
    pub fn finish(mut self) -> Option<Shape> {
        if self.shape.layout.element_bytes() == 4 {
            self.shape.layout = if self.has_low_halves { Layout::Single } else { Layout::Widened };
        }
        u32::try_from(self.escapes).is_ok().then_some(self.shape)
    }
}

/// One chunk, divided. Elements past the weight's end are zero.
struct Parts {
    keys: [[u8; 64]; CHUNK / 64],
    bytes: [u8; CHUNK],
    lows: [[u8; 2]; CHUNK],
}

impl Parts {
    fn new() -> Self {
        Self { keys: [[0; 64]; CHUNK / 64], bytes: [0; CHUNK], lows: [[0; 2]; CHUNK] }
    }

    #[inline(always)]
    fn divide(&mut self, layout: Layout, raw: &[u8]) {
        if raw.len() < CHUNK * layout.element_bytes() {
            *self = Self::new();
        }
        let parts = self.keys.as_flattened_mut().iter_mut().zip(&mut self.bytes);
        if layout.element_bytes() == 2 {
            let turn = u32::from(layout == Layout::Brain);
            for ((key, byte), element) in parts.zip(raw.as_chunks().0) {
                [*byte, *key] = u16::from_le_bytes(*element).rotate_left(turn).to_le_bytes();
            }
        } else {
            for (((key, byte), low), element) in parts.zip(&mut self.lows).zip(raw.as_chunks().0) {
                let element = u32::from_le_bytes(*element);
                [*byte, *key] = ((element >> 16) as u16).rotate_left(1).to_le_bytes();
                *low = (element as u16).to_le_bytes();
            }
        }
    }
}

#[inline(always)]
fn masked(keys: &[u8; 64], mask: u8) -> [u8; 64] {
    let mut masked = *keys;
    masked.iter_mut().for_each(|key| *key &= mask);
    masked
}

#[inline(always)]
fn exponents(layout: Layout, keys: &[u8; 64]) -> [u8; 64] {
    masked(keys, if layout == Layout::Half { HALF_EXPONENT } else { 0xff })
}

/// Seven different exponents, the commonest first.
fn commonest(layout: Layout, piece: &[u8]) -> [u8; 8] {
    let (mut counts, mut parts) = ([0_u32; 256], Parts::new());
    let chunks = piece.chunks(CHUNK * layout.element_bytes());
    let step = (chunks.len() / SAMPLED_CHUNKS) | 1;
    for chunk in chunks.step_by(step) {
        parts.divide(layout, chunk);
        parts.keys.iter().flat_map(|keys| exponents(layout, keys)).for_each(|key| counts[key as usize] += 1);
    }
    let mut keys: Vec<u8> = (0..=255).collect();
    keys.sort_by_key(|&key| Reverse(counts[key as usize]));
    std::array::from_fn(|code| keys[code])
}

/// The bit planes of these exponents' codes.
#[inline(always)]
fn codes<L: Lanes>(lanes: L, table: [u8; 8], exponents: &[u8; 64]) -> [u64; 3] {
    // Every element starts as an escape, 7, and a match clears the bits that its code lacks.
    let mut planes = [u64::MAX; 3];
    for (code, &exponent) in table[..7].iter().enumerate() {
        let matches = lanes.equal(exponents, exponent);
        for (bit, plane) in planes.iter_mut().enumerate() {
            *plane &= if code >> bit & 1 == 0 { !matches } else { u64::MAX };
        }
    }
    planes
}

struct Count<'a> {
    shape: &'a Shape,
    piece: &'a [u8],
}

impl Kernel for Count<'_> {
    type Output = (u64, bool);

    #[inline(always)]
    fn run<L: Lanes>(self, lanes: L) -> Self::Output {
        let (layout, mut parts, mut escapes, mut lows) = (self.shape.layout, Parts::new(), 0, 0);
        for chunk in self.piece.chunks(self.shape.chunk_bytes()) {
            parts.divide(layout, chunk);
            for keys in &parts.keys {
                let [low, middle, high] = codes(lanes, self.shape.table, &exponents(layout, keys));
                escapes += u64::from((low & middle & high).count_ones());
            }
            lows = parts.lows.as_flattened().iter().fold(lows, |lows, low| lows | low);
        }
        (escapes, lows != 0)
    }
}

/// Encodes piece `index` of the weight that was scanned as `shape`.
pub fn encode_piece(isa: Isa, shape: &Shape, index: usize, piece: &[u8], sink: &mut Sink) -> Result<()> {
    let (first, chunks) = (index * PIECE / shape.chunk_bytes(), piece.len().div_ceil(shape.chunk_bytes()));
    let (record, before) = (shape.layout.record_bytes(), shape.escapes_before[index]);
    let (mut positions, mut escapes) = (Vec::new(), Vec::new());
    sink(first * record, chunks * record, &mut |records| {
        isa.run(Encode { shape, piece, before, records, positions: &mut positions, escapes: &mut escapes });
        Ok(())
    })?;
    if before as usize + escapes.len() != shape.escapes_before[index + 1] as usize {
        return Err(Error::Model("a weight changed while it was being packed".into()));
    }
    if first + chunks == shape.chunks() {
        escapes.extend([0; PADDING]);
    }
    for (offset, bytes) in
        [(shape.positions_at() + 4 * first, positions), (shape.escapes_at() + before as usize, escapes)]
    {
        sink(offset, bytes.len(), &mut |out| {
            out.copy_from_slice(&bytes);
            Ok(())
        })?;
    }
    Ok(())
}

/// Scans and encodes bytes that are all in memory.
pub fn encode_whole(isa: Isa, layout: Layout, raw: &[u8]) -> Result<(Shape, Vec<u8>)> {
    let mut scan = Scan::new(isa, layout);
    raw.chunks(PIECE).for_each(|piece| scan.add(piece));
    let shape = scan.finish().ok_or_else(|| Error::Model("a weight is too large to pack".into()))?;
    let mut packed = vec![0; shape.packed_bytes()];
    for (index, piece) in raw.chunks(PIECE).enumerate() {
        encode_piece(isa, &shape, index, piece, &mut |at, len, fill| fill(&mut packed[at..at + len]))?;
    }
    Ok((shape, packed))
}

struct Encode<'a> {
    shape: &'a Shape,
    piece: &'a [u8],
    before: u32,
    records: &'a mut [u8],
    positions: &'a mut Vec<u8>,
    escapes: &'a mut Vec<u8>,
}

impl Kernel for Encode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<L: Lanes>(self, lanes: L) {
        let Self { shape, piece, before, records, positions, escapes } = self;
        let (layout, mut parts) = (shape.layout, Parts::new());
        for (chunk, record) in piece.chunks(shape.chunk_bytes()).zip(records.chunks_mut(layout.record_bytes())) {
            parts.divide(layout, chunk);
            positions.extend(before.wrapping_add(escapes.len() as u32).to_le_bytes());
            let (bytes, rest) = record.split_at_mut(CHUNK);
            let (planes, added) = rest.split_at_mut(PLANES);
            bytes.copy_from_slice(&parts.bytes);
            for (at, keys) in parts.keys.iter().enumerate() {
                let exponents = exponents(layout, keys);
                let codes = codes(lanes, shape.table, &exponents);
                put_planes(planes, at, codes);
                let mut escaped = codes[0] & codes[1] & codes[2];
                while escaped != 0 {
                    escapes.push(exponents[escaped.trailing_zeros() as usize % 64]);
                    escaped &= escaped - 1;
                }
                if layout == Layout::Half {
                    let (low, high, sign) = (masked(keys, 1), masked(keys, 2), masked(keys, 0x80));
                    put_planes(added, at, [lanes.equal(&low, 1), lanes.equal(&high, 2), lanes.equal(&sign, 0x80)]);
                }
            }
            if layout == Layout::Single {
                added.copy_from_slice(parts.lows.as_flattened());
            }
        }
    }
}

#[inline(always)]
fn put_planes(out: &mut [u8], at: usize, planes: [u64; 3]) {
    for (index, plane) in planes.into_iter().enumerate() {
        out.as_chunks_mut().0[index * CHUNK / 64 + at] = plane.to_le_bytes();
    }
}
