"""Many short runs, their ranks forked from one process: importing costs more than a toy's steps."""

import gc
import json
import os
import subprocess
import sys
import time
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import wait
from pathlib import Path

from outlast.run.errors import UserError
from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.runtime.environment import training_environment
from outlast.run.system.processes import die_with_parent
from outlast.train.entry.imports import import_training


def train_in_turn(runs, folder, program=("-m", __name__)):
    """Each run is a number of ranks and overrides of `toy`. A used run.dir resumes."""
    plan = folder / "runs.json"
    plan.write_text(json.dumps(runs))
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(Path(__file__).parents[1]),
        **training_environment(resolve_settings("toy"), "cpu"),
    }
    with (folder / "ranks.log").open("w") as log:
        command = [sys.executable, *program, plan]
        ended = subprocess.run(command, env=environment, stdout=log, stderr=log)
    assert ended.returncode == 0, (folder / "ranks.log").read_text()[-8000:]


def _settings(ranks, overrides):
    """The rules see one replica, so that the batch need not divide: as after a shrink."""
    for replica in range(1, ranks + 1):
        try:
            settings = resolve_settings("toy", [*overrides, f"cluster.ranks_per_node={replica}"])
        except UserError:
            if replica == ranks:
                raise
        else:
            break
    cluster = settings.cluster.model_copy(update={"ranks_per_node": ranks})
    return settings.model_copy(update={"cluster": cluster})


def _train(store_path, rank, settings, callbacks):
    import torch.distributed as dist

    from outlast.train.entry.standalone_client import StandaloneClient
    from outlast.train.rank import train

    die_with_parent()
    os.environ["LOCAL_RANK"] = str(rank)
    store = dist.FileStore(str(store_path))
    client = StandaloneClient(settings, store, rank)
    assert client.open("cpu", None)
    client.assignment.config.faults += range(len(settings.faults))  # delays need no supervisor
    train(settings, client, store, None, callbacks)
    client.finish()
    dist.barrier()


def main(plan, callbacks=()):
    die_with_parent()
    gc.disable()
    import_training("cpu")
    import_module("outlast.train.entry.standalone_client")
    import_module("outlast.train.setup.peak")._MEASURE_SECONDS = 0  # no test here reads the MFU
    gc.freeze()
    for number, (ranks, overrides) in enumerate(json.loads(plan.read_text())):
        began, store = time.perf_counter(), plan.with_name(f"store-{number}")
        settings = _settings(ranks, ["train.device=cpu", *overrides])
        children = [
            get_context("fork").Process(target=_train, args=(store, rank, settings, callbacks))
            for rank in range(ranks)
        ]
        for child in children:
            child.start()
        running = {child.sentinel: child for child in children}
        while running:
            child = running.pop(wait(running)[0])
            child.join()
            if child.exitcode:
                print(f"failed: {overrides}", flush=True)
                os._exit(1)  # the others die with this process
        print(f"{time.perf_counter() - began:.1f} s on {ranks}: {overrides}", flush=True)
    os._exit(0)  # unloading torch takes seconds


if __name__ == "__main__":
    main(Path(sys.argv[1]))
