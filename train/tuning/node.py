"""Forks this node's ranks of a trial, and ends them all as soon as one has failed."""

import multiprocessing
import os
import select
import signal
import sys
import time
import traceback
from pathlib import Path

from ...run.errors import UserError
from ...run.runtime.environment import allow_pinned_memory, training_environment, watch_environment
from ...run.settings import Settings
from ...run.settings.kernels import may_use_engine
from ...run.system import linux
from ...run.system.processes import die_with_parent
from ...run.tuning.record import Outcome
from ...run.tuning.trial_files import Failure, Order, TrialFiles
from ...run.user_code.copies import import_from_copies
from ..entry.imports import import_shared, import_training, run_imports

_FAILED = 113


def run_node(files: TrialFiles) -> int:
    """Runs the ranks in the environment that a real run would give them. Gives the exit status."""
    die_with_parent()
    order = files.order()
    settings = Settings.model_validate(order.settings)
    defaults = watch_environment(settings) | training_environment(settings, order.device)
    os.environ.update(defaults | dict(os.environ))
    allow_pinned_memory()
    if order.modules:
        import_from_copies(Path(order.modules))
    # Importing Megatron starts CUDA, which a fork could then not use.
    run_imports(import_shared if order.device == "cuda" else lambda: import_training("cpu"))

    node = os.environ["SLURMD_NODENAME"] if order.nodes else ""
    count = settings.cluster.ranks_per_node if order.nodes else settings.ranks
    first = order.nodes.index(node) * count if order.nodes else 0
    fork, running = multiprocessing.get_context("fork"), {}
    store = linux.memfd_create("store")
    for local in range(count):
        cores = order.cores[node][local] if node in order.cores else None
        arguments = files, order, settings, first + local, local, cores, store
        process = fork.Process(target=_rank, args=arguments)
        process.start()
        assert process.pid
        # Not its sentinel, which a rank's own children would hold open.
        running[linux.pidfd_open(process.pid)] = first + local, process
    failed = False
    while running and not failed:
        for descriptor in select.select(running, [], [])[0]:
            rank, process = running.pop(descriptor)
            process.join()
            if status := process.exitcode:
                failed = True
                if status != _FAILED:
                    files.write_failure(rank, Failure("died", _describe_exit(rank, status), 0))
    for _, process in running.values():
        process.kill()
    for _, process in running.values():
        process.join()  # so that the next trial finds the GPUs' memory free
    return int(failed)


def _describe_exit(rank: int, status: int) -> str:
    how = f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else None
    return f"rank {rank} {how or f'exited with status {status}'}"


def _rank(
    files: TrialFiles,
    order: Order,
    settings: Settings,
    rank: int,
    local_rank: int,
    cores: list[int] | None,
    store: int,
) -> None:
    die_with_parent()
    os.environ["LOCAL_RANK"] = str(local_rank)
    status = 0
    try:
        if cores:
            os.sched_setaffinity(0, cores)
        import_training(order.device, may_use_engine(settings))
        from .rank import run_trial

        run_trial(files, order, settings, rank, store)
    except Exception as error:
        traceback.print_exc()
        said = str(error) if isinstance(error, UserError) else _summary(error, rank)
        files.write_failure(rank, Failure(_outcome_of(error), said, time.time()))
        status = _FAILED
    sys.stdout.flush()
    os._exit(status)  # tearing communicators down can hang, and nothing here needs it


def _summary(error: Exception, rank: int) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"rank {rank}: {type(error).__name__}: {first_line[:200]}"


def _outcome_of(error: BaseException) -> Outcome:
    import torch

    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "out_of_memory"
    if error.__cause__ and _outcome_of(error.__cause__) == "out_of_memory":
        return "out_of_memory"
    return "refused" if isinstance(error, UserError) else "died"
