//! Files that appear whole or not at all, and leave nothing behind if the process is killed.

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::TempPath;

/// A file that must have a name before it is whole gets one like this, and is locked while its writer lives.
const PREFIX: &str = ".flextensor-partial-";

/// A file that is being written. It has no name, if the file system allows that.
pub struct PartialFile {
    pub file: File,
    name: Option<TempPath>,
    path: PathBuf,
}

impl PartialFile {
    /// It gets the permissions of the file that it will replace, or else those of any new file.
    pub fn create(path: &Path) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let (file, name) = match rustix::fs::open(folder_of(path), flags, Mode::from_raw_mode(0o666)) {
            Ok(file) => (file.into(), None),
            Err(_) => {
                sweep(folder_of(path));
                let mut builder = tempfile::Builder::new();
                let named = builder.prefix(PREFIX).permissions(Permissions::from_mode(0o666));
                let (file, name) = named.tempfile_in(folder_of(path))?.into_parts();
                (file, Some(name))
            }
        };
        // A file system without locks cannot be swept either.
        let _ = File::try_lock(&file);
        if let Ok(old) = fs::metadata(path) {
            file.set_permissions(old.permissions())?;
        }
        Ok(Self { file, name, path: path.to_owned() })
    }

    /// Gives the file its name.
    pub fn persist(self) -> io::Result<File> {
        let unnamed = descriptor_path(&self.file);
        let link = |name: &Path| Ok(rustix::fs::linkat(CWD, &unnamed, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        let name = match self.name {
            Some(name) => Some(name),
            // A link cannot replace a file, so that takes a rename.
            None if link(&self.path).is_err() => {
                sweep(folder_of(&self.path));
                Some(tempfile::Builder::new().prefix(PREFIX).make_in(folder_of(&self.path), link)?.into_temp_path())
            }
            None => None,
        };
        name.map_or(Ok(()), |name| name.persist(&self.path))?;
        let _ = self.file.unlock();
        Ok(self.file)
    }
}

/// A path to an open file, even if it has no name.
pub fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Removes the partial files whose writers were killed. A writer locks its file before it writes to it.
fn sweep(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())) {
        let is_written = entry.metadata().is_ok_and(|found| found.is_file() && found.size() > 0);
        if is_written && File::open(entry.path()).is_ok_and(|file| file.try_lock_shared().is_ok()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replacing_a_file_removes_a_dead_writers_partial_file_and_spares_a_live_ones() {
        let folder = tempfile::tempdir().unwrap();
        let [target, dead, live] =
            ["target".into(), format!("{PREFIX}dead"), format!("{PREFIX}live")].map(|name| folder.path().join(name));
        [&target, &dead, &live].iter().for_each(|path| fs::write(path, "old").unwrap());
        let writer = File::open(&live).unwrap();
        writer.lock().unwrap();
        PartialFile::create(&target).unwrap().persist().unwrap();
        assert!(fs::read(&target).unwrap().is_empty() && !dead.exists() && live.exists());
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}
