//! The place from which a weight's bytes can always be had again.

use super::exit;
use super::file::{DataFile, Peeked};
use super::memory::{Memory, PAGE, Span};
use crate::error::Result;
use std::any::Any;
use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use tch::{Device, Kind, Tensor};

/// Bytes that an unaligned read passes through at a time. It stays in the processor's cache.
pub const BOUNCE: usize = crate::codec::PIECE;
/// libtorch converts this many elements without starting threads.
const SERIAL_ELEMENTS: usize = 16 << 10;

/// Host memory that holds a weight. Bytes change only when those that an operator wrote are passed on.
pub trait HostBytes: Send + Sync {
    fn span(&self) -> Span;

    /// Where a GPU's kernels can read it, if they can.
    fn mapped(&self) -> Option<usize> {
        None
    }

    /// Whether other processes have the same pages, so that it is used where it lies and never copied.
    fn is_shared(&self) -> bool {
        false
    }
}

impl HostBytes for Memory {
    fn span(&self) -> Span {
        self.span()
    }
}

/// Some bytes of other memory, such as one weight in a segment.
pub struct Part {
    pub whole: Arc<dyn HostBytes>,
    pub offset: usize,
    pub len: usize,
}

impl HostBytes for Part {
    fn span(&self) -> Span {
        self.whole.span().part(self.offset, self.len)
    }

    fn mapped(&self) -> Option<usize> {
        self.whole.mapped().map(|address| address + self.offset)
    }

    fn is_shared(&self) -> bool {
        self.whole.is_shared()
    }
}

/// A change of dtype on the way from a file.
#[derive(Debug, Clone, Copy)]
pub struct Conversion {
    pub from: Kind,
    pub to: Kind,
}

/// A range of a file.
#[derive(Clone)]
pub struct Extent {
    pub file: Arc<DataFile>,
    pub offset: u64,
    pub conversion: Option<Conversion>,
    /// Keeps a range of the spill file for as long as it lives.
    pub reservation: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Clone)]
pub enum Home {
    File(Extent),
    Memory(Arc<dyn HostBytes>),
}

impl Home {
    /// The home of some of the weight's bytes, which are whole elements.
    pub fn part(&self, bytes: Range<usize>) -> Self {
        match self {
            Self::Memory(whole) => {
                Self::Memory(Arc::new(Part { whole: whole.clone(), offset: bytes.start, len: bytes.len() }))
            }
            Self::File(whole) => {
                Self::File(Extent { offset: whole.offset + whole.stored_len(bytes.start) as u64, ..whole.clone() })
            }
        }
    }

    /// Fills `out` with the weight's bytes from `start` on.
    pub fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        match self {
            Self::Memory(memory) => {
                // SAFETY: `memory` keeps it alive, and bytes that an operator needs are not written meanwhile.
                out.copy_from_slice(unsafe { memory.span().part(start, out.len()).as_ref() });
                Ok(())
            }
            Self::File(extent) => extent.read(start, out),
        }
    }

    /// A few bytes from `start` on. Those of a checkpoint are remembered, since whoever asks tends to ask again.
    pub fn peek(&self, start: usize) -> Result<Peeked> {
        let read = || Ok([0; _]).and_then(|mut bytes: Peeked| self.read(start, &mut bytes).map(|()| bytes));
        match self {
            Self::File(Extent { file, offset, conversion: None, reservation: None }) => {
                file.remembered(offset + start as u64, read)
            }
            _ => read(),
        }
    }

    /// The whole weight, which has this shape and dtype, as a new tensor on the CPU.
    pub fn to_tensor(&self, shape: &[i64], kind: Kind) -> Result<Tensor> {
        let tensor = Tensor::f_empty(shape, (kind, Device::Cpu))?;
        let len = tensor.numel() * kind.elt_size_in_bytes();
        if len > 0 {
            // SAFETY: the tensor is new and contiguous.
            self.read(0, unsafe { Span { address: tensor.data_ptr() as usize, len }.as_mut() })?;
        }
        Ok(tensor)
    }

    /// Lends `len` bytes from `start` on, at most a piece, with as little copying as the home allows.
    pub fn lend(&self, start: usize, len: usize, take: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        match self {
            // SAFETY: `memory` keeps it alive, and bytes that an operator needs are not written meanwhile.
            Self::Memory(memory) => take(unsafe { memory.span().part(start, len).as_ref() }),
            Self::File(extent) if extent.conversion.is_none() => extent.bounce(start, len, take),
            Self::File(extent) => {
                let mut converted = Memory::new(len)?;
                extent.read(start, converted.as_mut())?;
                take(converted.as_mut())
            }
        }
    }
}

