//! What the runtime tells users about memory and time: plain data, and its rendering.
#![forbid(unsafe_code)]

mod curve;
mod text;
mod timeline;

pub use curve::Curve;
pub(crate) use text::{list, verdict};
pub use timeline::Timeline;

use serde::Serialize;

/// Where the memory and the time went. It prints as a table, and serialises.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The device, such as `cuda:0`.
    pub device: String,
    /// Memory by use.
    pub memory: Memory,
    /// Totals since the runtime was made.
    pub counters: Counters,
    /// The latest timed passes; `None` before the first. Where models take turns, as the stages of a pipeline do, this and
    /// all else that is said of a pass covers a whole request.
    pub timing: Option<Timing>,
    /// The same passes by block, in order of use. Weights outside any block go by their module.
    pub blocks: Vec<BlockTimes>,
    /// The same by model.
    pub models: Vec<ModelShare>,
    /// Tensors of the models that the runtime does not manage, and so does not count in the budget.
    pub unmanaged: Vec<Unmanaged>,
    /// Tensors in the checkpoints that no model has.
    pub unused: Vec<String>,
    /// Fallbacks that the runtime has taken.
    pub notes: Vec<String>,
    /// One sentence on the bottleneck, and on what more memory would buy.
    pub verdict: String,
}

/// Memory by use.
#[derive(Debug, Clone, Copy, Default, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// The budget in force.
    pub budget_bytes: u64,
    /// All managed weights and tensors, with shared storage counted once.
    pub weight_bytes: u64,
    /// The weights that the plan keeps on the device, at their unpacked size. The others are streamed.
    pub resident_weight_bytes: u64,
    /// The weights that the plan packs, resident or streamed, at their unpacked size.
    pub packed_weight_bytes: u64,
    /// The weights that have an aligned copy in the spill file, since their checkpoint has them misaligned.
    pub realigned_weight_bytes: u64,
    /// The weights of which processes share one copy.
    pub shared_weight_bytes: u64,
    /// What resident weights take on the device now.
    pub resident_bytes: u64,
    /// The ring through which streamed weights pass.
    pub ring_bytes: u64,
    /// The buffer into which packed weights are unpacked.
    pub scratch_bytes: u64,
    /// All that the runtime holds on the device now.
    pub held_bytes: u64,
    /// The most that it has held since the budget was set.
    pub peak_held_bytes: u64,
    /// The most that the process has been seen to use on the device besides: activations, caches and, on the CPU,
    /// libtorch itself.
    pub working_bytes: u64,
    /// Host memory that feeds a GPU.
    pub host_bytes: u64,
    /// The tensors in [`Report::unmanaged`].
    pub unmanaged_bytes: u64,
}

/// Totals since the runtime was made.
#[derive(Debug, Clone, Copy, Default, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Passes that have ended. A pass ends when its first weight is used again.
    pub passes: u64,
    /// Bytes fetched into the ring.
    pub streamed_bytes: u64,
    /// Bytes fetched to stay resident.
    pub loaded_bytes: u64,
    /// Bytes copied one tier down, because the device had their only copy.
    pub spilled_bytes: u64,
    /// Fetches that began before an operator asked.
    pub prefetches: u64,
    /// Fetches that began only when an operator asked.
    pub demand_loads: u64,
    /// Prefetched weights that were evicted unused.
    pub unused_prefetches: u64,
    /// Lookups that read rows of a streamed table without fetching it.
    pub row_lookups: u64,
    /// Plans that have been followed.
    pub plans: u64,
    /// Plans that were taken back, because their passes were slower than those before.
    pub reverted_plans: u64,
    /// Models that started from a stored profile.
    pub profiles_loaded: u64,
}

/// The time of one pass, on the device's clock: the median of the latest timed ones.
#[derive(Debug, Clone, Copy, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// From the first use of a weight to the end of the last.
    pub pass_seconds: f64,
    /// Running operators.
    pub compute_seconds: f64,
    /// Unpacking weights.
    pub unpack_seconds: f64,
    /// Waiting for weights.
    pub wait_seconds: f64,
    /// What the planner expects of the current plan.
    pub predicted_seconds: f64,
    /// The rate of the link while it is busy.
    pub link_bytes_per_second: f64,
}

/// One block's share of a pass.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct BlockTimes {
    /// The path that the block's weights share, and the block's name.
    pub name: String,
    /// Bytes fetched for it.
    pub streamed_bytes: u64,
    /// How long those bytes keep the link busy, mostly beside earlier blocks' compute.
    pub transfer_seconds: f64,
    /// Running operators, until the next block's first weight is asked for.
    pub compute_seconds: f64,
    /// Unpacking its weights.
    pub unpack_seconds: f64,
    /// Waiting for its weights.
    pub wait_seconds: f64,
}

/// One model's share of the memory, and of a request.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct ModelShare {
    /// The name of its type. Further models of that type get numbers, as in `Unet #2`.
    pub name: String,
    /// All its weights.
    pub weight_bytes: u64,
    /// Those that the plan keeps on the device, at their unpacked size.
    pub resident_weight_bytes: u64,
    /// How many of its passes a request has.
    pub passes: f64,
    /// Bytes streamed for it in a request.
    pub streamed_bytes: u64,
    /// Its time in a request.
    pub seconds: f64,
}

/// A tensor that the runtime left as it was.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Unmanaged {
    /// Its path.
    pub name: String,
    /// The size of its storage.
    pub bytes: u64,
    /// Why.
    pub reason: &'static str,
}

/// What a budget would cost, by the planner's estimate. Where models take turns, a pass is a whole request.
#[derive(Debug, Clone, Copy, Serialize)]
#[non_exhaustive]
pub struct Forecast {
    /// The names of the models that it covers, with commas between them.
    pub models: &'static str,
    /// The budget that was asked about.
    pub budget_bytes: u64,
    /// How much of it the plan would use.
    pub held_bytes: u64,
    /// Bytes streamed in each pass.
    pub streamed_bytes: u64,
    /// The time of a pass.
    pub pass_seconds: f64,
    /// The time of a pass with every weight resident.
    pub compute_seconds: f64,
    /// Whether it rests on measurements. Before the first pass, and without a stored profile, it rests on guesses.
    pub is_measured: bool,
}
