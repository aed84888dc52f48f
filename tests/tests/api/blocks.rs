//! `#[offload_block]` and manual blocks.

use flextensor::{Offloadable, Placement, Runtime, WeightInfo, offload_block};
use flextensor_tests::*;
use tch::nn::{self, Module, ModuleT};
use tch::{Device, Tensor};

/// Declared against the order of use.
#[derive(Debug, Offloadable)]
struct Backwards {
    last: nn::Linear,
    third: nn::Linear,
    second: nn::Linear,
    first: nn::Linear,
}

impl Backwards {
    fn new(vs: nn::Path) -> Self {
        let [last, third, second, first] = ["last", "third", "second", "first"].map(|name| layer(&vs / name));
        Self { last, third, second, first }
    }

    fn bare(&self, x: &Tensor) -> Tensor {
        self.last.forward(&self.third.forward(&x.apply(&self.first).apply(&self.second))).tanh()
    }

    #[offload_block(name = "listed", fields(first, second, third, last))]
    fn hidden(&self, x: &Tensor) -> Tensor {
        self.bare(x)
    }
}

impl Module for Backwards {
    #[offload_block]
    fn forward(&self, x: &Tensor) -> Tensor {
        self.last.forward(&self.third.forward(&x.apply(&self.first).apply(&self.second))).tanh()
    }
}

fn streaming(device: Device, slots: u64) -> flextensor::Config {
    config(device, slots * (MATRIX + 10_240)).strategy(|_: &WeightInfo| Some(Placement::Streamed))
}

on_each_device!(the_generated_prefetch_removes_every_demand_load_from_the_first_pass);
fn the_generated_prefetch_removes_every_demand_load_from_the_first_pass(device: Device) {
    let fixture = Fixture::new(device, |vs: &nn::Path| [0, 1, 2].map(|index| Backwards::new(vs / index)));
    let x = input(device);
    let demand_loads = |step: fn(&Backwards, &Tensor) -> Tensor| {
        let run = |blocks: &[Backwards]| blocks.iter().fold(x.copy(), |x, block| step(block, &x));
        let model = fixture.load_with(streaming(device, 2)).unwrap();
        assert_same(&run(&*model), &run(&fixture.plain));
        model.runtime().report().counters.demand_loads
    };
    assert_eq!(demand_loads(Backwards::forward), 0);
    assert_eq!(demand_loads(Backwards::hidden), 0);
    assert_eq!(
        demand_loads(|it, x| flextensor::block("manual", &[&it.first, &it.second, &it.third, &it.last], || it.bare(x))),
        0
    );
    assert!(demand_loads(Backwards::bare) >= 6);
}

#[derive(Offloadable)]
struct Mixture {
    router: nn::Linear,
    experts: Vec<Backwards>,
}

impl Mixture {
    #[offload_block(on_demand(experts))]
    fn forward(&self, x: &Tensor, choice: usize) -> Tensor {
        self.experts[choice].forward(&x.apply(&self.router))
    }
}

#[derive(Offloadable)]
struct Marked {
    router: nn::Linear,
    #[offload(on_demand)]
    experts: Vec<Backwards>,
}

impl Marked {
    #[offload_block]
    fn forward(&self, x: &Tensor, choice: usize) -> Tensor {
        self.experts[choice].forward(&x.apply(&self.router))
    }
}

on_each_device!(only_the_chosen_expert_is_fetched);
fn only_the_chosen_expert_is_fetched(device: Device) {
    let experts = |vs: &nn::Path| (0..8).map(|index| Backwards::new(vs / index)).collect();
    let fixture = Fixture::new(device, |vs: &nn::Path| Mixture { router: layer(vs / "router"), experts: experts(vs) });
    let marked = |vs: &nn::Path| Marked { router: layer(vs / "router"), experts: experts(vs) };
    let (by_block, x) = (fixture.load_with(streaming(device, 6)).unwrap(), input(device));
    let by_field = Runtime::new(streaming(device, 6)).unwrap().load(fixture.path(), marked).unwrap();
    for choice in [5, 2, 7, 0, 3, 6, 2, 4, 1, 5] {
        assert_same(&by_block.forward(&x, choice), &fixture.plain.forward(&x, choice));
        assert_same(&by_field.forward(&x, choice), &fixture.plain.forward(&x, choice));
    }
    for counters in [by_block.runtime(), by_field.runtime()].map(|runtime| runtime.report().counters) {
        assert_eq!((counters.demand_loads, counters.unused_prefetches), (0, 0), "{counters:?}");
        assert!(counters.streamed_bytes < 51 * MATRIX, "{counters:?}");
    }
}