impl Extent {
    pub fn new(file: Arc<DataFile>, offset: u64) -> Self {
        Self { file, offset, conversion: None, reservation: None }
    }

    /// The same bytes, which a write to the weight then leaves alone: it gets a new home.
    pub fn frozen(self) -> Self {
        Self { reservation: Some(Arc::new(self.reservation)), ..self }
    }

    /// The bytes of the file that give `len` bytes of the weight.
    pub(super) fn stored_len(&self, len: usize) -> usize {
        self.conversion.map_or(len, |Conversion { from, to }| len / to.elt_size_in_bytes() * from.elt_size_in_bytes())
    }

    fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        if self.conversion.is_none() && !self.file.is_direct() {
            return self.file.read(self.offset + start as u64, out, out.len());
        }
        // A view in a narrower dtype may begin or end inside an element.
        let element = self.conversion.map_or(1, |conversion| conversion.to.elt_size_in_bytes());
        if !(start | out.len()).is_multiple_of(element) {
            let mut whole = vec![0; (start % element + out.len()).next_multiple_of(element)];
            self.read(start - start % element, &mut whole)?;
            out.copy_from_slice(&whole[start % element..][..out.len()]);
            return Ok(());
        }
        let piece = BOUNCE / self.stored_len(BOUNCE).div_ceil(BOUNCE);
        (out.chunks_mut(piece).zip((start..).step_by(piece))).try_for_each(|(out, start)| {
            self.bounce(self.stored_len(start), self.stored_len(out.len()), |bytes| self.decode(bytes, out))
        })
    }

    /// Fills `out` from the first of these bytes of the file.
    pub(super) fn decode(&self, bytes: &[u8], out: &mut [u8]) -> Result<()> {
        let bytes = &bytes[..self.stored_len(out.len())];
        let Some(Conversion { from, to }) = self.conversion else {
            out.copy_from_slice(bytes);
            return Ok(());
        };
        let [from_size, to_size] = [from, to].map(|kind| SERIAL_ELEMENTS * kind.elt_size_in_bytes());
        bytes.chunks(from_size).zip(out.chunks_mut(to_size)).try_for_each(|(bytes, out)| convert(bytes, from, out, to))
    }

    /// Lends `len` bytes, at most `BOUNCE`, from `start` in the extent.
    pub(super) fn bounce(&self, start: usize, len: usize, take: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        thread_local!(static BUFFER: RefCell<Option<Memory>> = const { RefCell::new(None) });
        BUFFER.with_borrow_mut(|buffer| {
            let buffer = match buffer {
                Some(buffer) => buffer.as_mut(),
                None => buffer.insert(Memory::pages(BOUNCE + PAGE)?).as_mut(),
            };
            let offset = self.offset + start as u64;
            let skew = offset as usize % PAGE;
            self.file.read(offset - skew as u64, &mut buffer[..(skew + len).next_multiple_of(PAGE)], skew + len)?;
            take(&buffer[skew..skew + len])
        })
    }
}

/// Converts with libtorch, so that the bits are those of `to_kind`.
fn convert(bytes: &[u8], from: Kind, out: &mut [u8], to: Kind) -> Result<()> {
    let _in_libtorch = exit::hold_off();
    let count = [(bytes.len() / from.elt_size_in_bytes()) as i64];
    // The file's bytes may be misaligned, so they are copied first.
    let source = Tensor::f_from_data_size(bytes, &count, from)?;
    // SAFETY: `out` holds `count` aligned elements, and outlives the tensor.
    let mut target = unsafe { Tensor::f_from_blob(out.as_mut_ptr(), &count, &[1], to, Device::Cpu)? };
    Ok(target.f_copy_(&source)?)
}
