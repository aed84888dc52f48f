//! Runs [`tch`] models that are too large for their device, inside a memory budget and with bit-identical results.
//!
//! ```
//! use flextensor::{Config, Offloadable, Runtime, offload_block, patterns};
//! use tch::{Device, Kind, Tensor, nn};
//!
//! #[derive(Offloadable)]
//! struct Model {
//!     layers: Vec<nn::Linear>,
//! }
//!
//! impl Model {
//!     fn new(vs: &nn::Path) -> Self {
//!         Self { layers: (0..16).map(|i| nn::linear(vs / i, 512, 512, Default::default())).collect() }
//!     }
//!
//!     #[offload_block]
//!     fn forward(&self, x: &Tensor) -> Tensor {
//!         self.layers.iter().fold(x.shallow_clone(), |x, layer| x.apply(layer).tanh())
//!     }
//! }
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.safetensors");
//! # let vars = nn::VarStore::new(Device::Cpu);
//! # Model::new(&vars.root());
//! # vars.save(&path)?;
//! let runtime = Runtime::new(Config::new().budget("4MiB".parse()?).exclude(patterns!(Model, "layers.*.bias")))?;
//! let model = runtime.load(&path, Model::new)?;
//! let y = tch::no_grad(|| model.forward(&Tensor::ones([1, 512], (Kind::Float, runtime.device()))));
//! println!("{}", runtime.report());
//! # assert!(runtime.report().counters.streamed_bytes > 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The macros only make a model fast from its first pass. What makes it right is a hook in libtorch's dispatcher, which
//! brings in each operator's weights, so models without annotations work too: see [`Opaque`].

mod api;
mod atomic;
mod codec;
mod devices;
mod engine;
mod error;
mod fork;
mod patterns;
mod planner;
mod profile;
pub mod report;
mod residency;
mod sources;
mod sync;
mod text;
mod torch;

pub use api::annotate::{Block, Offloadable, Opaque, Visitor, block};
pub use api::config::{Budget, Config, Progress, Strategy, WeightInfo, parse_device};
pub use api::managed::{Resident, Stash};
pub use api::model::Checkpoint;
pub use api::offloaded::{Offloaded, offload};
pub use api::runtime::Runtime;
pub use api::variables::Variables;
pub use api::{memory, training};
pub use error::{Error, Result};
pub use planner::Placement;
pub use report::Report;

/// Implements [`Offloadable`](trait@Offloadable) for a struct or an enum, by walking its fields.
///
/// ```
/// use flextensor::Offloadable;
/// use tch::{Tensor, nn};
/// # struct Tokenizer;
/// # #[derive(Offloadable)]
/// # struct Mlp(nn::Linear);
/// # #[derive(Offloadable)]
/// # struct Child(Option<Box<Layer>>);
///
/// #[derive(Offloadable)]
/// struct Layer {
///     // Numbers, strings and tch's configs need no attribute.
///     heads: i64,
///     // Holds no weights, and is not `Offloadable`.
///     #[offload(skip)]
///     tokenizer: Tokenizer,
///     // Never streamed.
///     #[offload(resident)]
///     positions: Tensor,
///     // Its segment in paths.
///     #[offload(rename = "self_attn")]
///     attention: nn::Linear,
///     // Adds no segment.
///     #[offload(flatten)]
///     mlp: Mlp,
///     // Chosen at run time: only those that are used are fetched.
///     #[offload(on_demand)]
///     experts: Vec<Mlp>,
///     // `patterns!` does not look inside. This breaks a cycle between two types.
///     #[offload(opaque)]
///     child: Child,
/// }
/// ```
///
/// On the type, `bound` replaces the inferred bounds, and `crate` names a renamed dependency:
///
/// ```
/// use flextensor as offloading;
///
/// #[derive(offloading::Offloadable)]
/// #[offload(crate = offloading, bound = "I::Item: offloading::Offloadable")]
/// struct Stack<I: Iterator>(Vec<I::Item>);
/// ```
///
/// For `struct Mlp { up: nn::Linear, #[offload(resident)] scale: Tensor }` the heart of the expansion is:
///
/// ```
/// # use flextensor::{Offloadable, Visitor};
/// # struct Mlp { up: tch::nn::Linear, scale: tch::Tensor }
/// impl Offloadable for Mlp {
///     fn visit(&self, visitor: &mut Visitor<'_>) {
///         visitor.class(concat!(module_path!(), "::Mlp")); // for `class:Mlp`
///         visitor.field("up", &self.up);
///         visitor.resident(|visitor| visitor.field("scale", &self.scale));
///     }
/// }
/// ```
///
/// It also writes `visit_field`, through which blocks reach one field, and a constant that [`patterns!`] checks against.
pub use flextensor_derive::Offloadable;

