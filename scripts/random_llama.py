#!/usr/bin/env python3
"""Write a bf16 decoder of random normal weights, as sharded safetensors or as a GGUF file for llama.cpp.

Each matrix is a stretch of one block of random numbers, so that a model larger than the memory is quick to make.
"""

import argparse
import json
import math
import os
import random
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    wide: int
    layers: int
    heads: int
    groups: int
    head: int
    experts: int = 0
    chosen: int = 0


SHAPES = {
    "8b": Shape(128256, 4096, 14336, 32, 32, 8, 128),
    "30b-a3b": Shape(151936, 2048, 768, 48, 32, 4, 128, experts=128, chosen=8),
    "small": Shape(8192, 512, 2048, 12, 8, 2, 64),
}
# The name in safetensors, where `*` stands for each expert; the name in GGUF; and the values.
Weight = tuple[str, str, torch.Tensor]


def shards(shape: Shape) -> list[list[Weight]]:
    hidden, wide, queries, keys = shape.hidden, shape.wide, shape.heads * shape.head, shape.groups * shape.head
    layer = [
        ("input_layernorm", "attn_norm", [hidden]),
        ("self_attn.q_proj", "attn_q", [queries, hidden]),
        ("self_attn.k_proj", "attn_k", [keys, hidden]),
        ("self_attn.v_proj", "attn_v", [keys, hidden]),
        ("self_attn.o_proj", "attn_output", [hidden, queries]),
        ("post_attention_layernorm", "ffn_norm", [hidden]),
    ]
    mlp = {"gate": [wide, hidden], "up": [wide, hidden], "down": [hidden, wide]}
    if shape.experts:
        layer += [(f"self_attn.{name}_norm", f"attn_{name}_norm", [shape.head]) for name in "qk"]
        layer += [("mlp.gate", "ffn_gate_inp", [shape.experts, hidden])]
        layer += [(f"mlp.experts.*.{name}_proj", f"ffn_{name}_exps", [shape.experts, *it]) for name, it in mlp.items()]
    else:
        layer += [(f"mlp.{name}_proj", f"ffn_{name}", sizes) for name, sizes in mlp.items()]
    table = [shape.vocabulary, hidden]
    plan = [[("model.embed_tokens", "token_embd", table)], [("model.norm", "output_norm", [hidden])]]
    plan += [[("lm_head", "output", table)]]
    plan += [[(f"model.layers.{at}.{a}", f"blk.{at}.{b}", it) for a, b, it in layer] for at in range(shape.layers)]
    count = 2 * max(sum(math.prod(sizes) for _, _, sizes in shard) for shard in plan[3:]) + math.prod(table)
    block = torch.empty(count, dtype=torch.bfloat16).normal_(0, 0.02, generator=torch.Generator().manual_seed(0))
    offsets = random.Random(0)

    def values(name: str, sizes: list[int]) -> torch.Tensor:
        start = offsets.randrange(count - math.prod(sizes))
        stretch = block[start : start + math.prod(sizes)].view(sizes)
        # With embeddings of the usual size, attention's mean would drown a token, and every token would choose alike.
        return stretch + 1 if len(sizes) == 1 else stretch * 64 if "embed" in name else stretch

    return [[(f"{a}.weight", f"{b}.weight", values(a, sizes)) for a, b, sizes in shard] for shard in plan]


def write_safetensors(folder: Path, shape: Shape) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for index, shard in enumerate(shards(shape)):
        file = folder / f"model-{index:05}.safetensors"
        tensors: dict[str, torch.Tensor] = {}
        for name, _, weight in shard:
            parts = enumerate(weight if "*" in name else [weight])
            tensors |= {name.replace("*", str(at)): part.clone() for at, part in parts}
        save_file(tensors, file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = {
        "architectures": ["Qwen3MoeForCausalLM" if shape.experts else "LlamaForCausalLM"],
        "model_type": "qwen3_moe" if shape.experts else "llama",
        "dtype": "bfloat16",
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.wide,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.groups,
        "head_dim": shape.head,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
    }
    if shape.experts:
        config |= {"num_experts": shape.experts, "num_experts_per_tok": shape.chosen}
        config |= {"moe_intermediate_size": shape.wide, "norm_topk_prob": True}
    (folder / "config.json").write_text(json.dumps(config))


def write_gguf(file: Path, shape: Shape) -> None:
    import gguf

    out = gguf.GGUFWriter(file, "qwen3moe" if shape.experts else "llama")
    settings = {
        out.add_vocab_size: shape.vocabulary,
        out.add_embedding_length: shape.hidden,
        out.add_feed_forward_length: shape.wide,
        out.add_block_count: shape.layers,
        out.add_head_count: shape.heads,
        out.add_head_count_kv: shape.groups,
        out.add_key_length: shape.head,
        out.add_value_length: shape.head,
        out.add_context_length: 32768,
        out.add_layer_norm_rms_eps: 1e-5,
        out.add_rope_freq_base: 500000.0,
        out.add_tokenizer_model: "none",
    }
    if shape.experts:
        settings |= {out.add_expert_count: shape.experts, out.add_expert_used_count: shape.chosen}
        settings |= {out.add_expert_feed_forward_length: shape.wide}
    for add, value in settings.items():
        add(value)
    for shard in shards(shape):
        for _, name, weight in shard:
            # llama.cpp wants norms and routers in f32.
            if weight.dim() == 1 or "gate_inp" in name:
                out.add_tensor(name, weight.float().numpy())
            else:
                out.add_tensor(name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    for step in (out.write_header_to_file, out.write_kv_data_to_file, out.write_tensors_to_file, out.close):
        step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a folder, or a file that ends in .gguf")
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="that of Llama-3-8B, or of Qwen3-30B-A3B")
    parser.add_argument("--layers", type=int, help="more or fewer than the shape has")
    args = parser.parse_args()
    shape = replace(SHAPES[args.shape], layers=args.layers or SHAPES[args.shape].layers)
    (write_gguf if args.path.suffix == ".gguf" else write_safetensors)(args.path, shape)
    os.sync()


if __name__ == "__main__":
    main()
