//! Files of weights, read so that the page cache does not become a second copy of them.

use super::memory::PAGE;
use crate::error::{Error, Result};
use crate::sync::Mutex;
use rustix::fs::{Advice, FallocateFlags, OFlags};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::num::NonZero;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What reads do to the page cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Caching {
    /// Direct I/O, or `Drop` where the file system has none.
    Bypass,
    /// Buffered reads, after which the pages are dropped.
    Drop,
    /// Buffered reads.
    Keep,
}

/// Holds the reads of several files to one rate.
pub struct Throttle {
    bytes_per_second: f64,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second: bytes_per_second as f64, free_at: Mutex::new(Instant::now()) }
    }

    /// When a read of `bytes` that starts now may end.
    fn book(&self, bytes: usize) -> Instant {
        let mut free_at = self.free_at.lock();
        *free_at = Instant::now().max(*free_at) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        *free_at
    }
}

/// An open file. It stays the same file if its path is given to another.
pub struct DataFile {
    file: File,
    path: PathBuf,
    caching: Caching,
    throttle: Option<Arc<Throttle>>,
    /// Its length and time of change when it was opened; `None` for a file that only we write.
    version: Option<(u64, i64, i64)>,
}

impl DataFile {
    pub fn open(path: &Path, caching: Caching, throttle: Option<Arc<Throttle>>) -> Result<Self> {
        // Without the flag, opening a pipe would wait for a writer.
        let file =
            rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, rustix::fs::Mode::empty());
        let file = File::from(file.map_err(Error::io("open", path))?);
        if !file.metadata().map_err(Error::io("read", path))?.is_file() {
            return Err(Error::file(path, "is not a regular file"));
        }
        let mut file = Self::private(file, path, caching, throttle);
        file.version = Some(file.current_version()?);
        Ok(file)
    }

    /// A file that only this process can reach. `path` names it in errors.
    pub fn private(file: File, path: &Path, mut caching: Caching, throttle: Option<Arc<Throttle>>) -> Self {
        if caching == Caching::Bypass && rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_err() {
            caching = Caching::Drop;
        }
        if caching == Caching::Drop {
            // Read-ahead would leave pages behind that no read of ours drops.
            let _ = rustix::fs::fadvise(&file, 0, None, Advice::Random);
        }
        Self { file, path: path.to_owned(), caching, throttle, version: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The length when the file was opened.
    pub fn len(&self) -> u64 {
        self.version.map_or(0, |(len, ..)| len)
    }

    /// Differs between files, and between versions of one file.
    pub fn identity(&self) -> Result<[u64; 5]> {
        let metadata = self.file.metadata().map_err(Error::io("read", &self.path))?;
        let (len, seconds, nanoseconds) = self.version.unwrap_or_default();
        Ok([metadata.dev(), metadata.ino(), len, seconds as u64, nanoseconds as u64])
    }

    /// Whether reads need whole, aligned pages.
    pub fn is_direct(&self) -> bool {
        self.caching == Caching::Bypass
    }

    fn current_version(&self) -> Result<(u64, i64, i64)> {
        let metadata = self.file.metadata().map_err(Error::io("read", &self.path))?;
        Ok((metadata.len(), metadata.mtime(), metadata.mtime_nsec()))
    }

    /// Reads at least `needed` bytes at `offset`, and at most all of `buffer`. In a direct file the offset and both
    /// ends of the buffer must be page-aligned.
    pub fn read(&self, offset: u64, buffer: &mut [u8], needed: usize) -> Result<()> {
        let may_end = self.throttle.as_ref().map(|throttle| throttle.book(needed));
        let read = read_at_least(|buffer, at| self.file.read_at(buffer, at), offset, buffer, needed);
        if self.caching == Caching::Drop {
            self.drop_cached(offset, buffer.len());
        }
        // Checked after the read: a writer changes the time before it changes the bytes.
        if let Some(version) = self.version {
            match self.current_version()? {
                (len, ..) if len < version.0 => return Err(Error::file(&self.path, "was truncated while in use")),
                current if current != version => return Err(Error::file(&self.path, "was changed while in use")),
                _ => {}
            }
        }
        if let Some(may_end) = may_end {
            std::thread::sleep(may_end.saturating_duration_since(Instant::now()));
        }
        read.map_err(Error::io("read", &self.path))
    }

    /// Writes whole pages from page-aligned memory.
    pub fn write(&self, offset: u64, pages: &[u8]) -> Result<()> {
        self.file.write_all_at(pages, offset).map_err(Error::io("write", &self.path))?;
        if self.caching == Caching::Drop {
            // Dirty pages cannot be dropped.
            self.file.sync_data().map_err(Error::io("write", &self.path))?;
            self.drop_cached(offset, pages.len());
        }
        Ok(())
    }

    /// Gives the disk a range back, where the file system can.
    pub fn free(&self, offset: u64, len: u64) {
        let _ = rustix::fs::fallocate(&self.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
    }

    fn drop_cached(&self, offset: u64, len: usize) {
        let start = offset / PAGE as u64 * PAGE as u64;
        let len = (offset + len as u64).next_multiple_of(PAGE as u64) - start;
        let _ = rustix::fs::fadvise(&self.file, start, NonZero::new(len), Advice::DontNeed);
    }
}

fn read_at_least(
    mut read_at: impl FnMut(&mut [u8], u64) -> io::Result<usize>,
    offset: u64,
    buffer: &mut [u8],
    needed: usize,
) -> io::Result<()> {
    let mut done = 0;
    while done < needed {
        match read_at(&mut buffer[done..], offset + done as u64) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => done += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partial_and_interrupted_reads_are_continued() {
        let data: Vec<u8> = (0..=255).collect();
        let mut calls = 0;
        let mut stutter = |buffer: &mut [u8], at: u64| {
            calls += 1;
            if calls % 2 == 0 {
                return Err(ErrorKind::Interrupted.into());
            }
            let count = buffer.len().min(7).min(data.len() - at as usize);
            buffer[..count].copy_from_slice(&data[at as usize..][..count]);
            Ok(count)
        };
        let mut buffer = [0; 300];
        read_at_least(&mut stutter, 5, &mut buffer, 251).unwrap();
        assert_eq!(buffer[..251], data[5..]);
        let error = read_at_least(&mut stutter, 5, &mut buffer, 252).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
    }
}
