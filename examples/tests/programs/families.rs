//! Each family against the logits that `scripts/record_llama.py` has recorded from transformers.

use crate::models::*;
use flextensor::{Budget, Config, Runtime};
use flextensor_examples::llama::{Layout, Llama, Shape};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use tch::{Device, Kind, Tensor, nn};

/// The weights of the recording, whose experts are stacked.
fn weights(config: &Value) -> BTreeMap<String, Tensor> {
    let (mut shape, vars) = (Shape::parse(config.clone()).unwrap(), nn::VarStore::new(Device::Cpu));
    shape.layout = Layout::Stacked;
    Llama::new(&vars.root(), &shape);
    let fill = |(rank, (name, weight)): (usize, (String, Tensor))| {
        let angles = Tensor::arange(weight.numel() as i64, tch::kind::DOUBLE_CPU).square() * 0.37 + rank as f64;
        (name, (angles.sin().view_as(&weight) * 0.4).to_kind(Kind::Float))
    };
    BTreeMap::from_iter(vars.variables()).into_iter().enumerate().map(fill).collect()
}

/// The same with a tensor for each matrix of each expert, under these names.
fn separated(weights: &BTreeMap<String, Tensor>, module: &str, [gate, up, down]: [&str; 3]) -> Vec<(String, Tensor)> {
    let mut all = Vec::new();
    for (name, weight) in weights {
        let Some((layer, stack)) = name.split_once(".mlp.experts.") else {
            all.push((name.replace(".mlp.gate.", &format!(".{module}.gate.")), weight.shallow_clone()));
            continue;
        };
        let names = if stack == "down_proj" { &[down][..] } else { &[gate, up] };
        for (at, expert) in weight.unbind(0).into_iter().enumerate() {
            let named = names.iter().map(|name| format!("{layer}.{module}.experts.{at}.{name}.weight"));
            all.extend(named.zip(expert.chunk(names.len() as i64, 0).iter().map(Tensor::copy)));
        }
    }
    all
}

#[test]
fn each_family_gives_the_logits_of_transformers_however_its_experts_are_stored_and_its_tokens_come() {
    let (recorded, _no_grad): (Value, _) =
        (serde_json::from_str(include_str!("../llama-logits.json")).unwrap(), tch::no_grad_guard());
    let steps: Vec<Vec<i64>> = serde_json::from_value(recorded["steps"].clone()).unwrap();
    for case in recorded["models"].as_array().unwrap() {
        let logits: Vec<Vec<f32>> = serde_json::from_value(case["logits"].clone()).unwrap();
        let stacked = weights(&case["configs"][0]);
        let files = [
            (1, Vec::from_iter(stacked.iter().map(|(name, weight)| (name.clone(), weight.shallow_clone())))),
            (0, separated(&stacked, "mlp", ["gate_proj", "up_proj", "down_proj"])),
            (0, separated(&stacked, "block_sparse_moe", ["w1", "w3", "w2"])),
        ];
        for (config, tensors) in files {
            let folder = configured(case["configs"][config].clone());
            Tensor::write_safetensors(&tensors, folder.path().join("model.safetensors")).unwrap();
            let (shape, mut cache) = (Shape::read(folder.path()).unwrap(), Vec::new());
            let runtime = Runtime::new(Config::new().device(Device::Cpu).budget(Budget::OfWeights(0.5))).unwrap();
            let model = runtime.load(folder.path(), |vs| Llama::new(vs, &shape)).unwrap();
            assert!(runtime.report().unused.is_empty());
            for (tokens, expected) in steps.iter().zip(&logits) {
                let found = model.forward(&Tensor::from_slice(tokens).unsqueeze(0), &mut cache);
                assert!(
                    found.allclose(&Tensor::from_slice(expected), 0.0, 1e-4, false),
                    "{}: {tokens:?}",
                    case["configs"][config]
                );
            }
        }
    }
}

#[test]
fn a_mixture_streams_only_its_chosen_experts_with_the_same_logits() {
    let keys = json!({
        "model_type": "qwen3_moe", "num_key_value_heads": 2, "num_hidden_layers": 3, "num_experts": 32, "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
    });
    let (separate, stacked) = (random_llama(keys.clone(), Kind::Float), configured(keys));
    let config = flextensor_examples::hub::read_json(&stacked.path().join("config.json")).unwrap();
    Tensor::write_safetensors(&Vec::from_iter(weights(&config)), stacked.path().join("model.safetensors")).unwrap();
    for model in [separate, stacked] {
        let offloaded = llama(&model, "25% of weights").unwrap();
        assert_same_and_streamed(&offloaded, &llama(&model, "none").unwrap(), "logits_hash");
        // Ten tokens choose two experts in each layer.
        assert!(
            offloaded["streamed_bytes"].as_u64().unwrap() <= 10 * 6 * 3 * 65_536 + 2_500_000,
            "{}",
            offloaded["report"]["counters"]
        );
    }
}
