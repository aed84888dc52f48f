//! An operator moves only the bytes that its views cover, and a weight may be larger than the budget.

use crate::property::seeded;
use flextensor::{Budget, Offloadable, Placement, Runtime, WeightInfo};
use flextensor_tests::*;
use proptest::prelude::*;
use tch::{Device, Kind, Tensor, nn};

fn random(vs: &nn::Path, name: &str, shape: &[i64]) -> Tensor {
    vs.add(name, Tensor::randn(shape, (Kind::Float, vs.device())) / 16.0, false)
}

/// The bytes that have gone to the device or come from it while `work` ran.
fn moved(runtime: &Runtime, work: impl FnOnce()) -> u64 {
    let total = || {
        let counters = runtime.report().counters;
        counters.streamed_bytes + counters.loaded_bytes + counters.spilled_bytes
    };
    let before = total();
    work();
    total() - before
}

/// Runs `test` on the fixture's tensors through `load`, `offload` and `manage`.
fn each_way<M: Offloadable>(fixture: &Fixture<M, impl Fn(&nn::Path) -> M>, budget: u64, test: impl Fn(&M, &Runtime)) {
    let (managed, runtime) = (fixture.twin(), runtime(fixture.vars.device(), budget));
    runtime.manage(&managed.1).unwrap();
    let [loaded, offloaded] = fixture.both_ways(budget);
    for (model, runtime) in [(&*loaded, loaded.runtime()), (&*offloaded, offloaded.runtime()), (&managed.0, &runtime)] {
        test(model, runtime);
        assert!(runtime.report().memory.peak_held_bytes <= budget);
    }
}

on_each_device!(the_chosen_experts_of_a_stack_move_and_the_popular_ones_stay);
fn the_chosen_experts_of_a_stack_move_and_the_popular_ones_stay(device: Device) {
    let stacks = |vs: &nn::Path| ["up", "down"].map(|name| random(vs, name, &[32, WIDTH, WIDTH]));
    let (fixture, x) = (Fixture::new(device, stacks), input(device));
    let pass = |[up, down]: &[Tensor; 2], number: i64| {
        let chosen = [20 + number % 3, number * number * 7 % 31];
        chosen.into_iter().fold(x.copy(), |x, at| x.matmul(&up.get(at)).tanh().matmul(&down.get(at).tr()))
    };
    each_way(&fixture, 16 * MATRIX, |model, runtime| {
        let run = |numbers: std::ops::Range<i64>| {
            moved(runtime, || {
                numbers.for_each(|number| assert_same(&pass(model, number), &pass(&fixture.plain, number)))
            })
        };
        assert!(run(0..2) <= 9 * MATRIX, "{}", runtime.report());
        run(2..120);
        runtime.warm_up(|| ()).unwrap();
        assert!(run(120..160) <= 40 * MATRIX * 5 / 2, "{}", runtime.report());
        assert_eq!(runtime.report().memory.weight_bytes, 64 * MATRIX);
    });
}

on_each_device!(the_ring_has_room_for_all_matrices_of_an_expert);
fn the_ring_has_room_for_all_matrices_of_an_expert(device: Device) {
    let weights = |vs: &nn::Path| {
        [("up", 48), ("down", 48), ("router", 1)].map(|(name, count)| random(vs, name, &[count, WIDTH, WIDTH]))
    };
    let (fixture, x) = (Fixture::new(device, weights), input(device));
    each_way(&fixture, 24 * MATRIX, |[up, down, router], runtime| {
        let pass = |number: i64| {
            let chosen = [number * 7 % 48, number * 11 % 47];
            chosen.into_iter().fold(x.matmul(router), |x, at| x.matmul(&up.get(at)).matmul(&down.get(at)))
        };
        (0..24).for_each(|number| drop(pass(number)));
        runtime.warm_up(|| ()).unwrap();
        assert!(runtime.report().memory.ring_bytes >= 2 * MATRIX, "{}", runtime.report());
    });
}

