//! One form of one weight, raw or packed, as a device fetches it.

use super::cache::Cached;
use super::home::{Extent, Home, HostBytes};
use super::memory::Span;
use super::pool::Job;
use super::spill::Spill;
use crate::codec::{self, Isa, Layout, PIECE, Scan, Shape, Sink};
use crate::error::Result;
use crate::sync::Mutex;
use std::sync::Arc;

/// Bytes that one job moves.
pub const STRETCH: usize = 8 << 20;

pub struct Form {
    pub len: usize,
    origin: Origin,
    /// A copy from which a GPU can fetch directly.
    pub mirror: Mutex<Option<Arc<dyn HostBytes>>>,
}

enum Origin {
    /// With a copy in the spill file, if the home has the bytes at an offset from which they cannot be read straight in.
    Raw(Mutex<Home>, Option<Box<Extent>>),
    Packed(Box<Packed>),
}

/// Without a cache, or once the cache is gone, the raw form is encoded on the way.
struct Packed {
    raw: Arc<Form>,
    shape: Shape,
    cached: Option<Cached>,
}

/// Where one fetch gets its bytes.
#[derive(Clone)]
pub enum Supply {
    Stored(Home),
    Encoded(Home, Arc<Shape>),
}

impl Form {
    pub fn raw(home: Home, len: usize) -> Arc<Self> {
        let mirror = match &home {
            Home::Memory(memory) if memory.is_shared() || memory.mapped().is_some() => Some(memory.clone()),
            _ => None,
        };
        Arc::new(Self { len, origin: Origin::Raw(Mutex::new(home), None), mirror: Mutex::new(mirror) })
    }

    /// Whether each fetch reads it from a checkpoint, at an offset that is no multiple of `alignment`.
    pub fn is_misaligned(&self, alignment: usize) -> bool {
        let is_off = |extent: Extent| extent.conversion.is_none() && !extent.offset.is_multiple_of(alignment as u64);
        !self.has_aligned_copy() && self.in_checkpoint().is_some_and(is_off)
    }

    pub fn has_aligned_copy(&self) -> bool {
        matches!(self.origin, Origin::Raw(_, Some(_)))
    }

    /// The same raw form, but fetched from an aligned copy.
    pub fn aligned(&self, spill: &Spill) -> Result<Arc<Self>> {
        let home = self.raw_home();
        let copy = Box::new(spill.write(self.len, &mut |start, out| home.read(start, out))?);
        Ok(Arc::new(Self {
            len: self.len,
            origin: Origin::Raw(Mutex::new(home), Some(copy)),
            mirror: Mutex::default(),
        }))
    }

    pub fn packed(raw: Arc<Self>, shape: Shape, cached: Option<Cached>) -> Arc<Self> {
        let len = shape.packed_bytes();
        Arc::new(Self {
            len,
            origin: Origin::Packed(Box::new(Packed { raw, shape, cached })),
            mirror: Mutex::default(),
        })
    }

    pub fn shape(&self) -> Option<&Shape> {
        match &self.origin {
            Origin::Raw(..) => None,
            Origin::Packed(packed) => Some(&packed.shape),
        }
    }

    /// Its bytes, if other processes have the same pages.
    pub fn shared_pages(&self) -> Option<Arc<dyn HostBytes>> {
        self.mirror.lock().clone().filter(|mirror| mirror.is_shared())
    }

    pub fn is_cached(&self) -> bool {
        matches!(&self.origin, Origin::Packed(packed) if packed.cached.is_some())
    }

    /// The raw bytes, from the nearest place that has them.
    pub fn raw_home(&self) -> Home {
        match &self.origin {
            Origin::Raw(home, _) => self.mirror.lock().clone().map_or_else(|| home.lock().clone(), Home::Memory),
            Origin::Packed(packed) => packed.raw.raw_home(),
        }
    }

