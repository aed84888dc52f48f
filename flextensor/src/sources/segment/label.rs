//! What a segment says of itself: a mark, the format, the identity of its weights, a flag for each, and a checksum.
//! It is written last, so a segment that has one is whole.
#![forbid(unsafe_code)]

use xxhash_rust::xxh3::xxh3_64;

const MARK: &[u8; 8] = b"flextens";
const FORMAT: u32 = 1;
const FIXED: usize = 8 + 4 + 16;

#[derive(Debug, PartialEq, Eq)]
pub enum Label {
    /// Whether each weight is in the segment.
    Whole(Vec<bool>),
    Missing,
    /// Why the segment cannot be used.
    Unfit(&'static str),
}

pub fn len(weights: usize) -> usize {
    FIXED + weights + 8
}

pub fn write(identity: u128, has: &[bool]) -> Vec<u8> {
    let mut bytes = [&MARK[..], &FORMAT.to_le_bytes(), &identity.to_le_bytes()].concat();
    bytes.extend(has.iter().map(|&has| u8::from(has)));
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    bytes
}

/// `bytes` is the start of a segment that should be of these weights.
pub fn read(bytes: &[u8], identity: u128, weights: usize) -> Label {
    let Some(fixed) = bytes.first_chunk::<FIXED>().filter(|fixed| fixed.starts_with(MARK)) else {
        return Label::Missing;
    };
    if fixed[8..12] != FORMAT.to_le_bytes() {
        return Label::Unfit("is in use by another version of flextensor");
    }
    if fixed[12..] != identity.to_le_bytes() {
        return Label::Unfit("holds other weights, or the same in another dtype or for another kind of device");
    }
    match bytes.get(..len(weights)).and_then(<[u8]>::split_last_chunk) {
        Some((label, sum)) if xxh3_64(label).to_le_bytes() == *sum => {
            Label::Whole(label[FIXED..].iter().map(|&has| has != 0).collect())
        }
        _ => Label::Missing,
    }
}