on_each_device!(layers_of_a_stack_and_slices_of_a_fused_weight_are_prefetched);
fn layers_of_a_stack_and_slices_of_a_fused_weight_are_prefetched(device: Device) {
    let weights = |vs: &nn::Path| {
        let fused: Vec<_> = (0..4).map(|at| random(vs, &at.to_string(), &[6 * WIDTH, WIDTH])).collect();
        (random(vs, "layers", &[12, WIDTH, WIDTH]), fused)
    };
    let (fixture, x) = (Fixture::new(device, weights), input(device));
    // Only a third of each fused weight is used.
    let pass = |(layers, fused): &(Tensor, Vec<Tensor>)| {
        let slices = fused.iter().flat_map(|it| [4, 5].map(|at| it.narrow(0, at * WIDTH, WIDTH)));
        layers.unbind(0).into_iter().chain(slices).fold(x.copy(), |x, weight| x.matmul(&weight).tanh())
    };
    each_way(&fixture, 9 * MATRIX, |model, runtime| {
        let run = |count| moved(runtime, || (0..count).for_each(|_| assert_same(&pass(model), &pass(&fixture.plain))));
        run(20);
        let (before, bytes, after) = (runtime.report().counters, run(10), runtime.report().counters);
        assert!(bytes <= 10 * 21 * MATRIX && after.demand_loads - before.demand_loads <= 10, "{}", runtime.report());
    });
}

on_each_device!(a_lookup_moves_only_the_rows_that_it_names);
fn a_lookup_moves_only_the_rows_that_it_names(device: Device) {
    let fixture = Fixture::new(device, |vs| random(vs, "table", &[16_384, WIDTH]));
    let ids = |ids: &[i64]| Tensor::from_slice(ids).to_device(device);
    let bag = |table: &Tensor, mode| {
        Tensor::embedding_bag(table, &ids(&[9, 16_000, 9, 3]), &ids(&[0, 1]), false, mode, false, None::<Tensor>, false)
            .0
    };
    let lookups: [&dyn Fn(&Tensor) -> Tensor; 10] = [
        &|table| table.index_select(0, &ids(&[3, 9000, 3])),
        &|table| table.index_select(-2, &ids(&[16_383]).to_kind(Kind::Int)),
        &|table| table.view([-1, 4, 64]).narrow(1, 1, 2).index_select(0, &ids(&[7, 5])),
        &|table| table.narrow(1, 8, 100).index(&[Some(ids(&[-1, 0, 77, -16_384]).view([2, 2]))]),
        &|table| table.index(&[Some(ids(&[1, 2, 3, 4]).view([2, 2]).tr())]),
        &|table| table.view([-1, 2, 128]).transpose(1, 2).index_select(0, &ids(&[12_000])),
        &|table| table.index_select(0, &ids(&[])),
        &|table| Tensor::embedding(table, &ids(&[5, 6]), -1, false, false),
        &|table| bag(table, 0),
        &|table| bag(table, 2),
    ];
    each_way(&fixture, 4 * MIB, |table, runtime| {
        for lookup in lookups {
            let (found, expected) = (&mut Tensor::new(), lookup(&fixture.plain));
            assert_eq!(moved(runtime, || *found = lookup(table)), 0);
            assert_same(found, &expected);
            assert_eq!(found.stride(), expected.stride());
        }
        assert_eq!(runtime.report().counters.row_lookups, 10);
        if device == Device::Cpu {
            assert_fails(table.f_index_select(0, &ids(&[-1])), &["out of range"]);
            assert_fails(table.f_index(&[Some(ids(&[16_384]))]), &["out of range"]);
        }
        assert_same(&table.index_select(1, &ids(&[3])), &fixture.plain.index_select(1, &ids(&[3])));
    });
}

on_each_device!(only_the_used_rows_of_a_cache_move);
fn only_the_used_rows_of_a_cache_move(device: Device) {
    const ROWS: i64 = 2048;
    for heads in [1, 4] {
        let caches = |vs: &nn::Path| -> Vec<_> {
            (0..8).map(|at| random(vs, &at.to_string(), &[1, heads, ROWS, 512 / heads])).collect()
        };
        let fixture = Fixture::new(device, caches);
        let step = |caches: &[Tensor], row: i64| {
            let attend = |x: Tensor, cache: &Tensor| {
                cache.narrow(2, row, 1).copy_(&x);
                let used = cache.narrow(2, 0, row + 1);
                x.matmul(&used.transpose(2, 3)).softmax(-1, None).matmul(&used) + row
            };
            caches.iter().fold(Tensor::ones([1, heads, 1, 512 / heads], (Kind::Float, device)), attend)
        };
        each_way(&fixture, 6 * MIB, |caches, runtime| {
            let plain = fixture.twin().0;
            let run = |rows: std::ops::Range<i64>| {
                moved(runtime, || rows.for_each(|row| assert_same(&step(caches, row), &step(&plain, row))))
            };
            run(200..204);
            // Each cache is read twice in a step.
            let used: i64 = (204..210).map(|row| 8 * 2 * row * 2048).sum();
            assert!(run(204..210) <= used as u64 * 6 / 5, "{}", runtime.report());
            caches.iter().zip(&plain).for_each(|(cache, plain)| assert_same(cache, plain));
        });
    }
}

