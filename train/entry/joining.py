"""A supervised process, from its start until it has its place in an attempt."""

import faulthandler
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from ...run.directory import RunDirectory
from ...run.link import messages as msg
from ...run.link.to_agent import AgentClient
from ...run.runtime.environment import allow_pinned_memory
from ...run.settings import Settings
from ...run.system.processes import die_with_parent
from ...run.system.software import rank_software
from ..failures import describe_failure
from .warming import warm

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_MAX_TRACEBACK = 20_000
_hosted_stores: list["TCPStore"] = []


def connect() -> AgentClient:
    die_with_parent()
    faulthandler.enable()
    allow_pinned_memory()
    return AgentClient()


def take_place(link: AgentClient, imports: Callable[[], object]) -> Settings:
    """Imports, waits for the assignment, and sets torchrun's variables to match it."""
    warm(imports)
    if link.local_rank == 0:  # now, since the files may be edited while a standby waits
        rank_software()
    assignment = link.await_assignment(_host_store() if link.local_rank == 0 else None)
    config, rank = assignment.config, assignment.rank
    settings = Settings.model_validate_json(config.settings)
    run, per_node = RunDirectory.of(settings), settings.cluster.ranks_per_node
    log = run.rank_log(config.attempt, rank)
    variables = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "GROUP_RANK": rank // per_node,
        "WORLD_SIZE": config.ranks,
        "ROLE_WORLD_SIZE": config.ranks,
        "GROUP_WORLD_SIZE": config.ranks // per_node,
        "MASTER_ADDR": config.store[0],
        "MASTER_PORT": config.store[1],
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": config.attempt - 1,
        # torch makes no folder for it, and the incident's does not exist yet.
        "TORCH_FR_DUMP_TEMP_FILE": log.with_name("flight-recorder-"),
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    print(f"attempt {config.attempt}, rank {rank}, on {assignment.node}, pid {os.getpid()}")
    return settings


def _host_store() -> int:
    """Opened while waiting, so that no rank has to retry. Each attempt gets a new one."""
    from torch.distributed import TCPStore

    address = os.environ[msg.LISTEN_ADDRESS]
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    descriptor = listener.detach()
    _hosted_stores.append(
        TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor)
    )
    return port


def report_failure(link: AgentClient, error: BaseException) -> NoReturn:
    """Stays alive afterwards: an exit would make every peer fail too, and muddy the evidence."""
    failed = describe_failure(error)
    failed.text = failed.text[-_MAX_TRACEBACK:]
    try:
        traceback.print_exception(error)
    finally:
        link.send(failed)
        wait_for_the_end()


def wait_for_the_end() -> NoReturn:
    while True:
        threading.Event().wait()
