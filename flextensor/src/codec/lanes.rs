//! The few operations on 64 bytes that differ between instruction sets. The rest is left to the compiler.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isa(Set);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Set {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl std::fmt::Display for Isa {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(&self.0, f)
    }
}

/// Code to be compiled once for each instruction set. `run` must be `#[inline(always)]`.
pub trait Kernel {
    type Output;
    fn run<L: Lanes>(self, lanes: L) -> Self::Output;
}

impl Isa {
    /// The fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let wide = {
            let avx2 = is_x86_feature_detected!("avx2")
                && is_x86_feature_detected!("popcnt")
                && is_x86_feature_detected!("bmi1");
            let avx512 = avx2 && is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vbmi2");
            [avx512.then_some(Set::Avx512), avx2.then_some(Set::Avx2)].into_iter().flatten()
        };
        #[cfg(not(target_arch = "x86_64"))]
        let wide = std::iter::empty();
        wide.chain([Set::Portable]).map(Self)
    }

    /// The fastest.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self(Set::Portable))
    }

    /// About how many bytes a second one thread unpacks, while a disk and other threads share the memory.
    pub fn usual_rate(self) -> f64 {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => 11e9,
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => 5e9,
            Set::Portable => 1.5e9,
        }
    }

    pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512bw,avx512vbmi2,popcnt,bmi1")]
        fn avx512<K: Kernel>(kernel: K) -> K::Output {
            kernel.run(Avx512(()))
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,popcnt,bmi1")]
        fn avx2<K: Kernel>(kernel: K) -> K::Output {
            kernel.run(Avx2(()))
        }
        match self.0 {
            // SAFETY: `available` made this value, having found the features.
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => unsafe { avx512(kernel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => unsafe { avx2(kernel) },
            Set::Portable => kernel.run(Portable),
        }
    }
}

/// Asks for a cache line that will be read once. Any address will do.
#[inline(always)]
pub fn prefetch(_address: *const u8) {
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_prefetch::<_MM_HINT_NTA>(_address.cast());
    }
}

/// A value of such a type proves that the processor has its instructions.
pub trait Lanes: Copy {
    /// A bit for each byte that equals `value`.
    fn equal(self, bytes: &[u8; 64], value: u8) -> u64;

    /// Looks up the 3-bit codes whose bits lie in `planes`.
    fn look_up(self, planes: [u64; 3], table: [u8; 8], out: &mut [u8; 64]);

    /// Overwrites the bytes that `mask` marks with the first of `values`.
    #[inline(always)]
    fn scatter(self, mut mask: u64, values: &[u8; 64], out: &mut [u8; 64]) {
        let mut next = 0;
        while mask != 0 {
            out[mask.trailing_zeros() as usize % 64] = values[next % 64];
            mask &= mask - 1;
            next += 1;
        }
    }
}

#[derive(Clone, Copy)]
struct Portable;

