//! `load` runs ordinary constructors without allocating their weights.

use flextensor::Opaque;
use flextensor_tests::*;
use std::os::unix::fs::FileExt;
use tch::{Device, Kind, Tensor, nn};

on_each_device!(constants_have_the_values_that_the_constructor_computed);
fn constants_have_the_values_that_the_constructor_computed(device: Device) {
    let construct = |vs: &nn::Path| {
        let options = (Kind::Float, vs.device());
        let mask = Tensor::ones([8, 8], options).tril(0);
        let mut edited = Tensor::zeros([8], options);
        let before_edit = &edited + 1.0;
        drop(edited.narrow(0, 2, 3).fill_(5.0));
        edited += Tensor::from_slice(&[1_f32; 8]).to(vs.device());
        let mut source = Tensor::from_slice(&[2_f32; 8]).to(vs.device());
        let product = &mask * &source;
        source *= 10.0;
        let length = Tensor::full([3], 2.0, options).sum(None).double_value(&[]) as i64;
        let joined =
            Tensor::cat(&[Tensor::ones([length], options), Tensor::zeros([2], options)], 0).to_kind(Kind::Half);
        let hidden = mask.get(3) * 3.0;
        let constants = vec![mask, edited, before_edit, product, source, joined];
        (constants, Opaque(move || hidden.copy()), Stack::of(2)(vs))
    };
    let fixture = Fixture::new(device, construct);
    let model = fixture.load(9 * MATRIX);
    model.0.iter().zip(&fixture.plain.0).for_each(|(found, expected)| assert_same(found, expected));
    assert_same(&model.1(), &fixture.plain.1());
}

#[test]
fn a_model_of_terabytes_builds_ties_and_converts_without_memory() {
    const SIDE: i64 = 1 << 19;
    let folder = tempfile::tempdir().unwrap();
    let (path, bytes) = (folder.path().join("vast.safetensors"), (SIDE * SIDE * 2) as u64);
    let header = format!(r#"{{"table.weight":{{"dtype":"F16","shape":[{SIDE},{SIDE}],"data_offsets":[0,{bytes}]}}}}"#);
    std::fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(&[0, 0x3c], 8 + header.len() as u64 + bytes - 2).unwrap();

    let construct = |vs: &nn::Path| {
        let table = nn::embedding(vs / "table", SIDE, SIDE, Default::default());
        let tied = vs.add("tied", table.ws.shallow_clone(), false);
        vs.clone().bfloat16();
        let scale = Tensor::ones([2], (Kind::Float, vs.device())) * 3.0;
        (table, Opaque(tied), scale)
    };
    let model = runtime(Device::Cpu, 2 * bytes + MATRIX).load(&path, construct);
    let model = model.unwrap();
    assert_eq!((model.1.kind(), model.2.double_value(&[1])), (Kind::BFloat16, 3.0));
    let report = model.runtime().report();
    assert!(report.memory.weight_bytes == bytes + 8 && report.memory.peak_held_bytes < MATRIX, "{report}");
}

on_each_device!(a_view_hidden_in_a_closure_follows_its_variable_into_another_dtype);
fn a_view_hidden_in_a_closure_follows_its_variable_into_another_dtype(device: Device) {
    let construct = |vs: &nn::Path| {
        let transposed = vs.randn_standard("matrix", &[WIDTH, WIDTH]).tr();
        nn::func(move |x| x.matmul(&transposed))
    };
    let (fixture, x) = (Fixture::new(device, construct), input(device).to_kind(Kind::BFloat16));
    let matrix = fixture.vars.variables()["matrix"].to_kind(Kind::BFloat16);
    write_tensors(&fixture.path(), [("matrix".to_owned(), matrix.copy())]);
    assert_same(&x.apply(&*fixture.load(MATRIX)), &x.matmul(&matrix.tr()));
}

on_each_device!(variables_may_be_parts_of_one_storage_or_copies_of_other_tensors);
fn variables_may_be_parts_of_one_storage_or_copies_of_other_tensors(device: Device) {
    let construct = |vs: &nn::Path| {
        let fused = Tensor::ones([3, 16], (Kind::Float, vs.device()));
        let parts = [0, 2].map(|row| vs.add(&format!("row{row}"), fused.get(row), false));
        let raw = vs.add("raw", Tensor::from_slice(&[1_f32; 16]).to(vs.device()), true);
        (fused, parts, raw, vs.var_copy("copied", &Tensor::from_slice(&[1_f32; 16])))
    };
    let fixture = Fixture::new(device, construct);
    tch::no_grad(|| fixture.vars.variables().values_mut().for_each(|variable| drop(variable.normal_(0.0, 1.0))));
    fixture.save();
    let total = |(fused, _, raw, copied): &(Tensor, _, Tensor, Tensor)| fused + raw + copied;
    assert_same(&total(&fixture.load(MATRIX)), &total(&fixture.plain));
}

on_each_device!(a_constructor_may_use_a_model_that_is_offloaded_but_not_load_one);
fn a_constructor_may_use_a_model_that_is_offloaded_but_not_load_one(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(4)), input(device));
    let first = fixture.load(2 * MATRIX);
    let second = first.runtime().load(fixture.path(), |vs| {
        assert_fails(first.runtime().load(fixture.path(), Stack::of(4)), &["cannot load another model"]);
        (Stack::of(4)(vs), first.forward(&x).detach(), first.layers[0].ws.shallow_clone())
    });
    let second = second.unwrap();
    assert_same(&second.1, &fixture.plain.forward(&x));
    assert_same(&second.0.forward(&x).matmul(&second.2), &second.1.matmul(&fixture.plain.layers[0].ws));
}

