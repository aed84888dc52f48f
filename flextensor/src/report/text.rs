//! A report as a table.

use super::{BlockTimes, Forecast, Memory, Report, Timing};
use bytesize::ByteSize;
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

/// Longer lists are cut short in the table. The serialised report has them whole.
const MOST_ROWS: usize = 16;
const MOST_NAMES: usize = 4;

/// Names with commas between them. Each list is kept for good, so that a forecast can be copied.
pub fn list<'a>(names: impl Iterator<Item = &'a str>) -> &'static str {
    static LISTS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let (list, mut lists) = (names.collect::<Vec<_>>().join(", "), LISTS.lock());
    let list = lists.get(list.as_str()).copied().unwrap_or_else(|| list.leak());
    lists.insert(list);
    list
}

/// `with_more` gives the forecasts for this budget and for a larger one, if any is faster.
pub fn verdict(
    memory: &Memory,
    timing: Option<&Timing>,
    source: &str,
    with_more: impl FnOnce() -> Option<(Forecast, Forecast)>,
) -> String {
    if memory.resident_weight_bytes == memory.weight_bytes && memory.packed_weight_bytes == 0 {
        return "Every weight is resident, so more memory would not make it faster.".into();
    }
    let Some(timing) = timing.filter(|timing| timing.pass_seconds > 0.0) else {
        return "No pass has been timed yet.".into();
    };
    let percent = |seconds: f64| (100.0 * seconds / timing.pass_seconds).round();
    let limit = match (percent(timing.wait_seconds), percent(timing.unpack_seconds)) {
        (wait, unpack) if wait >= 10.0 && wait >= unpack => {
            format!("Waiting for weights from {source} takes {wait}% of a pass")
        }
        (_, unpack) if unpack >= 10.0 => format!("Unpacking weights takes {unpack}% of a pass"),
        _ => format!("Compute takes {}% of a pass", percent(timing.compute_seconds)),
    };
    match with_more().map(|(now, more)| (now.pass_seconds / more.pass_seconds, more.budget_bytes - now.budget_bytes)) {
        Some((factor, bytes)) => {
            format!("{limit}; {} more would make it {factor:.1}× as fast.", ByteSize(bytes))
        }
        None => format!("{limit}; more memory would buy little."),
    }
}

/// The blocks, with those that differ only in their numbers added up, and how many each row stands for.
fn folded(blocks: &[BlockTimes]) -> Vec<(BlockTimes, usize)> {
    let (mut rows, mut positions) = (Vec::<(BlockTimes, usize)>::new(), std::collections::HashMap::new());
    for block in blocks {
        let (path, rest) = block.name.split_at(block.name.find(':').unwrap_or(block.name.len()));
        let (model, path) = path.split_at(path.rfind('/').map_or(0, |at| at + 1));
        let segments = path.split('.').map(|segment| if segment.parse::<u64>().is_ok() { "*" } else { segment });
        let name = model.to_owned() + &segments.collect::<Vec<_>>().join(".") + rest;
        let at = *positions.entry(name.clone()).or_insert_with(|| {
            rows.push((BlockTimes { name, ..BlockTimes::default() }, 0));
            rows.len() - 1
        });
        let (row, count) = &mut rows[at];
        *count += 1;
        row.streamed_bytes += block.streamed_bytes;
        row.transfer_seconds += block.transfer_seconds;
        row.compute_seconds += block.compute_seconds;
        row.unpack_seconds += block.unpack_seconds;
        row.wait_seconds += block.wait_seconds;
    }
    rows
}

/// Names come from checkpoints, and must not be able to steer a terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

