//! A private file for bytes that no checkpoint holds. It has no name, so it cannot outlive the process.

use super::file::{Caching, DataFile, Throttle};
use super::home::Extent;
use super::memory::{Memory, PAGE};
use crate::error::{Error, Result};
use crate::sync::Mutex;
use rustc_hash::FxHashMap;
use std::path::PathBuf;
use std::sync::Arc;

const TMPFS: u64 = 0x0102_1994;
const RAMFS: u64 = 0x8584_58f6;
const CHUNK: usize = 4 << 20;

pub struct Spill {
    directory: Option<PathBuf>,
    throttle: Option<Arc<Throttle>>,
    open: Mutex<Option<(Arc<DataFile>, Memory)>>,
    space: Arc<Mutex<Space>>,
}

#[derive(Default)]
struct Space {
    end: u64,
    /// Offsets by length, which is a power of two. Only what is written in a range takes room on the disk.
    free: FxHashMap<u64, Vec<u64>>,
}

struct Lease {
    file: Arc<DataFile>,
    space: Arc<Mutex<Space>>,
    offset: u64,
    len: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.file.free(self.offset, self.len);
        self.space.lock().free.entry(self.len).or_default().push(self.offset);
    }
}

impl Spill {
    /// Makes no file until something is written.
    pub fn new(directory: Option<PathBuf>, throttle: Option<Arc<Throttle>>) -> Self {
        Self { directory, throttle, open: Mutex::default(), space: Arc::default() }
    }

    fn create(&self) -> Result<Arc<DataFile>> {
        let is_on_disk = |directory: &PathBuf| {
            rustix::fs::statfs(directory).is_ok_and(|system| ![TMPFS, RAMFS].contains(&(system.f_type as u64)))
        };
        let (file, directory) = match &self.directory {
            Some(directory) => (
                tempfile::tempfile_in(directory).map_err(Error::io("create a spill file in", directory))?,
                directory.clone(),
            ),
            None => {
                let usual =
                    [Some(std::env::temp_dir()), Some("/var/tmp".into()), std::env::home_dir(), Some(".".into())];
                let mut on_disk = usual.into_iter().flatten().filter(is_on_disk);
                let nowhere = || Error::Config("no temporary folder is on a disk; name one with `spill_dir`".into());
                on_disk
                    .find_map(|directory| Some((tempfile::tempfile_in(&directory).ok()?, directory)))
                    .ok_or_else(nowhere)?
            }
        };
        Ok(Arc::new(DataFile::private(file, &directory.join("(spill file)"), Caching::Bypass, self.throttle.clone())))
    }

    /// Stores `len` bytes, which `fill` supplies in pieces, given where each starts.
    pub fn write(&self, len: usize, mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>) -> Result<Extent> {
        let mut open = self.open.lock();
        let (file, buffer) = match &mut *open {
            Some(open) => open,
            None => open.insert((self.create()?, Memory::pages(CHUNK)?)),
        };
        let lease = self.reserve(file, len.next_multiple_of(PAGE).next_power_of_two() as u64);
        for start in (0..len).step_by(CHUNK) {
            let piece = CHUNK.min(len - start);
            fill(start, &mut buffer.as_mut()[..piece])?;
            file.write(lease.offset + start as u64, &buffer.as_mut()[..piece.next_multiple_of(PAGE)])?;
        }
        Ok(Extent { file: file.clone(), offset: lease.offset, conversion: None, lease: Some(Arc::new(lease)) })
    }

    fn reserve(&self, file: &Arc<DataFile>, len: u64) -> Lease {
        let mut space = self.space.lock();
        let offset = space.free.get_mut(&len).and_then(Vec::pop).unwrap_or_else(|| {
            space.end += len;
            space.end - len
        });
        Lease { file: file.clone(), space: self.space.clone(), offset, len }
    }
}
