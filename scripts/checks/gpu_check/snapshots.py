"""What a snapshot's copy to the host costs the step that it runs beside."""

import os
from collections.abc import Callable, Iterator
from statistics import median
from types import SimpleNamespace

import torch

from outlast.run.checkpoint.snapshot import Counters, Snapshot
from outlast.run.link import messages as msg
from outlast.run.link.client import ControlClient
from outlast.run.settings import Settings
from outlast.run.system import linux
from outlast.train.checkpoint.staging import Stager
from outlast.train.checkpoint.state import ShardedState

from .models import our_trainer
from .results import Result, judged
from .timing import seconds_of

TARGET_SLOWDOWN = 0.01
_PAIRS = 4
# 30M parameters, which is what each of the 30B's 1,024 ranks snapshots.
_ONE_SHARE = {"layers": 2, "hidden": 1024, "ffn": 4032, "heads": 8, "kv_heads": 2}


class _OneSlot(ControlClient):
    """Lends memory of the kind that an agent does."""

    def __init__(self) -> None:
        super().__init__()
        self.assignment = SimpleNamespace(rank=0, config=SimpleNamespace(ranks=1, snapshots=False))
        self.descriptor = linux.memfd_create("snapshot")

    def send(self, message: msg.FromRank) -> None:
        if isinstance(message, msg.NeedSlots):
            os.posix_fallocate(self.descriptor, 0, message.bytes)
            self.receive(msg.Slots([f"/proc/self/fd/{self.descriptor}"], None, []))


def snapshot_cost(
    step: Callable[[], object], settings: Settings, device: torch.device
) -> Iterator[Result]:
    on_gpu = device.type == "cuda"
    model = settings.model.model_copy(update=_ONE_SHARE if on_gpu else {})
    trainer = our_trainer(settings.model_copy(update={"model": model}), device)
    state, client = ShardedState(trainer, model), _OneSlot()
    stager = Stager(state, client, device, lambda _: None)
    stager.wait()

    def snapshot(beside: Callable[[], object] = lambda: None) -> None:
        stager.stage(0, Counters(1, 1, 1), to_buddy=True, to_disk=False)
        beside()
        stager.wait()

    # The state changes behind a queue of work, so a copy that starts early takes old values.
    step()
    for tensor in state.tensors():
        tensor.normal_()
    snapshot()
    with open(client.descriptor, "rb", closefd=False) as file:
        stored = state.views(Snapshot(bytearray(file.read())))
    equal = all(map(torch.equal, stored, (tensor.cpu() for tensor in state.tensors())))
    size, alone = stager.header.size, median(seconds_of(snapshot, device) for _ in range(3))
    yield judged(
        "snapshot",
        equal,
        f"{size / 1e6:.0f} MB reach the host {'intact' if equal else 'CHANGED'} in "
        f"{alone * 1e3:.1f} ms ({size / alone / 1e9:.1f} GB/s)",
        bytes=size,
        seconds=alone,
    )

    pairs = [
        (seconds_of(step, device), seconds_of(lambda: snapshot(step), device))
        for _ in range(_PAIRS)
    ]
    slowdown = median(copying / plain for plain, copying in pairs) - 1
    yield judged(
        "snapshot cost",
        slowdown < TARGET_SLOWDOWN if on_gpu else None,
        f"{slowdown:+.2%} on a step of {pairs[0][0]:.2f} s; target under {TARGET_SLOWDOWN:.0%}",
        slowdown=slowdown,
        pairs=pairs,
    )
