//! Reads users' text files.

use crate::error::{Error, Result};
use std::io::Read;
use std::path::Path;

/// The text of a file of at most `limit` bytes, without a byte order mark. `what` names such a file in the error.
pub fn read_text(path: &Path, limit: u64, what: &str) -> Result<String> {
    let too_long = || Error::file(path, format!("is longer than the limit of {} MiB for {what}", limit >> 20));
    let (file, mut text) = (std::fs::File::open(path).map_err(Error::io("open", path))?, String::new());
    if file.metadata().map_err(Error::io("read", path))?.len() > limit {
        return Err(too_long());
    }
    // A pipe or a device has no length to go by.
    if file.take(limit + 1).read_to_string(&mut text).map_err(Error::io("read", path))? as u64 > limit {
        return Err(too_long());
    }
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}