/// What constructors compute from their variables. libtorch can tell the shapes of only some of these in advance.
fn derive(a: &Tensor, b: &Tensor) -> Vec<Tensor> {
    let fused = Tensor::cat(&[a, b], 0);
    let mut edited = a.tr().contiguous();
    drop(edited.g_add_scalar_(b.abs().max().double_value(&[])));
    let sorted = fused.sort(1, false).0;
    vec![a.tr().contiguous(), b.to_kind(Kind::Half), a.masked_select(&b.gt(0.0)), edited, sorted.cumsum(0, None), fused]
}

on_each_device!(what_a_constructor_computes_from_variables_has_the_checkpoints_values);
fn what_a_constructor_computes_from_variables_has_the_checkpoints_values(device: Device) {
    let construct = |vs: &nn::Path| {
        let (stack, raw) = (Stack::of(6)(vs), vs.var_copy("raw", &Tensor::from_slice(&[1_f32; 8])));
        let foreign = vs.add("foreign", Tensor::from_slice(&[1_f32; 8]).to(vs.device()), false);
        let mut derived: Vec<_> = stack.layers.chunks(2).flat_map(|pair| derive(&pair[0].ws, &pair[1].ws)).collect();
        derived.push(&raw * &foreign);
        let hidden = stack.layers[5].ws.tr().contiguous();
        (stack, derived, Opaque(move || hidden.copy()))
    };
    let fixture = Fixture::new(device, construct);
    tch::no_grad(|| fixture.vars.variables().values_mut().for_each(|variable| drop(variable.normal_(0.0, 1.0))));
    let (layers, variables) = (&fixture.plain.0.layers, fixture.vars.variables());
    // In a narrower file the variables become narrower too. What is computed keeps the dtype that the constructor saw.
    for kind in [Kind::Float, Kind::BFloat16] {
        tch::no_grad(|| variables.values().for_each(|it| it.shallow_clone().copy_(&it.to_kind(kind))));
        write_tensors(&fixture.path(), variables.iter().map(|(name, it)| (name.clone(), it.to_kind(kind))));
        let mut expected: Vec<_> = layers.chunks(2).flat_map(|pair| derive(&pair[0].ws, &pair[1].ws)).collect();
        expected.push(&variables["raw"] * &variables["foreign"]);
        for budget in [3 * MATRIX, 100 * MATRIX] {
            let model = fixture.load(budget);
            model.1.iter().zip(&expected).for_each(|(found, expected)| assert_same(found, expected));
            assert_same(&model.2(), &layers[5].ws.tr());
            assert_same(&model.0.layers[0].ws, &layers[0].ws.to_kind(kind));
            assert!(model.runtime().report().unmanaged.is_empty(), "{}", model.runtime().report());
        }
    }
}

#[test]
fn a_variable_that_its_constructor_converts_gives_the_checkpoints_values_to_what_came_before() {
    let construct = |vs: &nn::Path| {
        let weight = vs.randn_standard("weight", &[8, 8]);
        let earlier = (weight.tr(), weight.tr().contiguous());
        vs.clone().double();
        (earlier, weight)
    };
    let fixture = Fixture::new(Device::Cpu, construct);
    let (model, expected) = (fixture.load(MATRIX), fixture.plain.1.tr().to_kind(Kind::Float));
    [&model.0.0, &model.0.1].iter().for_each(|found| assert_same(found, &expected));
}

#[test]
fn a_variable_that_is_read_but_missing_is_an_error_and_no_panic() {
    let fixture = Fixture::new(Device::Cpu, Stack::of(1));
    let read = |vs: &nn::Path| (Stack::of(1)(vs), vs.ones("extra", &[2]).sum(None).double_value(&[]));
    assert_fails(runtime(Device::Cpu, 2 * MATRIX).load(fixture.path(), read), &["`extra` is missing"]);
}

