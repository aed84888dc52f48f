#!/usr/bin/env python3
"""Write the small archives in tests/data/archives, as PyTorch saves them. The format tests know their values."""

import argparse
import os
from collections import OrderedDict
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import torch

# PyTorch 2.16 still has these, but no longer exports them.
from torch.jit._freeze import freeze
from torch.jit._script import script

FOLDER = Path(__file__).resolve().parent.parent / "tests/data/archives"


class Command:
    def __reduce__(self) -> tuple[object, tuple[()]]:
        return os.getcwd, ()


class Gated(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(6))
        self.norm = torch.nn.BatchNorm1d(16)
        self.repeats = [1, 2]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x).tanh() if x.sum() > 0 else layer(x).cos()
        return torch.add(self.norm(x), self.repeats[1])


class Sliced(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, fused: torch.Tensor) -> None:
        super().__init__()
        self.first, self.second = (torch.nn.Parameter(half) for half in fused.chunk(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.first + self.second


def save_without_sources(module: torch.jit.ScriptModule, path: Path) -> None:
    """Leaves out the debugging records, which name the folders that the sources were in."""
    with ZipFile(BytesIO(module.save_to_buffer())) as whole, ZipFile(path, "w") as archive:
        for record in whole.infolist():
            if not record.filename.endswith(".debug_pkl"):
                archive.writestr(record, whole.read(record))


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    base = torch.arange(96.0).view(8, 12)
    state = OrderedDict(
        whole=base,
        tied=base,
        rows=base[2:5],
        transposed=base.t(),
        strided=base[1::2, 3:9:2],
        expanded=base[0].expand(3, 12),
        scalar=base[1, 1],
        empty=base[:0],
        parameter=torch.nn.Parameter(base.bfloat16()),
        eight_bits=base[0].to(torch.float8_e4m3fn),
        integers=base.long(),
    )
    torch.save(state, FOLDER / "views.pt")
    notes = {"epoch": 3, "loss": 0.25, "seed": 2**70, "shape": base.shape, "dtype": base.dtype, "tags": {"a", "b"}}
    training = {"state_dict": state, "optimizer": {"state": {0: {"step": torch.tensor(3.0)}}}, **notes}
    torch.save(training, FOLDER / "nested.pth", pickle_protocol=4)
    torch.save(state, FOLDER / "old.pt", _use_new_zipfile_serialization=False)
    torch.save({"whole": base, "trap": Command()}, FOLDER / "command.pt")
    torch.save({"whole": base, "arguments": argparse.Namespace(rate=0.1)}, FOLDER / "namespace.pt")
    torch.save({"whole": torch.view_as_complex(base.view(8, 6, 2)).conj()}, FOLDER / "conjugate.pt")
    module = script(Gated().eval())
    save_without_sources(freeze(module), FOLDER / "frozen.pt")
    save_without_sources(module, FOLDER / "scripted.pt")
    save_without_sources(script(Sliced(base)), FOLDER / "sliced.pt")
    scaled = {"weight": state["eight_bits"], "weight_scale": torch.tensor(0.5), "ema.weight": base[1]}
    torch.save({"state_dict": scaled}, FOLDER / "scaled.pth")


if __name__ == "__main__":
    main()
