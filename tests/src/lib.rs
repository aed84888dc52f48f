//! What the tests and benchmarks share: small models, checkpoints of them, and exact comparison.

mod process;

pub use process::*;

use flextensor::{Budget, Config, Offloadable, Offloaded, Runtime, offload_block};
use std::path::{Path, PathBuf};
use tch::{Device, Kind, Tensor, nn};
use tempfile::TempDir;

/// The width of a [`Stack`], and the bytes of one of its matrices.
pub const WIDTH: i64 = 256;
/// See [`WIDTH`].
pub const MATRIX: u64 = (WIDTH * WIDTH * 4) as u64;

/// Makes two tests of a function that takes a device: one on the CPU, and one on the first GPU that is ignored unless
/// the tests are run with `--include-ignored`.
#[macro_export]
macro_rules! on_each_device {
    ($test:ident) => {
        mod $test {
            #[test]
            fn cpu() {
                super::$test($crate::with_one_thread(tch::Device::Cpu));
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn cuda() {
                super::$test($crate::with_one_thread(tch::Device::Cuda(0)));
            }
        }
    };
}

/// Tests run side by side, and libtorch's threads spin while they wait for one that has no core. A test that is [`alone`]
/// keeps them all.
pub fn with_one_thread(device: Device) -> Device {
    if role().is_none() {
        tch::set_num_threads(1);
    }
    device
}

/// A runtime with a budget in bytes.
pub fn runtime(device: Device, bytes: u64) -> Runtime {
    Runtime::new(config(device, bytes)).unwrap()
}

/// Its configuration.
pub fn config(device: Device, bytes: u64) -> Config {
    Config::new().device(device).budget(Budget::Bytes(bytes))
}

/// A tensor's bytes, in row-major order.
pub fn bytes_of(tensor: &Tensor) -> Vec<u8> {
    read_directly(&tensor.detach().to_device_(Device::Cpu, tensor.kind(), false, true))
}

/// The same through its pointer, if it is a contiguous tensor on the CPU.
pub fn read_directly(tensor: &Tensor) -> Vec<u8> {
    let mut bytes = vec![0; tensor.numel() * tensor.kind().elt_size_in_bytes()];
    tensor.copy_data_u8(&mut bytes, tensor.numel());
    bytes
}

/// Asserts equal shapes, dtypes and bits.
#[track_caller]
pub fn assert_same(found: &Tensor, expected: &Tensor) {
    assert_eq!((found.size(), found.kind()), (expected.size(), expected.kind()));
    assert!(bytes_of(found) == bytes_of(expected), "the bits differ");
}

/// Asserts that offloading took place, and kept the budget.
#[track_caller]
pub fn assert_streamed(runtime: &Runtime) {
    let report = runtime.report();
    assert!(report.counters.streamed_bytes > 0, "nothing was streamed:\n{report}");
    assert!(report.memory.peak_held_bytes <= report.memory.budget_bytes, "over budget:\n{report}");
}

/// Asserts that a call failed with a message that has all of `parts`.
#[track_caller]
pub fn assert_fails<T, E: std::fmt::Display>(result: Result<T, E>, parts: &[&str]) {
    let Err(error) = result else { panic!("expected an error with {parts:?}") };
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in: {message}");
}

/// Random rows for a [`Stack`].
pub fn input(device: Device) -> Tensor {
    Tensor::randn([3, WIDTH], (Kind::Float, device))
}

/// A square layer with a bias.
pub fn layer(vs: nn::Path) -> nn::Linear {
    nn::linear(vs, WIDTH, WIDTH, Default::default())
}

/// Square layers, one after another.
#[derive(Offloadable)]
pub struct Stack {
    /// In order of use.
    pub layers: Vec<nn::Linear>,
}

impl Stack {
    /// The constructor of one with `depth` layers.
    pub fn of(depth: usize) -> impl Fn(&nn::Path) -> Self + Copy {
        move |vs| Self { layers: (0..depth).map(|index| layer(vs / "layers" / index)).collect() }
    }

    /// Every layer.
    #[offload_block]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.run(x, 0..self.layers.len())
    }

    /// The layers in any order, without a block.
    pub fn run(&self, x: &Tensor, order: impl IntoIterator<Item = usize>) -> Tensor {
        order.into_iter().fold(x.shallow_clone(), |x, index| (&x + x.apply(&self.layers[index])).tanh())
    }
}

/// A fully resident model with random weights, and its checkpoint.
pub struct Fixture<M, F> {
    /// The reference.
    pub plain: M,
    /// Its variables.
    pub vars: nn::VarStore,
    /// Holds the checkpoint.
    pub folder: TempDir,
    construct: F,
}

impl<M: Offloadable, F: Fn(&nn::Path) -> M> Fixture<M, F> {
    /// Builds the model and saves it.
    pub fn new(device: Device, construct: F) -> Self {
        let vars = nn::VarStore::new(device);
        let fixture = Self { plain: construct(&vars.root()), vars, folder: TempDir::new().unwrap(), construct };
        fixture.save();
        fixture
    }

