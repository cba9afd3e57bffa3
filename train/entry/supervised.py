"""The main program of a rank that an agent started to train Outlast's own model."""

import os

from ...run.link.messages import DEVICE
from ...run.settings.kernels import WITHOUT_ENGINE
from .imports import import_training
from .joining import connect, join_attempt, report_failure, wait_to_be_killed


def main() -> None:
    client = connect()
    try:
        device = os.environ[DEVICE]
        may_use_engine = WITHOUT_ENGINE not in os.environ
        settings = join_attempt(client, lambda: import_training(device, may_use_engine))
        from torch.distributed import rendezvous

        from ..rank import train
        from ..watch.probe import RankMonitor

        store, _, _ = next(rendezvous("env://"))
        monitor = client.monitor = RankMonitor(client, settings)
        train(settings, client, store, monitor.collectives)
    except Exception as error:
        report_failure(client, error)
    wait_to_be_killed()


if __name__ == "__main__":
    main()
