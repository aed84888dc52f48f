//! Keeps the generators in step with a constructor whose random initialisers do not run, so that its random constants,
//! and whatever is sampled after `load`, are those of plain tch.

use super::super::call::{Call, Recording};
use super::super::ffi::Twister;
use super::super::generator::Generator;
use super::twister::skip;
use crate::error::Result;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use tch::{Device, Kind, Tensor};

/// The CPU's kernel for normal numbers fills this many elements at a time. For fewer it has another way, which keeps a
/// number for the next call.
const BLOCK: usize = 16;

/// A place in a generator's stream: so many words after a state. Only the CPU's skips any.
#[derive(Clone)]
pub struct Position {
    start: Rc<Generator>,
    skipped: u64,
}

impl Position {
    /// A new generator that is at this place.
    pub fn generator(&self) -> Result<Generator> {
        let generator = self.start.copy()?;
        if self.skipped > 0 {
            // SAFETY: only the CPU's skips.
            unsafe { generator.set_twister(skip(generator.twister(), self.skipped)) };
        }
        Ok(generator)
    }
}

#[derive(Default)]
pub struct Draws {
    /// Where the CPU's generator should be, and the state in which it was left instead. That is one word on, so that any
    /// `manual_seed` changes it.
    lagging: Option<(Position, Twister)>,
    /// The words that an operator draws for a few elements of a dtype.
    counts: FxHashMap<(bool, Kind, usize), u64>,
}

impl Draws {
    /// Accounts for a recorded call that fills a tensor with random numbers, and returns where they begin.
    pub fn pass_over(&mut self, call: &Call, recording: &Recording, filled: &Tensor) -> Result<Position> {
        let (is_normal, elements) = (call.operator().traits().name == "normal_", filled.numel());
        let generator = Generator::of(filled.device())?;
        if filled.device() != Device::Cpu || (is_normal && (elements < BLOCK || !filled.is_contiguous())) {
            self.settle()?;
            let position = Position { start: Rc::new(generator.copy()?), skipped: 0 };
            recording.replay(Some(&scratch_like(filled)?), None)?;
            return Ok(position);
        }
        // The count grows by the same amount with each further block.
        let few = if elements < BLOCK { elements } else { BLOCK + elements % BLOCK };
        let mut count = |elements| self.count(recording, (is_normal, filled.f_kind()?, elements));
        let (first, next) = (count(few)?, count(few + BLOCK)?);
        let words = first + (next - first) * ((elements - few) / BLOCK) as u64;

        // SAFETY: it is the CPU's.
        let now = unsafe { generator.twister() };
        let (position, _) = match self.lagging.take().filter(|(_, left)| *left == now) {
            Some(lagging) => self.lagging.insert(lagging),
            None => {
                let (start, left) = (Rc::new(generator.copy()?), skip(now, 1));
                // SAFETY: as above.
                unsafe { generator.set_twister(left.clone()) };
                self.lagging.insert((Position { start, skipped: 0 }, left))
            }
        };
        let before = position.clone();
        position.skipped += words;
        Ok(before)
    }

    /// Runs the operator on a few elements, and sees how far that takes a generator.
    fn count(&mut self, recording: &Recording, key @ (_, kind, elements): (bool, Kind, usize)) -> Result<u64> {
        if let Some(&words) = self.counts.get(&key) {
            return Ok(words);
        }
        let generator = Generator::of(Device::Cpu)?.copy()?;
        // SAFETY: it is the CPU's.
        let words = unsafe {
            generator.set_twister(Twister { used: 0, ..generator.twister() });
            recording.replay(Some(&Tensor::f_empty([elements as i64], (kind, Device::Cpu))?), Some(&generator))?;
            generator.twister().used
        };
        Ok(*self.counts.entry(key).or_insert(words.into()))
    }

    /// Brings the CPU's generator to where it should be, unless it has been seeded since.
    pub fn settle(&mut self) -> Result<()> {
        let Some((position, left)) = self.lagging.take() else { return Ok(()) };
        let generator = Generator::of(Device::Cpu)?;
        // SAFETY: both are the CPU's.
        unsafe {
            if generator.twister() == left {
                generator.set_twister(position.generator()?.twister());
            }
        }
        Ok(())
    }
}

/// A tensor for which an operator draws as many numbers as for `filled`. On a GPU only the number of elements counts, so
/// they may overlap, except in a tensor that the kernel takes in several launches.
fn scratch_like(filled: &Tensor) -> Result<Tensor> {
    let (shape, options) = (filled.size(), (filled.f_kind()?, filled.device()));
    let may_overlap = options.1.is_cuda() && filled.numel() * options.0.elt_size_in_bytes() <= i32::MAX as usize;
    let strides = if may_overlap { vec![1; shape.len()] } else { filled.stride() };
    Ok(Tensor::f_empty_strided(shape, strides, options)?)
}
