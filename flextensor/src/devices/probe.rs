//! Times a link that has not been streamed over.

use super::{Device, Fetch, Wanted};
use crate::sources::{Form, PAGE, STRETCH, TINY, Turn};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_millis(100);
const MOST_READS: usize = 64;

/// Bytes a second, from fetching the starts of some weights into two small buffers by turns.
pub fn probe_link(device: &dyn Device, mut forms: Vec<Arc<Form>>) -> Option<f64> {
    forms.retain(|form| form.len >= TINY && form.in_checkpoint().is_some());
    let len = forms.iter().map(|form| form.len.min(STRETCH)).max()? + 3 * PAGE;
    let buffer = device.allocate(Wanted::Buffer(2 * len)).ok()?;
    let (began, mut before, mut under_way) = (Instant::now(), (0, 0.0), VecDeque::new());
    for (at, form) in
        forms.iter().cycle().take(MOST_READS).enumerate().take_while(|(at, _)| *at < 6 || began.elapsed() < LONGEST)
    {
        let (form, into) = (Form::raw(form.raw_home(), form.len.min(STRETCH)), buffer.span().part(at % 2 * len, len));
        let fetch =
            Fetch { form: &form, into, free: None, alignment: 1, turn: Turn::InOrder, recurs: true, begun: None };
        // SAFETY: this half of the buffer is new, or its last transfer has been waited for. So are all before it is dropped.
        under_way.extend(unsafe { device.fetch(fetch) }.ok());
        // The first two meet fresh memory, and do not count.
        let left = usize::from(at != 1);
        under_way.drain(..under_way.len().saturating_sub(left)).for_each(|begun| drop(begun.transfer.wait()));
        if at == 1 {
            before = device.statistics().link;
        }
    }
    under_way.into_iter().for_each(|begun| drop(begun.transfer.wait()));
    let after = device.statistics().link;
    (after.0 > before.0).then(|| (after.0 - before.0) as f64 / (after.1 - before.1))
}
