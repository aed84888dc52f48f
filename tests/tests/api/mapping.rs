//! Mapping a file onto a model: keys, new variables, overlays, dtypes, scales, and the way back to its bits.

use flextensor::{Budget, Checkpoint, Error};
use flextensor_tests::*;
use std::error::Error as _;
use tch::{Device, Kind, Tensor, nn};

const CPU: Device = Device::Cpu;

#[test]
fn a_mismatch_is_short_and_names_the_prefix_that_would_fix_it() {
    let (fixture, x) = (Fixture::new(CPU, Stack::of(40)), input(CPU));
    let load = |checkpoint| runtime(CPU, 4 * MATRIX).load(checkpoint, |vs| Stack::of(40)(&(vs / "transformer")));
    let message = load(Checkpoint::new(fixture.path())).unwrap_err().to_string();
    assert!(message.contains("missing: 80") && message.contains("add_prefix(\"transformer.\")"), "{message}");
    assert!(message.lines().count() <= 8, "{message}");
    assert_same(
        &load(Checkpoint::new(fixture.path()).add_prefix("transformer.")).unwrap().forward(&x),
        &fixture.plain.forward(&x),
    );
}

on_each_device!(variables_share_a_key_by_a_function_or_by_an_alias_in_the_metadata);
fn variables_share_a_key_by_a_function_or_by_an_alias_in_the_metadata(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(3)), input(device));
    let checkpoint = Checkpoint::new(fixture.path()).key_of(|name| name.replace("layers.3", "layers.0"));
    let model = runtime(device, 2 * MATRIX).load(checkpoint, Stack::of(4)).unwrap();
    assert_same(&model.forward(&x), &fixture.plain.run(&x, [0, 1, 2, 0]));

    let bytes = bytes_of(&x);
    let kept = safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![3, WIDTH as usize], &bytes).unwrap();
    let notes = [("format", "pt"), ("model.shared", "model.decoder")].map(|(key, value)| (key.into(), value.into()));
    let path = fixture.folder.path().join("tied.safetensors");
    safetensors::serialize_to_file([("model.decoder", kept)], Some(notes.into()), &path).unwrap();
    let model = runtime(device, MATRIX)
        .load(Checkpoint::new(path).strip_prefix("model."), |vs| vs.zeros("shared", &x.size()))
        .unwrap();
    assert_same(&model, &x);
    assert!(model.runtime().report().unused.is_empty());
}

#[test]
fn a_new_head_keeps_the_initial_values_that_it_would_have_had_and_is_named() {
    alone(|| {
        let (fixture, x) = (Fixture::new(CPU, Stack::of(4)), input(CPU));
        let construct = |vs: &nn::Path| {
            tch::manual_seed(7);
            (Stack::of(4)(vs), layer(vs / "head"))
        };
        let head = construct(&nn::VarStore::new(CPU).root()).1;
        let load = |checkpoint: Checkpoint| runtime(CPU, 2 * MATRIX).load(checkpoint, construct);
        let allowing = |pattern| Checkpoint::new(fixture.path()).allow_missing([pattern, "layers.0"]);
        let model = load(allowing("head")).unwrap();
        assert_eq!(model.missing(), ["head.bias", "head.weight"]);
        assert_same(&model.0.forward(&x).apply(&model.1), &fixture.plain.forward(&x).apply(&head));
        assert_same(&load(allowing("head").kind(Kind::Half)).unwrap().1.ws, &head.ws.to_kind(Kind::Half));
        assert_fails(load(allowing("head.bias")), &["missing: 1", "`head.weight` is missing"]);
        assert_fails(load(allowing("haed")), &["`haed`"]);
    });
}

