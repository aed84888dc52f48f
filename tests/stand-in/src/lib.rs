//! A stand-in for `libcuda.so`. It delays every copy and kernel until the host waits for it, and notes any two uses of
//! memory that no event orders. It checks ordering, and is never a source of timings.
//!
//! Each device index is a GPU of its own, so tests can run side by side. The `stand_in_*` functions are the tests' way
//! in. Every function has the contract of its namesake in the driver's API.

mod gpu;

use gpu::{Clock, Gpu};
use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::sync::{LazyLock, Mutex};

const GPUS: usize = 1024;
const SUCCESS: i32 = 0;
const OUT_OF_MEMORY: i32 = 2;
const INVALID_CONTEXT: i32 = 201;
const NOT_READY: i32 = 600;

static ALL: LazyLock<Vec<Mutex<Gpu>>> = LazyLock::new(|| (0..GPUS).map(|_| Mutex::default()).collect());

// A context is its device's index plus one. Other handles are their context, plus their own index times `STRIDE`.
const STRIDE: usize = 2 * GPUS;
thread_local!(static CURRENT: Cell<usize> = const { Cell::new(0) });

fn on<T>(handle: usize, call: impl FnOnce(&mut Gpu) -> T) -> T {
    call(&mut ALL[handle % STRIDE - 1].lock().unwrap())
}

/// Runs a call that needs the context of `handle` to be current.
fn within(handle: usize, call: impl FnOnce(&mut Gpu)) -> i32 {
    if CURRENT.get() == 0 || CURRENT.get() != handle % STRIDE {
        return INVALID_CONTEXT;
    }
    on(handle, call);
    SUCCESS
}

fn bytes<'a>(address: usize, len: usize) -> &'a mut [u8] {
    // SAFETY: the driver's callers keep memory alive until its work has run, and all work runs under one lock.
    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) }
}

fn set<T>(out: &mut T, value: T) -> i32 {
    *out = value;
    SUCCESS
}

#[repr(C)]
struct Parameters<'a>(&'a usize, &'a usize, &'a u64, &'a usize, &'a u32, &'a u32);

#[repr(C)]
struct Launch {
    layout: u32,
    blocks: u32,
    threads: u32,
    chunks: u32,
    escapes: u32,
    packed: usize,
    out: usize,
    table: u64,
    raw_bytes: usize,
}

unsafe extern "C" {
    fn unpack_on_host(launch: &Launch);
}

