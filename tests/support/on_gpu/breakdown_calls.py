"""Trains the toy with these overrides, and prints what each step asks of the GPU."""

import json
import os
import sys
from collections import Counter
from contextlib import contextmanager

import torch.distributed as dist
from emulated_gpu import calls

from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.runtime.environment import training_environment
from outlast.train.entry.imports import import_training

settings = resolve_settings("toy", sys.argv[1:])
os.environ.update(training_environment(settings, "cuda"), LOCAL_RANK="0")
import_training("cuda", False)

from outlast.train.callbacks.base import Callback  # noqa: E402
from outlast.train.entry.standalone_client import StandaloneClient  # noqa: E402
from outlast.train.rank import train  # noqa: E402

counts = {}


class Counting(Callback):
    @contextmanager
    def around_step(self, step):
        with calls.recording() as seen:
            yield
        counts[step.number] = Counter(call.kind for call in seen)


store = dist.HashStore()
client = StandaloneClient(settings, store, 0)
assert client.open("cuda", None)
train(settings, client, store, None, [lambda _: Counting()])
client.finish()
dist.destroy_process_group()
print(json.dumps(counts))
