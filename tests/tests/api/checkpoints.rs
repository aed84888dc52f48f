//! Checkpoints as they really are, and as they go wrong.

use flextensor::{Checkpoint, Config, Runtime};
use flextensor_tests::*;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use tch::{Device, Kind, Tensor, nn};

const CPU: Device = Device::Cpu;

fn load_stack(path: impl Into<Checkpoint>) -> flextensor::Result<flextensor::Offloaded<Stack>> {
    runtime(CPU, 2 * MATRIX).load(path, Stack::of(6))
}

/// Three shards, with one layer split across two.
fn shard(vars: &nn::VarStore, folder: &Path) {
    let mut tensors: Vec<_> = vars.variables().into_iter().collect();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let mut map = serde_json::Map::new();
    for (index, part) in tensors.chunks(tensors.len() / 3 + 1).enumerate() {
        let file = format!("part-{index}.safetensors");
        write_tensors(&folder.join(&file), part.iter().map(|(name, tensor)| (name.clone(), tensor.shallow_clone())));
        map.extend(part.iter().map(|(name, _)| (name.clone(), file.clone().into())));
    }
    fs::write(folder.join("model.safetensors.index.json"), serde_json::json!({ "weight_map": map }).to_string())
        .unwrap();
}

#[test]
fn an_index_decides_which_files_count() {
    let (fixture, x, folder) = (Fixture::new(CPU, Stack::of(6)), input(CPU), tempfile::tempdir().unwrap());
    shard(&fixture.vars, folder.path());
    let stray = folder.path().join("old.safetensors");
    write_tensors(&stray, [("layers.0.weight".to_owned(), Tensor::zeros([WIDTH, WIDTH], tch::kind::FLOAT_CPU))]);
    let index = folder.path().join("model.safetensors.index.json");
    for path in [folder.path(), &index] {
        assert_same(&load_stack(path).unwrap().forward(&x), &fixture.plain.forward(&x));
    }
    let listed = fs::read_to_string(&index).unwrap();
    fs::write(&index, listed.replace("part-2", "../part-2")).unwrap();
    assert_fails(load_stack(folder.path()), &["outside its folder"]);
    fs::remove_file(&index).unwrap();
    assert_fails(load_stack(folder.path()), &["both hold `layers.0.weight`"]);
    fs::remove_file(stray).unwrap();
    assert_same(&load_stack(folder.path()).unwrap().forward(&x), &fixture.plain.forward(&x));
    fs::write(&index, listed).unwrap();
    fs::remove_file(folder.path().join("part-1.safetensors")).unwrap();
    assert_fails(load_stack(folder.path()), &["cannot open", "part-1.safetensors"]);
}

#[test]
fn a_hugging_face_cache_folder_of_symlinks_loads() {
    let (fixture, x, cache) = (Fixture::new(CPU, Stack::of(6)), input(CPU), tempfile::tempdir().unwrap());
    let root = cache.path();
    ["blobs", "refs", "snapshots/abc1"].iter().for_each(|folder| fs::create_dir_all(root.join(folder)).unwrap());
    fs::copy(fixture.path(), root.join("blobs/77")).unwrap();
    symlink("../../blobs/77", root.join("snapshots/abc1/model.safetensors")).unwrap();
    fs::write(root.join("refs/main"), "abc1").unwrap();
    for path in [root, &root.join("snapshots/abc1")] {
        assert_same(&load_stack(path).unwrap().forward(&x), &fixture.plain.forward(&x));
    }
}

on_each_device!(data_at_any_offset_loads_by_every_kind_of_io);
fn data_at_any_offset_loads_by_every_kind_of_io(device: Device) {
    let construct = |vs: &nn::Path| (vs.zeros_no_train("flags", &[3]), Stack::of(4)(vs));
    let (fixture, x) = (Fixture::new(device, construct), input(device));
    let variables: Vec<_> = fixture.vars.variables().into_iter().filter(|(name, _)| name != "flags").collect();
    let mut tensors = vec![("flags", "U8", vec![3], vec![1, 2, 3])];
    tensors.extend(variables.iter().map(|(name, tensor)| (name.as_str(), "F32", tensor.size(), bytes_of(tensor))));
    for (padding, direct) in [(0, true), (1, true), (2, true), (5, true), (1, false), (5, false)] {
        write_raw(&fixture.path(), padding, &tensors);
        let model = fixture.load_with(config(device, 2 * MATRIX).direct_io(direct)).unwrap();
        (0..2).for_each(|_| assert_same(&model.1.forward(&x), &fixture.plain.1.forward(&x)));
        assert_eq!(bytes_of(&model.0), [1, 2, 3]);
        assert_streamed(model.runtime());
    }
}

