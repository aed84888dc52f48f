//! Host memory for resident weights. It takes few mappings, and what is freed leaves the process at once.
//!
//! A written weight is read directly where it lies. Another thread may be doing so when it is evicted, so its address must
//! go on showing its bytes. Such memory is therefore not freed but *remapped*: backed by the spill file, and its pages dropped.

use super::home::Extent;
use super::mapping::Mapping;
use super::memory::{PAGE, Span, refused};
use super::spill::{Spill, copy_of};
use crate::error::Result;
use crate::sync::Mutex;
use std::sync::{Arc, Weak};

/// Smaller blocks share a slab, and may share pages.
const SMALLEST_ALONE: usize = 1 << 20;
const SHARED_SLAB: usize = 8 << 20;
/// Large blocks are cut from stretches of address space between these sizes, so that neighbours form one mapping.
const STRETCH: (usize, usize) = (16 << 20, 256 << 20);

#[derive(Default)]
pub struct Arena(Mutex<State>);

#[derive(Default)]
struct State {
    /// The slab that small blocks go into. Its bytes are never given out twice.
    shared: Weak<Slab>,
    /// What is left of the latest stretch, and the size of all so far.
    stretch: (Option<Mapping>, usize),
}

struct Slab {
    // Unmapped before its range of the spill file is freed.
    memory: Mapping,
    pages: Mutex<Pages>,
}

struct Pages {
    /// How many blocks that are in memory touch each page.
    users: Vec<u8>,
    /// Where the last block that there has been ends.
    end: usize,
    /// Where the spill file backs the slab, once a block has been remapped. It then takes no new blocks.
    backing: Option<Extent>,
}

/// Memory that is aligned to 64 bytes.
pub struct Block {
    slab: Arc<Slab>,
    span: Span,
}

impl Arena {
    pub fn allocate(&self, len: usize) -> Result<Block> {
        let (state, len) = (&mut *self.0.lock(), len.max(1));
        if len >= SMALLEST_ALONE {
            return Ok(Slab::new(state.cut(len)?).add_block(len));
        }
        let slab = match state.shared.upgrade().filter(|slab| slab.has_room(len)) {
            Some(slab) => slab,
            None => {
                let memory = Mapping::anonymous(SHARED_SLAB).map_err(refused(SHARED_SLAB))?;
                // The kernel would fill the holes that freed blocks leave, to make huge pages again.
                memory.use_huge_pages(memory.span(), false);
                let slab = Slab::new(memory);
                state.shared = Arc::downgrade(&slab);
                slab
            }
        };
        Ok(slab.add_block(len))
    }

    /// Gives back address space that no block has yet, with the part of a huge page that lies in it.
    pub fn trim(&self) {
        self.0.lock().stretch = (None, 0);
    }
}

impl State {
    fn cut(&mut self, len: usize) -> Result<Mapping> {
        let (rest, total) = &mut self.stretch;
        if let Some(rest) = rest.as_mut().filter(|rest| rest.span().len >= len) {
            return Ok(rest.split_off_front(len));
        }
        let size = (*total).clamp(STRETCH.0, STRETCH.1).max(len);
        let stretch = Mapping::anonymous(size).or_else(|_| Mapping::anonymous(len)).map_err(refused(len))?;
        stretch.use_huge_pages(stretch.span(), true);
        *total += size;
        Ok(rest.insert(stretch).split_off_front(len))
    }
}

impl Slab {
    fn new(memory: Mapping) -> Arc<Self> {
        let pages = Pages { users: vec![0; memory.span().len / PAGE], end: 0, backing: None };
        Arc::new(Self { memory, pages: Mutex::new(pages) })
    }

    fn has_room(&self, len: usize) -> bool {
        let pages = self.pages.lock();
        pages.backing.is_none() && pages.end.next_multiple_of(64) + len <= self.memory.span().len
    }

    fn add_block(self: &Arc<Self>, len: usize) -> Block {
        let pages = &mut *self.pages.lock();
        let block = Block { span: self.memory.span().part(pages.end.next_multiple_of(64), len), slab: self.clone() };
        pages.users[block.pages()].iter_mut().for_each(|users| *users += 1);
        pages.end = block.offset() + len;
        block
    }
}

impl Block {
    pub fn span(&self) -> Span {
        self.span
    }

    fn offset(&self) -> usize {
        self.span.address - self.slab.memory.span().address
    }

    fn pages(&self) -> std::ops::Range<usize> {
        self.offset() / PAGE..(self.offset() + self.span.len).div_ceil(PAGE)
    }

    /// Writes the bytes to the spill file. Once the block is dropped they take no memory, but its address shows them for
    /// as long as the result lives.
    ///
    /// # Safety
    ///
    /// Nothing is writing to any block of the arena, and this one is never written again.
    pub unsafe fn remap(&self, spill: &Spill) -> Result<Extent> {
        let (memory, pages) = (&self.slab.memory, &mut *self.slab.pages.lock());
        let whole = memory.span().part(0, pages.end);
        let bytes = self.offset()..self.offset() + self.span.len;
        // SAFETY: the slab is alive. By the contract it stays as it is, so the file gets every byte that is in use.
        let backing = unsafe {
            match &pages.backing {
                Some(backing) if spill.rewrite(backing, whole.len, bytes.into(), &mut copy_of(whole))? => backing,
                _ => {
                    let backing = spill.write_from(whole)?;
                    backing.file.back(memory, backing.offset)?;
                    memory.expect_random_reads();
                    &*pages.backing.insert(backing)
                }
            }
        };
        let reservation = Arc::new((self.slab.clone(), backing.reservation.clone()));
        let extent = Extent::new(backing.file.clone(), backing.offset + self.offset() as u64);
        Ok(Extent { reservation: Some(reservation), ..extent })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (users, pages) = (&mut self.slab.pages.lock().users, self.pages());
        users[pages.clone()].iter_mut().for_each(|users| *users -= 1);
        // Only the first and the last page can have other users.
        let start = pages.start + usize::from(users[pages.start] > 0);
        let end = pages.end - usize::from(users[pages.end - 1] > 0);
        if start < end {
            // SAFETY: no block in memory touches these pages, and the file has the bytes of those that are remapped.
            unsafe { self.slab.memory.drop_pages(self.slab.memory.span().part(start * PAGE, (end - start) * PAGE)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remapped_blocks_address_keeps_its_bytes_while_its_neighbours_are_written_remapped_and_freed() {
        let (arena, spill) = (Arena::default(), Spill::new(None, None));
        let lens = [100, 5000, 64, 70_000, SMALLEST_ALONE + 7, 3, 9000, 1];
        let mut blocks: Vec<_> = lens.iter().map(|&len| Some(arena.allocate(len).unwrap())).collect();
        let mut remapped = Vec::new();
        // SAFETY: each span is a live block's, or a remapped one's whose extent is kept.
        unsafe {
            for (round, at) in [1, 4, 2, 7, 5, 0].into_iter().enumerate() {
                blocks.iter().flatten().for_each(|block| block.span().as_mut().fill(round as u8 + 1));
                let block = blocks[at].take().unwrap();
                remapped.push((block.span(), block.remap(&spill).unwrap(), round as u8 + 1));
            }
            drop(blocks);
            for (span, extent, value) in remapped {
                let mut stored = vec![0; span.len];
                super::super::Home::File(extent.clone()).read(0, &mut stored).unwrap();
                assert!(span.as_ref().iter().chain(&stored).all(|byte| *byte == value));
            }
        }
    }
}
