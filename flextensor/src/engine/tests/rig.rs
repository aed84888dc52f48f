//! An engine on a stand-in GPU, with pretend operators.

use super::segments::{BlockId, Segments};
use crate::codec::Layout;
use crate::devices::cuda::{Compute, Context};
use crate::devices::{Buffer, Cuda};
use crate::engine::{Contents, Engine, Label, Limit, Settings};
use crate::error::Result;
use crate::residency::{RangeId, Region};
use crate::sources::{Caching, DataFile, Extent, Home, Memory, Span, Spill};
use crate::sync::Mutex;
use crate::torch::accelerator::AllocatorBytes;
use crate::torch::{Access, Lease};
use cudarc::driver::{result, sys};
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

/// Once it is loaded, the stand-in is what the name `libcuda.so` finds.
static STAND_IN: LazyLock<libloading::Library> = LazyLock::new(|| {
    // SAFETY: it has no initialisers.
    unsafe { libloading::Library::new(build_stand_in()) }.unwrap()
});

/// Has cargo build the stand-in, and say where it put it.
fn build_stand_in() -> String {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--package", "cuda-stand-in", "--message-format", "json"]);
    let output = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>().flatten();
    let artifact = messages.find(|message| message["target"]["name"] == "cuda_stand_in").unwrap();
    artifact["filenames"][0].as_str().unwrap().to_owned()
}

macro_rules! stand_in {
    ($name:ident($($argument:expr => $type:ty),*)) => {
        // SAFETY: these are the function's parameters.
        unsafe { STAND_IN.get::<extern "C" fn($($type),*) -> i32>(stringify!($name)).unwrap()($($argument),*) }
    };
}

/// Plays libtorch: two compute streams, and an allocator that passes memory on in the order of a stream.
#[derive(Clone)]
pub struct Streams(Arc<Shared>);

struct Shared {
    handles: [usize; 2],
    current: AtomicUsize,
    freed: Mutex<Vec<Memory>>,
    segments: Mutex<Segments>,
}

impl Drop for Shared {
    /// The last kernels still use the freed memory.
    fn drop(&mut self) {
        take_fault(self.handles[0]);
    }
}

fn take_fault(stream: usize) -> String {
    let mut text = [0; 128];
    let len = stand_in!(stand_in_take_fault(stream => usize, &mut text => &mut [u8; 128]));
    String::from_utf8_lossy(&text[..len as usize]).into_owned()
}

struct Allocation(Option<Memory>, Streams, BlockId);

impl Buffer for Allocation {
    fn span(&self) -> Span {
        self.0.as_ref().unwrap().span()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.1.0.segments.lock().free(self.2);
        self.1.scribble(self.span());
        self.1.0.freed.lock().extend(self.0.take());
    }
}

impl Streams {
    fn current(&self) -> usize {
        self.0.handles[self.0.current.load(Relaxed)]
    }

    fn kernel(&self, address: usize, values: &[u8], writes: bool) {
        let (stream, start) = (self.current(), values.as_ptr() as usize);
        stand_in!(stand_in_kernel(stream => usize, address => usize, start => usize, values.len() => usize, writes => bool));
    }

    /// Another owner of the memory uses it.
    fn scribble(&self, span: Span) {
        self.kernel(span.address, &vec![0xdd; span.len], true);
    }
}

impl Compute for Streams {
    fn stream(&self) -> Result<usize> {
        Ok(self.current())
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Buffer>> {
        let memory = Memory::pages(len)?;
        self.scribble(memory.span());
        Ok(Box::new(Allocation(Some(memory), self.clone(), self.0.segments.lock().allocate(len))))
    }

    fn allocator_bytes(&self) -> Result<AllocatorBytes> {
        Ok(AllocatorBytes { allocated: 0, reserved: self.0.segments.lock().reserved(), peak: 0 })
    }

    fn empty_cache(&self) {
        self.0.segments.lock().empty_cache();
    }
}

/// A GPU that no other test has.
pub fn new_gpu(host_budget: u64) -> (Cuda, Streams) {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    LazyLock::force(&STAND_IN);
    let context = Context::new(NEXT.fetch_add(1, Relaxed) % 1024).unwrap();
    let _entered = context.enter().unwrap();
    let handles = [(); 2].map(|()| result::stream::create(result::stream::StreamKind::NonBlocking).unwrap() as usize);
    let streams = Streams(Arc::new(Shared {
        handles,
        current: AtomicUsize::new(0),
        freed: Mutex::default(),
        segments: Mutex::default(),
    }));
    // SAFETY: the driver is loaded.
    assert!(unsafe { sys::culib().get::<extern "C" fn()>(b"stand_in_kernel") }.is_ok(), "this is a real driver");
    stand_in!(stand_in_limit_locks(handles[0] => usize, usize::MAX => usize));
    let cuda =
        Cuda::new(context.clone(), Arc::new(streams.clone()), host_budget, true, Arc::new(Spill::new(None, None)));
    (cuda.unwrap(), streams)
}

/// An operator's use of all of a weight.
pub fn access(id: RangeId, len: usize, writes: bool) -> Access {
    Access { weight: id, needed: (0..len).into(), written: writes.then_some((0..len).into()), ..Access::default() }
}

pub struct Rig {
    pub engine: Arc<Engine>,
    pub ids: Vec<RangeId>,
    streams: Streams,
    /// What each weight should hold, and where its latest operator found it.
    weights: Vec<(Mutex<Vec<u8>>, AtomicUsize)>,
}

/// bf16 with the exponents of trained weights, different for each seed.
pub fn trained(seed: usize, len: usize) -> Vec<u8> {
    let element = |index: usize| {
        let noise = xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed as u64);
        (noise as u16 & 0x807f | (123 - (noise >> 16).trailing_zeros().min(20) as u16) << 7).to_le_bytes()
    };
    let period: Vec<_> = (0..len.min(4099)).flat_map(element).collect();
    period.repeat(len.div_ceil(period.len()))[..len].to_vec()
}