on_each_device!(a_weight_that_is_read_row_by_row_comes_whole);
fn a_weight_that_is_read_row_by_row_comes_whole(device: Device) {
    let fixture = Fixture::new(device, |vs| ["a", "b", "c"].map(|name| random(vs, name, &[1024, WIDTH])));
    let pass = |weights: &[Tensor; 3]| weights.iter().flat_map(|it| it.unbind(0)).reduce(|sum, row| sum + row).unwrap();
    let model = fixture.load(2 * MIB + 100_000);
    (0..3).for_each(|_| assert_same(&pass(&model), &pass(&fixture.plain)));
    assert!(model.runtime().report().counters.demand_loads < 3 * 3 * 50, "{}", model.runtime().report());
}

on_each_device!(a_weight_larger_than_the_budget_is_read_trained_and_written);
fn a_weight_larger_than_the_budget_is_read_trained_and_written(device: Device) {
    let model = |vs: &nn::Path| (Stack::of(8)(vs), nn::linear(vs / "head", WIDTH, 8192, Default::default()));
    let (fixture, x) = (Fixture::new(device, model), input(device));
    each_way(&fixture, 10 * MATRIX, |model, runtime| {
        let [found, expected] = [model, &fixture.twin().0].map(|(stack, head)| {
            stack.forward(&x).apply(head).square().sum(None).backward();
            tch::no_grad(|| drop(head.ws.shallow_clone().g_add_(&(head.ws.grad() * -0.01))));
            [stack.forward(&x).apply(head), stack.layers[0].ws.grad(), head.ws.shallow_clone()]
        });
        found.iter().zip(&expected).for_each(|(found, expected)| assert_same(found, expected));
        assert!(runtime.report().notes[0].contains("no room for all of `"), "{}", runtime.report());
    });
    let model = fixture.load(10 * MATRIX);
    model.runtime().set_budget(Budget::OfWeights(1.0)).unwrap();
    drop(x.apply(&model.1));
    assert_eq!(model.runtime().report().counters.streamed_bytes, 0);
}

#[test]
fn a_weight_larger_than_the_budget_does_not_come_into_memory_whole() {
    alone(|| {
        let fixture = Fixture::new(Device::Cpu, |vs| random(vs, "head", &[256 * 1024, WIDTH]));
        let (model, x) = (fixture.load(32 * MIB), input(Device::Cpu));
        let expected = x.matmul(&fixture.plain.tr());
        let (found, growth) = rss_growth(|| [(); 3].map(|()| x.matmul(&model.tr())));
        assert_same(&found[2], &expected);
        // The results and the reader's buffer take 14 MiB.
        assert!(growth < 64 * MIB, "{} MiB", growth / MIB);
    });
}

const SHAPE: [i64; 3] = [8, 96, 256];

#[derive(Debug, Clone)]
enum Action {
    Read(View),
    Write(View),
    Copy(View, usize),
    /// One operator reads a view, and these rows of it in another tensor.
    Join(View, usize, (i64, i64)),
    Lookup(usize, i64),
    Directly(usize),
    Budget(u64),
    Keep(usize),
    /// Loads the checkpoint anew, in the place of one of the two models.
    Reload(usize),
}

/// A tensor's position, and the first index and the count along each dimension.
type View = (usize, [(i64, i64); 3]);

fn action() -> impl Strategy<Value = Action> {
    let along =
        |size: i64, whole| prop_oneof![whole => Just((0, size)), 2 => (0..size, Just(1)), 1 => (0..size, 0..size)];
    let view = move || (0..6_usize, [along(SHAPE[0], 1), along(SHAPE[1], 5), along(SHAPE[2], 20)]);
    prop_oneof![
        16 => view().prop_map(Action::Read),
        2 => view().prop_map(Action::Write),
        1 => (view(), 0..6_usize).prop_map(|(view, from)| Action::Copy(view, from)),
        2 => (view(), 0..6_usize, along(SHAPE[0], 1)).prop_map(|(view, other, rows)| Action::Join(view, other, rows)),
        1 => (0..6_usize, 0..SHAPE[0]).prop_map(|(at, row)| Action::Lookup(at, row)),
        1 => (0..6_usize).prop_map(Action::Directly),
        1 => (300_000..4_000_000_u64).prop_map(Action::Budget),
        1 => (0..6_usize).prop_map(Action::Keep),
        1 => (0..2_usize).prop_map(Action::Reload),
    ]
}

