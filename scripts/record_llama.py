#!/usr/bin/env python3
"""Print the logits of transformers for a tiny Llama that is fed several tokens at once onto a cache.

The output is examples/tests/llama-logits.json. The test makes the same weights by the same formula.
"""

import json

import torch
from transformers import LlamaConfig, LlamaForCausalLM

CONFIG = {"vocab_size": 24, "num_hidden_layers": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
STEPS = [[3, 1, 4, 1, 5, 9, 2, 6], [5, 3, 5, 8, 9, 7, 9, 3], [23], [8, 4, 6]]

model = LlamaForCausalLM(LlamaConfig(hidden_size=64, intermediate_size=128, num_attention_heads=4, **CONFIG)).eval()
cache, logits = None, []
with torch.no_grad():
    for rank, (_, weight) in enumerate(sorted(model.named_parameters())):
        angles = torch.arange(weight.numel(), dtype=torch.float64).square() * 0.37 + rank
        weight.copy_(angles.sin().view(weight.shape) * 0.4)
    for tokens in STEPS:
        output = model(torch.tensor([tokens]), past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append([round(logit, 5) for logit in output.logits[0, -1].tolist()])
print(json.dumps({"config": CONFIG, "steps": STEPS, "logits": logits}))