macro_rules! export {
    ($($(#[$doc:meta])* fn $name:ident($($parameters:tt)*) $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameters)*) -> i32 $body
    )*};
}

export! {
    fn cuInit(_: u32) { SUCCESS }
    fn cuDeviceGetCount(out: &mut i32) { set(out, GPUS as i32) }
    fn cuDeviceGet(out: &mut i32, index: i32) { set(out, index) }
    fn cuDeviceGetName(out: &mut [u8; 9], _: i32, _: i32) { set(out, *b"stand-in\0") }
    fn cuGetErrorString(_: i32, out: &mut *const c_char) { set(out, c"the stand-in refused".as_ptr()) }
    fn cuDevicePrimaryCtxRetain(out: &mut usize, device: i32) { set(out, device as usize + 1) }
    fn cuDevicePrimaryCtxRelease_v2(_: i32) { SUCCESS }
    fn cuCtxGetCurrent(out: &mut usize) { set(out, CURRENT.get()) }
    fn cuCtxSetCurrent(context: usize) {
        CURRENT.set(context);
        SUCCESS
    }
    fn cuCtxSynchronize() { within(CURRENT.get(), |gpu| gpu.synchronize(None)) }
    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) { within(CURRENT.get(), |_| [*free, *total] = [1 << 36; 2]) }

    fn cuStreamCreate(out: &mut usize, _: u32) {
        within(CURRENT.get(), |gpu| *out = CURRENT.get() + gpu.new_stream() * STRIDE)
    }
    fn cuStreamDestroy_v2(stream: usize) { within(stream, |_| {}) }
    fn cuStreamWaitEvent(stream: usize, event: usize, _: u32) {
        within(stream, |gpu| gpu.hold_back(stream / STRIDE, event / STRIDE))
    }

    fn cuEventCreate(out: &mut usize, _: u32) {
        within(CURRENT.get(), |gpu| {
            *out = CURRENT.get() + gpu.events.len() * STRIDE;
            gpu.events.push(Clock::default());
        })
    }
    fn cuEventDestroy_v2(_: usize) { SUCCESS }
    fn cuEventRecord(event: usize, stream: usize) { within(stream, |gpu| gpu.record(event / STRIDE, stream / STRIDE)) }
    fn cuEventQuery(event: usize) { if on(event, |gpu| gpu.has_happened(event / STRIDE)) { SUCCESS } else { NOT_READY } }
    fn cuEventSynchronize(event: usize) {
        on(event, |gpu| gpu.synchronize(Some(event / STRIDE)));
        SUCCESS
    }
    fn cuEventElapsedTime(out: &mut f32, first: usize, last: usize) {
        set(out, 0.0).max(cuEventQuery(first)).max(cuEventQuery(last))
    }

    fn cuMemHostRegister_v2(address: usize, len: usize, _: u32) {
        let mut outcome = OUT_OF_MEMORY;
        within(CURRENT.get(), |gpu| {
            if gpu.locks_left != Some(0) {
                gpu.locks_left = gpu.locks_left.map(|left| left - 1);
                gpu.locked.push(address..address + len);
                outcome = SUCCESS;
            }
        })
        .max(outcome)
    }
    fn cuMemHostGetDevicePointer_v2(out: &mut usize, address: usize, _: u32) { set(out, address) }
    fn cuMemHostUnregister(address: usize) {
        within(CURRENT.get(), |gpu| {
            let at = gpu.locked.iter().position(|range| range.start == address).expect("it was registered");
            let range = gpu.locked.swap_remove(at);
            gpu.check("freeing host memory", &Clock::default(), &(range, true));
        })
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        within(stream, |gpu| {
            // The driver reads locked memory when the copy runs, and other memory at once.
            let is_locked = gpu.locked.iter().any(|range| range.contains(&from));
            let source = bytes(from, len).to_vec();
            let work = move || {
                bytes(to, len).copy_from_slice(&source);
                (is_locked && *bytes(from, len) != source).then_some("host memory changed before its copy ended")
            };
            let accesses = [(to..to + len, true)].into_iter().chain(is_locked.then_some((from..from + len, false)));
            gpu.queue(stream / STRIDE, "a copy", accesses.collect(), Box::new(work));
        })
    }
    fn cuMemcpyDtoH_v2(to: usize, from: usize, len: usize) {
        within(CURRENT.get(), |gpu| {
            gpu.check("a download", &Clock::default(), &(from..from + len, false));
            bytes(to, len).copy_from_slice(bytes(from, len));
        })
    }

    fn cuModuleLoadData(out: &mut usize, _: usize) { within(CURRENT.get(), |_| *out = CURRENT.get()) }
    fn cuModuleUnload(module: usize) { within(module, |_| {}) }
    fn cuModuleGetFunction(out: &mut usize, _: usize, name: *const c_char) {
        // SAFETY: the name ends in a zero.
        set(out, unsafe { CStr::from_ptr(name) }.to_bytes()["unpack_".len()].into())
    }
    fn cuLaunchKernel(
        function: usize, blocks: u32, _: u32, _: u32, threads: u32, _: u32, _: u32, _: u32, stream: usize,
        &Parameters(&packed, &out, &table, &raw_bytes, &chunks, &escapes): &Parameters, _: usize,
    ) {
        let layout = (function - usize::from(b'0')) as u32;
        let launch = Launch { layout, blocks, threads, chunks, escapes, packed, out, table, raw_bytes };
        // Every layout takes at least this much.
        let accesses = vec![(packed..packed + chunks as usize * 1408, false), (out..out + raw_bytes, true)];
        let work = move || {
            // SAFETY: the launch's memory is alive, as for `bytes`.
            unsafe { unpack_on_host(&launch) };
            None
        };
        within(stream, |gpu| gpu.queue(stream / STRIDE, "unpacking", accesses, Box::new(work)))
    }

    /// Queues a kernel that writes `values`, or else expects to read them.
    fn stand_in_kernel(stream: usize, address: usize, values: usize, len: usize, writes: bool) {
        let values = bytes(values, len).to_vec();
        let work = move || {
            if writes {
                bytes(address, len).copy_from_slice(&values);
            }
            (*bytes(address, len) != values).then_some("a kernel read wrong bytes")
        };
        let name = if writes { "a kernel that writes" } else { "a kernel that reads" };
        on(stream, |gpu| gpu.queue(stream / STRIDE, name, vec![(address..address + len, writes)], Box::new(work)));
        SUCCESS
    }
    fn stand_in_limit_locks(stream: usize, count: usize) { on(stream, |gpu| set(&mut gpu.locks_left, Some(count))) }
    fn stand_in_host_waits(stream: usize) { on(stream, |gpu| gpu.host_waits as i32) }
    /// Runs all work, and returns the length of the first fault's text, which it writes to `out`.
    fn stand_in_take_fault(stream: usize, out: &mut [u8; 128]) {
        let fault = on(stream, |gpu| {
            gpu.synchronize(None);
            gpu.faults.drain(..).next().unwrap_or_default()
        });
        out[..fault.len()].copy_from_slice(fault.as_bytes());
        fault.len() as i32
    }
}
