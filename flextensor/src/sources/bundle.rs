//! Reads tiny weights together, since a read of 4 KiB costs nearly as much as one of 256.

use super::form::{Form, Supply};
use super::home::{BOUNCE, Extent, Home};
use super::memory::Span;
use crate::error::Result;
use std::sync::Arc;

/// Weights nearer to each other than this are fetched by one read.
const LARGEST_GAP: u64 = 128 << 10;

/// Below this size a weight fits into one read, from whatever dtype it is converted.
pub const TINY: usize = BOUNCE / 32;

/// Fills each span with its form, which is [`TINY`].
///
/// # Safety
///
/// The spans are host memory that nothing else uses.
pub unsafe fn read_bundle<'a>(weights: impl Iterator<Item = &'a (Arc<Form>, Span)>) -> Result<()> {
    let mut extents = Vec::new();
    for (form, into) in weights {
        match form.supply() {
            // SAFETY: by the contract.
            Supply::Stored(Home::File(extent)) => extents.push((extent, unsafe { into.as_mut() })),
            // SAFETY: by the contract.
            supply => unsafe { supply.jobs(*into) }.into_iter().try_for_each(|job| job())?,
        }
    }
    extents.sort_unstable_by_key(|(extent, _)| (Arc::as_ptr(&extent.file), extent.offset));
    let mut left = &mut extents[..];
    while !left.is_empty() {
        let (first, (count, len)) = (left[0].0.clone(), one_read(left));
        assert!(count > 0, "a tiny weight fits into one read");
        let near;
        (near, left) = left.split_at_mut(count);
        first.bounce(0, len, |bytes| {
            near.iter_mut()
                .try_for_each(|(extent, out)| extent.decode(&bytes[(extent.offset - first.offset) as usize..], out))
        })?;
    }
    Ok(())
}

/// How many of these sorted extents the next read serves, and its length.
fn one_read(extents: &[(Extent, &mut [u8])]) -> (usize, usize) {
    let (first, mut len) = (&extents[0].0, 0);
    let joins = |(extent, out): &&(Extent, &mut [u8])| {
        let start = extent.offset.wrapping_sub(first.offset);
        let is_near = Arc::ptr_eq(&extent.file, &first.file) && start <= len as u64 + LARGEST_GAP;
        let end = is_near.then(|| start as usize + extent.stored_len(out.len())).filter(|end| *end <= BOUNCE);
        end.inspect(|end| len = len.max(*end)).is_some()
    };
    (extents.iter().take_while(joins).count(), len)
}