    /// The same, unless they stand for a checkpoint's. The packer may be copying those into the cache, so not even their
    /// mirror may change.
    pub fn home_to_write(&self) -> Option<Home> {
        self.in_checkpoint().is_none().then(|| self.raw_home())
    }

    /// Takes its mirror, if that would free memory.
    pub fn take_spare_mirror(&self) -> Option<Arc<dyn HostBytes>> {
        let is_home = matches!(&self.origin, Origin::Raw(home, _) if matches!(*home.lock(), Home::Memory(_)));
        self.mirror.lock().take_if(|mirror| !is_home && !mirror.is_shared())
    }

    /// Where a checkpoint holds this form, if one does.
    pub fn in_checkpoint(&self) -> Option<Extent> {
        let Origin::Raw(home, _) = &self.origin else { return None };
        match &*home.lock() {
            Home::File(extent) if extent.reservation.is_none() => Some(extent.clone()),
            _ => None,
        }
    }

    pub fn supply(&self) -> Supply {
        match &self.origin {
            Origin::Raw(_, None) => Supply::Stored(self.raw_home()),
            Origin::Raw(_, Some(copy)) => Supply::Stored(Home::File((**copy).clone())),
            Origin::Packed(packed) => match packed.cached.as_ref().and_then(Cached::open) {
                Some(extent) => Supply::Stored(Home::File(extent)),
                None => Supply::Encoded(packed.raw.raw_home(), Arc::new(packed.shape.clone())),
            },
        }
    }

    /// A mirror takes the place of a home in memory, so that the host does not hold the weight twice.
    pub fn set_mirror(&self, mirror: Arc<dyn HostBytes>) {
        if let Origin::Raw(home, _) = &self.origin
            && let Home::Memory(memory) = &mut *home.lock()
        {
            *memory = mirror.clone();
        }
        *self.mirror.lock() = Some(mirror);
    }

    /// Finds the packed shape of a raw form. `None` if packing would save too little.
    pub fn scan(&self, layout: Layout) -> Result<Option<Shape>> {
        let (home, mut scan) = (self.raw_home(), Scan::new(Isa::best(), layout));
        for start in (0..self.len).step_by(PIECE) {
            home.lend(start, PIECE.min(self.len - start), |piece| {
                scan.add(piece);
                Ok(())
            })?;
        }
        Ok(scan.finish().filter(|shape| shape.packed_bytes() < self.len - self.len / 16))
    }
}

impl Supply {
    /// How many independent parts a form of `len` bytes is supplied in.
    pub fn parts(&self, len: usize) -> usize {
        match self {
            Self::Stored(_) => len.div_ceil(STRETCH),
            Self::Encoded(_, shape) => shape.raw_bytes.div_ceil(PIECE),
        }
    }

    /// Jobs that fill `into`, which is exactly as long as the form.
    ///
    /// # Safety
    ///
    /// `into` is host memory that stays alive, and is left to the jobs, until they have run or been dropped.
    pub unsafe fn jobs(&self, into: Span) -> Vec<Job> {
        let job = |part| -> Job {
            let supply = self.clone();
            // SAFETY: by the contract, and parts do not overlap.
            let mut sink =
                move |at, len, fill: &mut dyn FnMut(&mut [u8]) -> _| fill(unsafe { into.part(at, len).as_mut() });
            Box::new(move || supply.produce(into.len, part, &mut sink))
        };
        (0..self.parts(into.len)).map(job).collect()
    }

    /// Gives one part to `sink`, at most `STRETCH` bytes at a time.
    pub fn produce(&self, len: usize, part: usize, sink: &mut Sink) -> Result<()> {
        match self {
            Self::Stored(home) => {
                let start = part * STRETCH;
                sink(start, STRETCH.min(len - start), &mut |out| home.read(start, out))
            }
            Self::Encoded(home, shape) => home.lend(part * PIECE, PIECE.min(shape.raw_bytes - part * PIECE), |piece| {
                codec::encode_piece(Isa::best(), shape, part, piece, sink)
            }),
        }
    }
}
