//! Every instruction set against every other, on any bytes.

use super::*;
use proptest::prelude::*;

const LAYOUTS: [Layout; 4] = [Layout::Brain, Layout::Half, Layout::Single, Layout::Widened];

#[track_caller]
fn assert_round_trip(layout: Layout, raw: &[u8]) -> Shape {
    let (shape, packed) = encode_whole(Isa::best(), layout, raw).unwrap();
    for isa in Isa::available() {
        assert!(encode_whole(isa, layout, raw).unwrap() == (shape.clone(), packed.clone()), "{isa} packs otherwise");
        let mut out = vec![0x55; raw.len()];
        let middle = shape.chunks() / 2;
        let (first, second) = out.split_at_mut(middle * shape.chunk_bytes());
        decode(isa, &shape, &packed, middle, second).unwrap();
        decode(isa, &shape, &packed, 0, first).unwrap();
        assert!(out == raw, "{isa} does not restore {layout:?}");
    }
    shape
}

#[test]
fn every_16_bit_pattern_survives() {
    let raw: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    assert_round_trip(Layout::Brain, &raw);
    assert_round_trip(Layout::Half, &raw);
    let widened: Vec<_> = (0..=u16::MAX).flat_map(|bits| (u32::from(bits) << 16).to_le_bytes()).collect();
    assert_eq!(assert_round_trip(Layout::Single, &widened).layout, Layout::Widened);
}

#[test]
fn one_low_bit_in_a_later_piece_keeps_all_of_f32() {
    let mut raw = known_block(Layout::Widened).repeat(60);
    raw[PIECE + 400] = 1;
    assert_eq!(assert_round_trip(Layout::Widened, &raw).layout, Layout::Single);
}

#[test]
fn normal_bf16_packs_to_about_seven_tenths() {
    let uniform = |seed: u32| (xxhash_rust::xxh3::xxh3_64(&seed.to_le_bytes()) >> 40) as f32 / (1 << 24) as f32;
    let normal = |at: u32| (-2.0 * uniform(2 * at).ln()).sqrt() * (std::f32::consts::TAU * uniform(2 * at + 1)).cos();
    let raw: Vec<_> =
        (0..100_000).flat_map(|at| (((0.02 * normal(at)).to_bits() >> 16) as u16).to_le_bytes()).collect();
    assert!((assert_round_trip(Layout::Brain, &raw).packed_bytes() as f64) < 0.71 * raw.len() as f64);
}

/// Elements with few exponents or with any, by turns.
fn any_weight() -> impl Strategy<Value = (Layout, Vec<u8>)> {
    let stretch =
        (prop::collection::vec(any::<u32>(), 0..900), prop_oneof![Just(u32::MAX), Just(0x83ff_ffff), Just(0)]);
    (prop::sample::select(&LAYOUTS), prop::collection::vec(stretch, 0..6)).prop_map(|(layout, stretches)| {
        let low = if layout == Layout::Widened { 0 } else { 0xffff };
        let elements =
            stretches.iter().flat_map(|(bits, mask)| bits.iter().map(move |bits| bits & mask & (!0xffff | low)));
        (layout, elements.flat_map(|bits| bits.to_le_bytes().into_iter().skip(4 - layout.element_bytes())).collect())
    })
}

proptest! {
    #![proptest_config(crate::seeded(128))]

    #[test]
    fn any_bits_of_any_length_survive((layout, raw) in any_weight()) {
        assert_round_trip(layout, &raw);
    }

    /// The decoders index only through checked slices, so a read out of bounds would be a panic here.
    #[test]
    fn damaged_input_is_refused_or_read_alike_and_within_bounds(
        (layout, raw) in any_weight(),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..200),
    ) {
        let (shape, mut packed) = encode_whole(Isa::best(), layout, &raw).unwrap();
        let mut out = raw.clone();
        prop_assert_eq!(decode(Isa::best(), &shape, &packed[1..], 0, &mut out), Err(Damaged));
        for (at, byte) in damage {
            *at.get_mut(&mut packed) = byte;
        }
        let outcome = |isa, packed: &[u8]| {
            let mut out = raw.clone();
            decode(isa, &shape, packed, 0, &mut out).map(|()| out)
        };
        prop_assert!(Isa::available().all(|isa| outcome(isa, &packed) == outcome(Isa::best(), &packed)));
        packed[shape.positions_at()..shape.escapes_at()].fill(0xff);
        prop_assert!(raw.is_empty() || Isa::available().all(|isa| outcome(isa, &packed) == Err(Damaged)));
    }
}
