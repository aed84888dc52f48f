//! One copy of the weights for several runtimes. Locks belong to open files, so these act as processes would.

use flextensor::{Config, Runtime};
use flextensor_tests::*;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;
use tch::{Device, Kind, nn};

pub fn shared(device: Device, bytes: u64, name: &str) -> Config {
    config(device, bytes).shm_enabled(true).shm_namespace(name)
}

/// A namespace that no other test or run has.
pub fn unique(name: &str) -> String {
    format!("{name}-{}-test", std::process::id())
}

pub fn segments(name: &str) -> Vec<std::path::PathBuf> {
    let paths = fs::read_dir("/dev/shm").unwrap().flatten().map(|entry| entry.path());
    paths.filter(|path| path.to_string_lossy().contains(name)).collect()
}

on_each_device!(replicas_share_pages_keep_their_writes_private_and_leave_nothing);
fn replicas_share_pages_keep_their_writes_private_and_leave_nothing(device: Device) {
    let (fixture, x, name) = (Fixture::new(device, Stack::of(8)), input(device), unique("replicas"));
    let expected = fixture.plain.forward(&x);
    let [first, second, smaller] =
        [6, 6, 2].map(|slots| fixture.load_with(shared(device, slots * MATRIX, &name)).unwrap());
    assert_eq!(fs::metadata(&segments(&name)[0]).unwrap().permissions().mode() & 0o777, 0o600);
    for stack in [&*first, &fixture.plain] {
        tch::no_grad(|| stack.layers.iter().for_each(|layer| drop(layer.ws.get(1).neg_())));
    }
    (0..3).for_each(|_| assert_same(&first.forward(&x), &fixture.plain.forward(&x)));
    drop(first);
    for replica in [second, smaller] {
        assert_eq!(segments(&name).len(), 1);
        (0..3).for_each(|_| assert_same(&replica.forward(&x), &expected));
        let report = replica.runtime().report();
        assert!(report.memory.shared_weight_bytes >= MATRIX, "{report}");
        report.notes.iter().for_each(|note| drop(writeln!(std::io::stderr(), "{note}")));
        assert_streamed(replica.runtime());
    }
    assert!(segments(&name).is_empty());
}

on_each_device!(a_follower_reads_nothing_and_takes_the_profile);
fn a_follower_reads_nothing_and_takes_the_profile(device: Device) {
    alone(|| {
        let (fixture, x) = (Fixture::new(device, Stack::of(4)), input(device));
        let config = || config(device, 9 * MATRIX).shm_enabled(true).profiling_iters(1);
        let first = fixture.load_with(config()).unwrap();
        (0..4).for_each(|_| assert_same(&first.forward(&x), &fixture.plain.forward(&x)));
        let before = bytes_read();
        let follower = fixture.load_with(config()).unwrap();
        assert_same(&follower.forward(&x), &fixture.plain.forward(&x));
        assert!(bytes_read() - before < MATRIX / 2, "{} bytes were read", bytes_read() - before);
        let report = follower.runtime().report();
        assert_eq!((report.memory.shared_weight_bytes, report.counters.profiles_loaded), (fixture.weight_bytes(), 1));
    });
}

#[test]
fn other_weights_get_a_segment_of_their_own_or_an_error_under_a_chosen_name() {
    let (fixtures, x, name) =
        ([(); 2].map(|()| Fixture::new(Device::Cpu, Stack::of(2))), input(Device::Cpu), unique("../other"));
    let models = fixtures
        .each_ref()
        .map(|fixture| fixture.load_with(config(Device::Cpu, 9 * MATRIX).shm_enabled(true)).unwrap());
    models
        .iter()
        .zip(&fixtures)
        .for_each(|(model, fixture)| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
    let named = || shared(Device::Cpu, 9 * MATRIX, &name);
    let _first = fixtures[0].load_with(named()).unwrap();
    assert_fails(fixtures[1].load_with(named()), &["/dev/shm/flextensor-", "holds other weights"]);
    let halved = flextensor::Checkpoint::new(fixtures[0].path()).kind(Kind::Half);
    assert_fails(Runtime::new(named()).unwrap().load(halved, Stack::of(2)), &["another dtype"]);
}

#[test]
fn what_someone_else_put_at_the_path_is_refused_and_left_alone() {
    let (fixture, name) = (Fixture::new(Device::Cpu, Stack::of(2)), unique("planted"));
    let load = || fixture.load_with(shared(Device::Cpu, 9 * MATRIX, &name));
    let path = load().map(|_model| segments(&name).remove(0)).unwrap();
    std::os::unix::fs::symlink(fixture.path(), &path).unwrap();
    assert_fails(load(), &["not a private file"]);
    fs::remove_file(&path).unwrap();
    fs::write(&path, "theirs").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).unwrap();
    assert_fails(load(), &["not a private file"]);
    // Only root can give a file away.
    if std::os::unix::fs::chown(&path, Some(54321), None).is_ok() {
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        assert_fails(load(), &["not a private file"]);
    }
    assert_eq!(fs::read(&path).unwrap(), b"theirs");
    fs::remove_file(&path).unwrap();
}

#[test]
fn waiting_for_a_live_creator_ends_at_the_timeout() {
    let (fixture, name) = (Fixture::new(Device::Cpu, Stack::of(2)), unique("timeout"));
    let config = || shared(Device::Cpu, 9 * MATRIX, &name).shm_wait_timeout(Duration::from_millis(30));
    let first = fixture.load_with(config()).unwrap();
    let file = fs::File::open(&segments(&name)[0]).unwrap();
    file.lock_shared().unwrap();
    drop(first);
    file.lock().unwrap();
    assert_fails(fixture.load_with(config()), &["was not filled within 0.03 s"]);
    file.unlock().unwrap();
    drop(fixture.load_with(config()).unwrap());
    assert!(segments(&name).is_empty());
}

#[test]
fn a_folder_that_is_too_small_is_an_error() {
    let folder = rustix::fs::statvfs("/dev/shm").unwrap();
    let (len, name) = (folder.f_blocks * folder.f_frsize + 4096, unique("full"));
    let file = tempfile::NamedTempFile::new().unwrap();
    let header = format!(r#"{{"w":{{"dtype":"U8","shape":[{len}],"data_offsets":[0,{len}]}}}}"#);
    fs::write(&file, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.as_file().set_len(8 + header.len() as u64 + len).unwrap();
    let runtime = Runtime::new(shared(Device::Cpu, 2 * len, &name)).unwrap();
    let loaded = runtime.load(file.path(), |vs: &nn::Path| vs.zeros_no_train("w", &[len as i64]));
    assert_fails(loaded, &["/dev/shm is too small", "--shm-size"]);
    assert!(segments(&name).is_empty());
}

#[test]
fn other_weights_with_the_same_size_and_time_get_a_segment_of_their_own() {
    let (fixture, x) = (Fixture::new(Device::Cpu, Stack::of(8)), input(Device::Cpu));
    let load = || fixture.load_with(config(Device::Cpu, 5 * MATRIX).shm_enabled(true)).unwrap();
    let (first, expected) = (load(), fixture.plain.forward(&x));
    tch::no_grad(|| fixture.vars.variables().values_mut().for_each(|variable| drop(variable.neg_())));
    keeping_the_time(&fixture.path(), || fixture.save());
    let second = load();
    assert_same(&second.forward(&x), &fixture.plain.forward(&x));
    assert_same(&first.forward(&x), &expected);
    assert!(second.runtime().report().memory.shared_weight_bytes > 0);
    assert_streamed(second.runtime());
}
