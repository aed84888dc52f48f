#!/usr/bin/env python3
"""Time the llama example beside its peers, interleaved, and print a table of medians.

Run it with a Python that has torch, transformers and accelerate; `scripts/compare` sets one up. Every system uses that
Python's libtorch, with its default threads. It fails if flextensor's logits differ from those of plain tch.
"""

import argparse
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Figures = dict[str, Any]
HERE = Path(__file__).resolve().parent
OURS = {"unpacked": ["--packing", "off"], "default": [], "cached": ["--cache"]}
PEERS = {
    "accelerate": "accelerate",
    "mmap": "mmap paging",
    "flextensor": "NVIDIA FlexTensor",
    "flextensor-lean": "NVIDIA FlexTensor, 2 blocks",
}


@dataclass(frozen=True)
class Case:
    system: str
    share: float | None = None

    def __str__(self) -> str:
        names = {"none": "plain tch", "resident": "transformers", **PEERS, **{name: f"ours, {name}" for name in OURS}}
        return names[self.system]


def gpu_link_rate() -> float:
    source = torch.empty(1 << 30, dtype=torch.uint8).pin_memory()
    target, seconds = torch.empty_like(source, device="cuda"), []
    for _ in range(6):
        began = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return (1 << 30) / statistics.median(seconds[1:])


def disk_read_rate(file: Path) -> float:
    """Direct reads of 8 MiB into huge pages, by four threads, with nothing else running."""
    piece, readers = 8 << 20, 4
    descriptor, size = os.open(file, os.O_RDONLY | os.O_DIRECT), file.stat().st_size

    def read(first: int) -> None:
        buffer = mmap.mmap(-1, piece, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(first * piece, size, readers * piece):
            os.preadv(descriptor, [buffer], offset)

    began = time.perf_counter()
    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(read, range(readers)))
    os.close(descriptor)
    return size / (time.perf_counter() - began)


def run(case: Case, args: argparse.Namespace, cache: str) -> Figures | None:
    """One process of one system. None if a peer fails or time is up; a failure of ours ends the comparison."""
    common = ["--device", args.device, "--prompt-tokens", str(args.prompt_tokens)]
    is_ours = case.system in OURS or case.system == "none"
    if is_ours:
        budget = "none" if case.share is None else f"{case.share * 100:g}% of weights"
        flags = OURS.get(case.system, []) + ([cache] if case.system == "cached" else [])
        flags += ["--read-rate", f"{args.read_rate:.0f}"] if args.read_rate else []
        command = [str(args.llama), "--json", "--model", str(args.model), "--budget", budget, *common, *flags]
        command += ["--new-tokens", str(args.new_tokens), "--prefills", str(args.prefills)]
    else:
        command = [sys.executable, str(HERE / "llama_peer.py"), case.system, str(args.model), *common]
        command += ["--share", str(case.share or 1), "--new-tokens", str(min(args.new_tokens, args.peer_tokens))]
    if args.device == "cpu":
        for file in args.model.glob("*.safetensors"):
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    libraries = f"{Path(torch.__file__).parent}/lib:{os.getenv('LD_LIBRARY_PATH', '')}"
    # `llama` turns cuDNN's attention off, which is slow at decoding, so the peers do too.
    environment = {**os.environ, "LD_LIBRARY_PATH": libraries, "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1"}
    try:
        left = min(args.deadline - time.monotonic(), 86_400)
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False, timeout=left)
    except subprocess.TimeoutExpired:
        print(f"{case} at {case.share or 1:.0%}: out of time", file=sys.stderr, flush=True)
        return None
    if done.returncode != 0:
        print(done.stderr[-1500:], file=sys.stderr)
        return sys.exit(f"failed: {' '.join(command)}") if is_ours else None
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    brief = {
        key: figures.get(key) for key in ("token_ms", "prefill_s", "first_token_s", "peak_gpu_bytes", "logits_hash")
    }
    seconds = time.perf_counter() - began
    print(f"{case} at {case.share or 1:.0%}, in {seconds:.0f} s: {brief}", file=sys.stderr, flush=True)
    if args.log:
        with args.log.open("a") as log:
            print(json.dumps({"case": str(case), "share": case.share, **figures}), file=log)
    return figures


