"""`python -m outlast.train.entry.torchrun RANKS MODULE [ARG…]`: a node's torchrun.

It only starts the ranks. They learn their places later from the agent, which also ends them.
"""

import os
import sys
from importlib import import_module

from ...run.processes import die_with_parent
from .warming import warm


def main(ranks: str, *command: str) -> None:
    die_with_parent()
    warm(lambda: import_module("torch.distributed.run"))
    from torch.distributed import run

    # torchrun's usual stores listen on every interface. A file in memory listens on none.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    rendezvous = os.memfd_create("rendezvous")
    options = {
        "nproc-per-node": ranks,
        "max-restarts": "0",
        # Seldom, so that the agent can read a dead rank's exit status before it is reaped.
        "monitor-interval": "2",
        "rdzv-backend": "c10d",
        "rdzv-conf": "store_type=file",
        "rdzv-endpoint": f"/proc/self/fd/{rendezvous}",
        "local-addr": "127.0.0.1",
        "log-dir": os.devnull,
    }
    run.main([*(f"--{name}={value}" for name, value in options.items()), "--module", *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
