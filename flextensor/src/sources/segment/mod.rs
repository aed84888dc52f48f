//! Weights in shared memory, so that processes keep one copy. The first to come fills the segment; the others wait.
//!
//! A segment is a label, then the weights, then the first process's profile once it has one.

mod label;
mod lock;

use super::home::{Home, HostBytes};
use super::memory::{PAGE, Span};
use super::{Pool, Supply};
use crate::error::{Error, Result};
use bytesize::ByteSize;
use label::Label;
use lock::Lock;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, OFlags};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use xxhash_rust::xxh3::xxh3_64;

const POLL_INTERVAL: Duration = Duration::from_millis(5);
const ALIGNMENT: usize = 512;
const LONGEST_NOTE: u64 = 256 << 20;

/// What a process asks of a segment.
pub struct Request<'a> {
    pub name: &'a str,
    /// Equal only for the same weights in the same order.
    pub identity: u128,
    /// Each weight's home and length.
    pub weights: &'a [(Home, usize)],
    pub timeout: Duration,
    /// Whether this process may write to its mapping. The pages that it writes become its own.
    pub is_writable: bool,
}

pub struct Segment {
    // Unmapped before it is unlocked, since the next process to lock it may truncate it.
    mapping: MmapRaw,
    lock: Lock,
    /// Only the process that filled it can write to it.
    writer: Option<File>,
    /// Where each weight is, if it is there.
    pub offsets: Vec<Option<usize>>,
}

impl HostBytes for Segment {
    fn span(&self) -> Span {
        Span { address: self.mapping.as_ptr() as usize, len: self.mapping.len() }
    }

    fn is_shared(&self) -> bool {
        true
    }
}

impl Segment {
    /// Attaches to a segment, or makes it of the weights that `choose` marks.
    pub fn open(request: &Request, mut choose: impl FnMut() -> Result<Vec<bool>>) -> Result<Self> {
        lock::sweep();
        let (path, began) = (lock::path_of(request.name), Instant::now());
        loop {
            let lock = Lock { file: Lock::open(&path, OFlags::RDONLY | OFlags::CREATE)?, path: path.clone() };
            let writer = if lock.try_lock(true)? { Some(fill(&lock, request, &choose()?)?) } else { None };
            if lock.try_lock(false)? {
                let mut start = vec![0; label::len(request.weights.len())];
                let len = lock.file.read_at(&mut start, 0).map_err(Error::io("read", &path))?;
                match label::read(&start[..len], request.identity, request.weights.len()) {
                    Label::Whole(has) => return Self::map(lock, writer, request, &has),
                    Label::Unfit(why) => {
                        return Err(Error::file(&path, format!("{why}; choose another `shm_namespace`")));
                    }
                    Label::Missing => {}
                }
            }
            drop(lock);
            if began.elapsed() >= request.timeout {
                let seconds = request.timeout.as_secs_f64();
                return Err(Error::file(&path, format!("was not filled within {seconds} s; see `shm_wait_timeout`")));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn map(lock: Lock, writer: Option<File>, request: &Request, has: &[bool]) -> Result<Self> {
        let (offsets, len) = lay_out(request, has);
        if lock.file.metadata().map_err(Error::io("read", &lock.path))?.len() < len as u64 {
            return Err(Error::file(&lock.path, "has been truncated"));
        }
        let mut options = MmapOptions::new();
        let options = options.len(len).no_reserve_swap();
        let mapping = if request.is_writable {
            // SAFETY: our lock keeps every other process of ours from changing the weights, and other users cannot.
            unsafe { options.map_copy(&lock.file) }.map(Into::into)
        } else {
            options.map_raw_read_only(&lock.file)
        };
        Ok(Self { mapping: mapping.map_err(Error::io("map", &lock.path))?, lock, writer, offsets })
    }

    /// Leaves text for processes that come later, if this one filled the segment.
    pub fn write_note(&self, text: &str) {
        let note =
            [&(text.len() as u64).to_le_bytes(), &xxh3_64(text.as_bytes()).to_le_bytes(), text.as_bytes()].concat();
        // Without it, they measure for themselves.
        let _ = self.writer.as_ref().map(|writer| writer.write_all_at(&note, self.mapping.len() as u64));
    }

    /// `None` if there is none, or it is being written.
    pub fn read_note(&self) -> Option<String> {
        let (mut words, start) = ([[0; 8]; 2], self.mapping.len() as u64);
        self.lock.file.read_exact_at(words.as_flattened_mut(), start).ok()?;
        let [len, sum] = words.map(u64::from_le_bytes);
        let mut text = vec![0; (len <= LONGEST_NOTE).then_some(len as usize)?];
        self.lock.file.read_exact_at(&mut text, start + 16).ok()?;
        String::from_utf8(text).ok().filter(|text| xxh3_64(text.as_bytes()) == sum)
    }
}

/// The offsets of the weights, and their end.
fn lay_out(request: &Request, has: &[bool]) -> (Vec<Option<usize>>, usize) {
    let mut end = label::len(has.len());
    let mut place = |len: usize| {
        end = end.next_multiple_of(ALIGNMENT) + len;
        end - len
    };
    let offsets = request.weights.iter().zip(has).map(|((_, len), has)| has.then(|| place(*len))).collect();
    (offsets, end.next_multiple_of(PAGE))
}

fn fill(lock: &Lock, request: &Request, has: &[bool]) -> Result<File> {
    let ((offsets, len), path) = (lay_out(request, has), &lock.path);
    let writer = Lock::open(path, OFlags::RDWR | OFlags::TRUNC)?;
    // Taking every page now makes a full folder an error here, and not a SIGBUS later.
    match rustix::io::retry_on_intr(|| rustix::fs::fallocate(&writer, FallocateFlags::empty(), 0, len as u64)) {
        Err(rustix::io::Errno::NOSPC) => {
            let free = rustix::fs::statvfs(lock::FOLDER).map_or(0, |folder| folder.f_bavail * folder.f_frsize);
            let (needed, free) = (ByteSize(len as u64), ByteSize(free));
            let problem = format!(
                "is too small: the weights need {needed}, and {free} is free; give a container more with `--shm-size`"
            );
            return Err(Error::file(lock::FOLDER.as_ref(), problem));
        }
        outcome => outcome.map_err(Error::io("allocate", path))?,
    }
    let mapping = MmapOptions::new().len(len).populate().map_raw(&writer).map_err(Error::io("map", path))?;
    let whole = Span { address: mapping.as_mut_ptr() as usize, len };
    let jobs = request.weights.iter().zip(offsets).filter_map(|((home, len), offset)| {
        // SAFETY: the parts are disjoint, and the mapping outlives the wait for the jobs.
        Some(unsafe { Supply::Stored(home.clone()).jobs(whole.part(offset?, *len)) })
    });
    Pool::new("flextensor-share", 4).run(jobs.flatten().collect())?;
    writer.write_all_at(&label::write(request.identity, has), 0).map_err(Error::io("write", path))?;
    Ok(writer)
}
