//! Managed tensors behave as ordinary ones: shared, viewed, strided, written and differentiated.

use flextensor::{Offloadable, offload_block};
use flextensor_tests::*;
use tch::nn::{self, ModuleT};
use tch::{Device, Kind, Tensor};

#[derive(Offloadable)]
struct Tied {
    embedding: nn::Embedding,
    stack: Stack,
    head: nn::Linear,
}

impl Tied {
    fn new(vs: &nn::Path) -> Self {
        let embedding = nn::embedding(vs / "embedding", 2 * WIDTH, WIDTH, Default::default());
        Self { head: nn::Linear { ws: embedding.ws.shallow_clone(), bs: None }, embedding, stack: Stack::of(6)(vs) }
    }

    #[offload_block]
    fn forward(&self, tokens: &Tensor) -> Tensor {
        self.stack.forward(&tokens.apply(&self.embedding)).apply(&self.head)
    }
}

on_each_device!(tied_weights_are_counted_once);
fn tied_weights_are_counted_once(device: Device) {
    let (fixture, tokens) = (Fixture::new(device, Tied::new), Tensor::from_slice(&[5_i64, 511, 0, 5]).to(device));
    for budget in [2 * MATRIX + 16_384, 4 * MATRIX] {
        fixture.assert_same_under(budget, |model| model.forward(&tokens));
    }
    assert_eq!(fixture.load(4 * MATRIX).runtime().report().memory.weight_bytes, fixture.weight_bytes());
}

on_each_device!(a_table_larger_than_the_budget_is_looked_up_by_rows);
fn a_table_larger_than_the_budget_is_looked_up_by_rows(device: Device) {
    let construct =
        |vs: &nn::Path| (nn::embedding(vs / "table", 40 * WIDTH, WIDTH, Default::default()), Stack::of(4)(vs));
    let (fixture, tokens) =
        (Fixture::new(device, construct), Tensor::from_slice(&[9_i64, 10_239, 8, 0, 700, 9]).to(device));
    for model in fixture.both_ways(2 * MATRIX) {
        assert_same(
            &model.1.forward(&tokens.apply(&model.0)),
            &fixture.plain.1.forward(&tokens.apply(&fixture.plain.0)),
        );
        let counters = model.runtime().report().counters;
        assert!(counters.row_lookups == 1 && counters.streamed_bytes < 10 * MATRIX, "{counters:?}");
        assert_same(&model.0.ws.sum(None), &fixture.plain.0.ws.sum(None));
        assert_same(&tokens.apply(&model.0), &tokens.apply(&fixture.plain.0));
    }
}

on_each_device!(a_parent_may_use_a_childs_weight_directly);
fn a_parent_may_use_a_childs_weight_directly(device: Device) {
    let x = input(device);
    let run = |model: &Stack| model.layers.iter().rev().fold(x.copy(), |x, child| x.matmul(&child.ws.tr()).sin());
    Fixture::new(device, Stack::of(6)).assert_same_under(2 * MATRIX, run);
}

#[derive(Offloadable)]
struct Viewing {
    conv: nn::Conv2D,
    flat: Tensor,
    stack: Stack,
}

impl Viewing {
    fn new(vs: &nn::Path) -> Self {
        let conv = nn::conv2d(vs / "conv", 64, WIDTH, 2, Default::default());
        Self { flat: conv.ws.view([WIDTH, WIDTH]).narrow(0, 8, 100), conv, stack: Stack::of(5)(vs) }
    }
}

on_each_device!(a_view_that_the_constructor_keeps_follows_its_weight);
fn a_view_that_the_constructor_keeps_follows_its_weight(device: Device) {
    let (fixture, x) = (Fixture::new(device, Viewing::new), input(device));
    fixture.assert_same_under(2 * MATRIX, |model| model.stack.forward(&x).matmul(&model.flat.tr()));
    for model in fixture.both_ways(2 * MATRIX) {
        let report = model.runtime().report();
        assert!(report.unmanaged.is_empty() && report.memory.weight_bytes == fixture.weight_bytes(), "{report}");
    }
}

on_each_device!(a_view_may_escape_its_block_and_be_used_after_eviction);
fn a_view_may_escape_its_block_and_be_used_after_eviction(device: Device) {
    let x = input(device);
    Fixture::new(device, Stack::of(8)).assert_same_under(MATRIX + 16_384, |model| {
        let rows = flextensor::block("table", &model.layers[0], || model.layers[0].ws.narrow(0, 17, 3));
        model.run(&x, 1..8) + rows
    });
}

