//! libtorch's CUDA stream and allocator.

use super::ffi;
use crate::error::{Error, Result};
use std::ffi::c_void;

#[cfg(libtorch_cuda)]
unsafe extern "C" {
    fn aoti_torch_get_current_cuda_stream(index: i32, stream: *mut *mut c_void) -> i32;
}

#[cfg(not(libtorch_cuda))]
unsafe extern "C" fn aoti_torch_get_current_cuda_stream(_: i32, _: *mut *mut c_void) -> i32 {
    1
}

/// Linkers drop a library that nothing refers to, and tch then finds no GPU. This refers to `libtorch_cuda.so`.
#[used]
static KEEP_CUDA: unsafe extern "C" fn(i32, *mut *mut c_void) -> i32 = aoti_torch_get_current_cuda_stream;

/// The stream on which this thread's next operator will run.
pub fn current_stream(index: usize) -> Result<usize> {
    let mut stream = std::ptr::null_mut();
    // SAFETY: it only writes the handle, and reports failure by its result.
    match unsafe { aoti_torch_get_current_cuda_stream(index as i32, &mut stream) } {
        0 => Ok(stream as usize),
        _ => Err(Error::Device(format!("libtorch has no stream on cuda:{index}"))),
    }
}

/// Gives the memory that libtorch's allocator has cached back to the driver.
pub fn empty_cache() -> Result<()> {
    // SAFETY: it takes no arguments.
    unsafe { ffi::check(ffi::ft_empty_cache()) }
}

/// Bytes in libtorch's allocator for one GPU.
pub struct AllocatorBytes {
    pub allocated: u64,
    pub reserved: u64,
    pub peak: u64,
}

pub fn allocator_bytes(index: usize) -> Result<AllocatorBytes> {
    let (mut allocated, mut reserved, mut peak) = (0, 0, 0);
    // SAFETY: it only writes the three numbers.
    unsafe { ffi::check(ffi::ft_allocator_bytes(index as i32, &mut allocated, &mut reserved, &mut peak))? };
    Ok(AllocatorBytes { allocated: allocated as u64, reserved: reserved as u64, peak: peak as u64 })
}