on_each_device!(a_missing_variable_that_streams_can_be_written_and_reverted);
fn a_missing_variable_that_streams_can_be_written_and_reverted(device: Device) {
    let (fixture, _no_grad) = (Fixture::new(device, Stack::of(4)), tch::no_grad_guard());
    for kind in [Kind::Float, Kind::BFloat16] {
        let checkpoint = Checkpoint::new(fixture.path()).allow_missing(["head"]).kind(kind);
        let construct = |vs: &nn::Path| (Stack::of(4)(vs), layer(vs / "head"));
        let model = runtime(device, MATRIX * kind.elt_size_in_bytes() as u64 / 3).load(checkpoint, construct).unwrap();
        let (initial, x) = (model.1.ws.copy(), input(device).to_kind(kind));
        drop((model.1.ws.shallow_clone().neg_(), model.0.forward(&x)));
        assert_same(&model.1.ws, &initial.neg());
        model.revert().unwrap();
        assert_same(&model.1.ws, &initial);
    }
}

on_each_device!(a_missing_variable_may_be_a_copy_of_another_a_slice_or_empty);
fn a_missing_variable_may_be_a_copy_of_another_a_slice_or_empty(device: Device) {
    let fixture = Fixture::new(device, |vs| (Stack::of(4)(vs), vs.add("old", input(device), false)));
    let construct = |vs: &nn::Path| {
        let (stack, fused) =
            (Stack::of(4)(vs), Tensor::ones([2, input(device).size()[0], WIDTH], (Kind::Float, device)));
        let head = vs.var_copy("head", &stack.layers[0].ws);
        (stack, [head, vs.add("old", fused.get(0), false), vs.add("new", fused.get(1), false), vs.zeros("empty", &[0])])
    };
    for budget in [MATRIX * 3 / 2, 20 * MATRIX] {
        let checkpoint = Checkpoint::new(fixture.path()).allow_missing(["empty", "head", "new"]);
        let model = runtime(device, budget).load(checkpoint, construct).unwrap();
        let (stack, [head, old, new, _]) = &*model;
        tch::no_grad(|| drop(stack.layers[1].ws.shallow_clone().neg_()));
        model.runtime().set_budget(Budget::Bytes(MATRIX * 3 / 2)).unwrap();
        assert_same(&stack.layers[1].ws, &fixture.plain.0.layers[1].ws.neg());
        assert_same(head, &fixture.plain.0.layers[0].ws);
        assert_same(old, &fixture.plain.1);
        assert_same(new, &old.ones_like());
    }
}

on_each_device!(a_dtype_for_one_name_of_a_tied_weight_holds_for_all);
fn a_dtype_for_one_name_of_a_tied_weight_holds_for_all(device: Device) {
    let tied = |vs: &nn::Path| vs.add("head", vs.randn_standard("embedding", &[8, 8]), false);
    let fixture = Fixture::new(device, tied);
    for name in ["embedding", "head"] {
        let checkpoint = Checkpoint::new(fixture.path()).kind(Kind::BFloat16).kind_for(name, Kind::Float);
        assert_same(&runtime(device, MATRIX).load(checkpoint, tied).unwrap(), &fixture.plain);
    }
    let only_one = |key: &str| key.replace("head", "other");
    let checkpoint = || Checkpoint::new(fixture.path()).rename(only_one).allow_missing(["head"]);
    let model = runtime(device, MATRIX)
        .load(checkpoint().kind(Kind::BFloat16).kind_for("head", Kind::Float), |vs| tied(vs).exp());
    assert_same(&model.unwrap(), &fixture.plain.exp());
    assert_fails(runtime(device, MATRIX).load(checkpoint().add_prefix("wrong."), tied), &["`embedding` is missing"]);
}

on_each_device!(a_result_that_only_autograd_keeps_outlives_the_load);
fn a_result_that_only_autograd_keeps_outlives_the_load(device: Device) {
    let fixture = Fixture::new(device, Stack::of(4));
    let construct = |vs: &nn::Path| {
        let stack = Stack::of(4)(vs);
        let derived = stack.layers[0].ws.exp().neg();
        (stack, derived)
    };
    let model = runtime(device, MATRIX * 3 / 2).load(fixture.path(), construct).unwrap();
    model.1.sum(None).backward();
    assert_same(&model.0.layers[0].ws.grad(), &fixture.plain.layers[0].ws.exp().neg());
}

