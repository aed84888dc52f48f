//! Shows how many bytes a long pass has read, if standard error is a terminal.

use flextensor::Runtime;
use indicatif::{ProgressBar, ProgressStyle};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(200);

pub fn during<T>(runtime: Option<Runtime>, work: impl FnOnce() -> T) -> T {
    let Some(runtime) = runtime else { return work() };
    let read = || Some(runtime.counters()).map_or(0, |counters| counters.loaded_bytes + counters.streamed_bytes);
    let style = ProgressStyle::with_template("{spinner} reading the prompt: {bytes} of weights, {bytes_per_sec}");
    let (bar, before) = (&ProgressBar::no_length().with_style(style.expect("the template is valid")), read());
    let outcome = std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                bar.set_position(read() - before);
            }
        });
        work()
    });
    bar.finish_and_clear();
    outcome
}
