//! The invariants, under random models, budgets, orders, hints, writes, panics and failing reads.

use flextensor::memory::Chunks;
use flextensor::{Block, Budget, Error, Offloadable, Runtime, offload_block};
use flextensor_tests::*;
use proptest::prelude::*;
use proptest::sample::Index;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use tch::{Device, Kind, Tensor, nn};

const COLUMNS: i64 = 16;

#[derive(Debug, Clone)]
enum Action {
    Run(Vec<Index>),
    Chunked(Vec<Index>),
    Hint(Vec<Index>),
    /// As weights on demand.
    Choose(Vec<Index>),
    Panic(Vec<Index>),
    /// While the checkpoint seems to have changed.
    Unreadable(Vec<Index>),
    Write(Index),
    /// Outside any operator.
    Read(Index),
    Grow(Index),
    Replace(Index),
    Together(Index, Index),
    Budget(u64),
    Manage(i64),
    Keep(Index),
    Release(Index),
    Forget(Index),
    LetGo,
}

#[derive(Offloadable)]
struct Experts(Vec<Tensor>);

impl Experts {
    #[offload_block(on_demand(0))]
    fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        flextensor::block("chosen", &self.0, work)
    }
}

fn action() -> impl Strategy<Value = Action> {
    let (one, some) = (any::<Index>, || prop::collection::vec(any::<Index>(), 0..10));
    prop_oneof![
        6 => some().prop_map(Action::Run),
        1 => some().prop_map(Action::Chunked),
        2 => some().prop_map(Action::Hint),
        1 => some().prop_map(Action::Choose),
        1 => some().prop_map(Action::Panic),
        2 => some().prop_map(Action::Unreadable),
        3 => one().prop_map(Action::Write),
        3 => one().prop_map(Action::Read),
        1 => one().prop_map(Action::Grow),
        1 => one().prop_map(Action::Replace),
        1 => (one(), one()).prop_map(|(a, b)| Action::Together(a, b)),
        1 => (1..120_000_u64).prop_map(Action::Budget),
        2 => (1..300_i64).prop_map(Action::Manage),
        1 => one().prop_map(Action::Keep),
        1 => one().prop_map(Action::Release),
        1 => one().prop_map(Action::Forget),
        1 => Just(Action::LetGo),
    ]
}

fn step(x: &Tensor, weight: &Tensor) -> Result<Tensor, tch::TchError> {
    let weight = weight.f_slice(0, 0, None, 1)?;
    x.f_to_kind(weight.kind())?.f_linear(&weight, None::<Tensor>)?.f_tanh()?.f_matmul(&weight)?.f_sin()
}

fn run(x: &Tensor, weights: &[Tensor], order: &[Index]) -> Result<Tensor, tch::TchError> {
    order.iter().try_fold(x.copy(), |x, at| step(&x, at.get(weights)))
}

/// An operation may fail only for a cause that the test has given it.
#[track_caller]
fn allowing<T>(causes: &[&str], result: Result<T, impl ToString>) -> Option<T> {
    let check = |message: String| assert!(causes.iter().any(|cause| message.contains(cause)), "{message}");
    result.map_err(|error| check(error.to_string())).ok()
}

