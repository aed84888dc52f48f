//! `load` runs ordinary constructors without allocating their weights.

use flextensor::Opaque;
use flextensor_tests::*;
use std::os::unix::fs::FileExt;
use tch::{Device, Kind, Tensor, nn};

#[test]
fn constants_have_the_values_that_the_constructor_computed() {
    on_each_device(|device| {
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
    });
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

#[test]
fn a_view_hidden_in_a_closure_follows_its_variable_into_another_dtype() {
    on_each_device(|device| {
        let construct = |vs: &nn::Path| {
            let transposed = vs.randn_standard("matrix", &[WIDTH, WIDTH]).tr();
            nn::func(move |x| x.matmul(&transposed))
        };
        let (fixture, x) = (Fixture::new(device, construct), input(device).to_kind(Kind::BFloat16));
        let matrix = fixture.vars.variables()["matrix"].to_kind(Kind::BFloat16);
        write_tensors(&fixture.path(), [("matrix".to_owned(), matrix.copy())]);
        assert_same(&x.apply(&*fixture.load(MATRIX)), &x.matmul(&matrix.tr()));
    });
}

#[test]
fn variables_may_be_parts_of_one_storage_or_copies_of_other_tensors() {
    on_each_device(|device| {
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
    });
}

#[test]
fn a_constructor_may_use_a_model_that_is_offloaded_but_not_load_one() {
    on_each_device(|device| {
        let (fixture, x) = (Fixture::new(device, Stack::of(4)), input(device));
        let first = fixture.load(2 * MATRIX);
        let second = first.runtime().load(fixture.path(), |vs| {
            assert_fails(first.runtime().load(fixture.path(), Stack::of(4)), &["cannot load another model"]);
            (Stack::of(4)(vs), first.forward(&x).detach(), first.layers[0].ws.shallow_clone())
        });
        let second = second.unwrap();
        assert_same(&second.1, &fixture.plain.forward(&x));
        assert_same(&second.0.forward(&x).matmul(&second.2), &second.1.matmul(&fixture.plain.layers[0].ws));
    });
}
