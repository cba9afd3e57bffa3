"""The script that is measured: `job.py MODE FOLDER GIGABYTES`, under Outlast or torchrun.

Rank 0 appends what it measures to FOLDER/records, as JSON lines.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

WIDTH = 1024
BYTES_A_WEIGHT = 12  # with Adam's two moments
KILLED_EVERY = 3


class Job:
    """A stack of square layers, with AdamW, under DDP if there are several ranks."""

    def __init__(self, folder: Path, gigabytes: float) -> None:
        self.folder = folder
        self.began = time.time()
        self.on_gpu = torch.cuda.is_available()
        self.device = torch.device("cpu")
        if self.on_gpu:
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
        else:
            torch.set_num_threads(1)
        dist.init_process_group("cpu:gloo,cuda:nccl" if self.on_gpu else "gloo")
        self.saving_group = dist.new_group(backend="gloo")
        torch.manual_seed(0)
        layers = max(1, round(gigabytes * 1e9 / BYTES_A_WEIGHT / WIDTH**2))
        self.model = torch.nn.Sequential(
            *(torch.nn.Linear(WIDTH, WIDTH, device=self.device) for _ in range(layers))
        )
        if dist.get_world_size() > 1:
            self.model = DistributedDataParallel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.batch = torch.randn(8192 if self.on_gpu else 32, WIDTH, device=self.device)
        self.staging = None

    def step(self) -> float:
        self.optimizer.zero_grad(set_to_none=False)
        loss = (self.model(self.batch) - self.batch).square().mean()
        loss.backward()
        if self.staging:
            self.staging.result()
        self.optimizer.step()
        return loss.item()

    def tensors(self) -> list[torch.Tensor]:
        moments = (each for state in self.optimizer.state.values() for each in state.values())
        return [each.detach() for each in (*self.model.parameters(), *moments)]

    def state(self) -> dict:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def async_save(self, name: str, **options):
        path = self.folder / name
        return dcp.async_save(
            self.state(), checkpoint_id=path, process_group=self.saving_group, **options
        )

    def tracker(self):
        from outlast.run.api import Tracker

        return Tracker(state={"model": self.model, "optimizer": self.optimizer})

    def record(self, **fields) -> None:
        if dist.get_rank() == 0:
            with (self.folder / "records").open("a") as file:
                print(json.dumps(fields), file=file)


def time_saves(job: Job, rounds: int, window: int, methods: list[str]) -> None:
    """Times each method's save with the `window` steps after it. The methods take turns.

    Outlast's settings make it save at the start of its own turns, and at no other step.
    """
    from outlast.run.link.client import AgentClient

    tracker, client = job.tracker(), AgentClient.current
    tracker.restore()
    step, loss = 0, job.step()
    size = sum(each.nbytes for each in job.tensors())
    copies = [torch.zeros(t.shape, dtype=t.dtype, pin_memory=job.on_gpu) for t in job.tensors()]
    stager = DefaultStager(StagingOptions(job.on_gpu, False, True, job.on_gpu))
    for turn in range(rounds * len(methods)):
        method, writing = methods[turn % len(methods)], None
        began = time.perf_counter()
        if method == "copy":
            for copy, tensor in zip(copies, job.tensors(), strict=True):
                copy.copy_(tensor, non_blocking=True)
            torch.get_device_module(job.device).synchronize()
        elif method == "async_save":
            writing = job.async_save("saved")
        elif method == "tuned":
            response = job.async_save("saved", async_stager=stager)
            job.staging, writing = response.staging_completion, response.upload_completion
        for index in range(window):
            if step:
                tracker.step(step, loss)
            if not index:
                in_call = time.perf_counter() - began
            step, loss = step + 1, job.step()
        job.record(method=method, in_call=in_call, seconds=time.perf_counter() - began, bytes=size)
        with tracker.pause():  # what is left of the writing is not counted
            if writing:
                writing.result()
                shutil.rmtree(job.folder / "saved", ignore_errors=True)
            while client.buddy_is_behind or client.slots_being_written:
                time.sleep(0.01)
            dist.barrier(job.saving_group)
    stager.close()
    await_kill(job)


def await_kill(job: Job) -> None:
    """Waits where the newest step is safe, so that a restart has nothing to do again."""
    dist.barrier(job.saving_group)
    job.record(waiting=os.getpid())
    time.sleep(600)


def first_step(job: Job, restored_step: int, built: float) -> float:
    restored = time.time()
    loss = job.step()
    times = [job.began, built, restored, time.time()]
    job.record(restored_step=restored_step, times=times)
    return loss


def restart_with_outlast(job: Job) -> None:
    from outlast.run.link.client import AgentClient

    built, tracker = time.time(), job.tracker()
    start = tracker.restore()
    tracker.step(start + 1, first_step(job, start, built))
    for step in range(start + 2, start + KILLED_EVERY + 1):
        tracker.step(step, job.step())
    with tracker.pause():
        while AgentClient.current.buddy_is_behind:
            time.sleep(0.01)
        await_kill(job)


def restart_with_torchrun(job: Job) -> None:
    built = time.time()
    start = max((int(each.parent.name) for each in job.folder.glob("*/.metadata")), default=0)
    if start:
        state = job.state()
        dcp.load(state, checkpoint_id=job.folder / str(start))
        set_state_dict(
            job.model,
            job.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
    first_step(job, start, built)
    for _ in range(KILLED_EVERY - 1):
        job.step()
    job.async_save(str(start + KILLED_EVERY)).result()
    shutil.rmtree(job.folder / str(start), ignore_errors=True)
    await_kill(job)


if __name__ == "__main__":
    mode, folder, gigabytes, *rest = sys.argv[1:]
    job = Job(Path(folder), float(gigabytes))
    if mode == "saves":
        time_saves(job, int(rest[0]), int(rest[1]), rest[2:])
    else:
        {"outlast": restart_with_outlast, "torchrun": restart_with_torchrun}[mode](job)