on_each_device!(later_files_override_earlier_ones_and_each_pattern_has_its_dtype);
fn later_files_override_earlier_ones_and_each_pattern_has_its_dtype(device: Device) {
    let (base, other) = (Fixture::new(device, Stack::of(4)), Fixture::new(device, |vs| layer(vs / "new")));
    let overlay = || Checkpoint::new(other.path()).rename(|key| key.replace("new", "layers.2"));
    let checkpoint = || Checkpoint::new(base.path()).overlay(overlay()).kind(Kind::BFloat16);
    let load = |checkpoint: Checkpoint| runtime(device, 2 * MATRIX).load(checkpoint, Stack::of(4));
    let model = load(checkpoint().kind_for("*.bias", Kind::Float).kind_for("layers.1", Kind::Half)).unwrap();
    let [a, b, _, d] = &base.plain.layers[..] else { unreachable!() };
    for (at, expected) in [a, b, &other.plain, d].into_iter().enumerate() {
        assert_same(&model.layers[at].ws, &expected.ws.to_kind(if at == 1 { Kind::Half } else { Kind::BFloat16 }));
        assert_same(model.layers[at].bs.as_ref().unwrap(), expected.bs.as_ref().unwrap());
    }
    assert_fails(load(checkpoint().kind_for("*.norm", Kind::Float)), &["`*.norm`"]);
    assert_fails(load(checkpoint().overlay(overlay().kind(Kind::Half))), &["may only rename"]);
}

on_each_device!(eight_bit_weights_are_multiplied_by_the_scales_beside_them);
fn eight_bit_weights_are_multiplied_by_the_scales_beside_them(device: Device) {
    let (file, shape) = (tempfile::NamedTempFile::new().unwrap(), [9000, 310]);
    let weight = Tensor::randn(shape, tch::kind::FLOAT_CPU).to_kind(Kind::Float8e4m3fn);
    let load =
        |checkpoint: Checkpoint| runtime(device, 4 * MIB).load(checkpoint, |vs| (vs / "up").zeros("weight", &shape));
    let write = |key, scale: &Tensor| {
        write_raw(
            file.path(),
            0,
            &[(key, "F32", scale.size(), bytes_of(scale)), ("up.weight", "F8_E4M3", shape.into(), bytes_of(&weight))],
        );
    };
    for (key, sizes, block) in [
        ("up.weight_scale", &[][..], [9000, 310]),
        ("up.weight_scale", &[9000, 1], [1, 310]),
        ("up.weight_scale_inv", &[71, 3], [128, 128]),
    ] {
        let scale = Tensor::rand(sizes, tch::kind::FLOAT_CPU);
        write(key, &scale);
        let spread = |it: Tensor, dim: usize| {
            it.repeat_interleave_self_int(block[dim], dim as i64, None).narrow(dim as i64, 0, shape[dim])
        };
        let expected = weight.to_kind(Kind::Float) * (0..2).fold(scale.atleast_2d(), spread);
        let model = load(Checkpoint::new(file.path()).apply_scales()).unwrap();
        assert_same(&model, &expected);
        assert!(model.runtime().report().unused.is_empty());
        assert_same(
            &load(Checkpoint::new(file.path()).apply_scales().kind(Kind::BFloat16)).unwrap(),
            &expected.to_kind(Kind::BFloat16),
        );
        assert_fails(load(Checkpoint::new(file.path()).kind(Kind::BFloat16)), &[key, "apply_scales"]);
    }
    write("up.weight_scale", &Tensor::ones([7], tch::kind::FLOAT_CPU));
    assert_fails(load(Checkpoint::new(file.path()).apply_scales()), &["whose shape [7] does not fit"]);
}

