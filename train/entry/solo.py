"""A rank under plain torchrun, with no supervisor and no agent."""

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
from .supervised import import_training
from .warming import warm

USAGE = "usage: torchrun … -m outlast.train CONFIG [key=value…]"


def main(arguments: Sequence[str]) -> int:
    configure_logging(times=not sys.stdout.isatty())
    try:
        _train(_settings(arguments))
    except UserError as error:
        log.error(error)
        return 2
    return 0


def _settings(arguments: Sequence[str]) -> Settings:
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
    import torch

    device, notice = choose_device(settings, torch.cuda.device_count())
    for name, value in training_environment(settings, device).items():
        os.environ.setdefault(name, value)
    # There are no log files here, so upstream's warnings would bury the progress lines.
    if not sys.warnoptions:
        import logging

        warnings.simplefilter("ignore")
        logging.getLogger("megatron").setLevel(logging.ERROR)
    import_training(device, may_use_engine(settings))
    return device, notice


def _train(settings: Settings) -> None:
    device, notice = warm(lambda: _import_training(settings))
    import torch.distributed as dist

    from ..rank import train
    from .solo_link import StandaloneClient

    shared, rank, _ = next(dist.rendezvous("env://"))
    # torchrun keeps its store over restarts, and the last attempt's addresses would hang this one.
    store = dist.PrefixStore(f"outlast/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", shared)
    link = StandaloneClient(settings, store, rank)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(link, "stop_requested", True))
    if not link.open(device, notice):
        return
    try:
        train(settings, link, store, None)
        link.finish()
    except Exception as error:
        link.fail(error)
        raise
    dist.barrier()
    dist.destroy_process_group()
