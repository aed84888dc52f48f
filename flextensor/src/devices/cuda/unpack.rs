//! Launches the kernel in `unpack.cu`.

use super::driver::{Context, failed};
use crate::codec::Shape;
use crate::error::Result;
use cudarc::driver::result;
use std::ffi::c_void;
use std::sync::Arc;

const PTX: &str = concat!(include_str!("unpack.ptx"), "\0");
const WARPS: u32 = 8;

pub struct Kernels {
    context: Arc<Context>,
    module: usize,
    /// By layout.
    functions: Vec<usize>,
}

impl Kernels {
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: the image is PTX that ends in a zero.
        let module =
            unsafe { result::module::load_data(PTX.as_ptr().cast()) }.map_err(failed("load the unpacking kernel"))?;
        let mut kernels = Self { context: context.clone(), module: module as usize, functions: Vec::new() };
        for name in [c"unpack_0", c"unpack_1", c"unpack_2", c"unpack_3"] {
            // SAFETY: the module is loaded.
            let function = unsafe { result::module::get_function(module, name.to_owned()) };
            kernels.functions.push(function.map_err(failed("find the unpacking kernel"))? as usize);
        }
        Ok(kernels)
    }

    /// # Safety
    ///
    /// In the order of `stream`, `packed` holds the bytes of `shape`, and `out` has room for the raw bytes rounded up to
    /// 16. Both are device memory, aligned to 16 bytes.
    pub unsafe fn launch(&self, stream: usize, shape: &Shape, mut packed: usize, mut out: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        let (mut table, mut raw_bytes) = (u64::from_le_bytes(shape.table) << 8 >> 8, shape.raw_bytes);
        let (mut chunks, mut escapes) = (shape.chunks() as u32, shape.escapes() as u32);
        let grid = (chunks.div_ceil(WARPS), 1, 1);
        let mut parameters: [*mut c_void; 6] = [
            (&raw mut packed).cast(),
            (&raw mut out).cast(),
            (&raw mut table).cast(),
            (&raw mut raw_bytes).cast(),
            (&raw mut chunks).cast(),
            (&raw mut escapes).cast(),
        ];
        let function = self.functions[shape.layout as usize];
        // SAFETY: the parameters are the kernel's, and the memory is as the contract says.
        unsafe { result::launch_kernel(function as _, grid, (32 * WARPS, 1, 1), 0, stream as _, &mut parameters) }
            .map_err(failed("launch the unpacking kernel"))
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        let (_entered, _) = (self.context.enter(), self.context.synchronize());
        // SAFETY: the module is ours, and its kernels have ended.
        let _ = unsafe { result::module::unload(self.module as _) };
    }
}