on_each_device!(chosen_experts_do_not_push_out_what_was_fetched_for_later);
fn chosen_experts_do_not_push_out_what_was_fetched_for_later(device: Device) {
    let marked = |vs: nn::Path| Marked {
        router: layer(&vs / "router"),
        experts: (0..4).map(|index| Backwards::new(&vs / index)).collect(),
    };
    let fixture = Fixture::new(device, |vs: &nn::Path| (0..4).map(|at| marked(vs / at)).collect::<Vec<_>>());
    let x = input(device);
    let run = |layers: &[Marked], pass: usize| {
        let twice = |x: Tensor, layer: &Marked| layer.experts[pass % 2].forward(&layer.forward(&x, 2 + pass % 2));
        layers.iter().fold(x.copy(), twice)
    };
    for matrices in [4, 5, 7, 9] {
        let model = fixture.load_with(streaming(device, matrices)).unwrap();
        (0..3).for_each(|pass| drop(run(&model, pass)));
        let before = model.runtime().report().counters;
        (3..13).for_each(|pass| assert_same(&run(&model, pass), &run(&fixture.plain, pass)));
        let after = model.runtime().report().counters;
        assert!(after.unused_prefetches - before.unused_prefetches < 10, "{matrices}: {before:?} {after:?}");
    }
}

#[derive(Debug, Offloadable)]
struct Tree<M> {
    node: M,
    child: Option<Box<Tree<M>>>,
    visits: usize,
}

impl<M: Module + Offloadable> Tree<M> {
    #[offload_block]
    fn descend<E>(&mut self, x: &Tensor, stop: &mut impl FnMut() -> Result<bool, E>) -> Result<Tensor, E> {
        self.visits += 1;
        let x = x.apply(&self.node).tanh();
        if stop()? {
            return Ok(x);
        }
        match &mut self.child {
            Some(child) => child.descend(&x, stop),
            None => Ok(x),
        }
    }
}

#[derive(Debug, Offloadable)]
struct Dropped(nn::Linear);

impl ModuleT for Dropped {
    #[offload_block]
    fn forward_t(&self, x: &Tensor, train: bool) -> Tensor {
        x.apply(&self.0).dropout(0.5, train)
    }
}

on_each_device!(blocks_work_on_recursive_generic_and_fallible_methods);
fn blocks_work_on_recursive_generic_and_fallible_methods(device: Device) {
    let construct = |vs: &nn::Path| {
        let link = |child, index: usize| Some(Box::new(Tree { node: layer(vs / index), child, visits: 0 }));
        ((0..6).fold(None, link).unwrap(), Dropped(layer(vs / "dropped")))
    };
    let (mut fixture, x) = (Fixture::new(device, construct), input(device));
    let mut model = fixture.load(2 * MATRIX);
    for (depth, fails) in [(9, false), (3, false), (2, true), (9, false)] {
        let run = |(tree, dropped): &mut (Box<Tree<nn::Linear>>, Dropped)| {
            let mut levels = 1..;
            let mut stop =
                || if levels.next() == Some(depth) { if fails { Err(()) } else { Ok(true) } } else { Ok(false) };
            tree.descend(&x, &mut stop).map(|x| bytes_of(&dropped.forward_t(&x, false)))
        };
        assert!(run(&mut model) == run(&mut fixture.plain));
    }
    assert_eq!(model.0.visits, 4);
    assert_streamed(model.runtime());
}

/// An expert that counts how often it is visited.
struct Counted(Tensor, std::rc::Rc<std::cell::Cell<usize>>);

impl Offloadable for Counted {
    fn visit(&self, visitor: &mut flextensor::Visitor<'_>) {
        self.1.set(self.1.get() + 1);
        visitor.flatten(&self.0);
    }
}

#[derive(Offloadable)]
struct Crowd(Vec<Counted>);

impl Crowd {
    #[offload_block(on_demand(0))]
    fn forward(&self, chosen: [usize; 2]) -> Tensor {
        &self.0[chosen[0]].0 * &self.0[chosen[1]].0
    }
}

#[test]
fn choosing_two_experts_takes_the_same_work_however_many_there_are() {
    let work = [100, 5000].map(|count| {
        let visits = std::rc::Rc::default();
        let expert =
            |at: usize| Counted(Tensor::full([64], at as f64, tch::kind::FLOAT_CPU), std::rc::Rc::clone(&visits));
        let config = streaming(Device::Cpu, 0).budget(flextensor::Budget::Bytes(4 * 256));
        let model = flextensor::offload(Crowd((0..count).map(expert).collect()), config).unwrap();
        let pass =
            |at: usize| assert_eq!(model.forward([at, at + 40]).max().double_value(&[]), (at * (at + 40)) as f64);
        pass(0);
        visits.set(0);
        (1..40).for_each(pass);
        (visits.get(), model.runtime().report().counters.streamed_bytes)
    });
    assert_eq!(work[0], work[1]);
}
