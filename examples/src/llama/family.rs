//! The families of models, as the defaults and options of one decoder.

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};

/// A key with one of these in its name would change the result.
const STEMS: [&str; 16] = [
    "activation",
    "attention",
    "attn",
    "auto_map",
    "bias",
    "causal",
    "clip",
    "expert",
    "multiplier",
    "norm",
    "quant",
    "rope",
    "rotary",
    "scal",
    "softcap",
    "window",
];
/// Those among such keys that every family reads, or that matter only to training.
const COMMON: [&str; 11] = [
    "attention_dropout",
    "num_attention_heads",
    "output_attentions",
    "rms_norm_eps",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "_attn_implementation",
    "_attn_implementation_autoset",
    "attn_implementation",
    "use_flash_attn",
];

/// The options of a family, each with the value that transformers takes if `config.json` lacks it.
fn options(family: &str) -> Option<Value> {
    let qwen = |more: Value| {
        let mut options = json!({
            "max_position_embeddings": 32_768, "num_key_value_heads": 32, "use_sliding_window": false, "sliding_window": 4096,
            "max_window_layers": 28,
        });
        more.as_object().into_iter().flatten().for_each(|(key, value)| options[key] = value.clone());
        options
    };
    Some(match family {
        "llama" => json!({ "max_position_embeddings": 2048, "attention_bias": false, "mlp_bias": false }),
        "mistral" => json!({ "max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096 }),
        "mixtral" => json!({
            "max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": null, "rms_norm_eps": 1e-5,
            "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2,
        }),
        "qwen2" => qwen(json!({})),
        "qwen3" => qwen(json!({ "head_dim": 128, "attention_bias": false })),
        "qwen3_moe" => qwen(json!({
            "num_key_value_heads": 4, "attention_bias": false, "num_experts": 128, "num_local_experts": null,
            "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": false,
        })),
        _ => return None,
    })
}

/// Adds a family's defaults to a configuration. Fails for a key that would change the result, and that the family lacks.
pub fn complete(config: &mut Map<String, Value>) -> Result<()> {
    let family = config.entry("model_type").or_insert("llama".into()).clone();
    let Some(Value::Object(options)) = family.as_str().and_then(options) else {
        bail!(
            "its model_type is {family}, and only llama, mistral, mixtral, qwen2, qwen3 and qwen3_moe are implemented"
        );
    };
    for (key, value) in config.iter().filter(|(key, _)| !COMMON.contains(&key.as_str()) && !options.contains_key(*key))
    {
        let is_neutral = match key.as_str() {
            "is_causal" => *value == true,
            "partial_rotary_factor" => value.is_null() || *value == 1.0,
            _ => value.is_null() || *value == false || !STEMS.iter().any(|stem| key.contains(stem)),
        };
        if !is_neutral {
            bail!("{key} is not implemented for {family}");
        }
    }
    options.into_iter().for_each(|(key, value)| _ = config.entry(key).or_insert(value));
    Ok(())
}
