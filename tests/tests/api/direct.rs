//! What reaches a tensor's storage without an ordinary operator: direct reads, `set_`, `resize_` and other layouts.

use flextensor::{Budget, Checkpoint};
use flextensor_tests::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Tensor};

fn edit(stack: &Stack, row: i64) {
    tch::no_grad(|| stack.layers.iter().step_by(2).for_each(|layer| drop(layer.ws.get(row).neg_())));
}

#[track_caller]
fn assert_reads_same(found: &Stack, expected: &Stack) {
    for (found, expected) in found.layers.iter().zip(&expected.layers) {
        assert!(read_directly(&found.ws) == read_directly(&expected.ws));
        assert_eq!(Vec::<f32>::try_from(found.ws.get(9)).unwrap(), Vec::<f32>::try_from(expected.ws.get(9)).unwrap());
        assert!(read_directly(found.bs.as_ref().unwrap()) == read_directly(expected.bs.as_ref().unwrap()));
    }
}

on_each_device!(a_direct_read_gives_the_current_bytes_wherever_they_are);
fn a_direct_read_gives_the_current_bytes_wherever_they_are(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    let models = fixture.both_ways(5 * MATRIX);
    for (round, matrices) in [5, 2, 20, 3, 6].into_iter().enumerate() {
        for model in &models {
            model.runtime().set_budget(Budget::Bytes(matrices * MATRIX)).unwrap();
            assert_reads_same(model, &fixture.plain);
            assert_same(&model.forward(&x), &fixture.plain.forward(&x));
            edit(model, round as i64);
        }
        edit(&fixture.plain, round as i64);
        models.iter().for_each(|model| assert_reads_same(model, &fixture.plain));
    }
    models.iter().for_each(|model| assert_streamed(model.runtime()));
}

on_each_device!(a_direct_read_is_right_while_another_thread_runs_passes_and_changes_the_budget);
fn a_direct_read_is_right_while_another_thread_runs_passes_and_changes_the_budget(device: Device) {
    flextensor::__private::poison_evicted_memory();
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    for round in 0..6 {
        let models = fixture.both_ways(20 * MATRIX);
        // Written resident weights are read where they lie, and are then evicted.
        models.iter().map(|model| &**model).chain([&fixture.plain]).for_each(|stack| edit(stack, round));
        for model in models {
            let pairs = model.layers.iter().zip(&fixture.plain.layers);
            let pairs: Vec<_> = pairs.map(|(found, plain)| (found.ws.detach(), read_directly(&plain.ws))).collect();
            let is_done = &AtomicBool::new(false);
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    while !is_done.load(Relaxed) {
                        pairs.iter().for_each(|(found, expected)| assert!(read_directly(found) == *expected));
                    }
                });
                for matrices in [7, 5, 3, 2, 9, 2] {
                    model.runtime().set_budget(Budget::Bytes(matrices * MATRIX)).unwrap();
                    drop(model.forward(&x));
                }
                is_done.store(true, Relaxed);
            });
            assert_streamed(model.runtime());
        }
        fixture.save();
    }
}

#[test]
fn an_address_that_was_taken_before_an_eviction_goes_on_showing_the_bytes() {
    let plain = [100, 300_000, 9000].map(|len| Tensor::randn([len], tch::kind::FLOAT_CPU));
    let model =
        runtime(Device::Cpu, 9 * MIB).offload([&plain, &plain].map(|all| all.each_ref().map(Tensor::copy))).unwrap();
    let addresses: Vec<_> = model.iter().flatten().map(|tensor| tensor.data_ptr().cast::<u8>()).collect();
    model.runtime().set_budget(Budget::Bytes(1_220_000)).unwrap();
    assert!(model.runtime().report().counters.spilled_bytes > 2 * MIB);
    for (address, expected) in addresses.into_iter().zip(plain.iter().map(bytes_of).cycle()) {
        // SAFETY: the tensor is alive, and has not been written since.
        assert!(unsafe { std::slice::from_raw_parts(address, expected.len()) } == expected);
    }
}

#[test]
fn a_converted_weight_has_no_pointer_but_serves_the_operators_that_want_one() {
    let fixture = Fixture::new(Device::Cpu, Stack::of(4));
    let checkpoint = Checkpoint::new(fixture.path()).kind(Kind::Double);
    let model = runtime(Device::Cpu, 3 * MATRIX).load(checkpoint, Stack::of(4)).unwrap();
    let (found, plain) = (model.layers[1].ws.detach(), fixture.plain.layers[1].ws.detach().to_kind(Kind::Double));
    assert_fails(Vec::<f64>::try_from(found.get(0)), &["tensor.copy()"]);
    let pool = |weight: &Tensor| weight.max_pool1d(3, 2, 0, 1, false);
    assert_same(&pool(&found), &pool(&plain));
    assert!(read_directly(&found) == read_directly(&plain));
}

on_each_device!(set_makes_a_tensor_a_view_of_another_whichever_is_managed);
fn set_makes_a_tensor_a_view_of_another_whichever_is_managed(device: Device) {
    let (fixture, x, _no_grad) = (Fixture::new(device, Stack::of(8)), input(device), tch::no_grad_guard());
    let (models, values) = (fixture.both_ways(2 * MATRIX), fixture.plain.layers[7].ws.sin());
    let change = |stack: &Stack| {
        let (weight, shared, mut outside) = (|at: usize| stack.layers[at].ws.shallow_clone(), values.copy(), x.copy());
        drop((weight(0).set_source_tensor_(&values.cos()), weight(1).set_source_tensor_(&weight(2))));
        drop((weight(3).set_source_tensor_(&shared.shallow_clone()), outside.set_source_tensor_(&weight(4))));
        drop((weight(1).neg_(), shared.get(0).zero_(), outside.get(1).zero_()));
        assert!(weight(1).is_set_to(&weight(2)));
    };
    change(&fixture.plain);
    for model in models {
        change(&model);
        (0..2).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
        // The first has a successor. The second is the third now, and the fourth is shared with a tensor outside.
        assert_eq!(model.runtime().report().memory.weight_bytes, fixture.weight_bytes() - 2 * MATRIX);
        assert_streamed(model.runtime());
    }
}

