"""The `local` scheduler: each node is an agent process on this machine, on loopback."""

import asyncio
import contextlib
import os
import subprocess
import sys

from ..run.directory import RunDirectory
from ..run.errors import UserError
from ..run.settings import Settings
from .channel import Address
from .health.gpus import visible_gpus
from .protocol import SECRET
from .scheduler import StartReport

_EXIT_SECONDS = 10.0


class LocalScheduler:
    """A `Scheduler` whose nodes are named node0, node1 and so on, and that has no job to end."""

    host = "127.0.0.1"
    real_nodes = False
    job = None
    spare_jobs = None

    def __init__(self, settings: Settings) -> None:
        cluster = settings.cluster
        self.nodes = [f"node{index}" for index in range(cluster.nodes + cluster.spares)]
        for index, fault in enumerate(settings.faults):
            if fault.node is not None and fault.node not in self.nodes:
                raise UserError(
                    f"faults[{index}].node={fault.node}: the last node is {self.nodes[-1]}. "
                    "Try node: node0, or faults=[] for none."
                )
        self._run = RunDirectory.of(settings)
        # NCCL refuses two ranks on one GPU, so the nodes share out the machine's.
        self._gpus = visible_gpus()
        self.gpus_per_node = min(len(self._gpus) // len(self.nodes), cluster.ranks_per_node)
        self._agents: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, supervisor: Address, secret: bytes) -> None:
        self._supervisor = supervisor
        self._secret = secret
        for node in self.nodes:
            self.revive(node)

    def revive(self, node: str) -> None:
        first = self.nodes.index(node) * self.gpus_per_node
        own = self._gpus[first : first + self.gpus_per_node]
        environment = {
            **os.environ,
            SECRET: self._secret.hex(),
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in own),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            # A torch.py or outlast/ in the working folder must not shadow the real ones.
            "PYTHONSAFEPATH": "1",
        }
        command = [sys.executable, "-m", "outlast.launch.agent", node, *map(str, self._supervisor)]
        self._run.node_log(node).parent.mkdir(exist_ok=True)
        with self._run.node_log(node).open("ab") as log:
            self._agents[node] = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the supervisor alone.
            )

    def has_exited(self, node: str) -> bool:
        return self._agents[node].poll() is not None

    def agents_joined(self) -> None:
        """Does nothing, since no agent here depends on another."""

    def start_report(self) -> StartReport:
        return StartReport()

    def fence(self, node: str) -> None:
        """Kills the node's agent, and with it its torchrun and ranks."""
        self._agents[node].kill()

    async def close(self) -> None:
        for agent in self._agents.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(agent.wait, _EXIT_SECONDS)
            agent.kill()
