//! The operators that a constructor asked for and that have not run.

use super::super::call::{Call, Recording};
use super::super::compare;
use super::super::rule::{Class, Rule};
use super::super::storage::{Facts, Storage};
use super::draws::{Draws, Position};
use crate::error::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::any::Any;
use std::collections::BTreeMap;
use tch::Tensor;

/// How much of a storage has its values in a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    /// It is a variable, so its initialiser never runs.
    Variable,
    /// Variables cover only part of it.
    Parts,
    /// It was computed, and has been put away.
    Spilled,
}

/// The values that do not come from the tape. Storages go by their identity.
pub trait Values: Any {
    fn stored(&mut self, storage: usize) -> Option<Stored>;
    /// Offers the storage of each variable, with a way to ask whether the variable is all of it.
    fn each_variable(&self, offer: &mut dyn FnMut(usize, &dyn Fn() -> bool));
    /// Gives a storage its stored values, and memory for them if it has none.
    fn fill(&mut self, storage: &Storage) -> Result<()>;
    /// This tensor, which may be a variable, is about to move to another storage.
    fn note_replacement(&mut self, tensor: Tensor, is_pending: bool);
    /// How many bytes that are computed from variables may be in memory at once.
    fn room(&self) -> usize;
    /// Keeps a copy of a storage's bytes, or drops it with `false`.
    fn set_spilled(&mut self, storage: &Storage, is_spilled: bool) -> Result<()>;
    /// libtorch has just read this storage from an archive. Returns a spilled one to take its place, if any should.
    fn take_over(&mut self, read: &Storage) -> Result<Option<Storage>>;
    /// So many first elements of a contiguous tensor, if it is spilled.
    fn start_of(&self, tensor: Facts) -> Result<Option<compare::Start>>;
    /// Makes `to` a spilled tensor with the values of `from`, if that takes no copy. Says whether it did.
    fn share_home(&mut self, to: &Tensor, from: &Tensor) -> bool;
}

/// An operator that has not run. Storages go by their identity, once for each tensor that the recording owns.
struct Entry {
    recording: Recording,
    storages: SmallVec<usize, 3>,
    written: SmallVec<usize, 1>,
    /// Where in the stream of random numbers it draws.
    position: Option<Position>,
}

/// The entries that touch one storage, in order. Some may have run.
#[derive(Default)]
struct Touches {
    writers: SmallVec<usize, 4>,
    all: SmallVec<usize, 4>,
    /// How many of the storage's owners are recordings.
    owners: usize,
    /// It is known to be a variable, and its initialiser has been dropped.
    is_variable: bool,
}

/// What has been done so that an operator can run.
#[derive(Default)]
pub struct Operands {
    /// Storages that have memory only for its sake.
    lent: Vec<Storage>,
    /// It reads a variable, or something computed from one.
    reads_variables: bool,
    written: Vec<Storage>,
}

impl Drop for Operands {
    fn drop(&mut self) {
        self.lent.iter().for_each(Storage::vacate);
    }
}

/// What a constructor asked for.
pub struct Tape {
    entries: Vec<Option<Entry>>,
    touches: FxHashMap<usize, Touches>,
    /// How many entries there were when initialisers were last dropped.
    pruned_at: usize,
    /// Every tensor that was made on a placeholder storage, oldest first.
    views: Vec<Tensor>,
    values: Box<dyn Values>,
    draws: Draws,
    /// The storages whose values have been computed from variables.
    derived: FxHashSet<usize>,
    /// Those among them that are in memory, and their bytes.
    in_memory: (Vec<Storage>, usize),
}

impl Tape {
    pub(super) fn new(values: Box<dyn Values>) -> Self {
        let (entries, touches, views, draws, derived, in_memory) = Default::default();
        Self { entries, touches, pruned_at: 0, views, values, draws, derived, in_memory }
    }

    pub(super) fn note_views(&mut self, call: &Call) {
        call.results(|result| {
            if result.placed().is_some() && !result.is_managed() {
                self.views.push(result.tensor.shallow_clone());
            }
        });
    }

