//! Facts about this process.

use std::fs::read_to_string;
use std::sync::OnceLock;
use std::time::Instant;

static STARTED: OnceLock<Instant> = OnceLock::new();

/// The loader calls this before it sets up any library.
#[used]
#[unsafe(link_section = ".preinit_array")]
static NOTE_START: extern "C" fn() = {
    extern "C" fn note_start() {
        STARTED.get_or_init(Instant::now);
    }
    note_start
};

/// Seconds since this program was started, which includes setting up libtorch. The process may be much older: `cargo run`
/// builds the program, and then becomes it.
pub fn age() -> Option<f64> {
    STARTED.get().map(|started| started.elapsed().as_secs_f64())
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
