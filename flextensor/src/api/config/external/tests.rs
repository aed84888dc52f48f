//! Variables and files, as users write them.

use super::*;
use crate::Config;

fn read(variables: &[(&str, &str)], file: Option<(&str, &str)>) -> Result<Options> {
    let folder = tempfile::tempdir().unwrap();
    let path = file.map(|(name, text)| {
        std::fs::write(folder.path().join(name), text).unwrap();
        ("FT_CONFIG_FILE".to_owned(), folder.path().join(name).into())
    });
    options(variables.iter().map(|(name, value)| (name.to_string(), value.into())).chain(path), None)
}

#[test]
fn every_format_gives_the_same_options_however_it_was_saved() {
    let expected = Config::new().budget(Budget::Bytes(2 << 30)).include(["a.*", "b"]).packing(false).profiling_iters(3);
    let files = [
        ("a.toml", "budget = '2GiB'\ninclude_patterns = ['a.*', 'b']\npacking = false\nprofiling_iters = 3\n"),
        (
            "a.JSON",
            r#"{"budget": 2147483648, "include_patterns": ["a.*", "b"], "packing": "off", "profiling_iters": 3}"#,
        ),
        ("a.yml", "flextensor:\n  budget: 2 GiB\n  include_patterns: [a.*, b]\n  packing: off\n  profiling_iters: 3\n"),
        ("a.ini", "[flextensor]\nbudget = 2GiB\ninclude_patterns = a.*, b\npacking = no\nprofiling_iters = 3\n"),
        (
            "a.cfg",
            "budget = 2GiB \u{a0}; half\ninclude_patterns = a.*, b # and c?\npacking = no\t# yet\nprofiling_iters = 3",
        ),
    ];
    for (name, text) in files {
        for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            assert_eq!(read(&[], Some((name, &text))).unwrap(), expected.options, "{name}");
        }
    }
}

#[test]
fn code_wins_over_variables_and_variables_over_the_file() {
    let file = ("a.toml", "budget = '1GB'\ndiscovery_iters = 1\nprofiling_iters = 1");
    let external = read(&[("FT_DISCOVERY_ITERS", "2"), ("FT_PROFILING_ITERS", "2")], Some(file)).unwrap();
    let expected = Config::new().budget(Budget::Bytes(1_000_000_000)).discovery_iters(2).profiling_iters(3);
    assert_eq!(Config::new().profiling_iters(3).options.over(external), expected.options);
}

#[test]
fn flextensors_names_keep_their_meaning() {
    let variables = [
        ("FT_ENABLED", "1"),
        ("FT_GPU_DEVICE", "1"),
        ("FT_PINNED_MEMORY", "False"),
        ("FT_MAX_GPU_MEM_FRACTION", "0.8"),
        ("FT_EXCLUDE_PATTERNS", r#"["head"]"#),
        ("FT_PROFILE_STORAGE_DIR", "some profiles"),
        ("FT_PROFILE_READ_ONLY", "yes"),
        ("FT_ANOTHER_PROGRAMS", "x"),
    ];
    let expected = (Config::new().enabled(true).device(Device::Cuda(1)).pinned_memory(false))
        .budget(Budget::OfDevice(0.8))
        .exclude(["head"])
        .profile_storage_dir("some profiles")
        .profile_read_only(true);
    assert_eq!(read(&variables, None).unwrap(), expected.options);
    let latency_mode = read(&[], Some(("a.yaml", "max_gpu_mem_fraction: null"))).unwrap();
    assert_eq!(latency_mode, Config::new().max_slowdown(LATENCY_MODE).options);
}

#[test]
fn mistakes_are_named_with_their_remedy() {
    let in_file = |name, text| read(&[], Some((name, text)));
    let cases = [
        (read(&[("FT_BUDGTE", "1GB")], None), "did you mean `budget`"),
        (read(&[("FT_BUDGET", "lots")], None), "FT_BUDGET: `lots` is not a budget"),
        (read(&[("FT_BUDGET", "0.5")], None), "`0.5` is not a budget"),
        (in_file("a.toml", "budget = 0.25"), "`50%`"),
        (read(&[("FT_EXCLUDE", "head")], None), "did you mean `exclude_patterns`"),
        (read(&[("FT_NUM_BLOCKS", "4")], None), "the planner sizes it from `budget`"),
        (read(&[("FT_PROFILING_ITERS", "-1")], None), "not a whole number"),
        (read(&[("FT_BUDGET", "1GB"), ("FT_MAX_GPU_MEM_FRACTION", "0.5")], None), "has set the budget already"),
        (read(&[("FT_CONFIG_FILE", "missing.toml")], None), "cannot open missing.toml"),
        (in_file("a.toml", "include = ['a']"), "did you mean `include_patterns`"),
        (in_file("a.toml", "max_gpu_mem_fraction = 80"), "at most 100%"),
        (in_file("a.json", "{"), "is not valid"),
        (in_file("a.txt", ""), "must end in .toml"),
    ];
    for (outcome, expected) in cases {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
