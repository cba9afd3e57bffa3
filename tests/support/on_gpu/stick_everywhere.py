"""Stops one GPU's stream at each point of a step in turn, and prints whom the watchdog blames.

The ranks are live, and use torch's NCCL backend. Arguments are overrides of the toy.
"""

import ctypes
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from outlast.launch.policy.hangs import judge_hang
from outlast.run.link.messages import Heartbeat, ProbeReply
from outlast.run.model.layout import Layout
from outlast.run.runtime.environment import training_environment, watch_environment
from outlast.run.settings import load_settings
from outlast.train.entry.imports import import_shared, import_training, run_imports

settings = load_settings("toy", sys.argv[2:])


class Gate:
    """Closes before a step's n-th call or wait: the stream stops there, and the host runs on."""

    def __init__(self):
        self.value, self.left, self.closed = ctypes.c_uint32(), None, False

    def arm(self, point):
        self.left, self.closed = point, False

    def before(self, method):
        def gated(log, *arguments, **options):
            if self.left == 0:
                self.close()
            self.left = self.left - 1 if self.left else None
            return method(log, *arguments, **options)

        return gated

    def close(self):
        wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        assert wait(None, ctypes.byref(self.value), self.value.value + 1, 0) == 0
        self.closed = True

    def open(self):
        self.value.value += 1


def serve(rank, store, steps, questions):
    run_imports(lambda: import_training("cuda"))
    import torch.distributed as dist

    from outlast.train.data.batches import Batches
    from outlast.train.metrics import Metrics
    from outlast.train.model.kernels import choose_kernels
    from outlast.train.setup.groups import claim_device, connect_groups, join_world, split_world
    from outlast.train.step import StepCost, StepFlags, all_reduce_step
    from outlast.train.trainer import Trainer
    from outlast.train.watch.collectives import CollectiveTracker
    from outlast.train.watch.probe import user_buffer_group

    gate = Gate()

    class GatedTracker(CollectiveTracker):
        _call, _wait = gate.before(CollectiveTracker._call), gate.before(CollectiveTracker._wait)

    log = GatedTracker()
    log.install()
    layout, kernels = Layout.of(settings, settings.ranks), choose_kernels(settings, "cuda")
    device = claim_device("cuda", rank)
    join_world(dist.FileStore(store, layout.ranks), rank, layout.ranks, device, 600)
    split_world(layout, 1, 600)
    connect_groups(layout, device)
    text = SimpleNamespace(sample=lambda _: np.arange(settings.train.seq_len + 1))
    batches = Batches(settings, layout, kernels, text, device)
    trainer = Trainer(settings, layout, kernels, device)

    def answer():
        while True:
            if questions.recv() == "open":
                gate.open()
                continue
            log.clock.poll()
            group = user_buffer_group(settings, rank)
            probed = ProbeReply(Heartbeat(1, "training", 30), log.report(), user_buffer_group=group)
            questions.send((probed, gate.closed))

    threading.Thread(target=answer, daemon=True).start()
    while True:
        gate.arm(steps.recv())
        loss = trainer.compute_gradients(batches.training(range(settings.train.global_batch)))
        trainer.update(0.0)
        gate.left = None  # the step's all-reduce is the last thing that anyone could wait for
        all_reduce_step(loss, StepFlags(), StepCost(), Metrics(dist.HashStore(), 1, device))
        steps.send("done")


class Ranks:
    def __init__(self, store):
        forking = multiprocessing.get_context("fork")
        self.steps, self.questions, self.processes = [], [], []
        for rank in range(settings.ranks):
            (steps, its_steps), (questions, its_questions) = forking.Pipe(), forking.Pipe()
            arguments = rank, store, its_steps, its_questions
            self.processes.append(forking.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            its_steps.close()
            self.steps.append(steps)
            self.questions.append(questions)

    def begin_step(self, stuck=None, point=None):
        for rank, steps in enumerate(self.steps):
            steps.send(point if rank == stuck else None)

    def end_step(self):
        for steps in self.steps:
            steps.recv()

    def probe(self):
        for questions in self.questions:
            questions.send("probe")
        return [questions.recv() for questions in self.questions]

    def are_asleep(self):
        tasks = (Path(f"/proc/{each.pid}/task") for each in self.processes)
        stats = (path.read_text() for folder in tasks for path in folder.glob("*/stat"))
        return all(stat.rpartition(")")[2].split()[0] == "S" for stat in stats)

    def standstill(self):
        """The ranks' answers, once no thread can run and three probes in a row agree."""
        seen = []
        while len(seen) < 3 or seen[-3:] != seen[-1:] * 3:
            time.sleep(0.01)
            if self.are_asleep():
                seen.append(self.probe())
        return seen[-1]


def verdicts(ranks, stuck):
    for point in itertools.count():
        ranks.begin_step(stuck, point)
        answers, closed = zip(*ranks.standstill(), strict=True)
        if closed[stuck]:
            ranks.questions[stuck].send("open")
        ranks.end_step()
        if not closed[stuck]:
            return
        per_node = settings.cluster.ranks_per_node
        verdict = judge_hang(dict(enumerate(answers)), {}, lambda r, n=per_node: str(r // n), 30)
        yield {"rank": verdict.rank, "nodes": verdict.nodes, "evidence": verdict.evidence}


os.environ.update(watch_environment(settings) | training_environment(settings, "cuda"))
run_imports(import_shared)
with tempfile.TemporaryDirectory() as folder:
    ranks = Ranks(f"{folder}/store")
    ranks.begin_step()
    ranks.end_step()
    found = {stuck: list(verdicts(ranks, stuck)) for stuck in json.loads(sys.argv[1])}
print("\n" + json.dumps(found))
