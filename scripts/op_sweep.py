#!/usr/bin/env python3
"""Run PyTorch's own operator samples on offloaded tensors, and compare every bit with plain ones.

Each sample runs as a function, in place and with `out=`, where the operator has those forms. Every tensor among its
arguments streams through a ring that is emptied, and poisoned, before the backward pass and again before the inputs are
read back. Results, gradients and inputs are compared, the last both by an operator and through their pointers.
`scripts/op-sweep` builds the library that this needs, and runs it.
"""

import argparse
import ctypes
import json
import subprocess
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.testing._internal.opinfo.core import OpInfo
from torch.utils._pytree import tree_leaves, tree_map

MODES = {"f32": torch.float32, "bf16": torch.bfloat16, "i64": torch.int64, "autocast": torch.float32}
# Their results are whatever the memory held, so only shapes and strides are compared.
UNINITIALISED = ("empty", "new_empty", "resize_")
WORK = ctypes.CFUNCTYPE(None)


def load_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.sweep_offload.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_bool]
    library.sweep_offload.restype = ctypes.c_void_p
    library.sweep_evict.argtypes = library.sweep_finish.argtypes = [ctypes.c_void_p]
    library.sweep_finish.restype = ctypes.c_bool
    library.sweep_autocast.argtypes = [ctypes.c_bool, WORK]
    return library


