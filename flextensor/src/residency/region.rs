//! The bytes of a storage that a view covers.

use std::ops::Range;

/// Runs that lie nearer to each other than this count as one. Rounded out to pages, runs therefore never overlap.
const SMALLEST_GAP: usize = 8 << 10;
/// Moving one more run takes about as long as moving this many more bytes.
const RUN_COST: usize = 16 << 10;

/// `count` runs of `run` bytes, each `stride` bytes after the one before. It may have more bytes than its view has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Region {
    start: usize,
    run: usize,
    stride: usize,
    count: usize,
}

impl From<Range<usize>> for Region {
    fn from(bytes: Range<usize>) -> Self {
        Self { start: bytes.start, run: bytes.len(), stride: 0, count: 1 }
    }
}

impl Region {
    /// The region of a view that lies within `hull`. `dimensions` has the size of each, and its stride in bytes.
    pub fn of_view(hull: Range<usize>, dimensions: &mut [(usize, usize)]) -> Self {
        dimensions.sort_unstable_by_key(|&(_, stride)| std::cmp::Reverse(stride));
        let (mut best, mut outer) = (Self::from(hull), None::<Self>);
        // The outermost dimensions give the runs, for as long as they are evenly spaced together.
        for &(size, stride) in dimensions.iter().filter(|&&(size, stride)| size > 1 && stride > 0) {
            if outer.is_some_and(|outer| outer.stride != size * stride) {
                break;
            }
            let Self { start, run, count, .. } = outer.unwrap_or(best);
            let region = *outer.insert(Self { start, run: run - (size - 1) * stride, stride, count: count * size });
            if region.run + SMALLEST_GAP <= stride && region.cost() < best.cost() {
                best = region;
            }
        }
        best
    }

    /// From its first byte to its last.
    pub fn hull(&self) -> Range<usize> {
        self.start..self.start + self.count.saturating_sub(1) * self.stride + self.run
    }

    pub fn runs(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |at| self.start + at * self.stride).map(move |start| start..start + self.run)
    }

    /// Its runs, each grown to multiples of `unit` within a storage of `len` bytes. `unit` is at most a page.
    pub fn rounded_runs(self, unit: usize, len: usize) -> impl Iterator<Item = Range<usize>> {
        self.runs().map(move |run| run.start / unit * unit..run.end.next_multiple_of(unit).min(len))
    }

    pub fn is_contiguous(&self) -> bool {
        self.count <= 1
    }

    pub fn bytes(&self) -> usize {
        self.run * self.count
    }

    /// The length of a single run that takes as long to move.
    pub fn cost(&self) -> usize {
        (self.run + RUN_COST) * self.count
    }

    /// A region that has both.
    pub fn union(self, other: Self) -> Self {
        let [a, b] = [self, other].map(|region| region.hull());
        match (self.bytes(), other.bytes()) {
            (0, _) => other,
            (_, 0) => self,
            _ if self == other => self,
            _ => (a.start.min(b.start)..a.end.max(b.end)).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn of(start: usize, dimensions: &[(usize, usize)]) -> Region {
        let end = start + 4 + dimensions.iter().map(|(size, stride)| (size - 1) * stride).sum::<usize>();
        Region::of_view(start..end, &mut dimensions.to_vec())
    }

    #[test]
    fn the_used_rows_of_a_cache_are_one_run_for_each_head_and_near_runs_are_one() {
        let cache = of(512, &[(64, 4), (2, 8 << 18), (100, 256), (1, 7), (8, 1 << 18)]);
        assert_eq!(cache, Region { start: 512, run: 25_600, stride: 1 << 18, count: 16 });
        assert_eq!((cache.bytes(), cache.is_contiguous()), (16 * 25_600, false));
        assert_eq!(of(0, &[(768, 9216), (768, 4)]), (0..767 * 9216 + 3072).into());
        assert_eq!((cache.hull(), cache.cost()), (512..512 + (15 << 18) + 25_600, 16 * (25_600 + 16_384)));
        assert_eq!(cache.rounded_runs(4096, 4 << 20).nth(1), Some(1 << 18..(1 << 18) + 28_672));
        // The first has too small a gap, and the second too many runs for what they save.
        assert!(of(0, &[(2, 100_000), (24_000, 4)]).is_contiguous() && of(0, &[(50, 12_000), (10, 4)]).is_contiguous());
        assert_eq!(of(0, &[(3, 0), (1, 1 << 30), (2, 1 << 20)]).bytes(), 8);
        assert_eq!([cache.union(cache), cache.union(Region::default()), Region::default().union(cache)], [cache; 3]);
        assert_eq!(cache.union(Region::default()).union((0..8).into()), (0..cache.hull().end).into());
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn a_region_has_every_element_of_its_view_and_its_rounded_runs_stay_apart(
            start in 0..10_000_usize,
            dimensions in prop::collection::vec((1..5_usize, prop_oneof![0..40_000_usize, (10..20).prop_map(|it| 1_usize << it)]), 0..5),
        ) {
            let region = of(start, &dimensions);
            let along = |starts: Vec<usize>, &(size, stride): &(usize, usize)| {
                starts.into_iter().flat_map(|start| (0..size).map(move |at| start + at * stride)).collect()
            };
            for element in dimensions.iter().fold(vec![start], along) {
                prop_assert!(region.runs().any(|run| run.start <= element && element + 4 <= run.end));
            }
            let runs: Vec<_> = region.rounded_runs(4096, region.hull().end).collect();
            prop_assert!(runs.array_windows().all(|[a, b]| a.end <= b.start) && runs[runs.len() - 1].end == region.hull().end);
        }
    }
}
