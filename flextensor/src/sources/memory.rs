//! Host memory of exact size, in huge pages where it is large enough.

use crate::error::{Error, Result};
use bytesize::ByteSize;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::mm;

/// The alignment of direct I/O, in memory and in files.
pub const PAGE: usize = 4096;
pub const HUGE_PAGE: usize = 2 << 20;
/// Smaller allocations come from the heap, where they do not each cost a page and a mapping.
const SMALLEST_MAPPING: usize = 256 << 10;
const MOST_UNTRIMMED: usize = 8 << 20;

/// A range of memory that something else owns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub address: usize,
    pub len: usize,
}

impl Span {
    pub fn end(self) -> usize {
        self.address + self.len
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len, "a part lies inside its span");
        Self { address: self.address + offset, len }
    }

    /// # Safety
    ///
    /// The span is host memory that is alive, and that nothing else touches while the slice is in use.
    pub unsafe fn as_mut<'a>(self) -> &'a mut [u8] {
        // SAFETY: by the contract.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.len) }
    }

    /// # Safety
    ///
    /// The span is host memory that is alive, and that nothing writes while the slice is in use.
    pub unsafe fn as_ref<'a>(self) -> &'a [u8] {
        // SAFETY: by the contract.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

/// Zeroed host memory, aligned to at least 64 bytes.
pub struct Memory {
    span: Span,
    _owner: Owner,
}

#[expect(dead_code, reason = "held only to be dropped")]
enum Owner {
    Heap(Vec<u8>),
    Mapping(MmapRaw),
}

impl Memory {
    pub fn new(len: usize) -> Result<Self> {
        if len >= SMALLEST_MAPPING {
            return Self::pages(len);
        }
        let mut heap = vec![0; len + 64];
        let address = (heap.as_mut_ptr() as usize).next_multiple_of(64);
        Ok(Self { span: Span { address, len }, _owner: Owner::Heap(heap) })
    }

    /// Memory that starts on a page and shares none.
    pub fn pages(len: usize) -> Result<Self> {
        let huge = len / HUGE_PAGE * HUGE_PAGE;
        let mapping = map(MmapOptions::new().len(len.max(1) + huge.min(HUGE_PAGE)), len)?;
        let start = mapping.as_mut_ptr() as usize;
        let address = if huge > 0 { start.next_multiple_of(HUGE_PAGE) } else { start };
        // Only advice: without huge pages, reads are slower. The tail stays in small pages, so it is not rounded up.
        let _ = mapping.advise(Advice::NoHugePage);
        let _ = mapping.advise_range(Advice::HugePage, address - start, huge);
        Ok(Self { span: Span { address, len }, _owner: Owner::Mapping(mapping) })
    }

    /// The same, for a disk to fill again and again. That is several times faster if the pages lie side by side in physical
    /// memory, so the tail is cut out of a huge page too.
    pub fn for_reads(len: usize) -> Result<Self> {
        if len % HUGE_PAGE < SMALLEST_MAPPING {
            return Self::pages(len);
        }
        let (mut memory, kept) = (Self::pages(len.next_multiple_of(HUGE_PAGE))?, len.next_multiple_of(PAGE));
        memory.as_mut()[len - 1] = 0;
        let (whole, last_page) = (memory.span, len / HUGE_PAGE * HUGE_PAGE);
        for (start, advice) in [(kept, mm::Advice::LinuxDontNeed), (last_page, mm::Advice::LinuxNoHugepage)] {
            // SAFETY: the memory is new, and nothing has its bytes yet.
            let _ = unsafe { mm::madvise((whole.address + start) as _, whole.len - start, advice) };
        }
        memory.span.len = len;
        Ok(memory)
    }

    /// Address space of which only the pages that are touched take memory.
    pub fn sparse(len: usize) -> Result<Self> {
        let mapping = map(MmapOptions::new().len(len.max(1)).no_reserve_swap(), len)?;
        let _ = mapping.advise(Advice::NoHugePage);
        Ok(Self { span: Span { address: mapping.as_mut_ptr() as usize, len }, _owner: Owner::Mapping(mapping) })
    }

    pub fn span(&self) -> Span {
        self.span
    }

    pub fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the memory is ours, and the borrow is exclusive.
        unsafe { self.span.as_mut() }
    }
}

fn map(options: &MmapOptions, len: usize) -> Result<MmapRaw> {
    options.map_anon().map(MmapRaw::from).map_err(refused(len))
}

/// Has `malloc` give its free pages back to the kernel.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches no memory that is in use.
    let _ = unsafe { libc::malloc_trim(0) };
}

/// Trims the heap as tensors' memory is let go of. Their holes lie between the records of tensors that live, where `malloc`
/// cannot fit a tensor of the same size again, so the heap would grow by each.
#[derive(Default)]
pub struct HeapTrimmer(usize);

impl HeapTrimmer {
    pub fn note_freed(&mut self, bytes: usize) {
        if self.0 >= MOST_UNTRIMMED {
            self.0 = 0;
            trim_heap();
        }
        self.0 += bytes;
    }
}

/// For `map_err`.
pub fn refused(len: usize) -> impl FnOnce(std::io::Error) -> Error {
    move |error| Error::Device(format!("cannot allocate {} of host memory: {error}", ByteSize(len as u64)))
}
