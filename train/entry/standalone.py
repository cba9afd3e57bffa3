"""The main program of a rank under plain torchrun, with no supervisor and no agent."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from ...run.errors import UserError
from ...run.link.messages import Device
from ...run.pretrained.resolving import resolve_settings
from ...run.runtime.devices import choose_device
from ...run.runtime.environment import training_environment
from ...run.settings import Settings
from ...run.settings.kernels import may_use_engine
from ...run.system.logs import configure_logging, log
from .imports import import_training, run_imports

USAGE = "usage: torchrun … -m outlast.train CONFIG [key=value…]"


def main(arguments: Sequence[str]) -> int:
    """Trains, and gives the exit status."""
    configure_logging(times=not sys.stdout.isatty())
    try:
        _train(_settings(arguments))
    except UserError as error:
        log.error(error)
        return 2
    return 0


def _settings(arguments: Sequence[str]) -> Settings:
    """Loads the settings, with the cluster's shape taken from torchrun."""
    if not arguments or "LOCAL_WORLD_SIZE" not in os.environ:
        raise UserError(USAGE)
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ["WORLD_SIZE"]) // per_node
    cluster = f"cluster={{nodes: {nodes}, ranks_per_node: {per_node}, spares: 0, min_nodes: null}}"
    settings = resolve_settings(arguments[0], [*arguments[1:], cluster])
    if settings.faults:
        raise UserError("faults: only `outlast run` can recover from them. Try faults=[].")
    return settings


def _import_training(settings: Settings) -> tuple[Device, str | None]:
    """Chooses the device and imports for it. Also gives a notice if that is not a GPU."""
    import torch

    device, notice = choose_device(settings, torch.cuda.device_count())
    for name, value in training_environment(settings, device).items():
        os.environ.setdefault(name, value)
    # There are no log files here, so upstream's warnings would bury the progress lines.
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        logging.getLogger("megatron").setLevel(logging.ERROR)
    import_training(device, may_use_engine(settings))
    return device, notice


def _train(settings: Settings) -> None:
    device, notice = run_imports(lambda: _import_training(settings))
    import torch.distributed as dist

    from ..rank import train
    from .standalone_client import StandaloneClient

    shared, rank, _ = next(dist.rendezvous("env://"))
    # torchrun keeps its store over restarts, and the last attempt's addresses would hang this one.
    store = dist.PrefixStore(f"outlast/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", shared)
    client = StandaloneClient(settings, store, rank)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: client.request_stop())
    if not client.open(device, notice):
        return
    try:
        train(client.in_force(settings), client, store, None)
        client.finish()
    except Exception as error:
        client.fail(error)
        raise
    dist.barrier()
    dist.destroy_process_group()
