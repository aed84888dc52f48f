//! Profiles: measured, paused, cleared and stored.

use flextensor::Offloaded;
use flextensor_tests::*;
use std::fs;
use std::path::{Path, PathBuf};
use tch::Device;

const ORDER: [usize; 6] = [5, 1, 3, 0, 4, 2];

fn only_file(folder: &Path) -> PathBuf {
    let files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(files.len(), 1, "{files:?}");
    files[0].clone()
}

on_each_device!(a_stored_profile_serves_any_budget_from_the_first_pass);
fn a_stored_profile_serves_any_budget_from_the_first_pass(device: Device) {
    let (fixture, x, folder) = (Fixture::new(device, Stack::of(6)), input(device), tempfile::tempdir().unwrap());
    let load =
        |matrices| fixture.load_with(config(device, matrices * MATRIX).profile_storage_dir(folder.path())).unwrap();
    let first_pass = |model: &Offloaded<Stack>| {
        assert_same(&model.run(&x, ORDER), &fixture.plain.run(&x, ORDER));
        let counters = model.runtime().report().counters;
        (counters.profiles_loaded, counters.demand_loads)
    };
    // One pass is enough to leave a profile.
    assert!(matches!(first_pass(&load(3)), (0, 3..)));
    for matrices in [3, 5] {
        assert_eq!(first_pass(&load(matrices)), (1, 0));
    }
}

#[test]
fn read_only_mode_writes_nothing() {
    let (fixture, folder) = (Fixture::new(Device::Cpu, Stack::of(6)), tempfile::tempdir().unwrap());
    let config = config(Device::Cpu, 3 * MATRIX).profile_storage_dir(folder.path()).profile_read_only(true);
    let model = fixture.load_with(config).unwrap();
    (0..20).for_each(|_| drop(model.forward(&input(Device::Cpu))));
    drop(model);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_profile_that_does_not_fit_is_named_and_changes_no_result() {
    let (fixture, x, folder) =
        (Fixture::new(Device::Cpu, Stack::of(6)), input(Device::Cpu), tempfile::tempdir().unwrap());
    let notes = || {
        let model = fixture.load_with(config(Device::Cpu, 3 * MATRIX).profile_storage_dir(folder.path())).unwrap();
        (0..3).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
        model.runtime().report().notes.join("\n")
    };
    assert_eq!(notes(), "");
    let path = only_file(folder.path());
    let good = fs::read_to_string(&path).unwrap();
    let cases = [
        (good.replace(r#""model":""#, r#""model":"0"#), "another model"),
        (good.replace(r#""device":""#, r#""device":"T4 "#), "another device, T4"),
        (good[..good.len() / 2].to_owned(), "is damaged"),
        (good.replace("layers.3", "layers.9"), "has no `layers.9"),
        (good.replace(r#"bias","#, r#"bias",-"#), "out of range"),
        (good.replace(r#""format":1"#, r#""format":2"#), "has format 2"),
    ];
    for (text, diagnosis) in cases {
        fs::write(&path, &text).unwrap();
        let notes = notes();
        assert!(notes.contains(diagnosis) && notes.contains(".json"), "{diagnosis}: {notes}");
        assert_eq!(fs::read_to_string(&path).unwrap() == text, diagnosis == "has format 2");
    }
}

#[test]
fn a_profile_of_format_1_opens() {
    let (fixture, x, folder) =
        (Fixture::new(Device::Cpu, Stack::of(6)), input(Device::Cpu), tempfile::tempdir().unwrap());
    let name = "e726e7ca43ff7ab0-cpu.json";
    fs::write(folder.path().join(name), include_str!("../../data/profile-format-1.json")).unwrap();
    let model = fixture.load_with(config(Device::Cpu, 3 * MATRIX).profile_storage_dir(folder.path())).unwrap();
    assert_same(&model.run(&x, ORDER), &fixture.plain.run(&x, ORDER));
    let report = model.runtime().report();
    assert_eq!((report.counters.profiles_loaded, report.counters.demand_loads), (1, 0), "{report}");
}

on_each_device!(profiling_can_be_paused_resumed_and_cleared);
fn profiling_can_be_paused_resumed_and_cleared(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(6)), input(device));
    let model = fixture.load(3 * MATRIX);
    let (runtime, expected) = (model.runtime(), fixture.plain.forward(&x));
    let is_timed_after = |passes| {
        (0..passes).for_each(|_| assert_same(&model.forward(&x), &expected));
        runtime.report().timing.is_some()
    };
    runtime.pause_profiling();
    assert!(!is_timed_after(3));
    runtime.resume_profiling();
    assert!(is_timed_after(3));
    runtime.clear_profile();
    assert!(!is_timed_after(0) && is_timed_after(2));
}

on_each_device!(the_plan_follows_the_workload);
fn the_plan_follows_the_workload(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(12)), input(device));
    let model = fixture.load(6 * MATRIX);
    for order in [vec![0, 1, 2, 3], vec![11, 9, 7, 5]] {
        let expected = fixture.plain.run(&x, order.clone());
        let streamed_after = |passes| {
            (0..passes).for_each(|_| assert_same(&model.run(&x, order.clone()), &expected));
            model.runtime().report().counters.streamed_bytes
        };
        assert_eq!(streamed_after(300), streamed_after(10), "{}", model.runtime().report());
    }
}
