//! Checkpoints as they really are, and as they go wrong.

use flextensor::{Checkpoint, Config, Runtime};
use flextensor_tests::*;
use std::fs;
use std::os::unix::fs::{FileExt, symlink};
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

#[test]
fn data_at_any_offset_loads_by_every_kind_of_io() {
    on_each_device(|device| {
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
    });
}

#[test]
fn every_dtype_comes_back_exactly() {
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
    on_each_device(|device| {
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
    });
}

#[test]
fn converting_while_streaming_gives_the_bits_of_converting_first() {
    on_each_device(|device| {
        for (stored, wanted) in
            [(Kind::Float, Kind::BFloat16), (Kind::BFloat16, Kind::Float), (Kind::Double, Kind::Half)]
        {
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
            let mut model =
                runtime(device, budget).load(Checkpoint::new(fixture.path()).kind(wanted), construct).unwrap();
            assert_same(&run(&model), &run(&fixture.plain));
            assert_streamed(model.runtime());
            model.release(device).unwrap();
            assert_same(&model.0.ws, &fixture.plain.0.ws);
        }
    });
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
    let cases: [(&[u8], &str); 9] = [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (&whole[..whole.len() / 2], "truncated"),
        (&whole[..40], "truncated"),
        (b"PK\x03\x04\0\0\0\0archive/data.pkl", "PyTorch pickle"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", "PyTorch pickle"),
        (b"", "empty"),
        (b"<!DOCTYPE html><html>", "not a safetensors file"),
        (&huge_header, "100 MB"),
        (b"\x02\0\0\0\0\0\0\0{x", "invalid safetensors header"),
    ];
    for (bytes, diagnosis) in cases {
        fs::write(fixture.path(), bytes).unwrap();
        assert_fails(load_stack(fixture.path()), &["model.safetensors", diagnosis]);
    }
    fs::rename(fixture.path(), fixture.folder.path().join("pytorch_model.bin")).unwrap();
    assert_fails(load_stack(fixture.path()), &["cannot open", "model.safetensors"]);
    assert_fails(load_stack(fixture.folder.path()), &["PyTorch pickle"]);
}

#[test]
fn a_checkpoint_that_changes_under_a_model_is_an_error_and_never_a_mix() {
    let x = input(CPU);
    let try_forward =
        |model: &Stack| model.layers.iter().try_fold(x.copy(), |x, layer| x.f_linear(&layer.ws, layer.bs.as_ref()));
    for (truncates, complaint) in [(true, "truncated while in use"), (false, "changed while in use")] {
        let fixture = Fixture::new(CPU, Stack::of(6));
        let file = fs::File::options().write(true).open(fixture.path()).unwrap();
        // File times are coarse, and a real checkpoint is older than a tick.
        file.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
        let model = fixture.load(2 * MATRIX);
        assert!(try_forward(&model).is_ok());
        if truncates { file.set_len(MATRIX) } else { file.write_all_at(&[7; 4096], 3 * MATRIX) }.unwrap();
        assert_fails(try_forward(&model), &["model.safetensors", complaint]);
    }
    let (fixture, other) = (Fixture::new(CPU, Stack::of(6)), Fixture::new(CPU, Stack::of(6)));
    let model = fixture.load(2 * MATRIX);
    fs::rename(other.path(), fixture.path()).unwrap();
    assert_same(&model.forward(&x), &fixture.plain.forward(&x));
}

#[test]
fn one_models_changed_checkpoint_does_not_fail_another() {
    let tiny = |vs: &nn::Path| (0..8).map(|at| vs.randn_standard(&at.to_string(), &[4000])).collect::<Vec<_>>();
    let (changed, sound) = (Fixture::new(CPU, tiny), Fixture::new(CPU, tiny));
    // Reads are slow, so the weights of both are read together.
    let runtime = Runtime::new(config(CPU, 100 * MATRIX).max_read_rate(2_000_000)).unwrap();
    let [model, failing] = [&sound, &changed].map(|fixture| runtime.load(fixture.path(), tiny).unwrap());
    fs::File::options().write(true).open(changed.path()).unwrap().set_len(100).unwrap();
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

#[test]
fn thousands_of_tiny_tensors_stream_in_any_order() {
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
    on_each_device(|device| {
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
    });
}

#[test]
fn headers_past_the_limits_are_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let crowded = format!("{{{}", r#""data_offsets""#.repeat(1_000_001));
    for (len, header, problem) in
        [(100_000_001, "{", "limit of 100 MB"), (crowded.len() as u64, &crowded, "a million tensors")]
    {
        fs::write(&file, [&len.to_le_bytes(), header.as_bytes()].concat()).unwrap();
        assert_fails(load_stack(file.path()), &[problem]);
    }
}
