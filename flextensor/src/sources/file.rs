//! Files of weights, read so that the page cache does not become a second copy of them.

use super::mapping::Mapping;
use super::memory::{HUGE_PAGE, PAGE};
use super::throttle::Throttle;
use super::version::Version;
use super::watch::{ReadLease, Watched};
use crate::atomic::descriptor_path;
use crate::error::{Error, Result};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use rustix::fs::{Advice, FallocateFlags, OFlags};
use rustix::process::{Resource, getrlimit};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek};
use std::num::NonZero;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

/// A file that grows is mapped in views of at least this size.
const SMALLEST_VIEW: u64 = 16 << 20;

/// How many peeks at a file are remembered.
const MOST_PEEKS: usize = 16 << 10;

pub type Peeked = [u8; 128];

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

/// Makes a file without a name.
pub type NewFile = Box<dyn Fn() -> Result<File> + Send + Sync>;

/// An open file. It stays the same file if its path is given to another.
pub struct DataFile {
    source: RwLock<Source>,
    path: PathBuf,
    is_direct: AtomicBool,
    keeps_pages: bool,
    /// The same file without direct I/O, once `write_soon` has been called.
    buffered: OnceLock<Option<File>>,
    throttle: Option<Arc<Throttle>>,
    /// `None` for a file that only we write.
    opened: Option<Version>,
    peeks: Mutex<FxHashMap<u64, Peeked>>,
}

struct Source {
    file: File,
    /// The latest that is known to have the contents that it was opened with; `None` if only we can write to it.
    version: Option<Version>,
    /// Its path at that time.
    name: Option<PathBuf>,
    /// Set while writers can be held up, with what makes the file for a copy.
    lease: Option<(ReadLease, NewFile)>,
    /// With their offsets in the file.
    views: Vec<(u64, Mapping)>,
}