    /// Writes the checkpoint again.
    pub fn save(&self) {
        write_tensors(&self.path(), self.vars.variables());
    }

    /// The checkpoint.
    pub fn path(&self) -> PathBuf {
        self.folder.path().join("model.safetensors")
    }

    /// The bytes of all variables.
    pub fn weight_bytes(&self) -> u64 {
        self.vars.variables().values().map(|tensor| (tensor.numel() * tensor.kind().elt_size_in_bytes()) as u64).sum()
    }

    /// Loads the checkpoint under a budget in bytes.
    pub fn load(&self, bytes: u64) -> Offloaded<M> {
        self.load_with(config(self.vars.device(), bytes)).unwrap()
    }

    /// Loads the checkpoint with a runtime of its own.
    pub fn load_with(&self, config: Config) -> flextensor::Result<Offloaded<M>> {
        self.load_into(&Runtime::new(config)?)
    }

    /// Loads the checkpoint into a runtime that may have others.
    pub fn load_into(&self, runtime: &Runtime) -> flextensor::Result<Offloaded<M>> {
        runtime.load(self.path(), &self.construct)
    }

    /// A second resident model with the same weights.
    pub fn twin(&self) -> (M, nn::VarStore) {
        let mut vars = nn::VarStore::new(self.vars.device());
        let model = (self.construct)(&vars.root());
        vars.copy(&self.vars).unwrap();
        (model, vars)
    }

    /// The model through `load`, and then through `offload`.
    pub fn both_ways(&self, bytes: u64) -> [Offloaded<M>; 2] {
        let (model, vars) = self.twin();
        [self.load(bytes), runtime(self.vars.device(), bytes).offload_with(model, &vars).unwrap()]
    }

    /// Asserts that `run` gives the same bits on three passes through either entry point, and that weights streamed.
    #[track_caller]
    pub fn assert_same_under(&self, bytes: u64, run: impl Fn(&M) -> Tensor) {
        let expected = run(&self.plain);
        for model in self.both_ways(bytes) {
            (0..3).for_each(|_| assert_same(&run(&model), &expected));
            assert_streamed(model.runtime());
        }
    }
}

/// Writes a safetensors file by hand: the tensors in this order and without gaps, after a header of `8 * n + padding`
/// bytes.
pub fn write_raw(path: &Path, padding: usize, tensors: &[(&str, &str, Vec<i64>, Vec<u8>)]) {
    let (mut entries, mut data) = (Vec::new(), Vec::<u8>::new());
    for (name, dtype, shape, bytes) in tensors {
        let range = [data.len(), data.len() + bytes.len()];
        entries.push(format!(r#""{name}":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":{range:?}}}"#));
        data.extend(bytes);
    }
    let header = format!("{{{}}}", entries.join(","));
    let header = header.clone() + &" ".repeat(header.len().next_multiple_of(8) - header.len() + padding);
    std::fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()).unwrap();
}

/// Writes tensors with tch's own writer.
pub fn write_tensors(path: &Path, tensors: impl IntoIterator<Item = (String, Tensor)>) {
    let plain = |(name, tensor): (String, Tensor)| (name, tensor.detach().to_device(Device::Cpu).contiguous());
    Tensor::write_safetensors(&tensors.into_iter().map(plain).collect::<Vec<_>>(), path).unwrap();
}

/// Changes a file in place and then sets its time of modification back, as `cp -p` and `tar -x` do.
pub fn keeping_the_time(path: &Path, change: impl FnOnce()) {
    let modified = path.metadata().unwrap().modified().unwrap();
    // Some file systems take their times from a clock that ticks every 10 ms.
    std::thread::sleep(std::time::Duration::from_millis(11));
    change();
    std::fs::File::open(path).unwrap().set_modified(modified).unwrap();
}

/// The median time of `runs` calls, for benchmarks.
pub fn median_seconds(runs: usize, mut work: impl FnMut()) -> f64 {
    let time = |_| {
        let began = std::time::Instant::now();
        work();
        [began.elapsed().as_secs_f64()]
    };
    medians((0..runs).map(time))[0]
}

/// The median of each figure over some rounds.
pub fn medians<const N: usize>(rounds: impl Iterator<Item = [f64; N]>) -> [f64; N] {
    let mut rounds: Vec<_> = rounds.collect();
    let middle = rounds.len() / 2;
    std::array::from_fn(|at| rounds.select_nth_unstable_by(middle, |a, b| a[at].total_cmp(&b[at])).1[at])
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/annotating.md")]
#[doc = include_str!("../../docs/checkpoints.md")]
#[doc = include_str!("../../docs/from-tch.md")]
#[doc = include_str!("../../docs/patterns.md")]
#[doc = include_str!("../../docs/ranges.md")]
#[doc = include_str!("../../docs/serving.md")]
#[doc = include_str!("../../docs/working-memory.md")]
struct Manual;
