"""The real supervisor, with agents that are simulated in one other process, over loopback.

They send what real ones do for the 30B's layout: two heartbeats a second, and each 3 s step.
After a while one rank hangs.
"""

import argparse
import asyncio
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import msgspec

from outlast.launch import protocol as wire
from outlast.launch.agent.agent import HEARTBEAT_SECONDS
from outlast.launch.channel import Address, Channel, allow_many_connections
from outlast.launch.scheduler import StartReport
from outlast.launch.supervisor.main import supervise
from outlast.launch.supervisor.watchdog import ProgressWatchdog
from outlast.run.journal import events as ev
from outlast.run.link import messages as link
from outlast.run.settings import load_settings
from outlast.run.system.processes import ProcessId

PER_NODE, TENSOR, STEP_SECONDS = 8, 4, 3.0
FIRST_MEASURED_STEP, LAST_STEP = 2, 7
CULPRIT = 77
TARGET_CORES, TARGET_SECONDS, TARGET_RATIO = 0.5, 1.0, 15.0

_decoder: msgspec.json.Decoder[wire.ToAgent] = msgspec.json.Decoder(wire.ToAgent)


class SimulatedAgent:
    def __init__(self, channel: Channel, launched: asyncio.Future[float], world: int) -> None:
        self._channel, self._launched, self._world = channel, launched, world
        self._ranks, self._step, self._moved_at = range(0), 0, time.monotonic()

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            chores = [group.create_task(self._beat()), group.create_task(self._train())]
            while not isinstance(request := await self._channel.receive(_decoder), wire.Shutdown):
                reply = self._answer(request)
                if request.id:
                    reply.id = request.id
                    self._channel.send(reply)
            for chore in chores:
                chore.cancel()
        self._channel.close()

    def _answer(self, request: wire.ToAgent) -> wire.ControlMessage:
        match request:
            case wire.Prepare():
                return wire.Prepared(0, 1 << 60, ("127.0.0.1", 1))
            case wire.CheckHealth():
                return wire.HealthReport([])
            case wire.WarmUp():
                self._ranks = range(request.first_rank, request.first_rank + PER_NODE)
                # Ahead of time, since real agents do not take turns on one core to answer a probe.
                self._counts = {
                    n: msgspec.Raw(msgspec.json.encode(list(self._traffic(n)))) for n in self._ranks
                }
                return wire.WarmedUp(list(self._ranks), ("127.0.0.1", 1))
            case wire.Launch() if not self._launched.done():
                self._launched.set_result(time.monotonic())
            case wire.ProbeRanks():
                beats = self._beats()
                answers = {n: link.ProbeReply(beats[n], self._counts[n]) for n in self._ranks}
                return wire.ProbeResults(answers, {}, True)
            case wire.Halt():
                return wire.Halted([], [], [])
        return wire.Acknowledged()

    def _traffic(self, rank: int) -> Iterator[link.CollectiveCounts]:
        """All wait in their data-parallel group, but the culprit's neighbours wait for it."""
        half, first = self._world // 2, rank - rank % TENSOR
        neighbours, peer = tuple(range(first, first + TENSOR)), (rank + half) % self._world
        held_up = CULPRIT in neighbours
        for name, members, waiting in [
            (f"tensor {first}", neighbours, held_up and rank != CULPRIT),
            (f"data {rank // half} {rank % TENSOR}", (), not held_up),
            (f"{rank} to {peer}", (rank, peer), False),
            (f"{peer} to {rank}", (peer, rank), False),
            (f"model {first % half}", (), False),
            ("world", (), False),
        ]:
            yield link.CollectiveCounts(
                name, 9 + waiting, 9 + waiting, 9, waiting, "all_reduce", members
            )

    def _beats(self) -> dict[int, link.Heartbeat]:
        beat = link.Heartbeat(self._step, "training", time.monotonic() - self._moved_at, 2.5)
        return dict.fromkeys(self._ranks, beat)

    async def _beat(self) -> None:
        await asyncio.sleep(random.random() * HEARTBEAT_SECONDS)
        while True:
            self._channel.send(wire.Heartbeat(1, self._beats()))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _train(self) -> None:
        began = await asyncio.shield(self._launched)
        self._say(link.JournalEvent(ev.Restored(1, 0, "start", "simulated", "", 1.0, "", 1.0, 1)))
        for step in range(1, LAST_STEP + 1):
            await asyncio.sleep(began + step * STEP_SECONDS - time.monotonic())
            self._step, self._moved_at = step, time.monotonic()
            self._say(link.JournalEvent(ev.Step(1, step, 1 / step, STEP_SECONDS)))
            self._say(link.Staged(0, step, True, False, 0.03, 0))

    def _say(self, message: link.JournalEvent | link.Staged) -> None:
        self._channel.send(wire.RankMessage(1, self._ranks[0], message))


