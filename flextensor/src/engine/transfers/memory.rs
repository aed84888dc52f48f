//! Device memory that counts against the budget from its first use until it is dropped.

use crate::devices::{Buffer, Device, Wanted};
use crate::error::Result;
use crate::sources::Span;
use crate::sync::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Meter {
    held: AtomicU64,
    peak: AtomicU64,
}

impl Meter {
    pub fn held(&self) -> u64 {
        self.held.load(Relaxed)
    }

    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }

    pub fn reset_peak(&self) {
        self.peak.store(self.held(), Relaxed);
    }
}

/// The ring, the scratch, a slab, or one resident weight.
pub struct Allocation {
    len: usize,
    cost: u64,
    is_one_weight: bool,
    meter: Arc<Meter>,
    /// The memory, and whether it has been counted.
    buffer: Mutex<(Option<Box<dyn Buffer>>, bool)>,
}

impl Allocation {
    pub fn new(meter: &Arc<Meter>, len: usize, cost: u64, is_one_weight: bool) -> Arc<Self> {
        Arc::new(Self { len, cost, is_one_weight, meter: meter.clone(), buffer: Mutex::default() })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// Allocates the memory if that has not been done, and counts it.
    pub fn span(&self, device: &dyn Device) -> Result<Span> {
        let (buffer, is_counted) = &mut *self.buffer.lock();
        let wanted = if self.is_one_weight { Wanted::Weight(self.len) } else { Wanted::Buffer(self.len) };
        let buffer = match buffer {
            Some(buffer) => buffer,
            None => buffer.insert(device.allocate(wanted)?),
        };
        if !std::mem::replace(is_counted, true) {
            self.meter.peak.fetch_max(self.meter.held.fetch_add(self.cost, Relaxed) + self.cost, Relaxed);
        }
        Ok(buffer.span())
    }

    /// Puts other memory in its place.
    pub fn swap(&self, buffer: Option<Box<dyn Buffer>>) -> Option<Box<dyn Buffer>> {
        std::mem::replace(&mut self.buffer.lock().0, buffer)
    }

    pub fn with_buffer<T>(&self, work: impl FnOnce(&dyn Buffer) -> T) -> Option<T> {
        self.buffer.lock().0.as_deref().map(work)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let (_, true) = std::mem::take(self.buffer.get_mut()) {
            self.meter.held.fetch_sub(self.cost, Relaxed);
        }
    }
}
