"""Answers JSON requests with the whole Megatron model, in one process."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch

from outlast.run.errors import UserError
from outlast.run.pretrained.fetching import fetch_weights
from outlast.run.pretrained.resolving import resolve_settings
from outlast.train.convert.single_process import start_single_process
from outlast.train.convert.sources import open_weights

ZEROS = SimpleNamespace(read=lambda region: np.zeros((region.rows, region.columns), np.float32))


def logits(overrides, tokens, output, loader):
    from megatron.core import dist_checkpointing

    from outlast.train.convert.sampling import load_model

    settings = resolve_settings("toy", overrides)
    if loader == "megatron":
        model = load_model(settings, ZEROS, device)
        wanted = {"model": model.sharded_state_dict()}
        model.load_state_dict(dist_checkpointing.load(wanted, settings.model.init_from)["model"])
    else:
        fetch_weights(settings)
        model = load_model(settings, open_weights(settings), device)
    np.save(output, model(torch.tensor([tokens]), None, None)[0].numpy())


def refusal(overrides):
    try:
        open_weights(resolve_settings("toy", overrides))
    except UserError as error:
        return str(error)


def refusal_to_build(overrides):
    from outlast.train.convert.sampling import load_model

    try:
        load_model(resolve_settings("toy", overrides), ZEROS, device)
    except UserError as error:
        return str(error)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    answers, sys.stdout = sys.stdout, sys.stderr
    _, device = start_single_process(resolve_settings("toy", ["train.device=cpu"]))
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), file=answers, flush=True)
