//! Lets Python, through `ctypes`, hand its tensors to a real runtime. Python must have loaded the same libtorch first.

use flextensor::{Budget, Config, Offloaded, Placement, Runtime, WeightInfo, training};
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use tch::{Device, Kind, Tensor};

/// Some tensors that all stream, and one more that fills the ring.
pub struct Sample(Offloaded<(Vec<Tensor>, Tensor)>);

fn device(is_cuda: bool) -> Device {
    if is_cuda { Device::Cuda(0) } else { Device::Cpu }
}

/// Makes the CPU's tensors as a GPU's are: without an address, until an operator is known to want one.
#[unsafe(no_mangle)]
pub extern "C" fn sweep_hide_addresses() {
    flextensor::__private::hide_addresses();
}

/// Offloads tensors in a budget that has just room in the ring for them, and for an output that grows by `growth`
/// bytes. Null after an error, which is printed.
///
/// # Safety
///
/// `tensors` points at `count` values of `tensor._cdata`, whose tensors are alive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sweep_offload(
    tensors: *mut *mut c_void,
    count: usize,
    growth: usize,
    is_cuda: bool,
) -> Option<Box<Sample>> {
    flextensor::__private::poison_evicted_memory();
    // SAFETY: an `at::Tensor` is one such pointer. These are borrowed, and never dropped.
    let borrow = |at: usize| ManuallyDrop::new(unsafe { Tensor::from_ptr(tensors.add(at).cast()) }).shallow_clone();
    let tensors: Vec<_> = (0..count).map(borrow).collect();
    // A large weight's slot has a page to spare at each end.
    let slot = |bytes: usize| bytes.next_multiple_of(512) + if bytes >= 128 << 10 { 3 << 12 } else { 0 };
    let bytes = tensors.iter().map(|tensor| slot(tensor.numel() * tensor.kind().elt_size_in_bytes())).sum::<usize>()
        + slot(growth);
    let filler = Tensor::zeros([bytes.max(512) as i64], (Kind::Uint8, device(is_cuda)));
    let config = Config::new().device(device(is_cuda)).budget(Budget::Bytes(slot(bytes.max(512)) as u64));
    let runtime = Runtime::new(config.strategy(|_: &WeightInfo| Some(Placement::Streamed)));
    let model =
        runtime.and_then(|runtime| runtime.offload((tensors, filler))).inspect_err(|error| eprintln!("{error}"));
    model.ok().filter(|model| model.runtime().report().unmanaged.is_empty()).map(|model| Box::new(Sample(model)))
}

/// Pushes the tensors out of the ring.
#[unsafe(no_mangle)]
pub extern "C" fn sweep_evict(sample: &Sample) {
    drop(sample.0.1.max());
}

/// Says whether the budget was kept, and bytes were streamed.
#[unsafe(no_mangle)]
pub extern "C" fn sweep_finish(sample: Box<Sample>) -> bool {
    let report = sample.0.runtime().report();
    report.counters.streamed_bytes > 0 && report.memory.peak_held_bytes <= report.memory.budget_bytes
}

/// Calls `work` under the library's autocast to bf16.
#[unsafe(no_mangle)]
pub extern "C" fn sweep_autocast(is_cuda: bool, work: extern "C" fn()) {
    training::autocast(device(is_cuda), Kind::BFloat16, || work()).expect("both devices have autocast");
}