on_each_device!(sparse_tensors_may_be_built_from_managed_ones_and_added_to_them);
fn sparse_tensors_may_be_built_from_managed_ones_and_added_to_them(device: Device) {
    let sparse = nn::EmbeddingConfig { sparse: true, ..Default::default() };
    let construct = |vs: &nn::Path| (nn::embedding(vs / "table", WIDTH, WIDTH, sparse), Stack::of(6)(vs));
    let fixture = Fixture::new(device, construct);
    let (models, tokens) = (fixture.both_ways(3 * MATRIX), Tensor::from_slice(&[3_i64, 200, 3]).to(device));
    let run = |(table, stack): &(nn::Embedding, Stack), vars: &nn::VarStore| {
        let loss = stack.forward(&tokens.apply(table)).sum(None);
        nn::Sgd::default().build(vars, 0.1).unwrap().backward_step(&loss);
        let (indices, values) =
            (Tensor::arange(WIDTH, (Kind::Int64, device)).repeat([2, 1]), stack.layers[1].ws.detach().get(5));
        let diagonal = Tensor::sparse_coo_tensor_indices(&indices, &values, (Kind::Float, device), false);
        drop(values.shallow_clone().neg_());
        diagonal.mm(&table.ws.detach()) + diagonal.to_dense(None, false)
    };
    let expected = run(&fixture.plain, &fixture.vars);
    for model in models {
        assert_same(&run(&model, model.var_store()), &expected);
        assert_streamed(model.runtime());
    }
}

on_each_device!(a_tensor_may_grow_and_stays_in_the_budget_if_it_was_there);
fn a_tensor_may_grow_and_stays_in_the_budget_if_it_was_there(device: Device) {
    let construct =
        |vs: &nn::Path| ([0, 0, 5, 5].map(|len| Tensor::ones([len], (Kind::Float, vs.device()))), Stack::of(6)(vs));
    let (fixture, x, _no_grad) = (Fixture::new(device, construct), input(device), tch::no_grad_guard());
    let models = fixture.both_ways(3 * MATRIX);
    let grow = |(fields, stack): &([Tensor; 4], Stack)| {
        let (y, mut weight) = (stack.forward(&x), stack.layers[0].bs.as_ref().unwrap().detach());
        // The first is a kernel of its own. The second calls others, and resizes without the dispatcher.
        drop((y.mul_out(&fields[0], &y), y.unsqueeze(0).matmul_out(&fields[1], &stack.layers[1].ws)));
        drop((
            y.mul_out(&fields[2].shallow_clone().resize_([0]), &x),
            fields[3].shallow_clone().resize_([9]).narrow(0, 5, 4).zero_(),
        ));
        drop(weight.resize_([2 * WIDTH]).narrow(0, WIDTH, WIDTH).fill_(3.0));
        Tensor::cat(
            &fields.iter().chain([&weight, &stack.forward(&x)]).map(|it| it.flatten(0, -1)).collect::<Vec<_>>(),
            0,
        )
    };
    let expected = grow(&fixture.plain);
    for model in models {
        assert_same(&grow(&model), &expected);
        assert_eq!(model.runtime().report().memory.weight_bytes, fixture.weight_bytes() + 4 * (4 * WIDTH as u64 + 9));
        assert_streamed(model.runtime());
        model.runtime().release(&model).unwrap();
        assert_same(&model.0[2].shallow_clone().resize_([9, WIDTH]).narrow(0, 0, 3), &fixture.plain.0[2]);
    }
}

/// A GPU's tensors have no address, and all go through the entry hook. So do these.
#[test]
fn tensors_without_an_address_can_be_set_grown_and_made_sparse() {
    alone(|| {
        flextensor::__private::hide_addresses();
        set_makes_a_tensor_a_view_of_another_whichever_is_managed(Device::Cpu);
        sparse_tensors_may_be_built_from_managed_ones_and_added_to_them(Device::Cpu);
        a_tensor_may_grow_and_stays_in_the_budget_if_it_was_there(Device::Cpu);
    });
}

#[test]
fn an_exposed_weight_keeps_its_bytes_when_it_is_then_read_in_place() {
    let construct = |vs: &nn::Path| vs.randn_standard("weight", &[8 * WIDTH, WIDTH]);
    let (fixture, _no_grad) = (Fixture::new(Device::Cpu, construct), tch::no_grad_guard());
    let checkpoint = flextensor::Checkpoint::new(fixture.path()).kind(Kind::Double);
    let model = runtime(Device::Cpu, 4 * MATRIX).load(checkpoint, construct).unwrap();
    model.var_store().save(fixture.folder.path().join("model.ot")).unwrap();
    let (first, expected) = (model.data_ptr().cast::<f64>(), fixture.plain.to_kind(Kind::Double));
    assert_same(&model.sum(None), &expected.sum(None));
    // SAFETY: the weight is alive, and has not been written.
    assert_eq!(unsafe { first.read_volatile() }, expected.double_value(&[0, 0]));
}
