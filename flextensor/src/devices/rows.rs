//! Reads some rows of a table.

use crate::sources::{BOUNCE, Home, Job, Span};
use crate::torch::Rows;
use std::sync::Arc;

/// Rows nearer to each other than this are fetched by one read.
const LARGEST_GAP: usize = 32 << 10;

/// About `count` jobs that together copy the rows to their output.
///
/// # Safety
///
/// The output is host memory that is left to the jobs until they have run or been dropped.
pub unsafe fn jobs(table: Home, rows: Rows, count: usize) -> Vec<Job> {
    let (share, rows) = (rows.starts.len().div_ceil(count).max(1), Arc::new(rows));
    let job = |first: usize| -> Job {
        let (table, rows) = (table.clone(), rows.clone());
        Box::new(move || {
            let Rows { row_bytes: len, ref starts, output } = *rows;
            // SAFETY: by the contract, and each position has one row.
            let out = |position: usize| unsafe { Span { address: output + position * len, len }.as_mut() };
            let mut left = &starts[first..starts.len().min(first + share)];
            while let [(start, position), ..] = *left {
                let is_near = |pair: &[(usize, usize); 2]| {
                    pair[1].0 - pair[0].0 <= len + LARGEST_GAP && pair[1].0 + len - start <= BOUNCE
                };
                let near;
                (near, left) = left.split_at(1 + left.array_windows().take_while(|pair| is_near(pair)).count());
                match near {
                    [_, .., (last, _)] => table.lend(start, last + len - start, |bytes| {
                        near.iter().for_each(|&(row, at)| out(at).copy_from_slice(&bytes[row - start..][..len]));
                        Ok(())
                    })?,
                    _ => table.read(start, out(position))?,
                }
            }
            Ok(())
        })
    };
    (0..rows.starts.len()).step_by(share).map(job).collect()
}
