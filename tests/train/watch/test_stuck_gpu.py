"""One GPU sticks at each point of a step in turn, and the verdict must name it.

Megatron's schedule gives each rank's calls. They are then played out by NCCL's rules: every host
has queued the whole step, and a GPU gets past a wait once all members have reached the operation.
"""

from support.one_rank import CPU, SMALL, text  # isort: skip

import functools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore

from outlast.launch.judgement.hangs import judge_hang
from outlast.run.layout import Layout
from outlast.run.link.messages import Beat, Probed
from outlast.run.settings import load_settings
from outlast.train.batches import Batches
from outlast.train.groups import split_world
from outlast.train.trainer import Trainer
from outlast.train.watch import traffic
from support.gpu_stream import Stream

RANKS = 4
# As in the 30B recipe, transfers, gathers and reductions are under way during the matmuls.
LAYOUT = [
    f"cluster.nodes={RANKS}",
    "model.layers=6",
    "parallel={pipeline: 2, virtual_stages: 3, bucket_size: 5000}",
    "train={global_batch: 8, micro_batch: 1}",
]


class Recording(traffic.TrafficLog):
    """Notes which operation the GPU has to complete before it reaches an event."""

    def __init__(self, stream):
        super().__init__()
        self.stream, self.needs, self.numbers = stream, {}, {}

    def _call(self, operation, call, group, *arguments):
        def as_nccl(*arguments):
            work = call(*arguments)
            return work if getattr(arguments[-1], "asyncOp", True) else None

        work = super()._call(operation, as_nccl, group, *arguments)
        if group.size() > 1:
            channel = self._channel(group, operation, arguments)
            if work is None:
                self.needs[len(self.stream.events)] = channel, channel.enqueued
            else:
                self.numbers[work] = channel, channel.enqueued
        return work

    def _wait(self, call, work):
        result = super()._wait(call, work)
        if work in self.numbers:
            self.needs[len(self.stream.events)] = self.numbers.pop(work)
        return result


def record(rank):
    """What the rank would report after each event of its second step, and what each one needs."""
    settings = load_settings("toy", [*SMALL, *LAYOUT])
    layout = Layout.of(settings, RANKS)
    dist.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
    try:
        with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
            patch.setattr(dist, "all_gather_object", functools.partial(all_agree, RANKS))
            split_world(layout, 1, 60)
            trainer = Trainer(settings, layout, "torch", CPU)
            batches = Batches(settings, layout, "torch", SimpleNamespace(sample=text), CPU)
            batch = batches.training(range(8))
            trainer.compute_gradients(batch)
            log = Recording(stream := Stream(patch))
            patch.setattr(traffic, "setattr", patch.setattr, raising=False)  # undoes `install`
            log.install()
            traffic._wrap(FakeWork, "wait", log._wait)
            trainer.compute_gradients(batch)
            dist.all_reduce(torch.zeros(1))
            reports = [log.report()]
            while stream.events:
                stream.reach(len(reports))
                log.clock.poll()
                reports.append(log.report())
            return reports, log.needs
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def all_agree(ranks, gathered, mine, **_):
    gathered[:] = [mine] * ranks


def standstill(recordings, stuck, last):
    """Each rank's report once no GPU can go on."""
    places = [0] * RANKS

    def report(rank):
        return recordings[rank][0][places[rank]]

    def can_go_on(rank):
        reports, needs = recordings[rank]
        if places[rank] == (last if rank == stuck else len(reports) - 1):
            return False
        channel, number = needs.get(places[rank] + 1, (None, 0))
        return not channel or all(
            any(each.channel == channel.name and each.started >= number for each in report(member))
            for member in channel.members
        )

    while moving := [rank for rank in range(RANKS) if can_go_on(rank)]:
        for rank in moving:
            places[rank] += 1
    return {rank: Probed(Beat(1, "training", 30), report(rank)) for rank in range(RANKS)}


@pytest.mark.slow
def test_a_gpu_that_sticks_between_any_two_operations_is_named():
    recordings = [record(rank) for rank in range(RANKS)]
    assert all(each.completed == each.enqueued for reports, _ in recordings for each in reports[-1])
    blamed = {}
    for stuck in (1, 2):
        reports, needs = recordings[stuck]
        for last in range(len(reports) - 1):
            if last + 1 not in needs:  # what comes next is its own work, not a wait
                answers = standstill(recordings, stuck, last)
                blamed[stuck, last] = judge_hang(answers, {}, str, 30).rank
    assert len(blamed) > 50
    assert {case: rank for case, rank in blamed.items() if rank != case[0]} == {}