impl Rig {
    /// Weights of these even sizes, in a file.
    pub fn new(sizes: &[usize], budget: usize, host_budget: u64, packing: bool) -> Self {
        let (cuda, streams) = new_gpu(host_budget);
        let budget = Limit::Bytes(budget as u64);
        let settings = Settings { budget, packing, discovery_iters: 1, profiling_iters: 3, ..Settings::default() };
        let engine = Engine::new(Arc::new(cuda), settings).unwrap();
        let values: Vec<_> = sizes.iter().enumerate().map(|(seed, &len)| trained(seed, len)).collect();
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&values.concat()).unwrap();
        let (data, mut end) = (Arc::new(DataFile::open(file.path(), Caching::Keep, None).unwrap()), 0);
        let weights = sizes.iter().map(|&len| {
            end += len;
            let label = Label { len, layout: Some(Layout::Brain), ..Label::default() };
            (label, Contents::Stored(Home::File(Extent::new(data.clone(), (end - len) as u64))))
        });
        let ids = engine.register("rig", weights.collect(), None).unwrap();
        Self { engine, ids, streams, weights: values.into_iter().map(|values| (values.into(), 0.into())).collect() }
    }

    pub fn use_stream(&self, stream: usize) {
        self.streams.0.current.store(stream % 2, Relaxed);
    }

    /// Runs an operator on these weights. `meanwhile` runs while it holds them.
    pub fn operator(&self, ids: &[usize], writes: bool, meanwhile: impl FnOnce()) {
        let mut accesses: Vec<_> =
            ids.iter().map(|&id| access(self.ids[id], self.weights[id].0.lock().len(), writes)).collect();
        let stream = self.streams.0.current.load(Relaxed);
        let lease = Lease::new(&*self.engine, &mut accesses).unwrap();
        for (&id, &Access { address, .. }) in ids.iter().zip(lease.accesses()) {
            let mut values = self.weights[id].0.lock();
            self.weights[id].1.store(address, Relaxed);
            assert!(address != 0 && address % 512 == 0);
            self.streams.kernel(address, &values, false);
            if writes {
                values.rotate_left(2);
                self.streams.kernel(address, &values, true);
            }
        }
        meanwhile();
        self.use_stream(stream);
        drop(lease);
    }

    /// Runs an operator on some bytes of one weight.
    pub fn part(&self, id: usize, needed: Region, writes: bool) {
        let accesses = &mut [Access { needed, written: writes.then_some(needed), ..access(self.ids[id], 0, false) }];
        let (lease, mut values) = (Lease::new(&*self.engine, accesses).unwrap(), self.weights[id].0.lock());
        let address = lease.accesses()[0].address;
        assert_eq!(address % 512, 0);
        for run in needed.runs() {
            self.streams.kernel(address + run.start, &values[run.clone()], false);
            if writes {
                values[run.clone()].rotate_left(2);
                self.streams.kernel(address + run.start, &values[run], true);
            }
        }
    }

    pub fn read(&self, id: usize) {
        self.operator(&[id], false, || {});
    }

    pub fn passes(&self, count: usize) {
        (0..count * self.weights.len()).for_each(|step| self.read(step % self.weights.len()));
    }

    /// Runs passes until the plan packs.
    pub fn pack(&self) {
        for _ in 0..30 {
            self.passes(1);
            self.assert_right();
            self.engine.controller.warm_up().unwrap();
            if self.report().memory.packed_weight_bytes > 0 {
                return;
            }
        }
        panic!("nothing was packed:\n{}", self.report());
    }

    pub fn report(&self) -> crate::Report {
        self.engine.controller.report(String::new())
    }

    pub fn limit_locks(&self, count: usize) {
        stand_in!(stand_in_limit_locks(self.streams.current() => usize, count => usize));
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.engine.device().capacity().unwrap().reserved
    }

    pub fn host_waits(&self) -> i32 {
        stand_in!(stand_in_host_waits(self.streams.current() => usize))
    }

    /// Lets the GPU catch up, and returns the first thing that went wrong on it.
    pub fn fault(&self) -> String {
        take_fault(self.streams.current())
    }

    #[track_caller]
    pub fn assert_right(&self) {
        assert_eq!(self.fault(), "");
        let memory = self.report().memory;
        assert!(memory.peak_held_bytes <= memory.budget_bytes);
    }

    /// Drops the weights with whatever is under way, and checks that too.
    #[track_caller]
    pub fn finish(self) {
        self.ids.iter().for_each(|&id| self.engine.controller.remove(id));
        assert_eq!(self.fault(), "");
        assert_eq!(self.report().memory.held_bytes, 0);
    }

    /// Reads a weight's last place without asking the engine.
    pub fn trespass(&self, address: usize) {
        self.streams.kernel(address, &[0; 2], false);
    }

    pub fn address(&self, id: usize) -> usize {
        self.weights[id].1.load(Relaxed)
    }
}