fn check(device: Device, shapes: &[(i64, Kind)], budget: u64, loads: bool, actions: &[Action]) {
    const FULL: &str = "is too small";
    let random = |(rows, kind)| Tensor::randn([rows, COLUMNS], (kind, device));
    let construct = |vs: &nn::Path| -> Vec<_> {
        shapes.iter().enumerate().map(|(at, &shape)| vs.add(&at.to_string(), random(shape), false)).collect()
    };
    let mut fixture = Fixture::new(device, construct);
    // While someone has the file open for writing, there is no lease on it.
    let file = File::options().write(true).open(fixture.path()).unwrap();
    let open = |budget| {
        let (runtime, (twin, vars)) = (Runtime::new(config(device, budget).profiling_iters(2))?, fixture.twin());
        let model = if loads { runtime.load(fixture.path(), construct) } else { runtime.offload_with(twin, &vars) };
        Ok((model?.into_parts().0, runtime))
    };
    let (mut weights, runtime) = match open(budget) {
        Err(Error::BudgetTooSmall { smallest, .. }) => open(smallest).unwrap(),
        opened => opened.unwrap(),
    };
    let (x, path) = (random((3, Kind::Float)), fixture.path());
    let (plain, mut blocks, mut kept) = (&mut fixture.plain, Vec::new(), Vec::new());
    let pick = |weights: &[Tensor], order: &[Index]| {
        order.iter().map(|at| at.get(weights).shallow_clone()).collect::<Vec<_>>()
    };
    for action in actions {
        match action {
            Action::Run(order) => assert_same(&run(&x, &weights, order).unwrap(), &run(&x, plain, order).unwrap()),
            Action::Chunked(order) => {
                let chunked = |weights| Chunks::count(3).run([&x], |[x]| run(x, weights, order)).unwrap();
                assert_same(&chunked(&weights), &chunked(plain));
            }
            Action::Hint(order) => blocks.push(Block::enter("guess", &pick(&weights, order))),
            Action::Choose(order) => {
                let found = Experts(pick(&weights, order)).run(|| run(&x, &weights, order));
                assert_same(&found.unwrap(), &run(&x, plain, order).unwrap());
            }
            Action::Panic(order) => {
                let panics = || {
                    flextensor::block("panics", &weights, || resume_unwind(Box::new(run(&x, &weights, order).is_ok())))
                };
                assert!(catch_unwind::<_, ()>(AssertUnwindSafe(panics)).is_err());
            }
            Action::Unreadable(order) => {
                let modified = file.metadata().unwrap().modified().unwrap();
                file.set_modified(std::time::UNIX_EPOCH).unwrap();
                let found = allowing(&["changed while in use"], run(&x, &weights, order));
                found.iter().for_each(|found| assert_same(found, &run(&x, plain, order).unwrap()));
                file.set_modified(modified).unwrap();
                // A new link explains why the time of change is not what it was.
                std::fs::hard_link(&path, path.with_extension(file.metadata().unwrap().nlink().to_string())).unwrap();
            }
            Action::Write(at) => [&weights, &*plain].iter().for_each(|all| drop(at.get(all).get(0).g_add_scalar_(0.5))),
            Action::Read(at) => assert!(read_directly(at.get(&weights)) == read_directly(at.get(plain))),
            Action::Grow(at) => [&weights, &*plain].iter().for_each(|all| {
                let rows = at.get(all).size()[0];
                drop(at.get(all).shallow_clone().resize_([rows + 1, COLUMNS]).get(rows).fill_(0.25));
            }),
            Action::Replace(at) => {
                [&weights, &*plain].iter().for_each(|all| at.get(all).shallow_clone().set_data(&at.get(all).cos()))
            }
            Action::Together(a, b) => {
                let sum = |all: &[Tensor]| a.get(all).get(0).f_add(&b.get(all).get(-1));
                allowing(&[FULL], sum(&weights)).iter().for_each(|found| assert_same(found, &sum(plain).unwrap()));
            }
            Action::Budget(bytes) => drop(allowing(&[FULL], runtime.set_budget(Budget::Bytes(*bytes)))),
            Action::Manage(rows) => {
                plain.push(random((*rows, Kind::Float)));
                weights.push(plain[plain.len() - 1].copy());
                allowing(&[FULL], runtime.manage(&weights[weights.len() - 1]));
            }
            Action::Keep(at) => kept.extend(allowing(&[FULL], runtime.keep_resident(at.get(&weights)))),
            Action::Release(at) => runtime.release(at.get(&weights)).unwrap(),
            Action::Forget(at) if weights.len() > 1 => {
                drop((plain.remove(at.index(weights.len())), weights.remove(at.index(weights.len()))))
            }
            Action::Forget(_) | Action::LetGo => drop((blocks.pop(), kept.pop())),
        }
        let memory = runtime.report().memory;
        assert!(memory.peak_held_bytes.max(memory.held_bytes) <= memory.budget_bytes, "{memory:?} after {action:?}");
    }
    weights.iter().zip(&*plain).for_each(|(weight, plain)| assert_same(weight, plain));
    drop((weights, blocks, kept));
    assert_eq!(runtime.report().memory.held_bytes, 0);
}

/// The same cases on every run, and more if `PROPTEST_CASES` says so.
pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases: std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap()),
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

on_each_device!(any_history_gives_the_same_bits_within_the_budget);
fn any_history_gives_the_same_bits_within_the_budget(device: Device) {
    let rows = prop_oneof![20 => 1..300_i64, 3 => 4000..7000_i64];
    let shapes =
        prop::collection::vec((rows, prop::sample::select(&[Kind::Float, Kind::BFloat16, Kind::Double])), 1..9);
    let budget = prop_oneof![3 => 1..120_000_u64, 1 => 400_000..1_200_000_u64];
    flextensor::__private::poison_evicted_memory();
    proptest!(seeded(200), |(shapes in shapes, budget in budget, loads in any::<bool>(), actions in prop::collection::vec(action(), 1..30))| {
        check(device, &shapes, budget, loads, &actions);
    });
}
