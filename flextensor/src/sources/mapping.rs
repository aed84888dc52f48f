//! Ranges of address space, whose backing can be replaced while other threads read them.

use super::memory::{PAGE, Span};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::fs::File;
use std::io;
use std::ptr::null_mut;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Whole pages. Dropping it unmaps them.
pub struct Mapping(Span);

impl Mapping {
    /// Zeroed memory, of which only the pages that are touched count.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        let len = len.max(1).next_multiple_of(PAGE);
        // SAFETY: the kernel chooses a range that is free.
        let address =
            unsafe { mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE)? };
        Ok(Self(Span { address: address as usize, len }))
    }

    /// Shows a file from an offset that is a multiple of a page. It may reach past the file's end.
    pub fn view(file: &File, offset: u64, len: usize, is_writable: bool) -> io::Result<Self> {
        let len = len.max(1).next_multiple_of(PAGE);
        let access = if is_writable { READ_WRITE } else { ProtFlags::READ };
        // SAFETY: as above.
        let address = unsafe { mm::mmap(null_mut(), len, access, MapFlags::SHARED, file, offset)? };
        Ok(Self(Span { address: address as usize, len }))
    }

    /// Shows another file in the same place. With `is_writable`, pages that are written become private.
    ///
    /// # Safety
    ///
    /// The file holds every byte that may be read here, and nothing is being written here.
    pub unsafe fn move_onto(&self, file: &File, offset: u64, is_writable: bool) -> io::Result<()> {
        let (access, sharing) = match is_writable {
            true => (READ_WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE),
            false => (ProtFlags::READ, MapFlags::SHARED),
        };
        // SAFETY: the range is ours; the rest is by the contract.
        unsafe { mm::mmap(self.0.address as _, self.0.len, access, sharing | MapFlags::FIXED, file, offset)? };
        Ok(())
    }

    pub fn span(&self) -> Span {
        self.0
    }

    /// Takes so many bytes off the front, rounded up to pages.
    pub fn split_off_front(&mut self, len: usize) -> Self {
        let front = self.0.part(0, len.next_multiple_of(PAGE));
        self.0 = self.0.part(front.len, self.0.len - front.len);
        Self(front)
    }

    /// Only advice: without huge pages, reads are slower.
    pub fn use_huge_pages(&self, part: Span, uses: bool) {
        self.advise(part, if uses { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage });
    }

    /// Keeps a fault from bringing in the pages around it.
    pub fn expect_random_reads(&self) {
        self.advise(self.0, Advice::Random);
    }

    /// Takes these pages out of the process's memory. They become zeroes, or what the file has.
    ///
    /// # Safety
    ///
    /// Nothing needs what has been written to them.
    pub unsafe fn drop_pages(&self, part: Span) {
        self.advise(part, Advice::LinuxDontNeed);
    }

    fn advise(&self, part: Span, advice: Advice) {
        let part = self.0.part(part.address - self.0.address, part.len);
        // SAFETY: the range is ours, and only `drop_pages` passes advice that changes its contents.
        let _ = unsafe { mm::madvise(part.address as _, part.len, advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.0.len > 0 {
            // SAFETY: the range is ours.
            let _ = unsafe { mm::munmap(self.0.address as _, self.0.len) };
        }
    }
}