    pub(super) fn note_replacement(&mut self, tensor: Tensor) {
        let is_pending = Facts::of(&tensor).is_some_and(|facts| self.is_pending(facts.storage));
        self.values.note_replacement(tensor, is_pending);
    }

    /// A call is about to put a tensor onto a storage, which is how libtorch makes those that it reads from an archive.
    pub(super) fn note_arrival(&mut self, call: &mut Call) -> Result<()> {
        let Some(read) = call.borrowed_storage(1).filter(|it| it.bytes().numel() > 0) else { return Ok(()) };
        self.values.take_over(&read)?.into_iter().for_each(|storage| call.set_storage(1, &storage));
        Ok(())
    }

    /// Answers a `copy_` onto a tensor that nothing has read yet, as `VarStore::load` makes, without running either that or
    /// the tensor's initialiser. Says whether it could.
    fn skip_copy(&mut self, call: &mut Call) -> bool {
        let Some((to, from)) = call.argument(0).zip(call.argument(1)) else { return false };
        let Some(storage) = Facts::of(&to).map(|facts| facts.storage) else { return false };
        let touches = self.touches.get(&storage).map_or(&[][..], |touches| &touches.all).to_vec();
        let is_unread =
            touches.iter().filter_map(|&index| self.entries[index].as_ref()).all(|it| it.written[..] == [storage]);
        if !is_unread || !self.values.share_home(&to, &from) {
            return false;
        }
        let dropped: Vec<_> = touches.into_iter().filter_map(|index| self.entries[index].take()).collect();
        dropped.iter().flat_map(|entry| &entry.storages).for_each(|&storage| self.disown(storage));
        call.answer_with(Some(&to));
        true
    }

    /// Leaves the generators as they would be if every operator so far had run.
    pub(super) fn settle_draws(&mut self) -> Result<()> {
        self.draws.settle()
    }

    pub(super) fn is_pending(&self, storage: usize) -> bool {
        self.touches.get(&storage).is_some_and(|touches| !touches.writers.is_empty())
    }

    /// Records a call, or else gets its operands ready for it to run now.
    pub(super) fn defer(&mut self, call: &mut Call, rule: &Rule) -> Result<Option<Operands>> {
        if rule.class == Class::Compares && compare::answer(call, |_, facts| self.values.start_of(facts))? {
            return Ok(None);
        }
        if rule.class == Class::Copies && self.skip_copy(call) {
            return Ok(None);
        }
        let writes = rule.writes(call);
        let (mut storages, mut written) = (SmallVec::new(), SmallVec::new());
        // The placeholders of a recording keep their size, and only some operators' random numbers can be counted.
        let mut can_wait = rule.class != Class::Resizes && (rule.class == Class::Draws || !rule.is_random);
        call.arguments(|operand| {
            let storage = operand.storage_identity();
            storages.push(storage);
            can_wait &= !operand.is_managed() && !operand.is_borrowed();
            if writes(operand.index) {
                written.push(storage);
                can_wait &= operand.index == 0 && self.is_pending(storage);
            }
        });
        // tch names a device whenever the user makes a tensor. It names none when it fills one through a raw pointer.
        let is_factory = matches!(rule.class, Class::Factory(device) if call.is_set(device));
        let in_place = !written.is_empty();
        let filled = (rule.class == Class::Draws).then(|| call.argument(0)).flatten();
        if can_wait
            && (is_factory || storages.iter().any(|&storage| self.is_pending(storage)))
            && let Some(recording) = call.record(in_place)
        {
            if !in_place {
                call.results(|result| written.push(result.storage_identity()));
                storages.extend(&written);
                self.note_views(call);
            }
            let position = filled.map(|filled| self.draws.pass_over(call, &recording, &filled)).transpose()?;
            self.push(Entry { recording, storages, written, position });
            return Ok(None);
        }
        let readers = written.iter().filter_map(|storage| self.touches.get(storage)).flat_map(|touches| &touches.all);
        let mut wanted: Vec<_> = readers.copied().collect();
        storages.iter().for_each(|&storage| wanted.extend(self.writers_of(storage)));
        self.replay(wanted)?;
        if rule.is_random {
            self.draws.settle()?;
        }
        // SAFETY: the call keeps its operands alive.
        unsafe { self.prepare(&storages, &written) }.map(Some)
    }

