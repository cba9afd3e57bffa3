"""`python -m outlast.train.entry.torchrun RANKS [SCRIPT [ARG…]]`: a node's torchrun.

It only starts the ranks. They learn their places later from the agent, which also ends them. Two
things shorten a restart:

- The ranks are forks of this process, so a node imports torch once and not once per rank.
- Before it starts them, it leaves a fork server: a sleeping copy of itself with its imports done,
  which the agent wakes to be the next torchrun.
"""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from importlib import import_module

import msgspec

from ...run.link import messages as msg
from ...run.link.framing import LENGTH, body_length, frame
from ...run.system import linux
from ...run.system.processes import die_with_parent, name_process
from . import supervised
from .imports import import_shared, run_imports

_CUDA_STARTED = "OUTLAST_CUDA_STARTED"
_UNFORKABLE = "torchrun starts CUDA here, so ranks cannot be forked, and restart more slowly"
_CUDA_ERROR_NOT_INITIALIZED = 3
_is_rank = False


def main(ranks: str, *script: str) -> None:
    die_with_parent()
    fork = os.environ.pop(msg.FORK_RANKS, None) is not None
    warning = _UNFORKABLE if os.environ.pop(_CUDA_STARTED, None) else None
    if fork:
        run_imports(import_shared)
        # No earlier check will do, since torchrun's own code runs up to the fork. Nor will a later
        # one: the driver tells a forked process that CUDA has not started.
        os.register_at_fork(before=_start_again_if_unforkable)
    else:
        run_imports(lambda: import_module("torch.distributed.run"))
    # A fork server carries on from here when it is woken, and first leaves one of its own.
    while _start_fork_server(warning):
        pass
    _start_ranks(ranks, script, fork)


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
        elastic_launch(config, _become_rank)()
    else:
        elastic_launch(config, python)(*arguments)


def _become_rank() -> None:
    """Runs a forked rank. Like any other, it has its own session and not torchrun's handlers."""
    global _is_rank
    _is_rank = True
    os.setsid()
    name_process("outlast-rank")
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    supervised.main()


def _start_again_if_unforkable() -> None:
    """Replaces this process by a torchrun that gives each rank an interpreter, if CUDA has started.

    A fork of it could not use a GPU.
    """
    if not _is_rank and cuda_has_started():
        os.execve(sys.executable, sys.orig_argv, os.environ | {_CUDA_STARTED: "1"})


def cuda_has_started() -> bool:
    """Asks the driver and not torch, since any library may have started CUDA in this process."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    status: int = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status != _CUDA_ERROR_NOT_INITIALIZED


def _start_fork_server(warning: str | None) -> bool:
    """Forks a fork server. Returns False at once in this process, and True in that, once woken."""
    agent = os.getppid()
    # It forks twice and the middle process exits, so the agent adopts the server, which then
    # outlives this torchrun.
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    die_with_parent()
    name_process("outlast-reserve")
    if os.getppid() != agent or not (wake := _wait_for_wake(warning)):
        os._exit(0)
    name_process("torchrun")
    os.environ.pop(msg.STANDBY, None)
    os.environ.update(wake.environment)
    return True


def _wait_for_wake(warning: str | None) -> msg.Wake | None:
    """Announces the fork server to the agent, and sleeps. Gives None if the agent has gone."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as agent:
        agent.connect("\0" + os.environ[msg.AGENT_SOCKET])
        agent.sendall(frame(msg.ForkServerReady(warning)))
        # Until the agent knows of the server, it has to die with its torchrun's process group.
        os.setsid()
        if prefix := agent.recv(LENGTH.size, socket.MSG_WAITALL):
            body = agent.recv(body_length(prefix), socket.MSG_WAITALL)
            return msgspec.json.decode(body, type=msg.Wake)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
