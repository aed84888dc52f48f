//! How much RAM this process can really have.

use super::Capacity;
use rustix::process::{Resource, getrlimit};
use std::fs;
use std::path::Path;

/// The names of a cgroup's limit and its use, the two keys in `memory.stat` for file cache that can be reclaimed, and the
/// name of the limit above which its processes are throttled.
const VERSION_2: ([&str; 4], Option<&str>) =
    (["memory.max", "memory.current", "active_file", "inactive_file"], Some("memory.high"));
const VERSION_1: ([&str; 4], Option<&str>) =
    (["memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"], None);

/// The process's own limits, with the keys in `/proc/self/status` for what counts against each.
const PROCESS_LIMITS: [(Resource, &str); 2] = [(Resource::As, "VmSize:"), (Resource::Data, "VmData:")];

pub fn host_memory() -> Capacity {
    under(Path::new("/"))
}

/// Without a limit of the process's own, Linux grants allocations and kills a process that uses too much.
pub fn host_allocations_can_fail() -> bool {
    PROCESS_LIMITS.iter().any(|(resource, _)| getrlimit(*resource).current.is_some())
}

fn under(root: &Path) -> Capacity {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let (system, process) = (read(&root.join("proc/meminfo")), read(&root.join("proc/self/status")));
    let kibibytes = |text: &str, key: &str| field(text, key).unwrap_or(0) * 1024;
    let mut capacity = Capacity {
        total: kibibytes(&system, "MemTotal:"),
        free: kibibytes(&system, "MemAvailable:"),
        used: kibibytes(&process, "VmRSS:"),
        reserved: kibibytes(&process, "VmRSS:"),
        peak: kibibytes(&process, "VmHWM:"),
    };
    for (resource, key) in PROCESS_LIMITS {
        let Some(limit) = getrlimit(resource).current else { continue };
        capacity.total = capacity.total.min(limit);
        capacity.free = capacity.free.min(limit.saturating_sub(kibibytes(&process, key)));
    }
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (mount, ([limit, usage, active, inactive], high), group) = match line.splitn(3, ':').collect::<Vec<_>>()[..]
        {
            [_, "", group] => ("sys/fs/cgroup", VERSION_2, group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", VERSION_1, group)
            }
            _ => continue,
        };
        // Every ancestor's limit applies. In a container only the root of the mount exists.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join(mount).join(group);
            let number = |name: &str| read(&folder.join(name)).trim().parse::<u64>().ok();
            let limit = number(limit).into_iter().chain(high.and_then(number)).min();
            let (Some(limit), Some(usage)) = (limit, number(usage)) else { continue };
            let statistics = read(&folder.join("memory.stat"));
            let cache = field(&statistics, active).unwrap_or(0) + field(&statistics, inactive).unwrap_or(0);
            capacity.total = capacity.total.min(limit);
            capacity.free = capacity.free.min(limit.saturating_sub(usage.saturating_sub(cache)));
        }
    }
    capacity
}

/// The number after `key` in lines of keys and numbers.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn with_files(files: &[(&str, String)]) -> Capacity {
        let root = tempfile::tempdir().unwrap();
        let system = ("proc/meminfo", "MemTotal: 67108864 kB\nMemFree: 1 kB\nMemAvailable: 50331648 kB\n".to_owned());
        for (path, text) in files.iter().chain([&system]) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        under(root.path())
    }

    #[test]
    fn a_version_2_limit_on_an_ancestor_counts_and_its_cache_is_free() {
        let capacity = with_files(&[
            ("proc/self/cgroup", "0::/pod/job\n".into()),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n".into()),
            ("sys/fs/cgroup/pod/job/memory.current", "5\n".into()),
            ("sys/fs/cgroup/pod/memory.max", format!("{}\n", 1024 * MIB)),
            ("sys/fs/cgroup/pod/memory.current", format!("{}\n", 1000 * MIB)),
            (
                "sys/fs/cgroup/pod/memory.stat",
                format!("anon 1\ninactive_file {}\nactive_file {}\n", 800 * MIB, 100 * MIB),
            ),
        ]);
        assert_eq!((capacity.total, capacity.free), (1024 * MIB, 924 * MIB));
    }

    #[test]
    fn the_limit_at_which_a_cgroup_is_throttled_counts_too() {
        for max in ["max".into(), format!("{}", 2048 * MIB)] {
            let capacity = with_files(&[
                ("proc/self/cgroup", "0::/job\n".into()),
                ("sys/fs/cgroup/job/memory.max", max),
                ("sys/fs/cgroup/job/memory.high", format!("{}\n", 512 * MIB)),
                ("sys/fs/cgroup/job/memory.current", format!("{}\n", 12 * MIB)),
            ]);
            assert_eq!((capacity.total, capacity.free), (512 * MIB, 500 * MIB));
        }
    }

    #[test]
    fn a_version_1_limit_counts_inside_a_container() {
        let capacity = with_files(&[
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n".into()),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", format!("{}\n", 1024 * MIB)),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", format!("{}\n", 1000 * MIB)),
            ("sys/fs/cgroup/memory/memory.stat", format!("total_inactive_file {}\n", 900 * MIB)),
        ]);
        assert_eq!((capacity.total, capacity.free), (1024 * MIB, 924 * MIB));
    }

    #[test]
    fn without_a_limit_the_machine_counts() {
        let capacity = with_files(&[("proc/self/cgroup", "0::/\n".into())]);
        assert_eq!((capacity.total, capacity.free), (65536 * MIB, 49152 * MIB));
    }
}