impl DataFile {
    /// Reads fail once the file has been changed.
    pub fn open(path: &Path, caching: Caching, throttle: Option<Arc<Throttle>>) -> Result<Self> {
        // Without the flag, opening a pipe would wait for a writer.
        let file =
            rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, rustix::fs::Mode::empty());
        let file = File::from(file.map_err(Error::io("open", path))?);
        let metadata = file.metadata().map_err(Error::io("read", path))?;
        if !metadata.is_file() {
            return Err(Error::file(path, "is not a regular file"));
        }
        let mut file = Self::private(file, path, caching, throttle);
        file.opened = Some(metadata.into());
        let source = file.source.get_mut();
        (source.version, source.name) = (file.opened, name_of(&source.file));
        Ok(file)
    }

    /// Keeps the contents for ourselves if someone comes to change them: they wait while the file is copied to a new one.
    /// Where the kernel cannot make them wait, reads still fail after a change.
    pub fn guarded(mut self, new_file: NewFile) -> Arc<Self> {
        let source = self.source.get_mut();
        let is_unchanged = || Version::of(&source.file).ok() == source.version;
        source.lease = ReadLease::take(&source.file).filter(|_| is_unchanged()).map(|lease| (lease, new_file));
        let file = Arc::new(self);
        file.source.read().lease.iter().for_each(|(lease, _)| lease.report_to(Arc::downgrade(&file) as _));
        file
    }

    /// A file that only this process can reach. `path` names it in errors.
    pub fn private(file: File, path: &Path, caching: Caching, throttle: Option<Arc<Throttle>>) -> Self {
        let source = RwLock::new(Source { file, version: None, name: None, lease: None, views: Vec::new() });
        let (is_direct, keeps_pages) = (AtomicBool::new(false), caching == Caching::Keep);
        let this = Self {
            source,
            path: path.to_owned(),
            is_direct,
            keeps_pages,
            buffered: OnceLock::new(),
            throttle,
            opened: None,
            peeks: Mutex::default(),
        };
        this.set_direct(&this.source.read().file, caching == Caching::Bypass);
        this
    }

    fn set_direct(&self, file: &File, is_wanted: bool) {
        let is_set = rustix::fs::fcntl_setfl(file, if is_wanted { OFlags::DIRECT } else { OFlags::empty() }).is_ok();
        self.is_direct.store(is_wanted && is_set, Relaxed);
        if !self.is_direct() && !self.keeps_pages {
            // Read-ahead would leave pages behind that no read of ours drops.
            let _ = rustix::fs::fadvise(file, 0, None, Advice::Random);
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The length when the file was opened.
    pub fn len(&self) -> u64 {
        self.opened.map_or(0, |version| version.len)
    }

    /// Differs between files, and between the contents that one file has had.
    pub fn identity(&self) -> [u64; 7] {
        self.opened.map(|version| version.identity()).unwrap_or_default()
    }

    /// Whether reads need whole, aligned pages. That may stop being so, but never starts.
    pub fn is_direct(&self) -> bool {
        self.is_direct.load(Relaxed)
    }

    /// Some file systems accept direct I/O when a file is opened, and refuse each transfer. They get buffered I/O.
    fn transfer(&self, file: &File, mut transfer: impl FnMut() -> io::Result<()>) -> io::Result<()> {
        let was_direct = self.is_direct();
        match transfer() {
            Err(error) if was_direct && error.kind() == ErrorKind::InvalidInput => {
                self.set_direct(file, false);
                transfer()
            }
            outcome => outcome,
        }
    }

    /// Reads at least `needed` bytes at `offset`, and at most all of `buffer`. In a direct file the offset and both
    /// ends of the buffer must be page-aligned.
    pub fn read(&self, offset: u64, buffer: &mut [u8], needed: usize) -> Result<()> {
        let may_end = self.book(needed);
        let read = loop {
            let source = self.source.read();
            let read_at = |buffer: &mut [u8], at| source.file.read_at(buffer, at);
            let read = self.transfer(&source.file, || read_at_least(read_at, offset, buffer, needed));
            self.drop_cached(&source.file, offset, buffer.len());
            // Checked after the read: a writer changes the times before it changes the bytes.
            if source.version.is_none_or(|version| Version::of(&source.file).is_ok_and(|now| now == version)) {
                break read;
            }
            drop(source);
            self.account_for_change()?;
        };
        if let Some(may_end) = may_end {
            std::thread::sleep(may_end.saturating_duration_since(Instant::now()));
        }
        read.map_err(Error::io("read", &self.path))
    }

    /// What `read` gives, or gave earlier for this offset in a file that does not change.
    pub fn remembered(&self, offset: u64, read: impl FnOnce() -> Result<Peeked>) -> Result<Peeked> {
        if let Some(known) = self.peeks.lock().get(&offset) {
            return Ok(*known);
        }
        let (bytes, mut peeks) = (read()?, self.peeks.lock());
        (peeks.len() >= MOST_PEEKS).then(|| peeks.clear());
        Ok(*peeks.entry(offset).or_insert(bytes))
    }

    /// When a read of so many bytes that starts now may end, if the rate is limited.
    pub fn book(&self, bytes: usize) -> Option<Instant> {
        self.throttle.as_ref().map(|throttle| throttle.book(bytes))
    }

    /// Whether nobody else can change the bytes that a view shows.
    pub fn is_protected(&self) -> bool {
        let source = self.source.read();
        source.version.is_none() || source.lease.is_some()
    }

    /// Finds out whether the contents are still those that the file was opened with, and keeps them so if it can.
    fn account_for_change(&self) -> Result<()> {
        let source = &mut *self.source.write();
        let Some(known) = source.version else { return Ok(()) };
        let now = Version::of(&source.file).map_err(Error::io("read", &self.path))?;
        let name = name_of(&source.file);
        let was_renamed = name != source.name;
        if source.lease.as_ref().is_some_and(|(lease, _)| lease.is_undisturbed()) {
            (source.version, source.name) = (Some(now), name);
        } else if let Some((lease, new_file)) = source.lease.take() {
            let outcome = self.switch_to_copy(source, &lease, &new_file);
            outcome.err().into_iter().for_each(|error| tracing::warn!("{}", error.in_full()));
        } else if now == known || now.has_contents_of(&known, was_renamed) {
            (source.version, source.name) = (Some(now), name);
        } else {
            let change = if now.len < known.len { "truncated" } else { "changed" };
            return Err(Error::file(&self.path, format!("was {change} while in use")));
        }
        Ok(())
    }

    /// Goes on with a copy of the file, which is a reflink where the file system has those, and lets the writer in.
    fn switch_to_copy(&self, source: &mut Source, lease: &ReadLease, new_file: &NewFile) -> Result<()> {
        let (mut file, mut copy, was_direct) = (&source.file, new_file()?, self.is_direct());
        let _ = rustix::fs::fcntl_setfl(file, OFlags::empty());
        let copied = file.rewind().and_then(|()| io::copy(&mut file, &mut copy));
        self.set_direct(file, was_direct);
        copied.map_err(Error::io("keep a copy of", &self.path))?;
        let is_unchanged = Version::of(file).ok() == source.version;
        // SAFETY: the copy has the same bytes, and views are read-only.
        let moved = source.views.iter().try_for_each(|(offset, view)| unsafe { view.move_onto(&copy, *offset, false) });
        moved.map_err(Error::io("map", &self.path))?;
        // `touch` changes the times without waiting. A lease that has lasted shows that nobody wrote.
        if lease.end() || is_unchanged {
            self.set_direct(&copy, self.is_direct());
            // This starts the disk on the copy, whose pages can then be reclaimed.
            let _ = rustix::fs::fadvise(&copy, 0, None, Advice::DontNeed);
            (source.file, source.version) = (copy, None);
        }
        Ok(())
    }

    /// Where these bytes of the file can be read in memory, for as long as this value lives. `None` if the process has too
    /// little address space.
    pub fn address(&self, offset: u64, len: usize) -> Option<usize> {
        let find = |views: &[(u64, Mapping)]| {
            views.iter().rev().find_map(|(start, view)| {
                let skipped = offset.checked_sub(*start)? as usize;
                (skipped + len <= view.span().len).then(|| view.span().address + skipped)
            })
        };
        if let Some(address) = find(&self.source.read().views) {
            return Some(address);
        }
        // Each view of a file that grows is as large as all before it, so there are few.
        let start = if self.opened.is_some() { 0 } else { offset / PAGE as u64 * PAGE as u64 };
        let size = self.opened.map_or((offset - start + len as u64).max(start).max(SMALLEST_VIEW), |file| file.len);
        // Under `ulimit -v`, address space is what the budget is meant to save.
        if getrlimit(Resource::As).current.is_some_and(|limit| start + size > limit / 8) {
            return None;
        }
        let source = &mut *self.source.write();
        source.views.push((start, Mapping::view(&source.file, start, size as usize, false).ok()?));
        find(&source.views)
    }

    /// Takes the pages that direct reads have touched out of the process's memory.
    pub fn trim_views(&self) {
        // A copy may be under way, which takes long.
        if let Some(source) = self.source.try_read() {
            // SAFETY: views are read-only.
            source.views.iter().for_each(|(_, view)| unsafe { view.drop_pages(view.span()) });
        }
    }

    /// A view through which a private file can be written. The offset is a multiple of a page.
    pub fn writable_view(&self, offset: u64, len: usize) -> Result<Mapping> {
        Mapping::view(&self.source.read().file, offset, len, true).map_err(Error::io("map", &self.path))
    }

    /// Takes pages that have come into the page cache out again. With `are_written`, they go to the disk first.
    pub fn flush(&self, offset: u64, len: usize, are_written: bool) -> Result<()> {
        let file = &self.source.read().file;
        if are_written {
            file.sync_data().map_err(Error::io("write", &self.path))?;
        }
        if !self.keeps_pages {
            // Pages come and go in groups of up to a huge page.
            let start = offset / HUGE_PAGE as u64 * HUGE_PAGE as u64;
            let len = (offset + len as u64).next_multiple_of(HUGE_PAGE as u64) - start;
            let _ = rustix::fs::fadvise(file, start, NonZero::new(len), Advice::DontNeed);
        }
        Ok(())
    }

    /// Backs memory by this file, so that its pages can be dropped.
    ///
    /// # Safety
    ///
    /// As for [`Mapping::move_onto`].
    pub unsafe fn back(&self, memory: &Mapping, offset: u64) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { memory.move_onto(&self.source.read().file, offset, true) }.map_err(Error::io("map", &self.path))
    }

    /// Writes whole pages from page-aligned memory.
    pub fn write(&self, offset: u64, pages: &[u8]) -> Result<()> {
        let file = &self.source.read().file;
        self.transfer(file, || file.write_all_at(pages, offset)).map_err(Error::io("write", &self.path))?;
        if !self.is_direct() && !self.keeps_pages {
            // Dirty pages cannot be dropped.
            file.sync_data().map_err(Error::io("write", &self.path))?;
            self.drop_cached(file, offset, pages.len());
        }
        Ok(())
    }

    /// Like `write`, but does not wait for the disk. The next read of those pages does, and drops them from the page cache.
    pub fn write_soon(&self, offset: u64, pages: &[u8]) -> Result<()> {
        let reopen = || File::options().write(true).open(descriptor_path(&self.source.read().file)).ok();
        match self.buffered.get_or_init(reopen) {
            Some(file) => file.write_all_at(pages, offset).map_err(Error::io("write", &self.path)),
            None => self.write(offset, pages),
        }
    }

    /// Gives the disk a range back, where the file system can.
    pub fn free(&self, offset: u64, len: u64) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(&self.source.read().file, flags, offset, len);
    }

    fn drop_cached(&self, file: &File, offset: u64, len: usize) {
        if (!self.is_direct() || self.buffered.get().is_some()) && !self.keeps_pages {
            let start = offset / PAGE as u64 * PAGE as u64;
            let len = (offset + len as u64).next_multiple_of(PAGE as u64) - start;
            let _ = rustix::fs::fadvise(file, start, NonZero::new(len), Advice::DontNeed);
        }
    }
}