def is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """A new flat tensor with all the bytes of a tensor's storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).clone()


def bits(value: object, has_values: bool = True) -> object:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    layout = (value.dtype, value.shape, value.stride() if is_dense(value) else value.layout, value.requires_grad)
    if not has_values:
        return layout
    dense = value.detach().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten())
    return layout, ctypes.string_at(flat.data_ptr(), flat.nbytes)


class Form(NamedTuple):
    """One way to call an operator on one sample."""

    function: Callable[..., object]
    positional: tuple[object, ...]
    keywords: dict[str, object]
    # The bytes by which its `out` will grow.
    growth: int = 0


class Run:
    """One call of an operator, on copies of a sample's tensors that keep their strides and share what they shared."""

    def __init__(self, form: Form, args: argparse.Namespace, library: ctypes.CDLL, offloads: bool) -> None:
        self.args, self.library, self.handle = args, library, None
        sample, self.function = (form.positional, form.keywords), form.function
        tensors = [leaf for leaf in tree_leaves(sample) if is_dense(leaf)]
        self.storages = {tensor.untyped_storage()._cdata: whole_storage(tensor) for tensor in tensors}
        if offloads:
            own = [storage._cdata for storage in self.storages.values() if storage.device.type == args.device]
            pointers = (ctypes.c_void_p * len(own))(*own)
            self.handle = library.sweep_offload(pointers, len(own), form.growth, args.device == "cuda")
            assert self.handle, "the tensors were not offloaded"
        views = {id(tensor): self.view_like(tensor) for tensor in tensors}
        self.sample = tree_map(lambda leaf: views.get(id(leaf), leaf), sample)
        self.leaves = [view for view in views.values() if view.requires_grad]

    def view_like(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = self.storages[tensor.untyped_storage()._cdata]
        elements = storage[: storage.numel() // tensor.itemsize * tensor.itemsize].view(tensor.dtype)
        view = elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        view = view.conj() if tensor.is_conj() else view
        return (view._neg_view() if tensor.is_neg() else view).detach().requires_grad_(tensor.requires_grad)

    def evict(self) -> None:
        if self.handle:
            self.library.sweep_evict(self.handle)

    def call(self, mode: str) -> object:
        positional, keywords = self.sample
        if mode != "autocast":
            return self.function(*positional, **keywords)
        outcome: list[object] = []

        def work() -> None:
            try:
                outcome.append(self.function(*positional, **keywords))
            except Exception as error:
                outcome.append(error)

        self.library.sweep_autocast(self.args.device == "cuda", WORK(work))
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def observe(self, mode: str, has_values: bool) -> dict[str, object]:
        """Everything that can be seen of the call."""
        torch.manual_seed(0)
        try:
            results = tree_leaves(self.call(mode))
            self.evict()
            seen: dict[str, object] = {"results": [bits(result, has_values) for result in results]}
            ends = [result for result in results if is_dense(result) and result.requires_grad and has_values]
            if ends and self.leaves:
                try:
                    seeds = [torch.randn_like(end) for end in ends]
                    gradients = torch.autograd.grad(ends, self.leaves, seeds, allow_unused=True)
                    seen["gradients"] = [bits(gradient) for gradient in gradients]
                except RuntimeError as error:
                    seen["gradients"] = str(error).splitlines()[0]
            self.evict()
            seen["inputs"] = [bits(leaf, has_values) for leaf in tree_leaves(self.sample) if is_dense(leaf)]
            if has_values and self.args.device == "cpu" and not self.args.no_addresses:
                seen["pointers"] = [ctypes.string_at(it.data_ptr(), it.nbytes) for it in self.storages.values()]
            return seen
        finally:
            self.evict()
            assert not self.handle or self.library.sweep_finish(self.handle), "over budget, or nothing streamed"


def forms(op: OpInfo, mode: str, args: argparse.Namespace) -> Iterator[Form]:
    """Each way to call an operator on each of its samples."""
    dtype = MODES[mode]
    has_gradients = op.supports_autograd and dtype in op.supported_backward_dtypes(args.device)
    torch.manual_seed(0)
    samples = list(op.sample_inputs(args.device, dtype, requires_grad=has_gradients))
    for sample in samples[:: max(1, -(-len(samples) // args.samples))]:
        call = ((sample.input, *sample.args), sample.kwargs)
        yield Form(op.op, *call)
        if mode == "autocast":
            continue
        positional, keywords = tree_map(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, call)
        if op.inplace_variant and not sample.broadcasts_input:
            yield Form(op.inplace_variant, positional, keywords)
        if op.supports_out:
            try:
                result = op.op(*tree_map(lambda it: it.clone() if is_dense(it) else it, positional), **keywords)
            except Exception:
                continue
            result = tuple(result) if isinstance(result, tuple) else result
            fitting = tree_map(lambda it: torch.zeros_like(it) if is_dense(it) else it, result)
            yield Form(op.op, positional, {**keywords, "out": fitting})
            # It has a little memory, so that it is offloaded too.
            growing = tree_map(lambda it: it.new_zeros(1)[:0] if is_dense(it) else it, result)
            growth = sum(it.nbytes for it in tree_leaves(result) if is_dense(it))
            yield Form(op.op, positional, {**keywords, "out": growing}, growth)


def sweep(op: OpInfo, mode: str, args: argparse.Namespace, library: ctypes.CDLL) -> Counter[str]:
    counts: Counter[str] = Counter()
    has_values = not op.name.startswith(UNINITIALISED) and op.name != "resize_as_"
    for form in forms(op, mode, args):

        def observe(offloads: bool, form: Form = form) -> object:
            return Run(form, args, library, offloads).observe(mode, has_values)

        try:
            expected = observe(False)
        except Exception:
            counts["refused by plain torch"] += 1
            continue
        try:
            found = observe(True)
        except Exception as error:
            found = f"{type(error).__name__}: {str(error).splitlines()[0][:200]}"
        if found == expected:
            counts["same"] += 1
        elif any(observe(False) != expected for _ in range(args.repeats)):
            counts["differs from itself"] += 1
        else:
            assert isinstance(expected, dict)
            parts = [part for part in expected if found[part] != expected[part]] if isinstance(found, dict) else found
            counts[f"DIFFERENT: {parts}"] += 1
    return counts


def work(args: argparse.Namespace) -> None:
    """Prints a line before each operator and one after, so that a crash costs only that operator."""
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

    library = load_library(args.library)
    if args.no_addresses:
        library.sweep_hide_addresses()
    ops = [op for op in op_db if not args.only or op.name in args.only]
    cases = [(op, mode) for mode in args.modes for op in ops if MODES[mode] in op.supported_dtypes(args.device)]
    for index, (op, mode) in list(enumerate(cases))[args.worker :]:
        name = ".".join(filter(None, [op.name, op.variant_test_name]))
        print(json.dumps({"index": index, "name": name, "mode": mode}), flush=True)
        print(json.dumps({"counts": sweep(op, mode, args, library)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--library", required=True, help="the path of libflextensor_sweep.so")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--only", nargs="+", metavar="OPERATOR")
    parser.add_argument("--samples", type=int, default=1000, help="the most for one operator, spread over all it has")
    parser.add_argument("--repeats", type=int, default=30, help="plain runs in which a difference must not show")
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="stop after this long, with the counts so far"
    )
    parser.add_argument(
        "--no-addresses", action="store_true", help="on the CPU, leave tensors without pointers, as on a GPU"
    )
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker is not None:
        return work(args)

    calls: dict[str, Counter[str]] = defaultdict(Counter)
    operators: dict[str, set[str]] = defaultdict(set)
    deadline, first, has_failed = time.monotonic() + args.seconds, 0, False
    while True:
        case: dict[str, Any] = {}
        command = [sys.executable, *sys.argv, "--worker", str(first)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            for message in (json.loads(line) for line in worker.stdout or [] if line.startswith("{")):
                case = {**case, **message} if "counts" in message else message
                for outcome, count in message.get("counts", {}).items():
                    calls[case["mode"]][outcome.split(":")[0]] += count
                    operators[case["mode"]].update([case["name"]] * (outcome == "same"))
                    if outcome.startswith(("DIFFERENT", "differs")):
                        print(f"{case['name']} in {case['mode']}, {count} calls: {outcome}", flush=True)
                    has_failed |= outcome.startswith("DIFFERENT")
                if time.monotonic() > deadline:
                    print(f"out of time at {case['name']} in {case['mode']}")
                    worker.kill()
                    break
        if worker.returncode == 0 or time.monotonic() > deadline:
            break
        has_failed = True
        print(f"{case.get('name')} in {case.get('mode')}: CRASH, status {worker.returncode}", flush=True)
        if not case:
            break
        first = case["index"] + 1
    for mode, counts in calls.items():
        print(f"{mode}: {len(operators[mode])} operators; calls: {dict(counts)}")
    print(f"{len(set().union(*operators.values()))} operators in all, with torch {torch.__version__} on {args.device}")
    sys.exit(has_failed or not operators)


if __name__ == "__main__":
    main()
