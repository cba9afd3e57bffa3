import asyncio
from types import SimpleNamespace

from outlast.launch import protocol as wire
from outlast.launch.policy.limits import HangLimits
from outlast.launch.supervisor.attempt import Attempt, CrossAttemptState
from outlast.launch.supervisor.versions import Versions
from outlast.run.journal.events import Step
from outlast.run.link.messages import JournalEvent
from outlast.run.saving.intervals import IntervalTuner
from outlast.run.settings import load_settings
from support.runs import PATIENCE
from support.supervising import cluster_of, supervising


def test_a_loss_that_diverges_while_the_watchdog_looks_for_a_hang_ends_the_attempt(tmp_path):
    settings = load_settings("toy", [f"run.dir={tmp_path}"])
    diverged = SimpleNamespace(diverged=True, text="the loss has diverged")
    losses = SimpleNamespace(observe=lambda step, loss, blend_starts: diverged)

    async def launch(number, in_memory, intervals):
        return None

    async def find_no_hang():
        attempt.hear("a", wire.RankMessage(1, 0, JournalEvent(Step(1, 1, 99.0, 1.0))))

    async def halt(requests, expected, seconds):
        return {node: wire.Halted([], [], []) for node in requests}

    with supervising(settings, ["a"]) as parts:
        parts.pool.activate(["a"])
        parts.connections.ask = halt
        tuner = IntervalTuner(lambda: settings, False, False)
        limits = HangLimits(lambda: settings.watchdog)
        slowdowns = SimpleNamespace(begin_attempt=lambda _: None, stepped=lambda _: None)
        attempt = Attempt(
            1,
            services=parts.services,
            cluster=cluster_of(["a"]),
            connections=parts.connections,
            shutdown=parts.shutdown,
            pool=parts.pool,
            saves=None,
            launcher=SimpleNamespace(launch=launch, buddies=dict),
            planner=None,
            versions=Versions(parts.services, parts.connections),
            learned=CrossAttemptState(tuner, losses, limits, slowdowns),
        )
        attempt._watchdog.look_for_hang = find_no_hang
        asyncio.run(asyncio.wait_for(attempt.run(()), PATIENCE))
        verdict = attempt.judge()
    assert (verdict.cause, verdict.final) == ("numerics", True)
