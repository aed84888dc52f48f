//! Simulates a slower disk.

use crate::sync::Mutex;
use std::time::{Duration, Instant};

/// Holds the reads of several files to one rate.
pub struct Throttle {
    bytes_per_second: f64,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second: bytes_per_second as f64, free_at: Mutex::new(Instant::now()) }
    }

    /// When a read of `bytes` that starts now may end.
    pub fn book(&self, bytes: usize) -> Instant {
        let mut free_at = self.free_at.lock();
        *free_at = Instant::now().max(*free_at) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        *free_at
    }
}
