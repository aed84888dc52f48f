//! A segment's file, and the kernel's lock on it: exclusive while it is filled, and shared while it is used. The lock
//! goes when its process does, so a file that can be locked exclusively has no users.

use crate::error::{Error, Result};
use rustix::fs::{Mode, OFlags};
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::xxh3_64;

pub const FOLDER: &str = "/dev/shm";

fn prefix() -> String {
    format!("flextensor-{}-", rustix::process::geteuid().as_raw())
}

/// Any name gives a file of its own in the folder.
pub fn path_of(name: &str) -> PathBuf {
    let plain: String = name.chars().filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c)).take(64).collect();
    Path::new(FOLDER).join(format!("{}{plain}-{:016x}", prefix(), xxh3_64(name.as_bytes())))
}

/// Dropping it removes the file, unless others have it locked.
pub struct Lock {
    pub file: File,
    pub path: PathBuf,
}

impl Lock {
    /// Opens a file that only this user can have written, making it if there is none. It is not locked yet.
    pub fn open(path: &Path, access: OFlags) -> Result<File> {
        let refused = || Error::file(path, "is not a private file of this user; remove it, or set `shm_namespace`");
        let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR).map_err(|error| {
            if fs::symlink_metadata(path).is_ok_and(|found| !is_private(&found)) {
                refused()
            } else {
                Error::io("open", path)(error)
            }
        })?);
        if is_private(&file.metadata().map_err(Error::io("open", path))?) { Ok(file) } else { Err(refused()) }
    }

    /// `false` if the lock is taken, or the file has been removed meanwhile.
    pub fn try_lock(&self, is_exclusive: bool) -> Result<bool> {
        match if is_exclusive { self.file.try_lock() } else { self.file.try_lock_shared() } {
            Ok(()) => Ok(self.file.metadata().map_err(Error::io("lock", &self.path))?.nlink() > 0),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(Error::io("lock", &self.path)(error)),
        }
    }
}

fn is_private(file: &fs::Metadata) -> bool {
    file.is_file() && file.uid() == rustix::process::geteuid().as_raw() && file.mode() & 0o077 == 0 && file.nlink() <= 1
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Of two that leave at once, at least one finds the other gone.
        let _ = self.file.unlock();
        if self.try_lock(true).unwrap_or(false) {
            let _ = fs::remove_file(&self.path);
        }
        // A child that is being started has a copy of the descriptor, which would keep the lock.
        let _ = self.file.unlock();
    }
}

/// Removes this user's segments whose processes were all killed.
pub fn sweep() {
    let entries = fs::read_dir(FOLDER).into_iter().flatten().flatten();
    for path in
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix())).map(|entry| entry.path())
    {
        drop(Lock::open(&path, OFlags::RDONLY).map(|file| Lock { file, path }));
    }
}