impl Lanes for Portable {
    #[inline(always)]
    fn equal(self, bytes: &[u8; 64], value: u8) -> u64 {
        // The product gathers the lowest bit of each byte in the highest byte.
        let gather = |flags: &[u8; 8]| (u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
        let flags = bytes.map(|byte| u8::from(byte == value));
        u64::from_le_bytes(std::array::from_fn(|at| gather(&flags.as_chunks().0[at])))
    }

    #[inline(always)]
    fn look_up(self, planes: [u64; 3], table: [u8; 8], out: &mut [u8; 64]) {
        const ONES: u64 = 0x0101_0101_0101_0101;
        let spread = |bits: u64| (((((bits & 0xff) * ONES) & 0x8040_2010_0804_0201) + 0x7f * ONES) >> 7) & ONES;
        for (at, out) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let [low, middle, high] = planes.map(|plane| spread(plane >> (8 * at)));
            *out = (low | middle << 1 | high << 2).to_le_bytes().map(|code| table[code as usize % 8]);
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Avx2(());

#[cfg(target_arch = "x86_64")]
impl Avx2 {
    /// A byte for each bit: -1 if that is set, and else 0.
    #[inline(always)]
    fn spread(self, bits: u32) -> __m256i {
        const ONES: i64 = 0x0101_0101_0101_0101;
        // SAFETY: `self` proves the features.
        unsafe {
            let own_byte = _mm256_setr_epi64x(0, ONES, 2 * ONES, 3 * ONES);
            let own_bit = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
            let bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(bits as i32), own_byte);
            _mm256_cmpeq_epi8(_mm256_and_si256(bytes, own_bit), own_bit)
        }
    }
}

#[cfg(target_arch = "x86_64")]
impl Lanes for Avx2 {
    #[inline(always)]
    fn equal(self, bytes: &[u8; 64], value: u8) -> u64 {
        // SAFETY: `self` proves the features, and both loads lie inside `bytes`.
        unsafe {
            let value = _mm256_set1_epi8(value as i8);
            let low = _mm256_cmpeq_epi8(_mm256_loadu_si256(bytes.as_ptr().cast()), value);
            let high = _mm256_cmpeq_epi8(_mm256_loadu_si256(bytes[32..].as_ptr().cast()), value);
            u64::from(_mm256_movemask_epi8(low) as u32) | u64::from(_mm256_movemask_epi8(high) as u32) << 32
        }
    }

    #[inline(always)]
    fn look_up(self, planes: [u64; 3], table: [u8; 8], out: &mut [u8; 64]) {
        for (half, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            // SAFETY: `self` proves the features, and the store fills `out`.
            unsafe {
                let mut codes = _mm256_setzero_si256();
                for plane in planes.into_iter().rev() {
                    codes = _mm256_sub_epi8(_mm256_add_epi8(codes, codes), self.spread((plane >> (32 * half)) as u32));
                }
                let table = _mm256_set1_epi64x(i64::from_le_bytes(table));
                _mm256_storeu_si256(out.as_mut_ptr().cast(), _mm256_shuffle_epi8(table, codes));
            }
        }
    }

    /// A loop over the marks would end on a mispredicted branch nearly every time.
    #[inline(always)]
    fn scatter(self, mask: u64, values: &[u8; 64], out: &mut [u8; 64]) {
        for (half, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let after = |marks: usize| values[(mask & ((1 << marks) - 1)).count_ones() as usize..].as_ptr().cast();
            // SAFETY: `self` proves the features. At most 48 values are skipped, and 16 are loaded from there.
            unsafe {
                let is_marked = self.spread((mask >> (32 * half)) as u32);
                // In each run of 16 bytes, a sum over those so far gives minus the number of marks.
                let mut count = _mm256_add_epi8(is_marked, _mm256_slli_si256::<1>(is_marked));
                count = _mm256_add_epi8(count, _mm256_slli_si256::<2>(count));
                count = _mm256_add_epi8(count, _mm256_slli_si256::<4>(count));
                count = _mm256_add_epi8(count, _mm256_slli_si256::<8>(count));
                let values = _mm256_loadu2_m128i(after(32 * half + 16), after(32 * half));
                let values = _mm256_shuffle_epi8(values, _mm256_sub_epi8(is_marked, count));
                let old = _mm256_loadu_si256(out.as_ptr().cast());
                _mm256_storeu_si256(out.as_mut_ptr().cast(), _mm256_blendv_epi8(old, values, is_marked));
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Avx512(());

#[cfg(target_arch = "x86_64")]
impl Lanes for Avx512 {
    #[inline(always)]
    fn equal(self, bytes: &[u8; 64], value: u8) -> u64 {
        // SAFETY: `self` proves the features, and the load is all of `bytes`.
        unsafe { _mm512_cmpeq_epi8_mask(_mm512_loadu_si512(bytes.as_ptr().cast()), _mm512_set1_epi8(value as i8)) }
    }

    #[inline(always)]
    fn look_up(self, [low, middle, high]: [u64; 3], table: [u8; 8], out: &mut [u8; 64]) {
        // SAFETY: `self` proves the features, and the store fills `out`.
        unsafe {
            let codes = _mm512_maskz_set1_epi8(low, 1);
            let codes = _mm512_mask_add_epi8(codes, middle, codes, _mm512_set1_epi8(2));
            let codes = _mm512_mask_add_epi8(codes, high, codes, _mm512_set1_epi8(4));
            let table = _mm512_set1_epi64(i64::from_le_bytes(table));
            _mm512_storeu_si512(out.as_mut_ptr().cast(), _mm512_shuffle_epi8(table, codes));
        }
    }

    #[inline(always)]
    fn scatter(self, mask: u64, values: &[u8; 64], out: &mut [u8; 64]) {
        // SAFETY: `self` proves the features, and each access is one whole array.
        unsafe {
            let (old, values) = (_mm512_loadu_si512(out.as_ptr().cast()), _mm512_loadu_si512(values.as_ptr().cast()));
            _mm512_storeu_si512(out.as_mut_ptr().cast(), _mm512_mask_expand_epi8(old, mask, values));
        }
    }
}
