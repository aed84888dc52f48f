#!/usr/bin/env python3
"""Print the logits of transformers for tiny models of each family, which are fed several tokens at once onto a cache.

The output is examples/tests/llama-logits.json. The test makes the same weights by the same formula.
"""

import json
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

COMMON = {
    "vocab_size": 24,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
CONFIGS: list[dict[str, Any]] = [
    {"model_type": "llama", "rms_norm_eps": 1e-5},
    {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"rope_type": "llama3", **LLAMA_3},
    },
    {"model_type": "mistral", "sliding_window": 5, "head_dim": 8},
    {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 5},
    {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    {"model_type": "qwen3", "rope_theta": 1e6},
    {"model_type": "mixtral"},
    {"model_type": "qwen3_moe", "norm_topk_prob": True, **EXPERTS},
    {"model_type": "qwen3_moe", "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 7, **EXPERTS},
]
STEPS = [[3, 1, 4, 1, 5, 9, 2, 6], [5, 3, 5, 8, 9, 7, 9, 3], [23], [8, 4, 6]]


def record(config: dict[str, Any]) -> dict[str, Any]:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config)))).eval()
    cache, logits = None, []
    for rank, (_, weight) in enumerate(sorted(model.named_parameters())):
        angles = torch.arange(weight.numel(), dtype=torch.float64).square() * 0.37 + rank
        weight.copy_(angles.sin().view(weight.shape) * 0.4)
    for tokens in STEPS:
        output = model(torch.tensor([tokens]), cache=cache, use_cache=True)
        cache = output.cache
        logits.append([round(logit, 5) for logit in output.logits[0, -1].tolist()])
    # A configuration as people write it, and as transformers saves it.
    return {"configs": [config, json.loads(model.config.to_json_string())], "logits": logits}


with torch.no_grad():
    print(json.dumps({"steps": STEPS, "models": [record(COMMON | config) for config in CONFIGS]}))