on_each_device!(every_dtype_comes_back_exactly);
fn every_dtype_comes_back_exactly(device: Device) {
    let dtypes = [
        ("BF16", Kind::BFloat16),
        ("F16", Kind::Half),
        ("F32", Kind::Float),
        ("F64", Kind::Double),
        ("C64", Kind::ComplexFloat),
        ("F8_E5M2", Kind::Float8e5m2),
        ("F8_E4M3", Kind::Float8e4m3fn),
        ("F8_E5M2FNUZ", Kind::Float8e5m2fnuz),
        ("F8_E4M3FNUZ", Kind::Float8e4m3fnuz),
        ("I64", Kind::Int64),
        ("I32", Kind::Int),
        ("I16", Kind::Int16),
        ("I8", Kind::Int8),
        ("U8", Kind::Uint8),
        ("BOOL", Kind::Bool),
    ];
    // Bytes near 0xff make NaNs with payloads.
    let bytes = |kind: Kind| {
        (0..999 * kind.elt_size_in_bytes())
            .map(move |at| if kind == Kind::Bool { at as u8 % 2 } else { 255 - (at % 7) as u8 })
    };
    let mut tensors: Vec<_> =
        dtypes.iter().map(|&(dtype, kind)| (dtype, dtype, vec![999], bytes(kind).collect())).collect();
    tensors.extend([("scalar", "F16", vec![], vec![1, 0x7e]), ("empty", "F32", vec![0, 4], vec![])]);
    let folder = tempfile::tempdir().unwrap();
    let (path, saved) = (folder.path().join("all.safetensors"), folder.path().join("saved.safetensors"));
    write_raw(&path, 3, &tensors);
    let construct = |vs: &nn::Path| -> Vec<_> {
        tensors.iter().map(|(name, _, shape, _)| vs.zeros_no_train(name, shape)).collect()
    };
    runtime(device, 9000).load(&path, construct).unwrap().save(&saved).unwrap();
    for path in [&path, &saved] {
        let model = runtime(device, 9000).load(path, construct).unwrap();
        model
            .iter()
            .zip(&tensors)
            .for_each(|(tensor, (name, .., bytes))| assert!(bytes_of(tensor) == *bytes, "{name}"));
        model.iter().zip(dtypes).for_each(|(tensor, (_, kind))| assert_eq!(tensor.kind(), kind));
        assert_streamed(model.runtime());
    }
}

on_each_device!(converting_while_streaming_gives_the_bits_of_converting_first);
fn converting_while_streaming_gives_the_bits_of_converting_first(device: Device) {
    for (stored, wanted) in [(Kind::Float, Kind::BFloat16), (Kind::BFloat16, Kind::Float), (Kind::Double, Kind::Half)] {
        let construct =
            |vs: &nn::Path| (nn::embedding(vs / "table", 5000, WIDTH, Default::default()), Stack::of(6)(vs));
        let mut fixture = Fixture::new(device, construct);
        fixture.vars.set_kind(stored);
        fixture.save();
        let tokens = Tensor::from_slice(&[4999_i64, 3]).to(device);
        let run = |(table, stack): &(nn::Embedding, Stack)| stack.forward(&tokens.apply(table));
        let budget = MATRIX / 2 * wanted.elt_size_in_bytes() as u64;
        assert_same(&run(&fixture.load(4 * MATRIX)), &run(&fixture.plain));
        fixture.vars.set_kind(wanted);
        let mut model = runtime(device, budget).load(Checkpoint::new(fixture.path()).kind(wanted), construct).unwrap();
        assert_same(&run(&model), &run(&fixture.plain));
        assert_streamed(model.runtime());
        model.release(device).unwrap();
        assert_same(&model.0.ws, &fixture.plain.0.ws);
    }
}

#[test]
fn keys_can_be_renamed_and_unused_ones_are_reported() {
    let (fixture, x) = (Fixture::new(CPU, |vs: &nn::Path| Stack::of(7)(&(vs / "module"))), input(CPU));
    assert_fails(load_stack(fixture.path()), &["`layers.0.weight` is missing", "strip_prefix(\"module.\")"]);
    let model = load_stack(Checkpoint::new(fixture.path()).strip_prefix("module.")).unwrap();
    assert_same(&model.forward(&x), &fixture.plain.run(&x, 0..6));
    assert_eq!(model.runtime().report().unused, ["layers.6.bias", "layers.6.weight"]);
    assert_fails(load_stack(Checkpoint::new(fixture.path()).rename(|_| "one".into())), &["both renamed to `one`"]);
}

