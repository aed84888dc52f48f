//! Reports, timelines and curves.

use flextensor::{Offloaded, Placement, WeightInfo};
use flextensor_tests::*;
use serde_json::Value;
use tch::{Device, nn};

const HOSTILE: &str = "</text>\"\u{1b}[2J";

fn after_passes(device: Device, check: impl Fn(&Offloaded<Vec<Stack>>)) {
    let fixture = Fixture::new(device, |vs: &nn::Path| vec![Stack::of(4)(&(vs / "a")), Stack::of(4)(&(vs / "b"))]);
    let model =
        fixture.load_with(config(device, 3 * MATRIX).strategy(|_: &WeightInfo| Some(Placement::Streamed))).unwrap();
    for _ in 0..4 {
        let x = model[0].forward(&input(device));
        bytes_of(&flextensor::block(HOSTILE, &model[1], || model[1].run(&x, 0..4)));
    }
    check(&model);
}

on_each_device!(a_report_accounts_for_memory_and_for_each_block);
fn a_report_accounts_for_memory_and_for_each_block(device: Device) {
    after_passes(device, |model| {
        let report = model.runtime().report();
        let (memory, timing) = (report.memory, report.timing.unwrap());
        assert_eq!(memory.held_bytes, memory.resident_bytes + memory.ring_bytes + memory.scratch_bytes);
        assert_eq!(
            report.blocks.iter().map(|block| &block.name).collect::<Vec<_>>(),
            ["0.layers: forward", &format!("1.layers: {HOSTILE}")]
        );
        assert!(
            report.blocks.iter().all(|block| block.streamed_bytes >= 4 * MATRIX && block.compute_seconds > 0.0),
            "{report}"
        );
        assert!(timing.pass_seconds >= timing.compute_seconds && report.counters.passes == 3);

        let text = report.to_string();
        assert!(
            text.contains("*.layers: forward") && text.ends_with(&report.verdict) && !text.contains('\u{1b}'),
            "{text}"
        );
        assert_eq!(serde_json::to_value(&report).unwrap()["memory"]["budget_bytes"], 3 * MATRIX);
    });
}

#[test]
fn a_timeline_is_a_chrome_trace_whose_rows_do_not_overlap() {
    after_passes(Device::Cpu, |model| {
        let trace: Value = serde_json::from_str(&model.runtime().timeline().to_chrome_trace()).unwrap();
        let slices: Vec<_> =
            trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").collect();
        let count = |category: &str| slices.iter().filter(|slice| slice["cat"] == category).count();
        // A pass during which the plan changes is not timed, and a busy machine may prompt such a change.
        let counts = (count("compute"), count("transfer"));
        assert!(counts == (32, 64) || counts == (24, 48), "{counts:?}");
        assert!(slices.iter().any(|slice| slice["args"]["block"].as_str().unwrap().ends_with(HOSTILE)));
        let mut ends = std::collections::HashMap::new();
        for slice in slices {
            let (start, length) = (slice["ts"].as_f64().unwrap(), slice["dur"].as_f64().unwrap());
            assert!(ends.insert(slice["tid"].as_u64(), start + length).is_none_or(|end| end <= start + 1e-6));
        }
    });
}

#[test]
fn a_curve_runs_from_the_smallest_budget_to_all_resident() {
    let fixture = Fixture::new(Device::Cpu, Stack::of(16));
    let curve = fixture.load(4 * MATRIX).runtime().curve();
    let (first, last) = (curve.points[0], *curve.points.last().unwrap());
    assert!(first.budget_bytes < 2 * MATRIX && first.pass_seconds > last.pass_seconds);
    assert_eq!((last.budget_bytes, last.streamed_bytes), (fixture.weight_bytes(), 0));
    let svg = curve.to_svg();
    assert!(
        svg.starts_with("<svg") && svg.contains("<polyline") && svg.contains("this budget") && !svg.contains("NaN")
    );
}
