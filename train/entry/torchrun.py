"""`python -m outlast.train.entry.torchrun RANKS [SCRIPT [ARG…]]`: a node's torchrun.

It only starts the ranks. They learn their places later from the agent, which also ends them.
"""

import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from ...run.link.messages import FORK_RANKS
from ...run.system import linux
from ...run.system.processes import die_with_parent
from . import forking
from .reserve import leave_reserve
from .warming import warm

_CUDA_STARTED = "OUTLAST_CUDA_STARTED"
_UNFORKABLE = "torchrun starts CUDA here, so ranks cannot be forked, and restart more slowly"


def main(ranks: str, *script: str) -> None:
    die_with_parent()
    fork = os.environ.pop(FORK_RANKS, None) is not None
    warning = _UNFORKABLE if os.environ.pop(_CUDA_STARTED, None) else None
    warm(forking.import_shared if fork else partial(import_module, "torch.distributed.run"))
    if fork:
        forking.guard_forks(_start_again_unforked)
    # The reserve carries on from here when it is woken, and first leaves one of its own.
    while leave_reserve(warning):
        pass
    _start_ranks(ranks, script, fork)


def _start_again_unforked() -> None:
    """Replaces this process by a torchrun that gives each rank an interpreter of its own."""
    os.execve(sys.executable, sys.orig_argv, os.environ | {_CUDA_STARTED: "1"})


def _start_ranks(ranks: str, script: Sequence[str], fork: bool) -> None:
    from torch.distributed import run
    from torch.distributed.launcher.api import elastic_launch

    # torchrun's usual stores listen on every interface. A file in memory listens on none.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    rendezvous = linux.memfd_create("rendezvous")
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
        "start-method": "fork",
    }
    module = [f"{__package__}.script", *script] if script else [f"{__package__}.supervised"]
    flags = [f"--{name}={value}" for name, value in options.items()]
    config, python, arguments = run.config_from_args(run.parse_args([*flags, "--module", *module]))
    if fork:
        elastic_launch(config, forking.become_rank)()
    else:
        elastic_launch(config, python)(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
