"""A supervised process, from its start until it has its place in an attempt."""

import faulthandler
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ...run.directory import RunDirectory
from ...run.link import messages as msg
from ...run.link.client import AgentClient
from ...run.runtime.environment import allow_pinned_memory
from ...run.settings import Settings
from ...run.system.logs import configure_logging, log
from ...run.system.processes import die_with_parent
from ...run.system.software import rank_software
from ...run.user_code.copies import COPIES, import_from_copies
from ..failures import describe_failure
from .imports import run_imports

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_MAX_TRACEBACK = 20_000
_hosted_stores: list["TCPStore"] = []


def connect() -> AgentClient:
    """Prepares the process and connects to its agent. A supervised rank calls it first."""
    die_with_parent()
    configure_logging(times=True)
    faulthandler.enable()
    allow_pinned_memory()
    if copies := os.environ.pop(COPIES, None):
        import_from_copies(Path(copies))
    return AgentClient()


def join_attempt(client: AgentClient, imports: Callable[[], object]) -> Settings:
    """Does the imports, and waits for a place in an attempt, which for a standby may be days.

    It then sets torchrun's variables to match that place, and sends all output to the rank's log.
    """
    run_imports(imports)
    if client.local_rank == 0:  # now, since the files may be edited while a standby waits
        rank_software()
    assignment = client.await_assignment(_host_store() if client.local_rank == 0 else None)
    config, rank = assignment.config, assignment.rank
    settings = Settings.model_validate_json(config.settings)
    per_node = settings.cluster.ranks_per_node
    log_file = RunDirectory.of(settings).rank_log(config.attempt, rank)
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
        # It goes beside the log: torch makes no folder, and the incident has none yet.
        "TORCH_FR_DUMP_TEMP_FILE": log_file.with_name("flight-recorder-"),
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with log_file.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    log.info(f"attempt {config.attempt}, rank {rank}, on {assignment.node}, pid {os.getpid()}")
    return settings


def _host_store() -> int:
    """Opens a store that the coming attempt may use for its rendezvous, and gives its port.

    It is opened ahead of the assignment, so that no rank has to retry its connection.
    """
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


def report_failure(client: AgentClient, error: BaseException) -> NoReturn:
    """Logs the error, tells the agent, and waits to be killed.

    An exit would make every peer fail too, and hide which rank was the cause.
    """
    failed = describe_failure(error)
    failed.text = failed.text[-_MAX_TRACEBACK:]
    try:
        traceback.print_exception(error)
    finally:
        client.send(failed)
        wait_to_be_killed()


def wait_to_be_killed() -> NoReturn:
    while True:
        threading.Event().wait()