    /// Takes note of an operator that could not wait, and of its results if it succeeded.
    pub(super) fn after_running(&mut self, call: Option<&mut Call>, mut operands: Operands) -> Result<()> {
        let mut moved = Ok(());
        if let Some(call) = call.filter(|_| operands.reads_variables) {
            // Only a storage of our class can be spilled, or be managed if the model hides it.
            call.results(|result| {
                let is_new = |facts: &Facts| facts.storage_owners == 1 && !facts.can_be_tagged;
                let Some(facts) = Facts::of(result.tensor).filter(is_new) else { return };
                let storage = Storage::placeholder(facts.storage_bytes, result.tensor.device());
                // SAFETY: the result is the only tensor on its storage, and moves next.
                unsafe { storage.take(result.tensor) };
                moved = moved.clone().and(storage.rebind(result.tensor, None));
                self.views.push(result.tensor.shallow_clone());
                operands.written.push(storage);
            });
        }
        moved.and(self.conclude(operands))
    }

    fn push(&mut self, entry: Entry) {
        let index = self.entries.len();
        for storage in &entry.storages {
            let touches = self.touches.entry(*storage).or_default();
            touches.owners += 1;
            touches.all.push(index);
            if entry.written.contains(storage) {
                touches.writers.push(index);
            }
        }
        self.entries.push(Some(entry));
        if index > self.pruned_at + (self.pruned_at / 8).max(1024) {
            self.pruned_at = index;
            self.drop_initialisers();
        }
    }

    /// Lets the next variables have the memory of recordings that will never run. Otherwise those would leave a hole
    /// beside each variable for good.
    fn drop_initialisers(&mut self) {
        let mut dropped = Vec::new();
        self.values.each_variable(&mut |storage, is_whole| {
            if let Some(touches) = self.touches.get_mut(&storage).filter(|it| !it.is_variable && is_whole()) {
                touches.is_variable = true;
                let take = |&index: &usize| self.entries[index].take_if(|entry| entry.written[..] == [storage]);
                dropped.extend(touches.writers.iter().filter_map(take));
            }
        });
        dropped.iter().flat_map(|entry| &entry.storages).for_each(|&storage| self.disown(storage));
    }

    /// A recording that has this storage has left the tape. A variable stays pending without one.
    fn disown(&mut self, storage: usize) {
        let Some(touches) = self.touches.get_mut(&storage) else { return };
        touches.owners -= 1;
        if touches.owners == 0 && !touches.is_variable {
            self.touches.remove(&storage);
        }
    }

    /// The entries that must run before a storage has its values.
    fn writers_of(&mut self, storage: usize) -> Vec<usize> {
        let is_computed = self.is_pending(storage) && self.values.stored(storage) != Some(Stored::Variable);
        if is_computed { self.touches[&storage].writers.to_vec() } else { Vec::new() }
    }

    /// Runs these entries in order, with every entry that writes what they touch or reads what they overwrite.
    /// A storage therefore has either no memory or its current values.
    fn replay(&mut self, mut wanted: Vec<usize>) -> Result<()> {
        let mut chosen = BTreeMap::new();
        while let Some(index) = wanted.pop() {
            let is_variable = |storage: &usize| self.values.stored(*storage) == Some(Stored::Variable);
            let Some(entry) = self.entries[index].take_if(|entry| !entry.written.iter().all(is_variable)) else {
                continue;
            };
            for &storage in &entry.storages {
                let writers = self.writers_of(storage);
                let Some(touches) = self.touches.get_mut(&storage) else { continue };
                if !writers.is_empty() {
                    touches.writers.clear();
                }
                wanted.extend(writers);
                if entry.written.contains(&storage) {
                    let earlier = touches.all.partition_point(|other| *other < index);
                    wanted.extend(touches.all.drain(..earlier));
                }
                self.disown(storage);
            }
            chosen.insert(index, entry);
        }
        chosen.into_values().try_for_each(|entry| {
            // SAFETY: the recording keeps its storages alive.
            let operands = unsafe { self.prepare(&entry.storages, &entry.written)? };
            let generator = entry.position.as_ref().map(Position::generator).transpose()?;
            entry.recording.replay(None, generator.as_ref())?;
            drop(entry);
            self.conclude(operands)
        })
    }

