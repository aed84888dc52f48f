//! Owning types over the CUDA driver's handles. Streams go by their address.

use crate::error::{Error, Result};
use crate::sources::{HostBytes, Memory, Span};
use crate::sync::Mutex;
use cudarc::driver::sys::{self, CUevent_flags, CUevent_wait_flags, CUresult};
use cudarc::driver::{DriverError, result};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// For `map_err`.
pub fn failed(action: &'static str) -> impl FnOnce(DriverError) -> Error {
    move |error| Error::Device(format!("CUDA failed to {action}: {error}"))
}

/// One GPU's primary context, which libtorch uses too.
pub struct Context {
    device: sys::CUdevice,
    handle: usize,
    /// Events that nothing refers to: those without timing, and those with.
    idle_events: Mutex<[Vec<usize>; 2]>,
    /// Host memory in [`Pinned`] values.
    pub host_bytes: AtomicU64,
}

/// Restores the context that the thread had before. libtorch takes its current device from it.
pub struct Entered(Option<sys::CUcontext>);

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: the context was current a moment ago.
        let _ = self.0.map(|previous| unsafe { result::ctx::set_current(previous) });
    }
}

impl Context {
    pub fn new(index: usize) -> Result<Arc<Self>> {
        // SAFETY: loading the driver runs nothing but its own initialisers.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::Device(format!(
                "cuda:{index} was asked for, but there is no NVIDIA driver (libcuda.so)"
            )));
        }
        result::init().map_err(failed("start"))?;
        let count = result::device::get_count().map_err(failed("count devices"))?;
        if index >= count as usize {
            return Err(Error::Device(format!("cuda:{index} was asked for, but the driver has {count} devices")));
        }
        let device = result::device::get(index as i32).map_err(failed("find the device"))?;
        // SAFETY: the driver just gave us the device.
        let handle = unsafe { result::primary_ctx::retain(device) }.map_err(failed("open the device"))? as usize;
        Ok(Arc::new(Self { device, handle, idle_events: Mutex::default(), host_bytes: AtomicU64::new(0) }))
    }

    pub fn name(&self) -> Result<String> {
        result::device::get_name(self.device).map_err(failed("name the device"))
    }

    pub fn enter(&self) -> Result<Entered> {
        let previous = result::ctx::get_current().map_err(failed("find the current context"))?;
        if previous == Some(self.handle as _) {
            return Ok(Entered(None));
        }
        // SAFETY: we have retained the context.
        unsafe { result::ctx::set_current(self.handle as _) }.map_err(failed("enter the context"))?;
        Ok(Entered(previous))
    }

    /// Waits for every stream.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.enter()?;
        result::ctx::synchronize().map_err(failed("finish its work"))
    }

    /// Records an event after the work that `stream` has so far.
    pub fn record(self: &Arc<Self>, stream: usize, timed: bool) -> Result<Event> {
        let _entered = self.enter()?;
        let flags = if timed { CUevent_flags::CU_EVENT_DEFAULT } else { CUevent_flags::CU_EVENT_DISABLE_TIMING };
        let idle = self.idle_events.lock()[usize::from(timed)].pop();
        let handle = idle.map_or_else(|| result::event::create(flags).map(|event| event as usize), Ok);
        let event = Event { context: self.clone(), handle: handle.map_err(failed("create an event"))?, timed };
        // SAFETY: both handles are live. A wait that was queued on the event's last recording is not affected.
        unsafe { result::event::record(event.handle as _, stream as _) }.map_err(failed("record an event"))?;
        Ok(event)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the events are ours, and the context is released once for the one time it was retained.
        unsafe {
            for event in self.idle_events.get_mut().iter().flatten() {
                let _ = result::event::destroy(*event as _);
            }
            let _ = result::primary_ctx::release(self.device);
        }
    }
}

/// An event that has been recorded.
pub struct Event {
    context: Arc<Context>,
    handle: usize,
    timed: bool,
}

impl Event {
    /// Holds back the later work of `stream` until the event.
    pub fn hold_back(&self, stream: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: both handles are live.
        unsafe { result::stream::wait_event(stream as _, self.handle as _, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT) }
            .map_err(failed("order two streams"))
    }