#[test]
fn one_error_lists_every_tensor_that_does_not_fit() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("odd.safetensors");
    write_raw(
        &path,
        0,
        &[("a", "F32", vec![3], vec![0; 12]), ("b", "U16", vec![2], vec![0; 4]), ("d", "I8", vec![2], vec![0; 2])],
    );
    let loaded = runtime(CPU, MATRIX).load(&path, |vs| ["a", "b", "c", "d"].map(|name| vs.zeros(name, &[2])));
    let problems =
        ["`a` has the shape [3], but the model needs [2]", "`b` has the dtype U16", "`c` is missing", "`d` is Int8"];
    assert_fails(loaded, &problems);
}

#[test]
fn files_that_are_not_checkpoints_are_named_for_what_they_are() {
    let printed_by_main = format!("{:?}", load_stack("missing.safetensors").unwrap_err());
    assert!(printed_by_main.starts_with("cannot open missing.safetensors: No such file"), "{printed_by_main}");
    let fixture = Fixture::new(CPU, Stack::of(6));
    let whole = fs::read(fixture.path()).unwrap();
    let huge_header = [&(200_u64 << 20).to_le_bytes()[..], b"{}"].concat();
    let cases: [(&[u8], &str); 10] = [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (&whole[..whole.len() / 2], "truncated"),
        (&whole[..40], "truncated"),
        (b"PK\x03\x04\0\0\0\0archive/data.pkl", "damaged archive"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", "before 1.6"),
        (b"GGUF\x03\0\0\0", "GGUF file"),
        (b"", "empty"),
        (b"<!DOCTYPE html><html>", "not a safetensors file"),
        (&huge_header, "limit of 32 MiB"),
        (b"\x02\0\0\0\0\0\0\0{x", "invalid safetensors header"),
    ];
    for (bytes, diagnosis) in cases {
        fs::write(fixture.path(), bytes).unwrap();
        assert_fails(load_stack(fixture.path()), &["model.safetensors", diagnosis]);
    }
    fs::rename(fixture.path(), fixture.folder.path().join("pytorch_model.bin")).unwrap();
    assert_fails(load_stack(fixture.path()), &["cannot open", "model.safetensors"]);
    assert_fails(load_stack(fixture.folder.path()), &["pytorch_model.bin", "invalid safetensors header"]);
}

#[test]
fn one_models_changed_checkpoint_does_not_fail_another() {
    let tiny = |vs: &nn::Path| (0..8).map(|at| vs.randn_standard(&at.to_string(), &[4000])).collect::<Vec<_>>();
    let (changed, sound) = (Fixture::new(CPU, tiny), Fixture::new(CPU, tiny));
    // While someone has the file open for writing, there is no lease on it.
    let writer = fs::File::options().write(true).open(changed.path()).unwrap();
    // Reads are slow, so the weights of both are read together.
    let runtime = Runtime::new(config(CPU, 100 * MATRIX).max_read_rate(2_000_000)).unwrap();
    let [model, failing] = [&sound, &changed].map(|fixture| runtime.load(fixture.path(), tiny).unwrap());
    writer.set_len(100).unwrap();
    let _block = flextensor::Block::enter("both", &(&model[..4], &failing[0], &model[4..]));
    let _resident = runtime.keep_resident(&model).unwrap();
    model.iter().zip(&sound.plain).for_each(|(found, expected)| assert_same(found, expected));
    assert_fails(failing[0].f_sum(None), &["truncated while in use"]);
}

#[test]
fn a_missing_gpu_is_an_error() {
    assert_fails(Runtime::new(Config::new().device(Device::Cuda(99))), &["cuda:99"]);
    assert_fails(Runtime::new(Config::new().device(Device::Mps)), &["cannot be streamed to mps"]);
}

on_each_device!(thousands_of_tiny_tensors_stream_in_any_order);
fn thousands_of_tiny_tensors_stream_in_any_order(device: Device) {
    let construct =
        |vs: &nn::Path| (0..1500).map(|at| vs.randn_standard(&at.to_string(), &[1 + at * 7 % 900])).collect::<Vec<_>>();
    let sums = |order: &dyn Fn(usize) -> usize, all: &[Tensor]| {
        (0..1500).map(|at| all[order(at)].sum(None)).collect::<Vec<_>>()
    };
    let run = |all: &Vec<Tensor>| {
        Tensor::stack(
            &[sums(&|at| at, all), sums(&|at| at * 7 % 1500, all)].into_iter().flatten().collect::<Vec<_>>(),
            0,
        )
    };
    let mut fixture = Fixture::new(device, construct);
    fixture.assert_same_under(200_000, run);
    // From several files, and converted on the way.
    let folder = tempfile::tempdir().unwrap();
    shard(&fixture.vars, folder.path());
    for kind in [Kind::Double, Kind::Half] {
        let model = runtime(device, 200_000).load(Checkpoint::new(folder.path()).kind(kind), construct).unwrap();
        fixture.vars.set_kind(kind);
        (0..2).for_each(|_| assert_same(&run(&model), &run(&fixture.plain)));
        assert_streamed(model.runtime());
    }
}

#[test]
fn a_quantised_weight_is_never_converted_without_its_scale() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let load = |checkpoint: Checkpoint, scale: Option<&str>| {
        runtime(CPU, MATRIX).load(checkpoint, |vs| {
            let vs = vs / "layer";
            (vs.zeros_no_train("weight", &[8]), scale.map(|name| vs.zeros_no_train(name, &[1])))
        })
    };
    for (dtype, scale) in [("F8_E4M3", "weight_scale"), ("F8_E5M2", "weight_scale_inv"), ("F8_E4M3", "scale_weight")] {
        let key = format!("layer.{scale}");
        let tensors = [("layer.weight", dtype, vec![8], vec![0x38; 8]), (&key, "F32", vec![1], vec![0, 0, 0, 64])];
        write_raw(file.path(), 0, &tensors);
        let converted = || Checkpoint::new(file.path()).kind(Kind::BFloat16);
        assert_fails(load(converted(), None), &["`layer.weight`", &key]);
        assert_eq!(load(converted(), Some(scale)).unwrap().1.as_ref().unwrap().double_value(&[0]), 2.0);
        assert_eq!(load(file.path().into(), None).unwrap().0.kind().elt_size_in_bytes(), 1);
    }
}

