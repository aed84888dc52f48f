//! libtorch's generators of random numbers.

use super::ffi::{self, Twister};
use crate::error::Result;
use tch::Device;

pub struct Generator(*mut ffi::Generator);

impl Generator {
    /// The one that a device's operators draw from.
    pub fn of(device: Device) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: it only writes the pointer.
        unsafe { ffi::check(ffi::ft_generator_default(ffi::cuda_index(device), &mut raw))? };
        Ok(Self(raw))
    }

    /// Another generator in the same state.
    pub fn copy(&self) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: the generator is alive.
        unsafe { ffi::check(ffi::ft_generator_copy(self.0, &mut raw))? };
        Ok(Self(raw))
    }

    pub fn assign(&self, from: &Self) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { ffi::check(ffi::ft_generator_assign(self.0, from.0)) }
    }

    /// # Safety
    ///
    /// The generator is for the CPU.
    pub unsafe fn twister(&self) -> Twister {
        let mut twister = Twister { words: [0; _], used: 0 };
        // SAFETY: by the contract.
        unsafe { ffi::ft_generator_twister(self.0, &mut twister, false) };
        twister
    }

    /// # Safety
    ///
    /// The generator is for the CPU.
    pub unsafe fn set_twister(&self, mut twister: Twister) {
        // SAFETY: by the contract.
        unsafe { ffi::ft_generator_twister(self.0, &mut twister, true) }
    }

    pub fn as_ptr(&self) -> *mut ffi::Generator {
        self.0
    }
}

impl Drop for Generator {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle.
        unsafe { ffi::ft_generator_free(self.0) }
    }
}
