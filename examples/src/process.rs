//! Facts about this process.

use anyhow::{Context, Result};
use std::fs::read_to_string;

/// Seconds since the process was started, which includes loading libtorch.
pub fn age() -> Result<f64> {
    let status = read_to_string("/proc/self/stat")?;
    // The 22nd field. The second is the program's name, which may hold spaces.
    let started =
        status.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(19)).context("no start time")?;
    let uptime = read_to_string("/proc/uptime")?;
    let now: f64 = uptime.split_whitespace().next().context("no uptime")?.parse()?;
    Ok(now - started.parse::<f64>()? / rustix::param::clock_ticks_per_second() as f64)
}

/// The most RAM that it has had, if the system says.
pub fn peak_rss_bytes() -> Option<u64> {
    let status = read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

/// The median of some times.
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}
