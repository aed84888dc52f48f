//! Counts the bytes that libtorch's caching allocator would reserve, by its rules for segments and best fits.

use std::ops::Range;

const MIB: usize = 1 << 20;

/// A segment's index, and an offset in it.
pub type BlockId = (usize, usize);

#[derive(Default)]
pub struct Segments(Vec<Segment>);

struct Segment {
    /// 0 once it has been given back.
    len: usize,
    is_for_small: bool,
    /// Sorted.
    blocks: Vec<Range<usize>>,
}

impl Segments {
    pub fn allocate(&mut self, len: usize) -> BlockId {
        let is_for_small = len <= MIB;
        let gaps = self.0.iter().enumerate().filter(|(_, it)| it.is_for_small == is_for_small).flat_map(|(at, it)| {
            let starts = [0].into_iter().chain(it.blocks.iter().map(|block| block.end));
            let ends = it.blocks.iter().map(|block| block.start).chain([it.len]);
            starts.zip(ends).map(move |(start, end)| (end - start, at, start))
        });
        let (_, at, start) = gaps.filter(|(gap, ..)| *gap >= len).min().unwrap_or((0, self.0.len(), 0));
        if at == self.0.len() {
            let len = if is_for_small || len >= 10 * MIB { len.next_multiple_of(2 * MIB) } else { 20 * MIB };
            self.0.push(Segment { len, is_for_small, blocks: Vec::new() });
        }
        self.0[at].blocks.push(start..start + len);
        self.0[at].blocks.sort_by_key(|block| block.start);
        (at, start)
    }

    pub fn free(&mut self, (at, start): BlockId) {
        self.0[at].blocks.retain(|block| block.start != start);
    }

    pub fn empty_cache(&mut self) {
        self.0.iter_mut().filter(|segment| segment.blocks.is_empty()).for_each(|segment| segment.len = 0);
    }

    pub fn reserved(&self) -> u64 {
        self.0.iter().map(|segment| segment.len as u64).sum()
    }
}
