//! Tests that need a process of their own, and what they measure there.

use flextensor::memory::Usage;
use std::process::{Child, Command, Stdio};
use tch::Device;

const ROLE: &str = "FLEXTENSOR_TEST_ROLE";

/// A mebibyte.
pub const MIB: u64 = 1 << 20;

/// What [`spawn`] told this process to do.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// Starts the current test again in a process of its own, which ignores the signal for an oversized file.
pub fn spawn(role: &str) -> Child {
    let (mut command, thread) = (Command::new("sh"), std::thread::current());
    command.args(["-c", "trap '' XFSZ; exec \"$@\"", "sh"]).arg(std::env::current_exe().unwrap());
    command.args(["--exact", thread.name().unwrap(), "--include-ignored", "--nocapture"]);
    command.env(ROLE, role).stdout(Stdio::piped()).spawn().unwrap()
}

/// Runs a test in a process of its own, with libtorch's default number of threads.
pub fn alone(test: impl FnOnce()) {
    if role().is_some() {
        return test();
    }
    let output = spawn("alone").wait_with_output().unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"),
        "{}",
        output.status
    );
}

/// The memory that the kernel counts for this process or, on a GPU, that libtorch's allocator has reserved.
pub fn reserved_bytes(device: Device) -> u64 {
    Usage::of(device).unwrap().reserved_bytes
}

/// By how much the process's resident set was at most above where it began, while `work` ran.
pub fn rss_growth<T>(work: impl FnOnce() -> T) -> (T, u64) {
    // This resets the kernel's record of this process's peak.
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    let (before, result) = (reserved_bytes(Device::Cpu), work());
    (result, Usage::of(Device::Cpu).unwrap().peak_bytes.saturating_sub(before))
}

/// A size in `/proc/self/status`.
pub fn status_bytes(key: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    1024 * status.split(key).nth(1).and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok()).unwrap()
}

/// The bytes that this process has read from files so far, by the kernel's count.
pub fn bytes_read() -> u64 {
    let counts = std::fs::read_to_string("/proc/self/io").unwrap();
    counts.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok()).unwrap()
}
