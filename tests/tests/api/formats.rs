//! The archives of PyTorch and tch. `scripts/record_archives.py` has written those in `tests/data/archives`.

use flextensor::{Checkpoint, Offloaded};
use flextensor_tests::*;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use tch::{Device, Kind, Tensor, nn};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const CPU: Device = Device::Cpu;

pub fn archive(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("data/archives").join(name)
}

fn load_whole(path: impl Into<Checkpoint>) -> flextensor::Result<Offloaded<Tensor>> {
    runtime(CPU, MATRIX).load(path, |vs| vs.zeros("whole", &[8, 12]))
}

/// Writes an archive again, with zip64's records and no alignment, and with each record as `change` leaves it.
fn rewrite(from: &Path, to: &Path, change: impl Fn(&str, &mut Vec<u8>)) {
    let (mut from, mut to) =
        (ZipArchive::new(File::open(from).unwrap()).unwrap(), ZipWriter::new(File::create(to).unwrap()));
    for at in 0..from.len() {
        let (mut record, mut bytes) = (from.by_index_raw(at).unwrap(), Vec::new());
        if record.compression() == CompressionMethod::Stored {
            let name = record.name().unwrap().into_owned();
            record.read_to_end(&mut bytes).unwrap();
            change(&name, &mut bytes);
            to.start_file(
                name,
                SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true),
            )
            .unwrap();
            to.write_all(&bytes).unwrap();
        }
    }
    to.finish().unwrap();
}

on_each_device!(views_ties_and_nested_state_dicts_have_the_values_that_pytorch_saved);
fn views_ties_and_nested_state_dicts_have_the_values_that_pytorch_saved(device: Device) {
    let base = Tensor::arange(96, (Kind::Float, device)).view([8, 12]);
    let expected = [
        ("whole", base.copy()),
        ("tied", base.copy()),
        ("rows", base.narrow(0, 2, 3)),
        ("transposed", base.tr()),
        ("strided", base.slice(0, 1, None, 2).slice(1, 3, 9, 2)),
        ("expanded", base.get(0).expand([3, 12], false)),
        ("scalar", base.get(1).get(1)),
        ("empty", base.narrow(0, 0, 0)),
        ("parameter", base.to_kind(Kind::BFloat16)),
        ("eight_bits", base.get(0).to_kind(Kind::Float8e4m3fn)),
        ("integers", base.to_kind(Kind::Int64)),
    ];
    let construct = |vs: &nn::Path| expected.each_ref().map(|(name, tensor)| vs.zeros_no_train(name, &tensor.size()));
    for (name, unused) in [("views.pt", &[][..]), ("nested.pth", &["optimizer.state.0.step"][..])] {
        let model = runtime(device, 1024).load(archive(name), construct).unwrap();
        model.iter().zip(&expected).for_each(|(found, (_, expected))| assert_same(found, expected));
        assert_eq!(model.runtime().report().unused, unused);
        // The file ties them, but the model does not.
        drop(model[0].shallow_clone().zero_());
        assert_same(&model[1], &base);
    }
    load_whole(Checkpoint::new(archive("nested.pth")).strip_prefix("state_dict.")).unwrap();
}

#[test]
fn a_nested_state_dict_is_checked_as_a_flat_one_is() {
    let (file, construct) =
        (|| Checkpoint::new(archive("scaled.pth")), |vs: &nn::Path| vs.zeros_no_train("weight", &[12]));
    let load = |checkpoint: Checkpoint| runtime(Device::Cpu, 1024).load(checkpoint, construct);
    assert_fails(load(file().kind(Kind::BFloat16)), &["without its scale `weight_scale`"]);
    assert_fails(load(file().strip_prefix("ema.")), &["both renamed to `weight`"]);
    assert_same(&load(file().apply_scales()).unwrap(), &(Tensor::arange(12, tch::kind::FLOAT_CPU) / 2));
}