/// Makes a method a [`Block`] that announces the fields of `self` in the order in which its body uses them.
///
/// ```
/// use flextensor::{Offloadable, offload_block};
/// use tch::{Tensor, nn};
///
/// #[derive(Offloadable)]
/// struct Mixture {
///     down: nn::Linear,
///     up: nn::Linear,
///     experts: Vec<nn::Linear>,
/// }
///
/// impl Mixture {
///     // Announces `up`, then `down`.
///     #[offload_block]
///     fn forward(&self, x: &Tensor) -> Tensor {
///         x.apply(&self.up).relu().apply(&self.down)
///     }
///
///     // `name` is for reports. `fields` lists what the body hides.
///     #[offload_block(name = "twice", fields(up, down))]
///     fn repeat(&self, x: &Tensor) -> Tensor {
///         self.forward(&self.forward(x))
///     }
///
///     // Only the chosen expert is fetched.
///     #[offload_block(on_demand(experts))]
///     fn route(&self, x: &Tensor, choice: usize) -> Tensor {
///         x.apply(&self.up).apply(&self.experts[choice])
///     }
/// }
/// ```
///
/// With `chunks`, the body runs on a few rows at a time: see [`Chunks`](memory::Chunks). `split` names the `&Tensor`
/// parameters that are split; the default is the first parameter.
///
/// ```
/// use flextensor::{Offloadable, memory::Chunks, offload_block};
/// use tch::{Tensor, nn};
///
/// #[derive(Offloadable)]
/// struct Gate(nn::Linear);
///
/// impl Gate {
///     #[offload_block(chunks = Chunks::within(64 << 20).add_input(), split(x, mask))]
///     fn forward(&self, x: &Tensor, mask: &Tensor) -> Tensor {
///         x.apply(&self.0).sigmoid() * mask
///     }
/// }
/// ```
///
/// `crate = path` names a renamed dependency.
pub use flextensor_derive::offload_block;

/// An array of patterns, each checked against a model's type by the compiler.
///
/// ```
/// # use flextensor::{Offloadable, patterns};
/// # #[derive(Offloadable)]
/// # struct Attention { query: tch::nn::Linear }
/// # #[derive(Offloadable)]
/// # struct Layer { attention: Attention, mlp: tch::nn::Linear }
/// # #[derive(Offloadable)]
/// # struct Model { layers: Vec<Layer> }
/// let config = flextensor::Config::new().include(patterns!(Model, "layers.*.mlp", "class:Attention"));
/// ```
///
/// A pattern matches a weight if it matches the start of the weight's dotted path. A lone `*` stands for one or more
/// segments; within a segment, `*` and `?` are globs. `class:GLOB` matches everything under a module of such a type.
#[macro_export]
macro_rules! patterns {
    ($($input:tt)*) => {
        $crate::__private::checked_patterns!($crate $($input)*)
    };
}

/// Support for the macros' output and the project's benchmarks. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::api::annotate::Site;
    pub mod codec {
        pub use crate::codec::{Isa, Layout, PIECE, Scan, decode, encode_piece, encode_whole};
    }
    pub use crate::devices::cuda::time_gpu_unpacking;
    pub use crate::devices::{hide_addresses, poison_evicted_memory};
    pub use crate::patterns::{Described, Schema, SchemaOf, Undescribed, check};
    pub use flextensor_derive::checked_patterns;
}

/// A property test's settings: the same cases on every run, and more if `PROPTEST_CASES` says so.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let cases = std::env::var("PROPTEST_CASES").ok().and_then(|cases| cases.parse().ok()).unwrap_or(cases);
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
