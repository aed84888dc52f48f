#!/usr/bin/env python3
"""Fetch the checkpoints of `scripts/prove`, trace a ResNet-50 into the file that is named, and print their paths."""

import sys

import torch
from huggingface_hub import snapshot_download

# PyTorch 2.16 still has it, but no longer exports it.
from torch.jit._trace import trace
from transformers import ResNetForImageClassification

FILES = ["config.json", "model.safetensors", "vocab.json", "merges.txt"]
MODELS = ["google-bert/bert-base-uncased", "openai-community/gpt2", "google-t5/t5-small", "facebook/bart-large-cnn"]

for model in MODELS:
    print(snapshot_download(model, allow_patterns=FILES))
resnet = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()


class Logits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.resnet = resnet

    def forward(self, image: torch.Tensor) -> object:
        return self.resnet(image).logits


trace(Logits().eval(), torch.ones(1, 3, 224, 224)).save(sys.argv[1])
print(sys.argv[1])