def simulate(nodes: list[str], supervisor: Address, secret: bytes) -> None:
    async def serve(node: str, launched: asyncio.Future[float]) -> None:
        channel = await Channel.connect(supervisor, secret)
        channel.send(wire.Join(node, ProcessId(node, 1, "", 0)))
        await SimulatedAgent(channel, launched, len(nodes) * PER_NODE).serve()

    async def serve_all() -> None:
        launched: asyncio.Future[float] = asyncio.Future()
        await asyncio.gather(*(serve(node, launched) for node in nodes))

    allow_many_connections()
    asyncio.run(serve_all())


class SimulatedScheduler:
    host, real_nodes, gpus_per_node, job = "127.0.0.1", False, 0, None
    spare_jobs = None

    def __init__(self, count: int) -> None:
        self.nodes = [f"node{index}" for index in range(count)]

    def start(self, supervisor: Address, secret: bytes) -> None:
        arguments = self.nodes, supervisor, secret
        self._agents = multiprocessing.get_context("spawn").Process(target=simulate, args=arguments)
        self._agents.start()

    def has_exited(self, node: str) -> bool:
        return not self._agents.is_alive()

    def agents_joined(self) -> None:
        """No agent here depends on another."""

    def start_report(self) -> StartReport:
        return StartReport()

    def fence(self, node: str) -> None:
        raise RuntimeError(f"{node} counts as lost: the machine is too busy for this benchmark")

    revive = fence

    async def close(self) -> None:
        await asyncio.to_thread(self._agents.join)


def measure(count: int) -> dict[str, float]:
    clocks: dict[int, tuple[float, float]] = {}
    found: dict[str, float] = {"nodes": count}
    look_for_hang = ProgressWatchdog.look_for_hang

    async def timed(watchdog: ProgressWatchdog) -> object:
        wall, cpu = time.monotonic(), time.process_time()
        if verdict := await look_for_hang(watchdog):
            found["verdict_seconds"] = time.monotonic() - wall
            found["verdict_cpu_seconds"] = time.process_time() - cpu
        return verdict

    def observe(event: ev.AnyEvent) -> None:
        if isinstance(event, ev.Step):
            clocks[event.step] = time.process_time(), time.monotonic()
        if isinstance(event, ev.Incident):
            if (event.cause, event.rank) != ("hang", CULPRIT):
                raise RuntimeError(f"a wrong verdict: {event}")
            signal.raise_signal(signal.SIGINT)

    ProgressWatchdog.look_for_hang = timed
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"run.dir={folder}", f"cluster.nodes={count}", "watchdog.hang_seconds=8"]
        overrides += [f"cluster.ranks_per_node={PER_NODE}", f"train.global_batch={count * 32}"]
        overrides += ["parallel.pipeline=2", "wandb.mode=disabled"]
        supervise(load_settings("toy", overrides), [], SimulatedScheduler(count), observe)
    (cpu, wall), (last_cpu, last_wall) = clocks[FIRST_MEASURED_STEP], clocks[LAST_STEP]
    return found | {"cores": (last_cpu - cpu) / (last_wall - wall)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2048, choices=[256, 512, 1024, 2048, 4096])
    nodes = parser.parse_args().nodes
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        few, many = pool.map(measure, [nodes // 20 * 2, nodes])
    for result in (few, many):
        print(
            f"{result['nodes']:>5} nodes: {result['cores']:.3f} cores; a hang verdict takes "
            f"{result['verdict_seconds']:.2f} s from the probe, "
            f"{result['verdict_cpu_seconds']:.2f} s of it the supervisor's CPU time"
        )
    ratios = [many[name] / few[name] for name in ("cores", "verdict_cpu_seconds")]
    print(f"ten times the nodes: {ratios[0]:.1f} times the cores, {ratios[1]:.1f} for the verdict")
    met = many["cores"] < TARGET_CORES and many["verdict_seconds"] < TARGET_SECONDS
    sys.exit(0 if met and max(ratios) < TARGET_RATIO else "a target was missed")


if __name__ == "__main__":
    main()
