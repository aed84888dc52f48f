//! Tiny models with random weights, and running a program on one.

use flextensor_examples::llama::{Llama, Shape};
use serde_json::{Value, json};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::process::Command;
use tch::{Device, Kind, Tensor, nn};
use tempfile::TempDir;

pub fn run(program: &str, model: &TempDir, flags: &[&str]) -> Result<Value, String> {
    let mut command = Command::new(program);
    // The programs find libtorch by themselves.
    let output = command
        .env_remove("LD_LIBRARY_PATH")
        .args(["--json", "--model"])
        .arg(model.path())
        .args(flags)
        .output()
        .unwrap();
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr).into_owned())
}

pub fn llama(model: &TempDir, budget: &str) -> Result<Value, String> {
    run(env!("CARGO_BIN_EXE_llama"), model, &["--budget", budget, "--prompt-tokens", "5", "--new-tokens", "6"])
}

/// A folder whose `config.json` has these keys besides the usual ones.
pub fn configured(keys: Value) -> TempDir {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 512, "hidden_size": 64, "intermediate_size": 128,
        "num_hidden_layers": 12, "num_attention_heads": 4,
    });
    config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

pub fn random_llama(keys: Value, kind: Kind) -> TempDir {
    let (folder, vars) = (configured(keys), nn::VarStore::new(Device::Cpu));
    Llama::new(&vars.root(), &shape_in(&folder));
    // libtorch has one generator for all the tests that run side by side, so it cannot be seeded for one.
    thread_local!(static RANDOM: RefCell<fastrand::Rng> = fastrand::Rng::with_seed(0).into());
    let random = |(name, tensor): (String, Tensor)| {
        let draw = |_| RANDOM.with_borrow_mut(|random| 0.7 * (random.f32() - 0.5));
        (name, Tensor::from_slice(&Vec::from_iter((0..tensor.numel()).map(draw))).view_as(&tensor).to_kind(kind))
    };
    let tensors: Vec<_> = BTreeMap::from_iter(vars.variables()).into_iter().map(random).collect();
    Tensor::write_safetensors(&tensors, folder.path().join("model.safetensors")).unwrap();
    folder
}

#[track_caller]
pub fn assert_same_and_streamed(offloaded: &Value, plain: &Value, key: &str) {
    assert!(plain[key].is_string() && offloaded[key] == plain[key]);
    let (memory, counters) = (&offloaded["report"]["memory"], &offloaded["report"]["counters"]);
    assert!(counters["streamed_bytes"].as_u64().unwrap() > 0);
    assert!(memory["peak_held_bytes"].as_u64().unwrap() <= memory["budget_bytes"].as_u64().unwrap());
}

fn shape_in(folder: &TempDir) -> Shape {
    Shape::parse(flextensor_examples::hub::read_json(&folder.path().join("config.json")).unwrap()).unwrap()
}