fn three(vs: &nn::Path) -> [Tensor; 3] {
    ["a", "b", "c"].map(|name| random(vs, name, &SHAPE))
}

/// Does the same to two models of one checkpoint, and to plain ones.
fn act(fixture: &Fixture<[Tensor; 3], impl Fn(&nn::Path) -> [Tensor; 3]>, budget: u64, actions: Vec<Action>) {
    flextensor::__private::poison_evicted_memory();
    let device = fixture.vars.device();
    let runtime = Runtime::new(config(device, budget).profiling_iters(2)).unwrap();
    let load = || [runtime.load(fixture.path(), three).unwrap().into_parts().0, fixture.twin().0];
    let mut models = [load(), load()];
    for action in actions {
        let both = |at: usize| [0, 1].map(|side| &models[at / 3][side][at % 3]);
        let cut = |(at, dimensions): View| {
            let narrow =
                |view: Tensor, (dim, (first, count)): (i64, (i64, i64))| view.slice(dim, first, first + count, 1);
            both(at).map(|it| (0..).zip(dimensions).fold(it.shallow_clone(), narrow))
        };
        let check = |[found, expected]: [Tensor; 2]| assert_same(&found, &expected);
        match action {
            Action::Read(view) => check(cut(view).map(|it| it.matmul(&it.transpose(1, 2)))),
            Action::Write(view) => drop(cut(view).map(|mut it| it.cos_())),
            Action::Copy(view, from) if from != view.0 => {
                cut(view).iter_mut().zip(cut((from, view.1))).for_each(|(to, from)| to.copy_(&from));
            }
            Action::Join(view @ (_, [_, second, third]), other, rows) => {
                let (first, second) = (cut(view), cut((other, [rows, second, third])));
                check([0, 1].map(|side| Tensor::cat(&[&first[side], &second[side]], 0)))
            }
            Action::Lookup(at, row) => {
                check(both(at).map(|it| it.index_select(0, &Tensor::from_slice(&[row, 0]).to_device(device))))
            }
            Action::Directly(at) if device == Device::Cpu => {
                assert!(both(at).map(read_directly).array_windows().all(|[a, b]| a == b))
            }
            Action::Budget(bytes) => runtime.set_budget(Budget::Bytes(bytes)).unwrap(),
            Action::Keep(at) => drop(runtime.keep_resident(both(at)[0])),
            Action::Reload(at) => models[at] = load(),
            _ => {}
        }
        let memory = runtime.report().memory;
        assert!(memory.peak_held_bytes <= memory.budget_bytes);
    }
    models
        .iter()
        .flat_map(|[found, expected]| found.iter().zip(expected))
        .for_each(|(found, expected)| assert_same(found, expected));
}

on_each_device!(any_views_of_models_that_share_a_checkpoint_have_the_bits_of_plain_ones);
fn any_views_of_models_that_share_a_checkpoint_have_the_bits_of_plain_ones(device: Device) {
    let fixture = Fixture::new(device, three);
    proptest!(seeded(40), |(budget in 300_000..3_000_000_u64, actions in prop::collection::vec(action(), 1..80))| {
        act(&fixture, budget, actions);
    });
}

on_each_device!(an_extract_cancels_a_fetch_that_has_begun_in_its_slot);
fn an_extract_cancels_a_fetch_that_has_begun_in_its_slot(device: Device) {
    use Action::*;
    let part = |at, first, count| (at, [(first, count), (0, 96), (0, 256)]);
    let column = |at| (at, [(0, 8), (0, 96), (121, 1)]);
    let actions = vec![
        Read(part(0, 0, 8)),
        Reload(0),
        Read(part(0, 0, 4)),
        Read(part(5, 1, 7)),
        Keep(1),
        Budget(3_544_220),
        Reload(1),
        Read(part(4, 5, 3)),
        Read(part(2, 2, 5)),
        Read(part(0, 7, 1)),
        Read(part(1, 1, 1)),
        Copy(part(1, 0, 8), 2),
        Write(part(3, 5, 1)),
        Read(part(3, 1, 7)),
        Read(part(0, 6, 6)),
        Read(column(2)),
        Read(column(0)),
        Write((5, [(0, 1), (42, 1), (0, 256)])),
        Read(part(2, 0, 8)),
    ];
    act(&Fixture::new(device, three), 300_000, actions);
}