on_each_device!(strides_are_kept);
fn strides_are_kept(device: Device) {
    let construct = |vs: &nn::Path| {
        let options = (Kind::Float, vs.device());
        let transposed = vs.add("transposed", Tensor::randn([WIDTH, WIDTH], options).tr(), true);
        let channels_last = vs.add("channels_last", Tensor::randn([64, 3, 3, 96], options).permute([0, 3, 1, 2]), true);
        (transposed, channels_last, Stack::of(4)(vs))
    };
    let (fixture, x) = (Fixture::new(device, construct), input(device));
    let image = Tensor::randn([1, 96, 5, 5], (Kind::Float, device));
    fixture.assert_same_under(2 * MATRIX, |(transposed, channels_last, stack)| {
        assert_eq!((transposed.stride(), channels_last.stride()), (vec![1, WIDTH], vec![864, 1, 288, 96]));
        let convolved = image.conv2d(channels_last, None::<Tensor>, 1, 0, 1, 1);
        Tensor::cat(&[stack.forward(&x).linear(transposed, None::<Tensor>).flatten(0, -1), convolved.flatten(0, -1)], 0)
    });
}

on_each_device!(a_large_matrix_after_a_tiny_bias_is_aligned_as_usual);
fn a_large_matrix_after_a_tiny_bias_is_aligned_as_usual(device: Device) {
    for kind in [Kind::Half, Kind::Float, Kind::Double] {
        let construct = |vs: &nn::Path| -> Vec<(Tensor, Tensor)> {
            let variable =
                |name: String, shape: &[i64]| vs.add(&name, Tensor::randn(shape, (kind, vs.device())), false);
            (0..5)
                .map(|index| (variable(format!("a{index}"), &[3]), variable(format!("b{index}"), &[301, 301])))
                .collect()
        };
        let x = Tensor::randn([1, 301], (kind, device));
        let step =
            |x: Tensor, (bias, matrix): &(Tensor, Tensor)| (x + bias.sum(kind)).linear(matrix, None::<Tensor>).tanh();
        let budget = 2 * 301 * 301 * kind.elt_size_in_bytes() as u64;
        Fixture::new(device, construct).assert_same_under(budget, |pairs| pairs.iter().fold(x.copy(), step));
    }
}

on_each_device!(an_edit_survives_eviction_and_leaves_the_checkpoint_alone);
fn an_edit_survives_eviction_and_leaves_the_checkpoint_alone(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    let (models, file) = (fixture.both_ways(MATRIX + 16_384), std::fs::read(fixture.path()).unwrap());
    let delta = Tensor::randn([WIDTH, WIDTH], (Kind::Float, device));
    for stack in [&fixture.plain, &models[0], &models[1]] {
        tch::no_grad(|| drop(stack.layers[2].ws.shallow_clone().g_add_(&delta)));
        tch::no_grad(|| drop(delta.mul_out(&stack.layers[5].ws, &delta)));
    }
    for model in models {
        (0..3).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
        assert!(model.runtime().report().counters.spilled_bytes >= 2 * MATRIX);
    }
    assert!(std::fs::read(fixture.path()).unwrap() == file);
}

#[derive(Offloadable)]
struct Normalised {
    norm: nn::BatchNorm,
    table: Tensor,
    stack: Stack,
}

on_each_device!(running_statistics_and_computed_tables_are_managed_and_hidden_writes_persist);
fn running_statistics_and_computed_tables_are_managed_and_hidden_writes_persist(device: Device) {
    let fixture = Fixture::new(device, |vs: &nn::Path| Normalised {
        norm: nn::batch_norm1d(vs / "norm", WIDTH, Default::default()),
        table: Tensor::arange(WIDTH, (Kind::Float, vs.device())).cos(),
        stack: Stack::of(4)(vs),
    });
    let stream_all = |_: &flextensor::WeightInfo| Some(flextensor::Placement::Streamed);
    let model = fixture.load_with(config(device, MATRIX + 10_240).strategy(stream_all)).unwrap();
    for train in [true, true, false, true, false] {
        let x = input(device);
        let run = |model: &Normalised| model.stack.forward(&(model.norm.forward_t(&x, train) + &model.table));
        assert_same(&run(&model), &run(&fixture.plain));
    }
    assert_same(&model.norm.running_mean, &fixture.plain.norm.running_mean);
    assert!(model.runtime().report().counters.spilled_bytes > 0);
}

