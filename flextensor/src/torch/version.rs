//! libtorch's types change their layout between versions, so the one that is loaded must be the one built against.

use super::ffi;
use crate::error::{Error, Result};

pub fn check_version() -> Result<()> {
    let (mut built, mut loaded) = (0, 0);
    // SAFETY: it only writes the two numbers.
    unsafe { ffi::ft_versions(&mut built, &mut loaded) };
    let [built, loaded] = [built, loaded].map(|version| format!("{}.{}", version >> 56, version >> 48 & 0xff));
    if built == loaded {
        return Ok(());
    }
    Err(Error::Torch(format!(
        "this program was built for version {built}, but {loaded} is loaded; put the lib folder of {built} first in LD_LIBRARY_PATH"
    )))
}
