//! Files past the stated limits are refused quickly, in little memory and in few words. Those at the limits are served.

use flextensor::{Config, Runtime};
use flextensor_tests::*;
use rustix::process::{Resource, Rlimit, setrlimit};
use std::fs;
use tch::{Device, nn};

/// Runs a test in a process that may allocate only so much more.
fn within(bytes: u64, test: impl FnOnce(&std::path::Path)) {
    alone(|| {
        setrlimit(Resource::Data, Rlimit { current: Some(status_bytes("VmData:") + bytes), maximum: None }).unwrap();
        test(tempfile::tempdir().unwrap().path());
    });
}

#[track_caller]
fn assert_refused<T>(result: flextensor::Result<T>, cause: &str) {
    let Err(error) = result else { panic!("expected an error with {cause:?}") };
    assert!(error.to_string().contains(cause) && error.to_string().len() < 1500, "{cause:?}: {error:.2000}");
}

#[test]
fn configurations_that_nest_or_expand_without_end_are_refused() {
    within(200 * MIB, |folder| {
        let level = |at: usize| format!("a{at}: &a{at} [{}]\n", vec![format!("*a{}", at - 1); 9].join(", "));
        let long_alias = format!("a: &a {}\ninclude_patterns: [{}]", "x".repeat(1 << 20), "*a, ".repeat(40_000));
        let cases = [
            ("a.yaml", format!("a0: &a0 [x, x]\n{}", (1..12).map(level).collect::<String>()), "is not valid"),
            ("a.yaml", long_alias, "is not valid"),
            ("a.yaml", format!("budget: {}", "[".repeat(1 << 20)), "is not valid"),
            ("a.yaml", format!("budget:\n{}x", "- ".repeat(1 << 19)), "is not valid"),
            ("a.json", format!(r#"{{"budget": {}"#, "[".repeat(1 << 20)), "is not valid"),
            ("a.toml", format!("budget = {}", "[".repeat(1 << 20)), "is not valid"),
            ("a.toml", format!("{}a = 1", "a.".repeat(1 << 18)), "is not valid"),
            ("a.ini", format!("budget = {}", "x".repeat(1 << 20)), "is not a budget"),
            ("a.ini", " ".repeat(5 << 20), "limit of 4 MiB"),
        ];
        for (name, text, cause) in cases {
            fs::write(folder.join(name), text).unwrap();
            assert_refused(Runtime::new(Config::new().file(folder.join(name))), cause);
        }
    });
}

#[test]
fn headers_and_indexes_are_served_up_to_their_limits() {
    within(500 * MIB, |folder| {
        let (file, index) = (folder.join("a.safetensors"), folder.join("a.safetensors.index.json"));
        let load = |path| runtime(Device::Cpu, MATRIX).load(path, |vs: &nn::Path| vs.zeros("0", &[0]));
        let write = |header: &str| fs::write(&file, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
        let object = |count: usize, value: &str| {
            format!("{{{}}}", (0..count).map(|at| format!(r#""{at}":{value}"#)).collect::<Vec<_>>().join(","))
        };
        let entry =
            |dtype: &str, shape: &str| format!(r#"{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[0,0]}}"#);
        let cases = [
            (object(300_001, &entry("F32", "0")), "limit of 300000 tensors"),
            (format!("{{{}}}", " ".repeat(32 << 20)), "limit of 32 MiB"),
            (object(1, &entry("F32", &format!("{}0", "1,".repeat(1 << 20)))), "limit of 64 dimensions"),
            (object(1, &entry(&"x".repeat(4 << 20), "0")), "invalid safetensors header"),
        ];
        for (header, cause) in cases {
            write(&header).unwrap();
            assert_refused(load(&file), cause);
        }
        write(&object(300_000, &entry("F32", "0"))).unwrap();
        assert_eq!(load(&file).unwrap().runtime().report().unused.len(), 299_999);

        let cases = [
            (object(300_001, r#""a.safetensors""#), "limit of 300000 tensors"),
            (" ".repeat(32 << 20), "limit of 32 MiB"),
            (object(1, &format!(r#""../{}""#, "x".repeat(4 << 20))), "outside its folder"),
            (object(1, &format!(r#""{}""#, "x".repeat(4 << 20))), "cannot open"),
        ];
        for (map, cause) in cases {
            fs::write(&index, format!(r#"{{"weight_map":{map}}}"#)).unwrap();
            assert_refused(load(&index), cause);
        }
    });
}

#[test]
fn a_profile_past_its_limit_or_with_a_long_name_gets_a_short_note() {
    within(200 * MIB, |folder| {
        let fixture = Fixture::new(Device::Cpu, Stack::of(3));
        let load = || fixture.load_with(config(Device::Cpu, 2 * MATRIX).profile_storage_dir(folder)).unwrap();
        drop(load().forward(&input(Device::Cpu)).detach());
        let path = fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
        let long_name = fs::read_to_string(&path).unwrap().replace("layers.1", &"x".repeat(2 << 20));
        for (len, cause) in [(long_name.len() as u64, "has no `xxx"), (207_000_000, "limit of 64 MiB")] {
            fs::write(&path, &long_name)
                .and_then(|()| fs::File::options().write(true).open(&path)?.set_len(len))
                .unwrap();
            let note = load().runtime().report().notes.concat();
            assert!(note.contains(cause) && note.len() < 1500, "{note:.2000}");
        }
    });
}
