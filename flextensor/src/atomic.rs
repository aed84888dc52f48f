//! Files that appear whole or not at all.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use tempfile::NamedTempFile;

/// A hidden file beside `path`, to be persisted as it. It has the permissions of the file that it will replace, or
/// else those of any new file.
pub fn partial_file(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let permissions = std::fs::metadata(path).map_or(Permissions::from_mode(0o666), |old| old.permissions());
    tempfile::Builder::new().permissions(permissions).tempfile_in(folder)
}