impl Watched for DataFile {
    fn check_lease(&self) {
        let is_broken = self.source.read().lease.as_ref().is_some_and(|(lease, _)| !lease.is_undisturbed());
        if is_broken {
            // If the contents are lost, the next read says so.
            let _ = self.account_for_change();
        }
    }
}

/// Where an open file is now.
fn name_of(file: &File) -> Option<PathBuf> {
    fs::read_link(descriptor_path(file)).ok()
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

    #[test]
    fn a_direct_read_that_the_file_system_refuses_is_made_again_with_buffers() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, b"some bytes").unwrap();
        let (data, mut buffer) = (DataFile::open(file.path(), Caching::Bypass, None).unwrap(), [0; 5]);
        // Every file system with direct I/O refuses this one, for its alignment, with the same error.
        data.read(5, &mut buffer, 5).unwrap();
        assert_eq!(&buffer, b"bytes");
    }

    #[test]
    fn without_a_lease_a_change_is_an_error_even_with_the_time_set_back_but_a_rename_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let [path, other] = ["file", "other"].map(|name| folder.path().join(name));
        fs::write(&path, "first").unwrap();
        let (data, modified) =
            (DataFile::open(&path, Caching::Keep, None).unwrap(), path.metadata().unwrap().modified());
        fs::rename(&path, &other).unwrap();
        data.read(0, &mut [0; 5], 5).unwrap();
        // Some file systems take their times from a clock that ticks every 10 ms.
        std::thread::sleep(std::time::Duration::from_millis(20));
        fs::write(&other, "later").unwrap();
        File::open(&other).unwrap().set_modified(modified.unwrap()).unwrap();
        assert!(data.read(0, &mut [0; 5], 5).unwrap_err().to_string().contains("was changed while in use"));
    }
}
