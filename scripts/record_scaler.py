#!/usr/bin/env python3
"""Print what PyTorch's GradScaler does on a fixed problem: the contents of tests/data/scaler.json."""

import json

import torch


def record(scale: float, growth: float, backoff: float, interval: int, slopes: list[float]) -> dict[str, object]:
    weight = torch.tensor([0.5, -1.25, 3.0], requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    scaler = torch.amp.GradScaler("cpu", scale, growth, backoff, interval)
    steps = []
    for slope in slopes:
        optimizer.zero_grad()
        scaler.scale((weight.half() * slope).float().square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        steps.append({"slope": slope, "scale": scaler.get_scale(), "weight": weight.tolist()})
    return {"scale": scale, "growth": growth, "backoff": backoff, "interval": interval, "steps": steps}


if __name__ == "__main__":
    slopes = [0.1, 0.3, 0.2, 2.0, 0.05, 0.1, 0.1, 30.0, 0.7, 0.01] * 3
    runs = [
        record(65536.0, 2.0, 0.5, 3, slopes),
        record(1000.0, 1.7, 0.3, 2, slopes),
        record(2e38, 2.0, 0.5, 1, [0.0] * 3),
    ]
    print(json.dumps({"torch": torch.__version__, "runs": runs}))
