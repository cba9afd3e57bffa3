"""Prints the mean loss that transformers gives each export, for each named list of sequences."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


@torch.no_grad()
def mean_loss(model, sequences):
    total = 0.0
    for tokens in (torch.tensor([each]) for each in sequences):
        total += model(tokens, labels=tokens).loss.item() * (tokens.numel() - 1)
    return total / sum(len(each) - 1 for each in sequences)


if __name__ == "__main__":
    sets, losses = json.loads(Path(sys.argv[1]).read_text()), []
    for export in sys.argv[2:]:
        model = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
        losses.append({name: mean_loss(model, sequences) for name, sequences in sets.items()})
    print(json.dumps(losses))
