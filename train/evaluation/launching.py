"""Starts this node's ranks of an evaluation, and waits for them.

They are forked, so they share the imports and the checkpoint that this process has verified.
"""

import json
import logging
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from ...run.checkpoint.snapshot import Damaged
from ...run.errors import UserError
from ...run.evaluation.layout import Machine
from ...run.runtime.environment import allow_pinned_memory, training_environment
from ...run.settings.kernels import may_use_engine
from ...run.system.files import write_atomically
from ...run.system.processes import die_with_parent
from ..entry.imports import import_shared, import_training, run_imports
from .job import EvaluationJob

_MEETING_TIME = timedelta(hours=1)


@dataclass(frozen=True)
class Place:
    """This node's place among those that evaluate together."""

    node: int = 0
    nodes: int = 1
    store: tuple[str, int] | None = None
    """Where the first node listens for the others. One node by itself opens no such port."""


class RankFailed(Exception):
    """A rank has crashed, through no mistake in the command."""


def inspect_machine(nodes: int, use_gpus: bool) -> Machine:
    """Describes this node without starting CUDA, which a forked rank could then not use."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # or it warns at each fork
    gpus, memory = torch.cuda.device_count() if use_gpus else 0, 0
    if gpus:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            memory = child.submit(_gpu_memory).result()
    return Machine(nodes, gpus, memory, psutil.virtual_memory().available)


def _gpu_memory() -> int:
    return int(torch.cuda.get_device_properties(0).total_memory)


def run_ranks(job: EvaluationJob, place: Place) -> dict[str, float]:
    """Gives each set's loss. The job's `run.dir` must be an empty folder of this node's own."""
    scratch = Path(job.settings.run.dir)
    _prepare_process(job, place)
    ranks = job.settings.cluster.ranks_per_node
    try:
        start_processes(_rank, (job, place, scratch), ranks, daemon=True, start_method="fork")
    except ProcessException as error:
        if (scratch / "refusal").exists():
            raise UserError((scratch / "refusal").read_text()) from None
        raise RankFailed(str(error).strip()) from None
    losses: dict[str, float] = json.loads((scratch / "losses").read_bytes())
    return losses


def _prepare_process(job: EvaluationJob, place: Place) -> None:
    """Sets the ranks' environment, and imports all that can be imported before a fork."""
    for name, value in training_environment(job.settings, job.device).items():
        os.environ.setdefault(name, value)
    if place.nodes == 1:
        os.environ |= {f"{library}_SOCKET_IFNAME": "lo" for library in ("GLOO", "NCCL")}
    warnings.simplefilter("ignore")
    for library in ("megatron", "torch.utils.cpp_extension", "torch.multiprocessing.spawn"):
        logging.getLogger(library).setLevel(logging.ERROR)
    allow_pinned_memory()
    run_imports(import_shared if job.device == "cuda" else lambda: import_training("cpu"))


def _rank(local_rank: int, job: EvaluationJob, place: Place, scratch: Path) -> None:
    die_with_parent()
    os.dup2(2, 1)  # standard output is for the result alone
    per_node = job.settings.cluster.ranks_per_node
    rank = place.node * per_node + local_rank
    torch.set_num_threads(max(torch.get_num_threads() // per_node, 1))
    import_training(job.device, may_use_engine(job.settings))
    from .rank import evaluate

    try:
        store: dist.Store
        if place.store:
            host, port = place.store
            store = dist.TCPStore(host, port, is_master=rank == 0, timeout=_MEETING_TIME)
        else:
            store = dist.FileStore(str(scratch / "store"), per_node)
        losses = evaluate(job, store, rank)
    except (UserError, Damaged) as error:
        why = "the checkpoint changed while it was read: " if isinstance(error, Damaged) else ""
        write_atomically(scratch / "refusal", f"{why}{error}".encode(errors="backslashreplace"))
        raise
    if local_rank == 0:
        write_atomically(scratch / "losses", json.dumps(losses).encode())