#[test]
fn variables_that_share_memory_must_agree_in_the_file() {
    let views: [fn(&Tensor) -> [Tensor; 2]; 4] = [
        |all| [all.shallow_clone(), all.shallow_clone()],
        |all| [all.shallow_clone(), all.tr()],
        |all| [all.shallow_clone(), all.narrow(0, 300, 400)],
        |all| [all.narrow(0, 0, 600), all.narrow(0, 500, 200)],
    ];
    for views in views {
        let construct = |vs: &nn::Path| {
            let [a, b] = views(&Tensor::randn([700, 900], tch::kind::FLOAT_CPU));
            (vs.add("a", a, false), vs.add("b", b, false))
        };
        let fixture = Fixture::new(CPU, construct);
        assert_same(&fixture.load(20 * MATRIX).1, &fixture.plain.1);
        let (a, b) = (fixture.plain.0.copy(), fixture.plain.1.copy());
        drop(b.get(99).get(-1).neg_());
        write_tensors(&fixture.path(), [("a".to_owned(), a), ("b".to_owned(), b)]);
        assert_fails(fixture.load_with(config(CPU, 20 * MATRIX)), &["`a`", "`b`", "different values"]);
    }
}

#[test]
fn no_kernel_meets_a_weight_that_is_less_aligned_than_it_takes() {
    let (file, x) = (tempfile::NamedTempFile::new().unwrap(), Tensor::randn([4, 1024], (Kind::BFloat16, CPU)));
    let (scales, names) = (Tensor::ones([512], (Kind::BFloat16, CPU)), ["0", "1", "2", "3"]);
    let quantised = Tensor::randint_low(-128, 128, [512, 1024], (Kind::Int8, CPU));
    for (dtype, plain) in [("I8", quantised.shallow_clone()), ("BF16", quantised.to_kind(Kind::BFloat16) / 99)] {
        let run = |weight: &Tensor| match weight.kind() {
            Kind::Int8 => x.internal_weight_int8pack_mm(weight, &scales),
            // The product takes any address, so the sum finds the weight on the device where it must not stay.
            _ => x.linear(weight, None::<Tensor>) + weight.sum_dim_intlist(1, false, None),
        };
        for offset in (0..64).step_by(4).map(|offset| offset + offset / 4 % 4) {
            write_raw(file.path(), offset, &names.map(|name| (name, dtype, plain.size(), bytes_of(&plain))));
            let construct = |vs: &nn::Path| names.map(|name| vs.zeros_no_train(name, &plain.size()));
            let model = runtime(CPU, bytes_of(&plain).len() as u64 * 3 / 2).load(file.path(), construct).unwrap();
            model.iter().for_each(|weight| assert_same(&run(weight), &run(&plain)));
            assert_streamed(model.runtime());
        }
    }
}
