//! One pretend GPU. Its memory is the host's, and its work runs only when the host waits for it.

use std::collections::VecDeque;
use std::ops::Range;

/// For each stream, how many of its operations come before some point.
#[derive(Clone, Default)]
pub struct Clock(Vec<usize>);

impl Clock {
    fn of(&self, stream: usize) -> usize {
        self.0.get(stream).copied().unwrap_or(0)
    }

    fn advance(&mut self, stream: usize, count: usize) {
        self.0.resize(self.0.len().max(stream + 1), 0);
        self.0[stream] = self.0[stream].max(count);
    }

    fn join(&mut self, other: &Self) {
        other.0.iter().enumerate().for_each(|(stream, &count)| self.advance(stream, count));
    }
}

/// Runs an operation, and returns what was wrong with it.
pub type Work = Box<dyn FnOnce() -> Option<&'static str> + Send>;

/// A range that an operation reads or, with `true`, writes.
pub type Access = (Range<usize>, bool);

struct Operation {
    name: &'static str,
    after: Clock,
    accesses: Vec<Access>,
    work: Work,
}

#[derive(Default)]
struct Stream {
    /// What its next operation will follow.
    clock: Clock,
    done: usize,
    queue: VecDeque<Operation>,
}

#[derive(Default)]
pub struct Gpu {
    streams: Vec<Stream>,
    /// What each event follows.
    pub events: Vec<Clock>,
    pub locked: Vec<Range<usize>>,
    pub locks_left: Option<usize>,
    pub host_waits: usize,
    pub faults: Vec<String>,
}

impl Gpu {
    pub fn new_stream(&mut self) -> usize {
        self.streams.push(Stream::default());
        self.streams.len() - 1
    }

    pub fn record(&mut self, event: usize, stream: usize) {
        self.events[event] = self.streams[stream].clock.clone();
    }

    pub fn hold_back(&mut self, stream: usize, event: usize) {
        self.streams[stream].clock.join(&self.events[event]);
    }

    pub fn has_happened(&self, event: usize) -> bool {
        self.streams.iter().enumerate().all(|(index, stream)| stream.done >= self.events[event].of(index))
    }

    /// Notes a fault if an operation that has not run, and that `after` does not follow, conflicts with an access.
    pub fn check(&mut self, name: &str, after: &Clock, (range, writes): &Access) {
        let mut unordered = self
            .streams
            .iter()
            .enumerate()
            .flat_map(|(index, stream)| stream.queue.range(after.of(index).saturating_sub(stream.done)..));
        let conflicts = |(other, other_writes): &Access| {
            (*writes || *other_writes) && other.start < range.end && range.start < other.end
        };
        let racing = unordered.find(|operation| operation.accesses.iter().any(conflicts));
        self.faults.extend(racing.map(|earlier| format!("{name} is not ordered after {}", earlier.name)));
    }

    pub fn queue(&mut self, stream: usize, name: &'static str, accesses: Vec<Access>, work: Work) {
        let after = self.streams[stream].clock.clone();
        accesses.iter().for_each(|access| self.check(name, &after, access));
        let Stream { clock, done, queue } = &mut self.streams[stream];
        queue.push_back(Operation { name, after, accesses, work });
        clock.advance(stream, *done + queue.len());
    }

    /// Waits for an event, or for everything.
    pub fn synchronize(&mut self, event: Option<usize>) {
        self.host_waits += 1;
        let all = || Clock(self.streams.iter().map(|stream| stream.done + stream.queue.len()).collect());
        self.run_until(&event.map_or_else(all, |event| self.events[event].clone()));
    }

    fn run_until(&mut self, clock: &Clock) {
        for index in 0..self.streams.len() {
            while self.streams[index].done < clock.of(index) {
                let after = self.streams[index].queue[0].after.clone();
                self.run_until(&after);
                let operation = self.streams[index].queue.pop_front().expect("it was just looked at");
                self.streams[index].done += 1;
                self.faults.extend((operation.work)().map(Into::into));
            }
        }
    }
}