fn some_of(names: impl ExactSizeIterator<Item = String>) -> String {
    let others = names.len().saturating_sub(MOST_NAMES);
    let listed = printable(&names.take(MOST_NAMES).collect::<Vec<_>>().join(", "));
    if others > 0 { format!("{listed} and {others} more") } else { listed }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { memory, counters, .. } = self;
        let size = |bytes| ByteSize(bytes).to_string();
        writeln!(f, "{}, budget {}", self.device, size(memory.budget_bytes))?;
        let (resident, streamed) = (memory.resident_weight_bytes, memory.weight_bytes - memory.resident_weight_bytes);
        write!(
            f,
            "  weights   {}: {} resident, {} streamed",
            size(memory.weight_bytes),
            size(resident),
            size(streamed)
        )?;
        if memory.packed_weight_bytes > 0 {
            write!(f, "; {} of them packed", size(memory.packed_weight_bytes))?;
        }
        if memory.realigned_weight_bytes > 0 {
            write!(f, "; {} from aligned copies", size(memory.realigned_weight_bytes))?;
        }
        if memory.shared_weight_bytes > 0 {
            write!(f, "; {} in shared memory", size(memory.shared_weight_bytes))?;
        }
        let [held, own, ring, scratch, peak] =
            [memory.held_bytes, memory.resident_bytes, memory.ring_bytes, memory.scratch_bytes, memory.peak_held_bytes]
                .map(size);
        writeln!(f, "\n  held      {held}: {own} resident, {ring} ring, {scratch} scratch; peak {peak}")?;
        write!(f, "  besides   {} working memory", size(memory.working_bytes))?;
        if memory.host_bytes > 0 {
            write!(f, ", {} on the host", size(memory.host_bytes))?;
        }
        let [streamed, loaded, spilled] =
            [counters.streamed_bytes, counters.loaded_bytes, counters.spilled_bytes].map(size);
        write!(f, "\n  moved     {streamed} streamed, {loaded} loaded, {spilled} spilled")?;
        writeln!(f, "; {} prefetches, {} demand loads", counters.prefetches, counters.demand_loads)?;
        if let Some(timing) = &self.timing {
            let (measured, predicted) = (timing.pass_seconds * 1e3, timing.predicted_seconds * 1e3);
            let rate = timing.link_bytes_per_second / 1e9;
            writeln!(f, "  {:9} {measured:.1} ms, predicted {predicted:.1} ms; link {rate:.1} GB/s", self.unit())?;
            for model in self.models.iter().filter(|_| self.models.len() > 1) {
                let [resident, all, streamed] =
                    [model.resident_weight_bytes, model.weight_bytes, model.streamed_bytes].map(size);
                write!(
                    f,
                    "  model     {} × {:.0}: {:.1} ms; ",
                    printable(&model.name),
                    model.passes,
                    model.seconds * 1e3
                )?;
                writeln!(f, "{resident} of {all} resident, {streamed} streamed")?;
            }
            self.fmt_blocks(f)?;
        }
        if !self.unmanaged.is_empty() {
            let names = some_of(self.unmanaged.iter().map(|tensor| format!("{} ({})", tensor.name, tensor.reason)));
            writeln!(f, "  unmanaged {}: {names}", size(memory.unmanaged_bytes))?;
        }
        if !self.unused.is_empty() {
            writeln!(f, "  unused    {}", some_of(self.unused.iter().cloned()))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "  note      {}", printable(note)))?;
        f.write_str(&self.verdict)
    }
}

impl Report {
    fn unit(&self) -> &'static str {
        if self.models.iter().filter(|model| model.passes > 0.0).count() > 1 { "request" } else { "pass" }
    }

    fn fmt_blocks(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut rows = folded(&self.blocks);
        let others = rows.len().saturating_sub(MOST_ROWS);
        if others > 0 {
            let total = |row: &BlockTimes| row.compute_seconds + row.unpack_seconds + row.wait_seconds;
            rows.sort_by(|(a, _), (b, _)| total(b).total_cmp(&total(a)));
            rows.truncate(MOST_ROWS);
        }
        let width = rows.iter().map(|(row, _)| row.name.chars().count()).fold(20, usize::max);
        writeln!(
            f,
            "\n  {:width$} count   streamed  transfer   compute    unpack      wait",
            format!("block (ms a {})", self.unit())
        )?;
        for (row, count) in &rows {
            write!(f, "  {:width$} {count:5} {:>10}", printable(&row.name), ByteSize(row.streamed_bytes).to_string())?;
            for seconds in [row.transfer_seconds, row.compute_seconds, row.unpack_seconds, row.wait_seconds] {
                write!(f, " {:9.2}", seconds * 1e3)?;
            }
            writeln!(f)?;
        }
        if others > 0 {
            writeln!(f, "  and {others} quicker ones")?;
        }
        writeln!(f)
    }
}
