//! Splits batches into micro-batches that fit.

use crate::api::memory::Estimate;
use crate::error::{Error, Result};
use bytesize::ByteSize;

/// Splits each batch into the fewest micro-batches, as even as they can be, that together are exactly the batch.
///
/// ```
/// let accumulation = flextensor::training::Accumulation::new(12, 5)?;
/// for micro in accumulation.micro_batches(30) {
///     // (mean_loss(rows.narrow(0, micro.start, micro.rows)) * micro.weight).backward();
///     if micro.ends_batch {
///         // optimizer.step(); optimizer.zero_grad();
///     }
/// }
/// assert_eq!(accumulation.micro_batches(30).map(|micro| micro.rows).collect::<Vec<_>>(), [4, 4, 4, 4, 4, 4, 3, 3]);
/// # Ok::<(), flextensor::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Accumulation {
    batch: usize,
    micro_batch: usize,
}

/// Some rows of a batch.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct MicroBatch {
    /// Its first row in the data.
    pub start: i64,
    /// How many rows it has.
    pub rows: i64,
    /// Its share of its batch's rows. Multiply its mean loss by this.
    pub weight: f64,
    /// The optimiser steps after it.
    pub ends_batch: bool,
}

impl Accumulation {
    /// For batches of `batch` rows, of which at most `most_rows` run at once.
    ///
    /// # Errors
    ///
    /// If either is 0.
    pub fn new(batch: usize, most_rows: usize) -> Result<Self> {
        if batch == 0 || most_rows == 0 {
            return Err(Error::Argument("a batch and a micro-batch need at least one row".into()));
        }
        Ok(Self { batch, micro_batch: batch.div_ceil(batch.div_ceil(most_rows)) })
    }

    /// With as many rows at once as fit into `bytes`, such as [`Usage::free_bytes`](crate::memory::Usage::free_bytes).
    ///
    /// # Errors
    ///
    /// If the batch is 0, or one row does not fit.
    pub fn within(batch: usize, step: &Estimate, bytes: u64) -> Result<Self> {
        let too_large = || {
            Error::Argument(format!("one row needs {}, and there is only {}", ByteSize(step.bytes(1)), ByteSize(bytes)))
        };
        Self::new(batch, step.largest_size(bytes, batch.max(1)).ok_or_else(too_large)?)
    }

    /// The rows of the largest micro-batch.
    pub fn micro_batch(&self) -> usize {
        self.micro_batch
    }

    /// The micro-batches in a whole batch.
    pub fn steps(&self) -> usize {
        self.batch.div_ceil(self.micro_batch)
    }

    /// The micro-batches of data with this many rows. A last, shorter batch is weighed and ended like any other.
    pub fn micro_batches(self, rows: usize) -> impl Iterator<Item = MicroBatch> {
        (0..rows).step_by(self.batch).flat_map(move |first| {
            let batch = self.batch.min(rows - first);
            let steps = batch.div_ceil(self.micro_batch);
            let edge = move |step: usize| first + step * (batch / steps) + step.min(batch % steps);
            (0..steps).map(move |step| {
                let rows = edge(step + 1) - edge(step);
                let weight = rows as f64 / batch as f64;
                MicroBatch { start: edge(step) as i64, rows: rows as i64, weight, ends_batch: step + 1 == steps }
            })
        })
    }
}
