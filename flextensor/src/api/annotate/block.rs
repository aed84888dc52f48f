//! Blocks: stretches of code that say which weights they are about to use.

use super::{Found, Offloadable, Visitor};
use crate::engine::{Engine, View};
use crate::torch::Facts;
use std::ops::ControlFlow;
use std::sync::Arc;
use tch::Tensor;

/// Announces the weights of some modules, in their order, until it is dropped. Reports show their times under its name.
///
/// A block is only a hint: it never changes a result, and does nothing for modules that are not offloaded.
/// [`offload_block`](macro@crate::offload_block) makes one for a method.
///
/// ```
/// # let vs = tch::nn::VarStore::new(tch::Device::Cpu);
/// # let [up, down] = ["up", "down"].map(|name| tch::nn::linear(vs.root() / name, 4, 4, Default::default()));
/// # let x = tch::Tensor::ones([1, 4], tch::kind::FLOAT_CPU);
/// let _block = flextensor::Block::enter("mlp", &(&up, &down));
/// let y = x.apply(&up).relu().apply(&down);
/// ```
#[must_use = "a block ends when this is dropped"]
pub struct Block(Option<(Arc<Engine>, (usize, u64))>);

impl Block {
    /// Begins a block over `modules`, which may be a tuple or slice of references.
    pub fn enter<M: Offloadable + ?Sized>(name: &str, modules: &M) -> Self {
        Self::announce(name, &|visitor| modules.visit(visitor), &|_| {})
    }

    fn announce(name: &str, uses: &dyn Fn(&mut Visitor), chooses_among: &dyn Fn(&mut Visitor)) -> Self {
        let mut keeper: Option<Arc<Engine>> = None;
        let mut gather = |visit: &dyn Fn(&mut Visitor), are_choices: bool| {
            let (mut ids, mut is_wanted, mut is_known) = (Vec::new(), true, false);
            visit(&mut Visitor::new(false, &mut |found, _| {
                let Found::Tensor(tensor) = found else { return ControlFlow::Continue(()) };
                let note = |engine: &Engine, id| {
                    is_wanted = keeper.is_some() || engine.wants_hints();
                    if is_wanted && std::ptr::eq(engine, &**keeper.get_or_insert_with(|| engine.share())) {
                        // Choices are marked all at once, and there may be very many.
                        is_known = are_choices && ids.is_empty() && engine.is_on_demand(id);
                        ids.extend((!is_known).then(|| View { weight: id, start: start_of_part(tensor) }));
                    }
                };
                Engine::with(tensor, note);
                if is_wanted && !is_known { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            }));
            is_wanted.then_some(ids)
        };
        let ids = gather(uses, false).and_then(|ids| Some((ids, gather(chooses_among, true)?)));
        Self(
            keeper.zip(ids).and_then(|(engine, (ids, choices))| {
                engine.enter_block(name, &ids, &choices).map(|entry| (engine, entry))
            }),
        )
    }
}

fn start_of_part(tensor: &Tensor) -> Option<usize> {
    let facts = Facts::of(tensor).filter(|facts| tensor.numel() * facts.item_bytes <= facts.storage_bytes / 4 * 3)?;
    Some(facts.offset * facts.item_bytes)
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some((engine, entry)) = &self.0 {
            engine.leave_block(*entry);
        }
    }
}

/// Runs `body` inside a [`Block`] over `modules`.
pub fn block<M: Offloadable + ?Sized, T>(name: &str, modules: &M, body: impl FnOnce() -> T) -> T {
    let _block = Block::enter(name, modules);
    body()
}

/// What `#[offload_block]` read from one method.
#[expect(missing_docs)]
pub struct Site {
    pub name: &'static str,
    /// Paths of fields in order of use. None, with no `on_demand` either, means all of `self`.
    pub fields: &'static [&'static [&'static str]],
    pub on_demand: &'static [&'static [&'static str]],
}

impl Site {
    /// Begins the method's block.
    pub fn enter<M: Offloadable + ?Sized>(&self, this: &M) -> Block {
        let fields = if self.fields.is_empty() && self.on_demand.is_empty() { &[&[][..]] } else { self.fields };
        let visit = |paths: &[&[&str]], visitor: &mut Visitor| paths.iter().for_each(|path| visitor.within(this, path));
        Block::announce(self.name, &|visitor| visit(fields, visitor), &|visitor| visit(self.on_demand, visitor))
    }
}
