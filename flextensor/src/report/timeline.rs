//! Timed passes in the Chrome trace format.

use crate::profile::Pass;
use crate::residency::RangeId;
use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Track {
    Compute,
    Unpack,
    Wait,
    Transfer,
}

/// Times are in seconds since the runtime was made.
#[derive(Debug, Clone)]
struct Activity {
    track: Track,
    weight: String,
    block: String,
    start: f64,
    seconds: f64,
}

/// The compute, unpacking, waits and transfers of the latest timed passes.
#[derive(Debug, Clone, Default)]
pub struct Timeline(Vec<Activity>);

impl Timeline {
    /// `names` gives those of a weight and of its block, unless it is gone.
    pub(crate) fn new<'a>(
        passes: impl Iterator<Item = &'a Pass>,
        names: impl Fn(RangeId) -> Option<(String, String)>,
    ) -> Self {
        let mut activities = Vec::new();
        for (pass, used) in passes.flat_map(|pass| pass.uses.iter().map(move |used| (pass, used))) {
            let Some((weight, block)) = names(used.id) else { continue };
            let (arrived, began) = (used.asked + used.wait, used.asked + used.wait + used.unpack);
            let transfer = used.transfer.unwrap_or_default().map(f64::from);
            let spans = [
                (Track::Wait, used.asked, used.wait),
                (Track::Unpack, arrived, used.unpack),
                (Track::Compute, began, used.compute),
                (Track::Transfer, transfer[0], transfer[1] - transfer[0]),
            ];
            for (track, start, seconds) in spans.into_iter().filter(|(.., seconds)| *seconds > 0.0) {
                let (weight, block) = (weight.clone(), block.clone());
                activities.push(Activity { track, weight, block, start: pass.start + start, seconds });
            }
        }
        activities.sort_by(|a, b| a.start.total_cmp(&b.start));
        Self(activities)
    }

    /// JSON that Perfetto and `chrome://tracing` open.
    pub fn to_chrome_trace(&self) -> String {
        // Slices on one row must not overlap, so concurrent transfers get a row each.
        let mut rows: Vec<_> = [Track::Compute, Track::Unpack, Track::Wait].map(|track| (track, f64::MIN)).into();
        let origin = self.0.first().map_or(0.0, |first| first.start);
        let slice = |activity: &Activity| {
            // Whole nanoseconds, which is what viewers keep, so that slices that touch do not come to overlap.
            let [start, end] =
                [activity.start, activity.start + activity.seconds].map(|at| ((at - origin) * 1e9).round());
            let is_free = |&(track, busy_until): &(Track, f64)| track == activity.track && busy_until <= start;
            let row = rows.iter().position(is_free).unwrap_or_else(|| {
                rows.push((activity.track, 0.0));
                rows.len() - 1
            });
            rows[row].1 = end;
            json!({
                "name": activity.weight, "cat": name(activity.track), "ph": "X", "pid": 1, "tid": row + 1,
                "ts": start / 1e3, "dur": (end - start) / 1e3, "args": { "block": activity.block },
            })
        };
        let mut events: Vec<Value> = self.0.iter().map(slice).collect();
        events.extend(rows.iter().enumerate().map(|(row, (track, _))| {
            json!({ "name": "thread_name", "ph": "M", "pid": 1, "tid": row + 1, "args": { "name": name(*track) } })
        }));
        events.push(json!({ "name": "process_name", "ph": "M", "pid": 1, "args": { "name": "flextensor" } }));
        json!({ "traceEvents": events, "displayTimeUnit": "ms" }).to_string()
    }
}

fn name(track: Track) -> &'static str {
    match track {
        Track::Compute => "compute",
        Track::Unpack => "unpack",
        Track::Wait => "wait",
        Track::Transfer => "transfer",
    }
}