def print_table(results: dict[Case, list[Figures]], weights: int, rates: list[float], args: argparse.Namespace) -> bool:
    """Says whether all of our runs gave the reference's logits."""
    is_decoding = args.new_tokens > 1

    def median(case: Case, *path: str) -> float | None:
        values: list[Any] = results.get(case, [])
        for key in path:
            values = [value[key] for value in values if value.get(key) is not None]
        return statistics.median(values) if values else None

    def step_ms(case: Case) -> float | None:
        return median(case, "token_ms") if is_decoding else 1e3 * (median(case, "prefill_s") or 0) or None

    def cell(value: float | None, form: str, unit: float = 1) -> str:
        return "" if value is None else form.format(value / unit)

    rate, reference, all_same = statistics.median(rates), results[Case("none")][0], True
    step = "token" if is_decoding else "prefill"
    print(f"\n{weights / 1e9:.2f} GB of weights, {args.prompt_tokens} prompt tokens; link {rate / 1e9:.1f} GB/s\n")
    print(f"| Budget | System | ms a {step} | Floor | Waiting | Over best peer | First token, s | Peak, GB | Result |")
    print("|---|---|---|---|---|---|---|---|---|")
    for case, runs in results.items():
        time_ms, is_ours = step_ms(case), case.system in OURS
        floor = max(step_ms(Case("none")) or 0, 1e3 * weights * (1 - (case.share or 1)) / rate)
        peers = [ms for peer in PEERS if (ms := step_ms(Case(peer, case.share)))]
        if is_ours and runs:
            is_same = all(run["logits_hash"] == reference["logits_hash"] for run in runs)
            all_same &= is_same
            result = "same bits" if is_same else "DIFFERENT BITS"
        elif runs:
            result = (
                "same tokens" if runs[0]["tokens"] == reference["tokens"][: len(runs[0]["tokens"])] else "other tokens"
            )
        else:
            result, all_same = "failed", all_same and not is_ours
        peak = median(case, "peak_rss_bytes" if args.device == "cpu" else "peak_gpu_bytes")
        cells = [
            cell(case.share, "{:.0%}"),
            str(case),
            cell(time_ms, "{:.1f}"),
            cell(floor if is_ours else None, "{:.1f}"),
            cell(
                median(case, "report", "timing", "wait_seconds"),
                "{:.1%}",
                median(case, "report", "timing", "pass_seconds") or 1,
            ),
            cell(min(peers) / time_ms if is_ours and peers and time_ms else None, "{:.2f}×"),
            cell(median(case, "first_token_s"), "{:.2f}"),
            cell(peak, "{:.2f}", 1e9),
            "reference" if case.system == "none" else result,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return all_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a folder or a Hub id")
    parser.add_argument("--llama", type=Path, default=HERE.parent / "target/release/llama")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.5, 0.25], help="budgets, as shares of the weights"
    )
    parser.add_argument(
        "--systems", nargs="+", choices=[*OURS, *PEERS, "resident"], default=[*OURS, "accelerate", "mmap", "resident"]
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=32, help="with 1, the prefill is what is timed")
    parser.add_argument("--peer-tokens", type=int, default=12, help="peers have nothing to learn, and need fewer")
    parser.add_argument("--prefills", type=int, default=1)
    parser.add_argument("--read-rate", type=float, help="simulate a disk of this many bytes a second for our runs")
    parser.add_argument("--log", type=Path, help="append every run's figures to this file")
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="give up on the runs that take longer in all"
    )
    args = parser.parse_args()
    args.deadline = time.monotonic() + args.seconds
    if not Path(args.model).exists():
        from huggingface_hub import snapshot_download

        args.model = snapshot_download(
            args.model, allow_patterns=["*.json", "model*.safetensors"], ignore_patterns="*/*"
        )
    args.model = Path(args.model)

    files = sorted(args.model.glob("*.safetensors"))
    cases = [Case("none"), *([Case("resident")] if "resident" in args.systems else [])]
    cases += [Case(system, share) for share in args.shares for system in args.systems if system != "resident"]
    results: dict[Case, list[Figures]] = defaultdict(list)
    rates = []
    with tempfile.TemporaryDirectory(dir="/var/tmp") as cache:
        if "cached" in args.systems:
            run(Case("cached", min(args.shares)), args, cache)
        for number in range(args.rounds):
            rates.append(
                gpu_link_rate()
                if args.device == "cuda"
                else args.read_rate or disk_read_rate(max(files, key=os.path.getsize))
            )
            # A run is slower after one that has freed much memory, so no case always has the same neighbour.
            for case in cases if number % 2 == 0 else [cases[0], *reversed(cases[1:])]:
                results[case] += filter(None, [run(case, args, cache)])
    if not results[Case("none")]:
        sys.exit("plain tch did not finish in time")
    if not print_table(results, sum(file.stat().st_size for file in files), rates, args):
        sys.exit("our logits are missing, or differ from those of plain tch")


if __name__ == "__main__":
    main()
