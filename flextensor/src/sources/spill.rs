//! A private file for bytes that no checkpoint holds. It has no name, so it cannot outlive the process.

use super::file::{Caching, DataFile};
use super::home::{Extent, Home};
use super::memory::{Memory, PAGE, Span};
use super::throttle::Throttle;
use crate::error::{Error, Result};
use crate::fork;
use crate::residency::Region;
use crate::sync::Mutex;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

const TMPFS: u64 = 0x0102_1994;
const RAMFS: u64 = 0x8584_58f6;
const CHUNK: usize = 4 << 20;
/// Smaller changes, such as a row of a cache, may come by the thousand, and do not each wait for the disk.
const SMALLEST_AWAITED: usize = 64 << 10;

/// Supplies the bytes to be written in pieces, given where each starts.
pub type Fill<'a> = &'a mut dyn FnMut(usize, &mut [u8]) -> Result<()>;

pub struct Spill {
    directory: Option<PathBuf>,
    throttle: Option<Arc<Throttle>>,
    /// With a buffer for writing to it.
    open: Mutex<Option<(Arc<SpillFile>, Memory)>>,
}

struct SpillFile {
    data: Arc<DataFile>,
    space: Mutex<Space>,
    /// A forked child can read what was written before the fork, so that is never changed or freed afterwards.
    forks: u32,
}

#[derive(Default)]
struct Space {
    end: u64,
    /// Offsets by length, which is a power of two. Only what is written in a range takes room on the disk.
    free: FxHashMap<u64, Vec<u64>>,
}

/// A range of the file that is in use.
struct Reservation {
    file: Arc<SpillFile>,
    offset: u64,
    len: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.file.forks == fork::count() {
            self.file.data.free(self.offset, self.len);
            self.file.space.lock().free.entry(self.len).or_default().push(self.offset);
        }
    }
}

impl From<Reservation> for Extent {
    fn from(reservation: Reservation) -> Self {
        let extent = Self::new(reservation.file.data.clone(), reservation.offset);
        Self { reservation: Some(Arc::new(reservation)), ..extent }
    }
}

impl Spill {
    /// Makes no file until something is written.
    pub fn new(directory: Option<PathBuf>, throttle: Option<Arc<Throttle>>) -> Self {
        Self { directory, throttle, open: Mutex::default() }
    }

    /// A new file without a name in the folder for spilling, and that folder.
    pub fn new_file(&self) -> Result<(File, PathBuf)> {
        if let Some(directory) = &self.directory {
            let file = tempfile::tempfile_in(directory).map_err(Error::io("create a spill file in", directory))?;
            return Ok((file, directory.clone()));
        }
        let is_on_disk = |directory: &PathBuf| {
            rustix::fs::statfs(directory).is_ok_and(|system| ![TMPFS, RAMFS].contains(&(system.f_type as u64)))
        };
        let usual = [Some(std::env::temp_dir()), Some("/var/tmp".into()), std::env::home_dir(), Some(".".into())];
        let nowhere = || Error::Config("no temporary folder is on a disk; name one with `spill_dir`".into());
        (usual.into_iter().flatten().filter(is_on_disk))
            .find_map(|directory| Some((tempfile::tempfile_in(&directory).ok()?, directory)))
            .ok_or_else(nowhere)
    }

    /// What the disk that has the spill file can still take.
    pub fn free_bytes(&self) -> Result<u64> {
        let (file, directory) = self.new_file()?;
        let disk = rustix::fs::fstatvfs(file).map_err(Error::io("measure", &directory))?;
        Ok(disk.f_bavail * disk.f_frsize)
    }

    /// Stores `len` bytes.
    pub fn write(&self, len: usize, fill: Fill) -> Result<Extent> {
        let mut open = self.open.lock();
        let (file, buffer) = self.opened(&mut open)?;
        let reservation = file.reserve(len);
        write_pages(&reservation, 0..len, buffer, fill, DataFile::write).map(|()| reservation.into())
    }

