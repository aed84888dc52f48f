#!/usr/bin/env python3
"""Write a sharded bf16 Llama checkpoint of random normal weights."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

# Vocabulary, hidden size, MLP size, layers, heads, and heads with keys of their own.
SHAPES = {"8b": (128256, 4096, 14336, 32, 32, 8), "small": (8192, 512, 2048, 12, 8, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="8b is that of Llama-3-8B")
    args = parser.parse_args()
    vocabulary, hidden, wide, layers, heads, groups = SHAPES[args.shape]
    keys = hidden // heads * groups
    layer = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [hidden, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, hidden],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [wide, hidden],
        "mlp.up_proj": [wide, hidden],
        "mlp.down_proj": [hidden, wide],
    }
    shards = [{"model.embed_tokens": [vocabulary, hidden]}, {"model.norm": [hidden], "lm_head": [vocabulary, hidden]}]
    shards += [{f"model.layers.{index}.{name}": shape for name, shape in layer.items()} for index in range(layers)]
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def write(index: int) -> dict[str, str]:
        generator, file = torch.Generator(device).manual_seed(index), f"model-{index:05}.safetensors"
        tensors = {}
        for name, shape in shards[index].items():
            noise = torch.randn(shape, generator=generator, device=device) * 0.02
            tensors[f"{name}.weight"] = (noise + 1 if len(shape) == 1 else noise).bfloat16().cpu()
        save_file(tensors, args.folder / file, metadata={"format": "pt"})
        return dict.fromkeys(tensors, file)

    args.folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(8) as pool:
        weight_map = {name: file for shard in pool.map(write, range(len(shards))) for name, file in shard.items()}
    (args.folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": wide,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
    }
    (args.folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main()
