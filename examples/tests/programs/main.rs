//! The programs, run as users run them, on tiny models with random weights.

mod conversation;
mod families;
mod models;

use flextensor::memory::{Estimate, peak_bytes};
use flextensor_examples::llama::{Llama, Shape};
use models::*;
use serde_json::{Value, json};
use std::process::Command;
use std::time::Instant;
use tch::{Device, Kind, Tensor, nn};
use tempfile::TempDir;

#[test]
fn llama_gives_the_same_logits_in_each_dtype_and_layout() {
    let old = json!({ "torch_dtype": "bfloat16", "rope_theta": 1e5, "tie_word_embeddings": true });
    let new = json!({ "dtype": "float16", "rope_parameters": { "rope_theta": 1e5 }, "num_key_value_heads": 2 });
    let converted = json!({ "dtype": "float32", "attention_bias": true });
    for (keys, kind) in [(old, Kind::BFloat16), (new, Kind::Half), (converted, Kind::BFloat16)] {
        let model = random_llama(keys, kind);
        assert_same_and_streamed(
            &llama(&model, "25% of weights").unwrap(),
            &llama(&model, "none").unwrap(),
            "logits_hash",
        );
    }
}

#[test]
fn llama_does_not_count_what_its_process_did_before_it() {
    let (model, began) = (random_llama(json!({}), Kind::Float), Instant::now());
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"sleep 1; exec "$0" --json --prompt-tokens 2 --new-tokens 1 --model "$1""#]);
    let output = shell.arg(env!("CARGO_BIN_EXE_llama")).arg(model.path()).output().unwrap();
    let first_token_s = serde_json::from_slice::<Value>(&output.stdout).unwrap()["first_token_s"].as_f64().unwrap();
    assert!(first_token_s > 0.0 && first_token_s + 1.0 <= began.elapsed().as_secs_f64());
}

#[test]
fn llama_names_what_it_cannot_run() {
    let cases = [
        (json!({ "model_type": "gpt2" }), "only llama, mistral"),
        (json!({ "final_logit_softcapping": 30.0 }), "final_logit_softcapping is not implemented"),
        (json!({ "sliding_window": 8 }), "sliding_window is not implemented for \"llama\""),
        (json!({ "model_type": "qwen3_moe", "shared_expert_intermediate_size": 8 }), "shared_expert_intermediate_size"),
        (
            json!({ "model_type": "qwen3", "num_key_value_heads": 2, "layer_types": ["linear_attention"] }),
            "linear_attention",
        ),
        (json!({ "rope_parameters": { "mrope_section": [2, 3] } }), "mrope_section"),
        (json!({ "quantization_config": { "bits": 4 } }), "quantization_config"),
        (json!({ "hidden_act": "gelu" }), "gelu is not implemented"),
        (json!({ "rope_scaling": { "type": "yarn", "factor": 2.0 } }), "yarn"),
        (json!({ "num_key_value_heads": 3 }), "does not divide"),
        (json!({}), "holds no .safetensors file"),
    ];
    for (keys, expected) in cases {
        let message = llama(&configured(keys), "25% of weights").unwrap_err();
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
    assert_same_and_streamed(&classify("15% of weights").unwrap(), &classify("none").unwrap(), "logits_hash");
}

#[test]
fn lora_learns_with_the_same_gradients() {
    let model = random_llama(json!({ "dtype": "bfloat16" }), Kind::BFloat16);
    let words = ["?", "one", "two", "three", "four"];
    let vocabulary: serde_json::Map<_, _> =
        words.iter().zip(0..).map(|(word, id)| (word.to_string(), json!(id))).collect();
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": { "type": "Whitespace" },
        "model": { "type": "WordLevel", "vocab": vocabulary, "unk_token": "?" },
    });
    std::fs::write(model.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let text = model.path().join("text.txt");
    std::fs::write(&text, "one two three four ".repeat(6)).unwrap();
    let flags = |budget| ["--text", text.to_str().unwrap(), "--steps", "8", "--rank", "2", "--budget", budget];
    let [offloaded, plain] =
        ["25% of weights", "none"].map(|budget| run(env!("CARGO_BIN_EXE_lora"), &model, &flags(budget)).unwrap());
    assert_same_and_streamed(&offloaded, &plain, "gradients_hash");
    assert!(offloaded["losses"][7].as_f64() < offloaded["losses"][0].as_f64());
}

#[test]
fn two_probes_predict_the_memory_of_a_prefill() {
    let (folder, vars) = (configured(json!({ "num_hidden_layers": 4 })), nn::VarStore::new(Device::Cpu));
    let model = Llama::new(&vars.root(), &Shape::read(folder.path()).unwrap());
    let prefill = |tokens: usize| {
        tch::no_grad(|| model.forward(&Tensor::ones([1, tokens as i64], tch::kind::INT64_CPU), &mut Vec::new()))
    };
    let estimated = Estimate::probe(Device::Cpu, [32, 64], prefill).unwrap().bytes(2048);
    let measured = peak_bytes(Device::Cpu, || prefill(2048)).1;
    assert!((estimated as f64 / measured as f64 - 1.0).abs() < 0.1, "{estimated} estimated, {measured} measured");
}
