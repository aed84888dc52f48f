//! The programs, run as users run them, on tiny models with random weights.

use flextensor_examples::llama::{Llama, Shape};
use serde_json::{Value, json};
use std::process::Command;
use tch::{Device, Kind, Tensor, nn};
use tempfile::TempDir;

fn run(program: &str, model: &TempDir, flags: &[&str]) -> Result<Value, String> {
    let output = Command::new(program).args(["--json", "--model"]).arg(model.path()).args(flags).output().unwrap();
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr).into_owned())
}

fn llama(model: &TempDir, budget: &str) -> Result<Value, String> {
    run(env!("CARGO_BIN_EXE_llama"), model, &["--budget", budget, "--prompt-tokens", "5", "--new-tokens", "6"])
}

/// A folder whose `config.json` has these keys besides the usual ones.
fn configured(keys: Value) -> TempDir {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 512, "hidden_size": 64, "intermediate_size": 128,
        "num_hidden_layers": 12, "num_attention_heads": 4,
    });
    config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn random_llama(keys: Value, kind: Kind) -> TempDir {
    let (folder, vars) = (configured(keys), nn::VarStore::new(Device::Cpu));
    Llama::new(&vars.root(), &Shape::read(folder.path()).unwrap());
    let random = |(name, tensor): (String, Tensor)| (name, (tensor.randn_like() * 0.2).to_kind(kind));
    let tensors: Vec<_> = vars.variables().into_iter().map(random).collect();
    Tensor::write_safetensors(&tensors, folder.path().join("model.safetensors")).unwrap();
    folder
}

#[track_caller]
fn assert_same_and_streamed(offloaded: &Value, plain: &Value, key: &str) {
    assert!(plain[key].is_string() && offloaded[key] == plain[key]);
    let (memory, counters) = (&offloaded["report"]["memory"], &offloaded["report"]["counters"]);
    assert!(counters["streamed_bytes"].as_u64().unwrap() > 0);
    assert!(memory["peak_held_bytes"].as_u64().unwrap() <= memory["budget_bytes"].as_u64().unwrap());
}

#[test]
fn llama_gives_the_same_logits_in_each_dtype_and_layout() {
    let old = json!({ "torch_dtype": "bfloat16", "rope_theta": 1e5, "tie_word_embeddings": true });
    let new = json!({ "dtype": "float16", "rope_parameters": { "rope_theta": 1e5 }, "num_key_value_heads": 2 });
    let converted = json!({ "dtype": "float32", "attention_bias": true });
    for (keys, kind) in [(old, Kind::BFloat16), (new, Kind::Half), (converted, Kind::BFloat16)] {
        let model = random_llama(keys, kind);
        assert_same_and_streamed(&llama(&model, "25%").unwrap(), &llama(&model, "none").unwrap(), "logits_hash");
    }
}

#[test]
fn llama_names_what_it_cannot_run() {
    let cases = [
        (json!({ "model_type": "gpt2" }), "only \"llama\" is implemented"),
        (json!({ "hidden_act": "gelu" }), "gelu is not implemented"),
        (json!({ "rope_scaling": { "type": "yarn", "factor": 2.0 } }), "yarn"),
        (json!({ "num_key_value_heads": 3 }), "does not divide"),
        (json!({}), "holds no .safetensors file"),
    ];
    for (keys, expected) in cases {
        let message = llama(&configured(keys), "25%").unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
    assert!(llama(&random_llama(json!({}), Kind::Float), "1KiB").unwrap_err().contains("the smallest that works"));
}

#[test]
fn classify_gives_the_same_logits() {
    let (folder, vars) = (TempDir::new().unwrap(), nn::VarStore::new(Device::Cpu));
    let _model = tch::vision::resnet::resnet50(&vars.root(), 1000);
    vars.save(folder.path().join("model.safetensors")).unwrap();
    let image = folder.path().join("noise.png");
    tch::vision::image::save(&Tensor::randint(256, [3, 90, 120], (Kind::Uint8, Device::Cpu)), &image).unwrap();
    let classify =
        |budget| run(env!("CARGO_BIN_EXE_classify"), &folder, &[image.to_str().unwrap(), "--budget", budget]);
    assert_same_and_streamed(&classify("15%").unwrap(), &classify("none").unwrap(), "logits_hash");
}
