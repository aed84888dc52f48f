#!/usr/bin/env python3
"""Print accelerate's median milliseconds for a pass of one of the benchmark's models, offloaded to disk.

Usage: bench_peer.py MODEL:SIZE CHECKPOINT SHARE. As in llama_peer.py, offloaded files leave the page cache before each
pass, outside the timed span.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights, load_checkpoint_and_dispatch
from llama_peer import drop_from_page_cache
from safetensors import safe_open
from transformers import BertModel


def chain(layers: list[Any], rows: int, _: int) -> None:
    x = torch.ones(rows, layers[0].in_features)
    for layer in layers:
        x = layer(x).cos()


def mixture(layers: list[Any], rows: int, number: int) -> None:
    experts = [turn // 2 * 16 + (number * 16 + turn + 1) ** 2 * 2_654_435_761 // 65_536 % 16 for turn in range(16)]
    chain([layers[2 * expert + half] for expert in experts for half in (0, 1)], rows, number)


class Stack(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, shape: list[int]) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(shape))

    def forward(self, x: torch.Tensor, chosen: list[int]) -> torch.Tensor:
        """Takes both of a layer's experts, so that the stack is fetched once."""
        pairs = zip(x, chosen, strict=True)
        return torch.stack([torch.nn.functional.linear(row, self.weight[at]) for row, at in pairs])


def stacked(layers: list[Any], rows: int, number: int) -> None:
    x = torch.ones(2, rows, layers[0].weight.shape[2])
    for at in range(len(layers) // 3):
        up, down, router = layers[3 * at : 3 * at + 3]
        router(x)
        chosen = [(number * 16 + turn + 1) ** 2 * 2_654_435_761 // 65_536 % 32 for turn in (2 * at, 2 * at + 1)]
        x = down(up(x, chosen).cos(), chosen).cos()


def unet(layers: list[Any], side: int, _: int) -> None:
    x, skips = torch.ones(1, 3, side, side), []
    for level in range(len(layers) // 2):
        if 1 <= level < 5:
            skips.append(x)
            x = torch.nn.functional.max_pool2d(x, 2)
        elif skips:
            x = torch.cat([torch.nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1)
        x = layers[2 * level + 1](layers[2 * level](x).relu()).relu()


def layer_of(shape: list[int]) -> torch.nn.Module:
    if len(shape) == 3:
        return Stack(shape)
    if len(shape) == 2:
        return torch.nn.Linear(shape[1], shape[0], bias=False)
    return torch.nn.Conv2d(shape[1], shape[0], 3, padding=1, bias=False)


def load(name: str, size: int, file: Path, placement: dict[str, Any]) -> Callable[[int], object]:
    if name == "bert":
        bert = BertModel.from_pretrained(file.parent, add_pooling_layer=False, **placement).eval()
        return lambda _: bert(torch.arange(size)[None] * 37 + 100)
    with safe_open(file, "pt") as tensors, init_empty_weights():
        shapes = [tensors.get_slice(f"{index}.weight").get_shape() for index in range(len(tensors.keys()))]
        empty = torch.nn.Sequential(*map(layer_of, shapes))
    layers = list(load_checkpoint_and_dispatch(empty, str(file), **placement))
    run = {"chain": chain, "mixture": mixture, "stacked": stacked, "unet": unet}[name]
    return lambda number: run(layers, size, number)


def main() -> None:
    (name, size), file, share = sys.argv[1].split(":"), Path(sys.argv[2]), float(sys.argv[3])
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        limits = {"cpu": int(share * file.stat().st_size)}
        run = load(name, int(size), file, {"device_map": "auto", "max_memory": limits, "offload_folder": folder})
        times = []
        for number in range(6):
            drop_from_page_cache([file, *Path(folder).iterdir()])
            began = time.perf_counter()
            run(number)
            times.append(time.perf_counter() - began)
    print(f"{statistics.median(times[1:]) * 1e3:.1f}")


if __name__ == "__main__":
    main()