on_each_device!(kernels_are_chosen_as_for_a_resident_weight_frozen_or_not);
fn kernels_are_chosen_as_for_a_resident_weight_frozen_or_not(device: Device) {
    for frozen in [false, true] {
        let x = Tensor::randn([5, 7, WIDTH], (Kind::Float, device)).transpose(0, 1);
        let mut fixture = Fixture::new(device, Stack::of(6));
        let mut models = fixture.both_ways(2 * MATRIX);
        if frozen {
            fixture.vars.freeze();
            models.iter_mut().for_each(|model| model.var_store_mut().freeze());
        }
        let run = |stack: &Stack| {
            tch::no_grad(|| Tensor::stack(&stack.layers.iter().map(|layer| x.apply(layer)).collect::<Vec<_>>(), 0))
        };
        for model in models {
            assert_eq!(model.layers[0].ws.requires_grad(), !frozen);
            assert_same(&run(&model), &run(&fixture.plain));
            assert_streamed(model.runtime());
        }
    }
}

on_each_device!(gradients_and_optimiser_steps_are_the_same);
fn gradients_and_optimiser_steps_are_the_same(device: Device) {
    use nn::OptimizerConfig;
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    let models = fixture.both_ways(3 * MATRIX);
    let train = |stack: &Stack, vars: &nn::VarStore| {
        let mut optimiser = nn::Adam::default().build(vars, 1e-2).unwrap();
        (0..3).for_each(|_| optimiser.backward_step(&stack.forward(&x).square().sum(None)));
    };
    train(&fixture.plain, &fixture.vars);
    for model in models {
        train(&model, model.var_store());
        assert_same(&model.layers[0].ws.grad(), &fixture.plain.layers[0].ws.grad());
        assert_same(&model.forward(&x), &fixture.plain.forward(&x));
        assert_streamed(model.runtime());
    }
}

on_each_device!(a_weight_may_be_replaced_during_forward);
fn a_weight_may_be_replaced_during_forward(device: Device) {
    let (fixture, x) = (
        Fixture::new(device, |vs: &nn::Path| (vs.randn_standard("table", &[2, WIDTH]), Stack::of(6)(vs))),
        input(device),
    );
    let model = fixture.load(2 * MATRIX);
    let run = |(table, stack): &(Tensor, Stack)| {
        tch::no_grad(|| table.shallow_clone().set_data(&Tensor::cat(&[table, &(table * 2)], 0)));
        stack.forward(&x) + table.narrow(0, 1, 3)
    };
    (0..3).for_each(|_| assert_same(&run(&model), &run(&fixture.plain)));
    assert_eq!(model.runtime().report().memory.weight_bytes, 6 * MATRIX + (6 + 16) * 4 * WIDTH as u64);
}

on_each_device!(equal_looks_at_the_first_bytes_and_still_answers_as_plain_tch_does);
fn equal_looks_at_the_first_bytes_and_still_answers_as_plain_tch_does(device: Device) {
    let fixture = Fixture::new(device, |vs: &nn::Path| {
        let constant =
            |(at, value)| vs.add(&format!("{at}"), Tensor::full([64, 64], value, (Kind::Float, device)), false);
        Vec::from_iter([0.0, -0.0, 1.0, 1.0, -1.0, f64::NAN, f64::NAN, 2.0].into_iter().enumerate().map(constant))
    });
    let answers = |all: &[Tensor]| {
        let all: Vec<_> = all.iter().flat_map(|it| [it.shallow_clone(), it.get(0), it.get(1), it.copy()]).collect();
        Vec::from_iter(all.iter().flat_map(|a| all.iter().map(|b| a.equal(b))))
    };
    for model in fixture.both_ways(3 * 64 * 64 * 4) {
        let twin = fixture.twin().0;
        assert_eq!(answers(&model), answers(&twin));
        for all in [&*model, &twin] {
            drop((all[7].shallow_clone().fill_(1.0), all[2].get(1).fill_(-1.0)));
        }
        assert_eq!(answers(&model), answers(&twin));
    }
}