    /// Stores `len` bytes, which `produce` writes in any order, each part at its offset.
    pub fn write_scattered(
        &self,
        len: usize,
        produce: impl FnOnce(&dyn Fn(u64, &[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<Extent> {
        let reservation = self.opened(&mut self.open.lock())?.0.reserve(len);
        let (data, start) = (&reservation.file.data, reservation.offset);
        produce(&|offset, bytes| data.write_soon(start + offset, bytes))?;
        data.flush(start, len, true).map(|()| reservation.into())
    }

    fn opened<'a>(&self, open: &'a mut Option<(Arc<SpillFile>, Memory)>) -> Result<&'a mut (Arc<SpillFile>, Memory)> {
        open.take_if(|(file, _)| file.forks != fork::count());
        if let Some(open) = open {
            return Ok(open);
        }
        let (forks, (file, directory)) = (fork::count(), self.new_file()?);
        let data = DataFile::private(file, &directory.join("(spill file)"), Caching::Bypass, self.throttle.clone());
        let file = SpillFile { data: Arc::new(data), space: Mutex::default(), forks };
        Ok(open.insert((Arc::new(file), Memory::pages(CHUNK)?)))
    }

    /// # Safety
    ///
    /// The span is host memory that stays alive.
    pub unsafe fn write_from(&self, from: Span) -> Result<Extent> {
        // SAFETY: passed on to the caller.
        self.write(from.len, &mut unsafe { copy_of(from) })
    }

    /// Whether an extent is one that `write` returned, and may still change.
    pub fn can_rewrite(extent: &Extent) -> bool {
        Self::reservation_of(extent).is_some()
    }

    fn reservation_of(extent: &Extent) -> Option<&Reservation> {
        extent
            .reservation
            .as_ref()
            .filter(|_| extent.conversion.is_none())?
            .downcast_ref::<Reservation>()
            .filter(|it| it.file.forks == fork::count())
    }

    /// Writes the pages of a region again, in an extent of `len` bytes. `false` if it may not change.
    pub fn rewrite(&self, extent: &Extent, len: usize, region: Region, fill: Fill) -> Result<bool> {
        let mut open = self.open.lock();
        let Some((reservation, (_, buffer))) = Self::reservation_of(extent).zip(open.as_mut()) else {
            return Ok(false);
        };
        for pages in region.rounded_runs(PAGE, len) {
            let write = if pages.len() < SMALLEST_AWAITED { DataFile::write_soon } else { DataFile::write };
            write_pages(reservation, pages, buffer, fill, write)?;
        }
        Ok(true)
    }

    /// A copy of a weight that may be changed.
    pub fn copy(&self, home: &Home, len: usize) -> Result<Home> {
        self.write(len, &mut |start, out| home.read(start, out)).map(Home::File)
    }
}

/// # Safety
///
/// The span is host memory that stays alive while the result is used.
pub unsafe fn copy_of(from: Span) -> impl FnMut(usize, &mut [u8]) -> Result<()> {
    move |start, out| {
        // SAFETY: by the contract.
        out.copy_from_slice(unsafe { from.part(start, out.len()).as_ref() });
        Ok(())
    }
}

/// `bytes` starts on a page.
fn write_pages(
    to: &Reservation,
    bytes: Range<usize>,
    buffer: &mut Memory,
    fill: Fill,
    write: fn(&DataFile, u64, &[u8]) -> Result<()>,
) -> Result<()> {
    bytes.clone().step_by(CHUNK).try_for_each(|start| {
        let piece = CHUNK.min(bytes.end - start);
        fill(start, &mut buffer.as_mut()[..piece])?;
        write(&to.file.data, to.offset + start as u64, &buffer.as_mut()[..piece.next_multiple_of(PAGE)])
    })
}

impl SpillFile {
    fn reserve(self: &Arc<Self>, len: usize) -> Reservation {
        let len = len.max(PAGE).next_power_of_two() as u64;
        let mut space = self.space.lock();
        let offset = space.free.get_mut(&len).and_then(Vec::pop).unwrap_or_else(|| {
            space.end += len;
            space.end - len
        });
        Reservation { file: self.clone(), offset, len }
    }
}
