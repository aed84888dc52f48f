//! What runs the operators and owns the GPU's memory. It is libtorch, except in tests against a stand-in driver.

use crate::devices::Buffer;
use crate::error::{Error, Result};
use crate::sources::Span;
use crate::torch::accelerator::{self, AllocatorBytes};
use crate::torch::{self, allocations};
use bytesize::ByteSize;
use tch::{Device, Kind, Tensor};

pub trait Compute: Send + Sync {
    /// The stream of this thread's next operator.
    fn stream(&self) -> Result<usize>;
    /// Memory aligned to 512 bytes. Work that is queued on `stream` may still be using it.
    fn allocate(&self, len: usize) -> Result<Box<dyn Buffer>>;
    fn allocator_bytes(&self) -> Result<AllocatorBytes>;
    fn empty_cache(&self);
}

pub struct Libtorch(pub usize);

/// A `u8` tensor on any device.
impl Buffer for Tensor {
    fn span(&self) -> Span {
        Span { address: self.data_ptr() as usize, len: self.numel() }
    }
}

impl Compute for Libtorch {
    fn stream(&self) -> Result<usize> {
        accelerator::current_stream(self.0)
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Buffer>> {
        // A block may fetch weights while a constructor runs.
        let _eager = torch::suspend();
        match allocations::unlogged(|| Tensor::f_empty([len as i64], (Kind::Uint8, Device::Cuda(self.0)))) {
            Ok(tensor) => Ok(Box::new(tensor)),
            Err(error) => {
                let (size, cause) = (ByteSize(len as u64), Error::from(error));
                Err(Error::Device(format!(
                    "cannot allocate {size} for weights on cuda:{}; lower the budget. {cause}",
                    self.0
                )))
            }
        }
    }

    fn allocator_bytes(&self) -> Result<AllocatorBytes> {
        accelerator::allocator_bytes(self.0)
    }

    fn empty_cache(&self) {
        let _ = accelerator::empty_cache();
    }
}
