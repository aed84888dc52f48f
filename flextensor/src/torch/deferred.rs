//! Runs a model's constructor without allocating its weights.
//!
//! Factories return placeholders, and operators on placeholders go onto a tape. Only what the model still needs
//! afterwards, or what the constructor itself reads, is ever computed.

use super::call::{Call, Recording};
use super::ffi;
use super::rule::{Class, Rule};
use super::storage::{Facts, Storage};
use crate::error::{Error, Result};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use tch::Tensor;

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
    static TAPE: RefCell<Tape> = RefCell::default();
}

/// An operator that has not run. Storages go by their identity, once for each tensor that the recording owns.
struct Entry {
    recording: Recording,
    storages: Vec<usize>,
    written: Vec<usize>,
}

/// The entries that touch one storage and have not run.
#[derive(Default)]
struct Touches {
    writers: BTreeSet<usize>,
    all: BTreeSet<usize>,
    /// How many of the storage's owners are recordings.
    owners: usize,
}

/// What a constructor asked for.
#[derive(Default)]
pub struct Tape {
    entries: Vec<Option<Entry>>,
    touches: FxHashMap<usize, Touches>,
    /// Every tensor that was made on a placeholder storage, oldest first.
    views: Vec<Tensor>,
}

pub fn is_on() -> bool {
    IS_ON.get()
}

/// Runs `construct` with allocation deferred. Its placeholders are unusable until the tape is finished.
pub fn record<T>(construct: impl FnOnce() -> T) -> Result<(T, Tape)> {
    struct Recorder;
    impl Drop for Recorder {
        fn drop(&mut self) {
            set_on(false);
            TAPE.take();
        }
    }
    if is_on() {
        return Err(Error::Model(
            "a constructor that `load` runs cannot load another model; load that one first".into(),
        ));
    }
    set_on(true);
    let _recorder = Recorder;
    let value = construct();
    Ok((value, TAPE.take()))
}

/// Lets the runtime's own tensors be made at once, until it is dropped.
pub struct Suspended(bool);

pub fn suspend() -> Suspended {
    let was_on = is_on();
    if was_on {
        set_on(false);
    }
    Suspended(was_on)
}

impl Drop for Suspended {
    fn drop(&mut self) {
        if self.0 {
            set_on(true);
        }
    }
}

fn set_on(on: bool) {
    IS_ON.set(on);
    // SAFETY: it only sets a thread-local flag.
    unsafe { ffi::ft_set_deferring(on) }
}

/// Answers a call during construction. `false` means that it must run now, and that its operands are ready.
pub fn answer(call: &mut Call, rule: &Rule) -> Result<bool> {
    match rule.class {
        Class::FlattensWeights => call.skip(),
        Class::PassesThrough => {
            if call.run(true) {
                TAPE.with_borrow_mut(|tape| tape.note_views(call));
            }
        }
        _ => return TAPE.with_borrow_mut(|tape| tape.defer(call, rule)),
    }
    Ok(true)
}

impl Tape {
    fn note_views(&mut self, call: &Call) {
        call.results(|result| {
            if Facts::of(result.tensor).is_some_and(|facts| facts.can_be_tagged && !facts.is_managed) {
                self.views.push(result.tensor.shallow_clone());
            }
        });
    }

    fn is_pending(&self, storage: usize) -> bool {
        self.touches.get(&storage).is_some_and(|touches| !touches.writers.is_empty())
    }

    fn defer(&mut self, call: &mut Call, rule: &Rule) -> Result<bool> {
        let writes = rule.writes(call);
        let (mut storages, mut written, mut can_wait) = (Vec::new(), Vec::new(), true);
        call.arguments(|operand| {
            let storage = operand.storage_identity();
            storages.push(storage);
            can_wait &= operand.tag.is_none();
            if writes(operand.index) {
                written.push(storage);
                can_wait &= operand.index == 0 && self.is_pending(storage);
            }
        });
        // tch names a device whenever the user makes a tensor. It names none when it fills one through a raw pointer.
        let is_factory = matches!(rule.class, Class::Factory(device) if call.is_set(device));
        let in_place = !written.is_empty();
        if can_wait
            && (is_factory || storages.iter().any(|&storage| self.is_pending(storage)))
            && let Some(recording) = call.record(in_place)
        {
            if !in_place {
                call.results(|result| written.push(result.storage_identity()));
                storages.extend(&written);
                self.note_views(call);
            }
            self.push(Entry { recording, storages, written });
            return Ok(true);
        }
        let readers = written.iter().filter_map(|storage| self.touches.get(storage)).flat_map(|touches| &touches.all);
        let wanted = self.writers_of(&storages).chain(readers.copied()).collect();
        self.replay(wanted)?;
        Ok(false)
    }

    fn push(&mut self, entry: Entry) {
        let index = self.entries.len();
        for storage in &entry.storages {
            let touches = self.touches.entry(*storage).or_default();
            touches.owners += 1;
            touches.all.insert(index);
            if entry.written.contains(storage) {
                touches.writers.insert(index);
            }
        }
        self.entries.push(Some(entry));
    }

    fn writers_of(&self, storages: &[usize]) -> impl Iterator<Item = usize> {
        storages.iter().filter_map(|storage| self.touches.get(storage)).flat_map(|touches| &touches.writers).copied()
    }

    /// Runs these entries in order, with every entry that writes what they touch or reads what they overwrite.
    /// A storage therefore has either no memory or its current values.
    fn replay(&mut self, mut wanted: Vec<usize>) -> Result<()> {
        let mut chosen = BTreeMap::new();
        while let Some(index) = wanted.pop() {
            let Some(entry) = self.entries[index].take() else { continue };
            for storage in &entry.storages {
                let Some(touches) = self.touches.get_mut(storage) else { continue };
                wanted.extend(std::mem::take(&mut touches.writers));
                if entry.written.contains(storage) {
                    let later = touches.all.split_off(&index);
                    wanted.extend(std::mem::replace(&mut touches.all, later));
                }
                touches.all.remove(&index);
                touches.owners -= 1;
                if touches.owners == 0 {
                    self.touches.remove(storage);
                }
            }
            chosen.insert(index, entry.recording);
        }
        chosen.into_values().try_for_each(Recording::replay)
    }

    /// Takes the tensors on placeholder storages that the model still has, wherever it keeps them.
    pub fn take_live_views(&mut self) -> Vec<Tensor> {
        let mut seen = FxHashSet::default();
        self.views.retain(|view| Facts::of(view).is_some_and(|facts| seen.insert(facts.identity)));
        // Newest first, since a view owns its base.
        let views = std::mem::take(&mut self.views).into_iter().rev();
        views.filter(|view| Facts::of(view).is_some_and(|facts| facts.owners > 1)).collect()
    }

    /// Computes every placeholder that is still in use, except those whose values will come from elsewhere.
    pub fn finish(mut self, is_filled_later: impl Fn(usize) -> bool) -> Result<()> {
        drop(self.take_live_views());
        let is_live = |storage: usize, touches: &Touches| {
            // SAFETY: the recordings that touch the storage keep it alive.
            let probe = unsafe { Storage::retain(storage as *mut _) }.bytes();
            Facts::of(&probe).is_some_and(|facts| facts.storage_owners > touches.owners + 1)
        };
        let needed = self.touches.iter().filter(|(storage, touches)| {
            !touches.writers.is_empty() && !is_filled_later(**storage) && is_live(**storage, touches)
        });
        let wanted = needed.flat_map(|(_, touches)| &touches.writers).copied().collect();
        self.replay(wanted)
    }
}