on_each_device!(stacks_go_on_when_the_one_that_led_them_is_made_whole);
fn stacks_go_on_when_the_one_that_led_them_is_made_whole(device: Device) {
    let stacks = |vs: &nn::Path| ["gate", "up", "down"].map(|name| random(vs, name, &[8, WIDTH, WIDTH]));
    let (fixture, x) = (Fixture::new(device, stacks), input(device));
    let model = fixture.load(14 * MATRIX);
    let pass = |stacks: &[Tensor; 3], at| stacks.iter().fold(x.copy(), |x, stack| x.matmul(&stack.get(at)).tanh());
    let run = || (0..16).for_each(|turn| assert_same(&pass(&model, turn * 3 % 8), &pass(&fixture.plain, turn * 3 % 8)));
    run();
    let _resident = model.runtime().keep_resident(&model[0]).unwrap();
    run();
}

on_each_device!(an_empty_view_takes_no_weights_place_in_the_ring);
fn an_empty_view_takes_no_weights_place_in_the_ring(device: Device) {
    let weights = |vs: &nn::Path| Vec::from_iter((0..12).map(|at| random(vs, &at.to_string(), &[2 * WIDTH, WIDTH])));
    let (fixture, x) = (Fixture::new(device, weights), input(device));
    each_way(&fixture, 9 * MATRIX, |model, _| {
        for at in (0..12).cycle().take(72) {
            let step = |weights: &[Tensor]| {
                Tensor::cat(&[&weights[(at + 6) % 12].narrow(0, 0, 0), &x], 0).linear(&weights[at], None::<Tensor>)
            };
            assert_same(&step(model), &step(&fixture.plain));
        }
    });
}

on_each_device!(one_operator_may_read_a_weight_through_two_models);
fn one_operator_may_read_a_weight_through_two_models(device: Device) {
    let fixture = Fixture::new(device, |vs| random(vs, "weight", &[4 * WIDTH, WIDTH]));
    for rows in [[4, 4], [2, 1], [4, 2], [3, 3]] {
        let runtime =
            Runtime::new(config(device, 20 * MATRIX).strategy(|_: &WeightInfo| Some(Placement::Streamed))).unwrap();
        let models = [(); 2].map(|()| fixture.load_into(&runtime).unwrap());
        let product = |[a, b]: [&Tensor; 2]| {
            a.narrow(0, 0, rows[0] * WIDTH).linear(&b.narrow(0, 0, rows[1] * WIDTH), None::<Tensor>)
        };
        assert_same(&product([&models[0], &models[1]]), &product([&fixture.plain; 2]));
        assert_streamed(&runtime);
    }
}

on_each_device!(unusual_views_get_the_values_and_strides_of_plain_ones);
fn unusual_views_get_the_values_and_strides_of_plain_ones(device: Device) {
    let fixture = Fixture::new(device, |vs| ["a", "b"].map(|name| random(vs, name, &[4096, 16, 16, 1])));
    let checkpoint = flextensor::Checkpoint::new(fixture.path()).kind(Kind::BFloat16);
    let construct = |vs: &nn::Path| ["a", "b"].map(|name| random(vs, name, &[4096, 16, 16, 1]));
    let model = runtime(device, 6 * MATRIX).load(checkpoint, construct).unwrap();
    let (plain, ids) =
        (fixture.plain[0].to_kind(Kind::BFloat16), Tensor::from_slice(&[1001_i64, 4, 7]).to_device(device));
    let bytes = |it: &Tensor| it.view([-1]).view_dtype(Kind::Uint8);
    assert!(bytes(&model[0]).narrow(0, 1, 1000).equal(&bytes(&plain).narrow(0, 1, 1000)));
    let batch = Tensor::ones([2, 64, 64], (Kind::BFloat16, device));
    let uses: [&dyn Fn(&Tensor) -> Tensor; 4] = [
        &|it| it.permute([0, 3, 1, 2]).index(&[Some(&ids)]),
        &|it| bytes(it).index_select(0, &ids),
        // It grows its first argument to 64 rows.
        &|it| it.view([-1, 64]).narrow(0, 0, 1).addbmm_(&batch, &batch),
        &|it| it.narrow(0, 0, 64).neg(),
    ];
    for work in uses {
        let (found, expected) = (work(&model[0]), work(&plain));
        assert_same(&found, &expected);
        assert_eq!(found.stride(), expected.stride());
    }
}