    pub fn has_happened(&self) -> bool {
        // SAFETY: the handle is live.
        self.context.enter().is_ok_and(|_entered| unsafe { result::event::query(self.handle as _) }.is_ok())
    }

    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the handle is live.
        unsafe { result::event::synchronize(self.handle as _) }.map_err(failed("finish a copy"))
    }

    /// `None` until both have happened.
    pub fn seconds_since(&self, earlier: &Self) -> Option<f64> {
        let _entered = self.context.enter().ok()?;
        let mut milliseconds = 0.0;
        // SAFETY: both handles are live. Every driver has this function; cudarc's own call needs 12.8.
        let outcome = unsafe { elapsed()?(&mut milliseconds, earlier.handle as _, self.handle as _) };
        (outcome == CUresult::CUDA_SUCCESS).then_some(f64::from(milliseconds) / 1e3)
    }
}

type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;

fn elapsed() -> Option<Elapsed> {
    static FUNCTION: std::sync::OnceLock<Option<Elapsed>> = std::sync::OnceLock::new();
    // SAFETY: the driver is loaded for good, and the type is that of the function.
    *FUNCTION.get_or_init(|| unsafe { sys::culib().get::<Elapsed>(b"cuEventElapsedTime\0").ok().map(|found| *found) })
}

impl Drop for Event {
    fn drop(&mut self) {
        self.context.idle_events.lock()[usize::from(self.timed)].push(self.handle);
    }
}

/// The stream on which weights are copied.
pub struct CopyStream {
    pub context: Arc<Context>,
    pub handle: usize,
}

impl CopyStream {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        let handle =
            result::stream::create(result::stream::StreamKind::NonBlocking).map_err(failed("create a stream"))?;
        Ok(Self { context, handle: handle as usize })
    }

    /// # Safety
    ///
    /// `from` is host memory and `to` is as much device memory. Both are left alone until the copy has ended.
    pub unsafe fn copy(&self, from: Span, to: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: by the contract.
        unsafe { result::memcpy_htod_async(to as u64, from.as_ref(), self.handle as _) }
            .map_err(failed("copy a weight"))
    }

    pub fn record(&self, timed: bool) -> Result<Event> {
        self.context.record(self.handle, timed)
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: the stream is ours. The driver lets its work finish.
        let _ = unsafe { result::stream::destroy(self.handle as _) };
    }
}

/// Host memory of exact size that the GPU reads. Dropping it waits until the GPU is idle.
pub struct Pinned {
    context: Arc<Context>,
    memory: Arc<dyn HostBytes>,
    is_read_only: bool,
    /// Its address for kernels, once it is page-locked.
    mapped: std::sync::OnceLock<usize>,
}

impl Pinned {
    /// Memory that is not locked yet. Locking is quicker once the pages have been filled.
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        Ok(Self::over(context, Arc::new(Memory::pages(len)?), false))
    }

    /// `memory` starts on a page.
    pub fn over(context: &Arc<Context>, memory: Arc<dyn HostBytes>, is_read_only: bool) -> Self {
        context.host_bytes.fetch_add(memory.span().len as u64, Ordering::Relaxed);
        Self { context: context.clone(), memory, is_read_only, mapped: std::sync::OnceLock::new() }
    }

    pub fn lock(&self) -> Result<()> {
        let (_entered, Span { address, len }) = (self.context.enter()?, self.span());
        let mut mapped = 0;
        // SAFETY: the memory is ours, and is unregistered before it is freed.
        unsafe {
            let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP
                | if self.is_read_only { sys::CU_MEMHOSTREGISTER_READ_ONLY } else { 0 };
            sys::cuMemHostRegister_v2(address as _, len, flags).result().map_err(failed("page-lock host memory"))?;
            let _ = sys::cuMemHostGetDevicePointer_v2(&mut mapped, address as _, 0);
        }
        let _ = self.mapped.set(mapped as usize);
        Ok(())
    }
}

impl HostBytes for Pinned {
    fn span(&self) -> Span {
        self.memory.span()
    }

    fn mapped(&self) -> Option<usize> {
        self.mapped.get().copied().filter(|address| *address != 0)
    }

    fn is_shared(&self) -> bool {
        self.memory.is_shared()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.mapped.get().is_some() {
            let (_entered, _) = (self.context.enter(), self.context.synchronize());
            // SAFETY: `lock` registered it, and nothing reads it any more.
            let _ = unsafe { sys::cuMemHostUnregister(self.span().address as _) };
        }
        self.context.host_bytes.fetch_sub(self.span().len as u64, Ordering::Relaxed);
    }
}
