//! The CPU's decoder.

use super::lanes::{Isa, Kernel, Lanes, prefetch};
use super::{CHUNK, Damaged, Layout, PLANES, Shape};

/// What f16's second three planes stand for: two bits of mantissa and the sign.
const HALF_BITS: [u8; 8] = [0, 1, 2, 3, 0x80, 0x81, 0x82, 0x83];

/// Records are fetched this many bytes before their turn, which is a third faster than leaving it to the processor.
const AHEAD: usize = 6 << 10;

/// Fills `out` with the raw bytes from chunk `first` on. It holds whole chunks, or reaches the weight's end.
pub fn decode(isa: Isa, shape: &Shape, packed: &[u8], first: usize, out: &mut [u8]) -> Result<(), Damaged> {
    if packed.len() != shape.packed_bytes() || first * shape.chunk_bytes() + out.len() > shape.raw_bytes {
        return Err(Damaged);
    }
    isa.run(Decode { shape, packed, first, out })
}

struct Decode<'a> {
    shape: &'a Shape,
    packed: &'a [u8],
    first: usize,
    out: &'a mut [u8],
}

impl Kernel for Decode<'_> {
    type Output = Result<(), Damaged>;

    #[inline(always)]
    fn run<L: Lanes>(self, lanes: L) -> Self::Output {
        let Self { shape, packed, first, out } = self;
        let (records, rest) = packed.split_at(shape.positions_at());
        let (positions, escapes) = rest.split_at(4 * shape.chunks());
        let records = records.chunks_exact(shape.layout.record_bytes()).zip(positions.as_chunks::<4>().0).skip(first);
        let (mut keys, mut spare) = ([[0; 64]; CHUNK / 64], [0; 4 * CHUNK]);
        for ((record, position), out) in records.zip(out.chunks_mut(shape.chunk_bytes())) {
            (0..record.len()).step_by(64).for_each(|at| prefetch(record.as_ptr().wrapping_add(AHEAD + at)));
            let escapes = escapes.get(u32::from_le_bytes(*position) as usize..).ok_or(Damaged)?;
            read_keys(lanes, shape, record, escapes, &mut keys)?;
            let is_whole = out.len() == shape.chunk_bytes();
            join(shape.layout, keys.as_flattened(), record, if is_whole { out } else { &mut spare });
            if !is_whole {
                out.copy_from_slice(&spare[..out.len()]);
            }
        }
        Ok(())
    }
}

/// The bits of each element that the planes hold.
#[inline(always)]
fn read_keys<L: Lanes>(
    lanes: L,
    shape: &Shape,
    record: &[u8],
    mut escapes: &[u8],
    keys: &mut [[u8; 64]; CHUNK / 64],
) -> Result<(), Damaged> {
    let (codes, added) = record[CHUNK..].split_at(PLANES);
    for (at, keys) in keys.iter_mut().enumerate() {
        let planes = planes_at(codes, at);
        let escaped = planes[0] & planes[1] & planes[2];
        lanes.look_up(planes, shape.table, keys);
        lanes.scatter(escaped, escapes.first_chunk().ok_or(Damaged)?, keys);
        escapes = &escapes[escaped.count_ones() as usize..];
        if shape.layout == Layout::Half {
            let mut bits = [0; 64];
            lanes.look_up(planes_at(added, at), HALF_BITS, &mut bits);
            keys.iter_mut().zip(bits).for_each(|(key, bits)| *key |= bits);
        }
    }
    Ok(())
}

#[inline(always)]
fn planes_at(planes: &[u8], at: usize) -> [u64; 3] {
    let words = planes.as_chunks::<8>().0;
    let word = |plane: usize| u64::from_le_bytes(words[plane * CHUNK / 64 + at]);
    [word(0), word(1), word(2)]
}

#[inline(always)]
fn join(layout: Layout, keys: &[u8], record: &[u8], out: &mut [u8]) {
    let words = keys.iter().zip(&record[..CHUNK]).map(|(&key, &byte)| u16::from(key) << 8 | u16::from(byte));
    match layout {
        Layout::Brain => {
            for (out, word) in out.as_chunks_mut().0.iter_mut().zip(words) {
                *out = word.rotate_right(1).to_le_bytes();
            }
        }
        Layout::Half => {
            for (out, word) in out.as_chunks_mut().0.iter_mut().zip(words) {
                *out = word.to_le_bytes();
            }
        }
        Layout::Widened => {
            for (out, word) in out.as_chunks_mut().0.iter_mut().zip(words) {
                *out = (u32::from(word.rotate_right(1)) << 16).to_le_bytes();
            }
        }
        Layout::Single => {
            let lows = record[CHUNK + PLANES..].as_chunks().0;
            for ((out, word), low) in out.as_chunks_mut().0.iter_mut().zip(words).zip(lows) {
                *out = (u32::from(word.rotate_right(1)) << 16 | u32::from(u16::from_le_bytes(*low))).to_le_bytes();
            }
        }
    }
}
