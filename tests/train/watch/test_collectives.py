"""The counters under NCCL's rules, where a call returns long before the GPU runs it.

Real groups and gloo are covered by the supervisor's tests. Here the GPU is stood in for.
"""

import json

import pytest
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from outlast.train.watch import flight_recorder
from outlast.train.watch.collectives import _COLLECTIVES, CollectiveTracker
from support.gpu_stream import Stream


class Group:
    group_name, group_desc = "3", "DATA"

    def size(self):
        return 128


class Work:
    pass


@pytest.fixture
def gpu(monkeypatch):
    return Stream(monkeypatch, device=5)


def counts(log):
    log.clock.poll()
    (traffic,) = log.report()
    return traffic.enqueued, traffic.started, traffic.completed, traffic.waiting


def test_the_host_runs_ahead_and_the_counts_follow_the_gpu(gpu):
    log, work = CollectiveTracker(), Work()
    log._call("allreduce", lambda group: None, Group())  # synchronous: NCCL gives no handle
    log._call("reduce_scatter", lambda group: work, Group())
    log._wait(lambda work: True, work)
    assert counts(log) == (2, 0, 0, False)
    gpu.reach(1)
    assert counts(log) == (2, 1, 0, True)
    assert log.report()[0].operation == "allreduce"
    gpu.reach(2, 3)
    assert counts(log) == (2, 2, 1, False)  # under way, beside whatever the GPU computes
    gpu.reach(4)
    assert counts(log) == (2, 2, 1, True)
    gpu.reach(5)
    assert counts(log) == (2, 2, 2, False)


def test_a_host_that_is_connecting_a_group_waits_for_its_members(gpu):
    log, seen = CollectiveTracker(), []

    def connect(group):
        gpu.reach(1)
        seen.append(counts(log))
        return Work()

    log._call("allgather", connect, Group())
    assert seen == [(1, 1, 0, True)]
    assert counts(log) == (1, 1, 0, False)


def test_events_are_reused_and_read_on_their_own_device(gpu):
    log = CollectiveTracker()
    for call in range(100):
        log._call("allreduce", lambda group: None, Group())
        gpu.reach(2 * call, 2 * call + 1)
        assert counts(log) == (call + 1, call + 1, call + 1, False)
    assert (gpu.made, set(gpu.chosen_devices)) == (3, {5})


def test_busy_time_is_the_gpus_step_less_its_waits(gpu):
    log = CollectiveTracker()
    for step in range(9):
        log.begin_step()
        log._call("allreduce", lambda group: None, Group())
        log.end_step()
        gpu.reach(*(10 * step + at for at in (0, 2, 7, 8)))
    log.clock.poll()
    assert log.busy_seconds == 3


def test_every_collective_that_torch_has_is_counted():
    counted = {name for name in dir(dist.ProcessGroup) if _COLLECTIVES.fullmatch(name)}
    assert {"allreduce", "allreduce_coalesced", "broadcast", "barrier", "allgather"} <= counted
    assert {
        name for name in dir(dist.ProcessGroup) if "gather" in name or "scatter" in name
    } <= counted


def test_the_private_names_exist():
    assert dist.ProcessGroup._start_coalescing and dist.ProcessGroup._end_coalescing
    assert "version" in json.loads(flight_recorder.dump())
    assert hasattr(c10d, "_dump_nccl_trace_json") or not dist.is_nccl_available()