on_each_device!(tchs_own_format_streams_in_place_from_a_file_a_folder_or_shards);
fn tchs_own_format_streams_in_place_from_a_file_a_folder_or_shards(device: Device) {
    let (fixture, x, folder) = (Fixture::new(device, Stack::of(6)), input(device), tempfile::tempdir().unwrap());
    let [single, wide] = ["model.ot", "zip64.bin"].map(|name| fixture.folder.path().join(name));
    fixture.vars.save(&single).unwrap();
    rewrite(&single, &wide, |_, _| ());

    // A cache with one snapshot and no `refs`, whose index also lists a key that no shard holds.
    let snapshot = folder.path().join("snapshots/0a1b");
    fs::create_dir_all(&snapshot).unwrap();
    let mut map = serde_json::json!({ "lm_head.weight": "pytorch_model-0.bin" });
    for (at, part) in Vec::from_iter(fixture.vars.variables()).chunks(5).enumerate() {
        let file = format!("pytorch_model-{at}.bin");
        Tensor::save_multi(part, snapshot.join(&file)).unwrap();
        part.iter().for_each(|(name, _)| map[name] = file.clone().into());
    }
    fs::write(snapshot.join("pytorch_model.bin.index.json"), serde_json::json!({ "weight_map": map }).to_string())
        .unwrap();
    fs::write(snapshot.join("training_args.bin"), "no weights").unwrap();

    for path in [&single, &wide, folder.path()] {
        let model = runtime(device, 3 * MATRIX).load(path, Stack::of(6)).unwrap();
        (0..2).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
        assert_streamed(model.runtime());
        assert_eq!(model.runtime().report().counters.spilled_bytes, 0);
    }
}

#[test]
fn what_cannot_be_read_safely_is_refused_by_name() {
    let cases = [
        ("command.pt", "asks for `posix.getcwd`"),
        ("namespace.pt", "asks for `argparse.Namespace`"),
        ("old.pt", "before 1.6"),
        ("conjugate.pt", "`whole` as a conjugate"),
    ];
    cases.into_iter().for_each(|(name, problem)| assert_fails(load_whole(archive(name)), &[name, problem]));

    let file = tempfile::NamedTempFile::new().unwrap();
    rewrite(&archive("views.pt"), file.path(), |name, bytes| {
        bytes.truncate(if name.ends_with("data/0") { 383 } else { usize::MAX })
    });
    assert_fails(load_whole(file.path()), &["`whole` that reaches past the end"]);
    rewrite(&archive("views.pt"), file.path(), |name, bytes| {
        _ = name.ends_with("byteorder").then(|| *bytes = b"big".into())
    });
    assert_fails(load_whole(file.path()), &["big-endian"]);
    // The central directory has each record's method ten bytes after its signature.
    let mut bytes = fs::read(archive("views.pt")).unwrap();
    let headers = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"PK\x01\x02")));
    headers.into_iter().for_each(|at| bytes[at + 10] = 8);
    fs::write(&file, &bytes).unwrap();
    assert_fails(load_whole(file.path()), &["compressed", "torch.save"]);
    fs::write(&file, &bytes[..bytes.len() / 2]).unwrap();
    assert_fails(load_whole(file.path()), &["unfinished download"]);
}

#[test]
fn pickles_past_the_limits_are_refused_in_bounded_memory() {
    alone(|| {
        let doubling = [&b"]"[..], &b"q\0h\0\x86".repeat(60), b"."].concat();
        let cases: [(&[u8], &str); 6] = [
            (&[&b"]"[..], &[0x85; 100_000], b"."].concat(), "64 deep"),
            (b"]q\0h\0a.", "64 deep"),
            (&doubling, "keys of over 128 MiB"),
            (&vec![b'N'; 6_000_000], "limit of 5000000 values"),
            (b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f", "damaged pickle"),
            (&vec![0; 65 << 20], "limit of 64 MiB"),
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        let limit = Some(status_bytes("VmData:") + 1024 * MIB);
        rustix::process::setrlimit(
            rustix::process::Resource::Data,
            rustix::process::Rlimit { current: limit, maximum: limit },
        )
        .unwrap();
        for (pickle, problem) in cases {
            rewrite(&archive("views.pt"), file.path(), |name, bytes| {
                _ = name.ends_with("data.pkl").then(|| *bytes = pickle.into())
            });
            assert_fails(load_whole(file.path()), &[problem]);
        }
    });
}
