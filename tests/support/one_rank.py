"""Megatron in the test's own process, as one CPU rank. Import this before Megatron."""

import os
from unittest import mock

from outlast.train.cpu import adapt_megatron

with mock.patch.dict(os.environ):  # other tests' processes must still see GPUs
    adapt_megatron()

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from outlast.run.model.layout import Layout
from outlast.run.settings import load_settings
from outlast.train.checkpoint.state import ShardedState
from outlast.train.data.batches import Batches
from outlast.train.model.initial import SeededWeights
from outlast.train.setup.groups import join_world, split_world
from outlast.train.trainer import Trainer

CPU = torch.device("cpu")
END_OF_TEXT = 256
SMALL = ["model={layers: 2, hidden: 32, ffn: 48, init_std: 0.2}", "train.seq_len=16"]


def text(index, length=16):
    """A random sample, in which about one token in six ends a document."""
    generator = np.random.default_rng(index)
    tokens = generator.integers(0, 256, length + 1)
    return np.where(generator.random(length + 1) < 1 / 6, END_OF_TEXT, tokens)


@contextmanager
def one_rank(*overrides, kernels_of_batches="torch"):
    settings = load_settings("toy", [*SMALL, *overrides])
    layout = Layout.of(settings, 1)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        join_world(dist.HashStore(), 0, 1, CPU, 60)
        split_world(layout, settings.run.seed, 60)
    try:
        with torch.compiler.set_stance("force_eager"):
            trainer = Trainer(settings, layout, "torch", CPU)
            state = ShardedState(trainer, settings.model)
            state.load_part("master", SeededWeights(settings.model, settings.run.seed).read)
            state.resume(0)
            corpus = SimpleNamespace(sample=text, end_of_text=END_OF_TEXT)
            batches = Batches(settings, layout, kernels_of_batches, corpus, CPU)
            yield SimpleNamespace(settings=settings, trainer=trainer, state=state, batches=batches)
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