    /// Brings in the stored values of an operator's storages.
    ///
    /// # Safety
    ///
    /// The storages are alive.
    unsafe fn prepare(&mut self, storages: &[usize], written: &[usize]) -> Result<Operands> {
        let mut operands = Operands::default();
        for &identity in storages {
            // SAFETY: by the contract.
            let (storage, is_written) = (unsafe { Storage::retain(identity as *mut _) }, written.contains(&identity));
            let (stored, had_memory) = (self.values.stored(identity), storage.is_readable());
            if stored.is_some() && (stored != Some(Stored::Parts) || !is_written) {
                self.values.fill(&storage)?;
                operands.reads_variables = true;
            }
            operands.reads_variables |= had_memory && self.derived.contains(&identity);
            match stored {
                Some(Stored::Spilled) if is_written => self.values.set_spilled(&storage, false)?,
                Some(Stored::Variable | Stored::Spilled) if !had_memory => operands.lent.push(storage.clone()),
                _ => {}
            }
            if is_written && matches!(stored, None | Some(Stored::Spilled)) {
                if !had_memory {
                    self.derived.remove(&identity);
                }
                operands.written.push(storage);
            }
        }
        Ok(operands)
    }

    /// Takes back what an operator was lent, and keeps what it computed from variables within the room for that.
    fn conclude(&mut self, mut operands: Operands) -> Result<()> {
        for storage in std::mem::take(&mut operands.written).into_iter().filter(|_| operands.reads_variables) {
            let Some(facts) = Facts::of(&storage.bytes()).filter(|facts| facts.can_be_tagged && !facts.is_managed)
            else {
                continue;
            };
            if self.derived.insert(facts.storage) {
                self.in_memory.0.push(storage);
                self.in_memory.1 += facts.storage_bytes;
            }
        }
        drop(operands);
        if self.in_memory.1 <= self.values.room() {
            return Ok(());
        }
        self.views = self.take_live_views().into_iter().rev().collect();
        for storage in std::mem::take(&mut self.in_memory).0 {
            if storage.owners() == 1 {
                self.derived.remove(&storage.identity());
            } else if storage.bytes().numel() > 0 && self.values.stored(storage.identity()).is_none() {
                self.values.set_spilled(&storage, true)?;
                storage.vacate();
            }
        }
        Ok(())
    }

    /// Takes the tensors on placeholder storages that the model still has, wherever it keeps them. The newest come first.
    pub fn take_live_views(&mut self) -> Vec<Tensor> {
        let mut seen = FxHashSet::default();
        self.views.retain(|view| Facts::of(view).is_some_and(|facts| seen.insert(facts.identity)));
        // Newest first, since a view owns its base.
        let views = std::mem::take(&mut self.views).into_iter().rev();
        views.filter(|view| Facts::of(view).is_some_and(|facts| facts.owners > 1)).collect()
    }

    /// Computes every placeholder that is still in use, except variables. Returns the source of their values, and the
    /// storages that were computed from them.
    pub fn finish(mut self) -> Result<(Box<dyn Values>, FxHashSet<usize>)> {
        drop(self.take_live_views());
        let is_live = |(storage, touches): &(&usize, &Touches)| {
            // SAFETY: the recordings that touch the storage keep it alive.
            !touches.is_variable && unsafe { Storage::retain(**storage as *mut _) }.owners() > touches.owners + 1
        };
        let live: Vec<_> = self.touches.iter().filter(is_live).map(|(storage, _)| *storage).collect();
        let wanted = live.into_iter().flat_map(|storage| self.writers_of(storage)).collect();
        self.replay(wanted)?;
        Ok((self.values, self.derived))
    }
}