on_each_device!(random_constants_and_later_samples_are_those_of_plain_tch);
fn random_constants_and_later_samples_are_those_of_plain_tch(device: Device) {
    // The generator belongs to the process.
    alone(|| {
        let construct = |vs: &nn::Path| {
            let (options, mut constants) = ((Kind::Float, vs.device()), Vec::new());
            for (at, len) in [1, 15, 16, 17, 1000, 3_000_001].into_iter().enumerate() {
                drop((
                    vs.randn_standard(&format!("normal{at}"), &[len]),
                    vs.uniform(&format!("uniform{at}"), &[len], 0.0, 1.0),
                ));
                for kind in [Kind::Double, Kind::BFloat16] {
                    drop(vs.add(&format!("{kind:?}{at}"), Tensor::randn([len % 5000], (kind, vs.device())), false));
                }
                constants.extend([Tensor::randn([len % 100], options), Tensor::rand([3], options)]);
            }
            constants.extend([Tensor::randperm(9, options), Tensor::zeros([40, 9], options).tr().normal_(0.0, 1.0)]);
            for seed in [7, 7, 8] {
                tch::manual_seed(seed);
                drop(nn::linear(vs / constants.len(), 30, 30, Default::default()));
                constants.push(Tensor::randn([20], options).dropout(0.5, true));
                drop(nn::linear(vs / constants.len() / "unused", 30, 30, Default::default()));
            }
            constants
        };
        let sample = || Tensor::randn([5], (Kind::Double, device));
        tch::manual_seed(1);
        let (fixture, expected) = (Fixture::new(device, construct), sample());
        tch::manual_seed(1);
        let (model, found) = (fixture.load(20 * MIB), sample());
        model.iter().zip(&fixture.plain).for_each(|(found, expected)| assert_same(found, expected));
        assert_same(&found, &expected);
    });
}

on_each_device!(a_constant_may_be_resized_or_written_as_an_output);
fn a_constant_may_be_resized_or_written_as_an_output(device: Device) {
    let fixture = Fixture::new(device, |vs: &nn::Path| {
        let [mut grown, mut shrunk, out] = [2, 9, 0].map(|len| Tensor::ones([len], (Kind::Float, vs.device())));
        drop((grown.resize_([3, 4]).get(2).fill_(7.0), grown.narrow(0, 0, 2).fill_(2.0), shrunk.resize_([2, 2])));
        drop(grown.mul_out(&out, &grown));
        ([grown, shrunk, out], Stack::of(1)(vs))
    });
    fixture.load(2 * MATRIX).0.iter().zip(&fixture.plain.0).for_each(|(found, expected)| assert_same(found, expected));
}

#[test]
fn a_constant_may_be_copied_from_memory_that_is_gone_when_the_constructor_returns() {
    let fixture = Fixture::new(Device::Cpu, |vs: &nn::Path| {
        let mut values = vec![1_f32; 64];
        // SAFETY: the tensor is dropped before the values change.
        let copy = unsafe { Tensor::from_blob(values.as_ptr().cast(), &[64], &[1], Kind::Float, Device::Cpu) }.copy();
        values.fill(2.0);
        (copy, Stack::of(1)(vs))
    });
    assert_same(&fixture.load(2 * MATRIX).0, &fixture.plain.0);
}

on_each_device!(what_a_constructor_computes_goes_through_autograd_and_autocast);
fn what_a_constructor_computes_goes_through_autograd_and_autocast(device: Device) {
    let fixture = Fixture::new(device, |vs: &nn::Path| {
        let (stack, ones) = (Stack::of(3)(vs), Tensor::ones([2, 2], (Kind::Float, vs.device())));
        let (derived, uncast) = ((&stack.layers[0].ws * 2).sin().tr().contiguous(), ones.matmul(&ones));
        let cast = flextensor::training::autocast(vs.device(), Kind::BFloat16, || {
            assert_eq!(uncast.double_value(&[0, 0]), 2.0);
            (&ones / 3).matmul(&ones)
        });
        (stack, [derived, uncast, cast.unwrap()])
    });
    let model = fixture.load(3 * MATRIX);
    model.1.iter().zip(&fixture.plain.1).for_each(|(found, expected)| assert_same(found, expected));
    let gradient = |(stack, derived): &(Stack, [Tensor; 3])| {
        derived[0].square().sum(None).backward();
        stack.layers[0].ws.grad()
    };
    assert_same(&gradient(&model), &gradient(&fixture.plain));
}
