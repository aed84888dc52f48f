//! Tells whether a file still holds what it did.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;

/// A file at one moment. Anyone can set the time of modification back, as `cp -p` and `tar` do, but not that of change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Version {
    inode: [u64; 2],
    pub len: u64,
    modified: [i64; 2],
    changed: [i64; 2],
    links: u64,
}

impl Version {
    pub fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(Self::from)
    }

    /// Differs between files, and between the contents that one file has had.
    pub fn identity(&self) -> [u64; 7] {
        let [modified, changed] = [self.modified, self.changed].map(|time| time.map(i64::cast_unsigned));
        [self.inode[0], self.inode[1], self.len, modified[0], modified[1], changed[0], changed[1]]
    }

    /// Whether all that differs is explained by a link, an unlink or a rename, which set the time of change too.
    pub fn has_contents_of(&self, earlier: &Self, was_renamed: bool) -> bool {
        (self.len, self.modified) == (earlier.len, earlier.modified) && (self.links != earlier.links || was_renamed)
    }
}

impl From<Metadata> for Version {
    fn from(file: Metadata) -> Self {
        Self {
            inode: [file.dev(), file.ino()],
            len: file.len(),
            modified: [file.mtime(), file.mtime_nsec()],
            changed: [file.ctime(), file.ctime_nsec()],
            links: file.nlink(),
        }
    }
}