#[test]
fn an_overlays_weight_gets_its_own_scale_and_slices_need_theirs() {
    let weight = Tensor::arange(8, tch::kind::FLOAT_CPU).to_kind(Kind::Float8e4m3fn);
    let [base, overlay] = [("weight_scale", 2_f32), ("weight_scale_inv", 3.0)].map(|(key, scale)| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let tensors =
            [(key, "F32", vec![], scale.to_le_bytes().into()), ("weight", "F8_E4M3", vec![8], bytes_of(&weight))];
        write_raw(file.path(), 0, &tensors);
        file
    });
    let checkpoint = Checkpoint::new(base.path()).overlay(overlay.path()).apply_scales();
    let model = runtime(CPU, MATRIX).load(checkpoint, |vs| vs.zeros("weight", &[8])).unwrap();
    assert_same(&model, &(weight.to_kind(Kind::Float) * 3));
    let slice = |vs: &nn::Path| vs.add("weight", Tensor::zeros([2, 8], tch::kind::FLOAT_CPU).get(0), false);
    assert_fails(runtime(CPU, MATRIX).load(base.path(), slice), &["without its scale"]);
}

on_each_device!(revert_undoes_a_transposition_and_refuses_variables_that_have_been_tied);
fn revert_undoes_a_transposition_and_refuses_variables_that_have_been_tied(device: Device) {
    let (fixture, _no_grad) = (Fixture::new(device, Stack::of(4)), tch::no_grad_guard());
    let model = fixture.load(3 * MATRIX);
    drop(model.layers[2].ws.shallow_clone().t_());
    model.revert().unwrap();
    assert!(model.layers[2].ws.equal(&fixture.plain.layers[2].ws));
    model.layers[0].ws.shallow_clone().set_data(&model.layers[1].ws);
    assert_fails(model.revert(), &["layers.0.weight", "layers.1.weight", "tied"]);
    assert_same(&model.layers[1].ws, &fixture.plain.layers[1].ws);
}

on_each_device!(revert_undoes_a_merge_exactly_and_touches_nothing_else);
fn revert_undoes_a_merge_exactly_and_touches_nothing_else(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    for budget in [3 * MATRIX, 20 * MATRIX] {
        let model = fixture.load(budget);
        model.revert().unwrap();
        assert_eq!(model.runtime().report().memory.held_bytes, 0);
        for _ in 0..2 {
            tch::no_grad(|| {
                model.layers.iter().step_by(2).for_each(|layer| drop(layer.ws.shallow_clone().addmm_(&x.tr(), &x)));
                model.layers[1].ws.shallow_clone().set_data(&model.layers[1].ws.cos());
            });
            assert!(!model.forward(&x).equal(&fixture.plain.forward(&x)));
            model.revert().unwrap();
            assert_same(&model.forward(&x), &fixture.plain.forward(&x));
        }
        assert!(model.runtime().report().memory.peak_held_bytes <= budget);
    }
    assert_fails(
        runtime(device, 3 * MATRIX).offload(fixture.twin().0).unwrap().revert(),
        &["only a model from `load`"],
    );
}

#[test]
fn a_constructors_error_is_the_source_of_the_loads() {
    let (fixture, runtime) = (Fixture::new(CPU, Stack::of(2)), runtime(CPU, 2 * MATRIX));
    let load = |depth: &str| {
        runtime.try_load(fixture.path(), |vs| {
            (layer(vs / "layers" / 0), depth.parse::<u8>()).1.map(|_| layer(vs / "layers" / 1))
        })
    };
    let error = load("deep").unwrap_err();
    assert!(matches!(error, Error::Constructor(_)) && error.source().unwrap().to_string().contains("invalid digit"));
    assert_same(&load("2").unwrap().ws, &fixture.plain.layers[1].ws);
}
