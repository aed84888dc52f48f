#!/usr/bin/env python3
"""Time the llama example and llama.cpp by turns, on a random bf16 model that is larger than the memory.

Each takes what memory it finds, and starts with none of the model in the page cache. Both are fed random tokens. A
disk with no room for both files has each written again for its turn.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from compare import disk_read_rate
from llama_peer import drop_from_page_cache

HERE = Path(__file__).resolve().parent


def files_of(model: Path) -> list[Path]:
    return sorted(model.glob("*.safetensors")) if model.is_dir() else [model]


def prepare(model: Path, other: Path, args: argparse.Namespace) -> None:
    if not model.exists():
        if other.exists() and shutil.disk_usage(other).free < 1.1 * sum(map(os.path.getsize, files_of(other))):
            shutil.rmtree(other) if other.is_dir() else other.unlink()
        shape = ["--shape", args.shape, "--layers", str(args.layers)]
        subprocess.run([sys.executable, HERE / "random_llama.py", model, *shape], check=True)
    drop_from_page_cache([file for it in (model, other) if it.exists() for file in files_of(it)])


def ours(model: Path, args: argparse.Namespace) -> float:
    command = [args.llama, "--json", "--model", model, "--device", "cpu", "--budget", "auto", "--random-tokens"]
    command += ["--prompt-tokens", "16", "--new-tokens", str(args.new_tokens + 1)]
    environment = {**os.environ, "LD_LIBRARY_PATH": f"{Path(torch.__file__).parent}/lib"}
    rate = disk_read_rate(max(files_of(model), key=os.path.getsize))
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True).stdout)
    memory, later = figures["report"]["memory"], figures["steps_ms"][args.new_tokens // 2 :]
    print(
        f"ours: {memory['weight_bytes'] / 1e9:.1f} GB in {memory['budget_bytes'] / 1e9:.1f};"
        f" disk {rate / 1e9:.1f} GB/s;"
        f" first token after {figures['first_token_s']:.1f} s; {1 / figures['tokens_per_s']:.2f} s a token from there,"
        f" and {statistics.mean(later) / 1e3:.2f} in the second half; logits {figures['logits_hash']}",
        flush=True,
    )
    return float(statistics.mean(later) / 1e3)


def peer(model: Path, args: argparse.Namespace) -> float:
    command = [args.llama_bench, "-m", model, "-t", str(torch.get_num_threads()), "-p", "0", "-o", "json"]
    # The first repetition fills the page cache.
    command += ["-n", str(max(args.peer_tokens // 2, 1)), "-r", "2"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)[0]
    first, second = (1 / speed for speed in result["samples_ts"])
    print(f"llama.cpp {result['build_number']}: {first:.2f} s a token, and {second:.2f} in the second half", flush=True)
    return float(second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="8b", help="one of random_llama.py's")
    parser.add_argument("--layers", type=int, default=64, help="64 of 8b make 30 GB, and 35 of 30b-a3b 45 GB")
    parser.add_argument("--llama", type=Path, default=HERE.parent / "target/release/llama")
    parser.add_argument("--llama-bench", default="llama-bench", help="conda-forge has it, in llama.cpp")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--new-tokens", type=int, default=40)
    parser.add_argument("--peer-tokens", type=int, default=40)
    args = parser.parse_args()
    if not shutil.which(args.llama_bench):
        sys.exit(f"{args.llama_bench} was not found; install llama.cpp, or name it with --llama-bench")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        models = {ours: Path(folder, "model"), peer: Path(folder, "model.gguf")}
        seconds: dict[object, list[float]] = {ours: [], peer: []}
        for number in range(args.rounds):
            # Each round begins with the one that ended the last, whose file is still there.
            for run, other in [(ours, peer), (peer, ours)][:: -1 if number % 2 else 1]:
                prepare(models[run], models[other], args)
                seconds[run].append(run(models[run], args))
    own, peers = statistics.median(seconds[ours]), statistics.median(seconds[peer])
    print(f"A token takes {own:.2f} s against llama.cpp's {peers:.2f}: {peers / own:.1f}× as fast.")


if __name__ == "__main__":
    main()
