"""When the watchdog gives its verdict, on a fake clock and with agents that answer as told."""

import asyncio
from types import SimpleNamespace

import pytest

from outlast.launch import protocol as wire
from outlast.launch.policy.limits import HangLimits
from outlast.launch.supervisor import clock
from outlast.launch.supervisor.watchdog import ProgressWatchdog
from outlast.run.link.messages import CollectiveCounts, Heartbeat, ProbeReply
from outlast.run.saving.intervals import IntervalTuner
from outlast.run.settings import load_settings

WAITING, BEHIND = (
    [CollectiveCounts("dp", 8, 8, 7, True, "sum")],
    [CollectiveCounts("dp", 7, 7, 7, False, "sum")],
)


class TwoNodes:
    """Unless a test says otherwise, rank 1 waits in a collective that rank 0 has not reached."""

    def __init__(self, monkeypatch, *overrides):
        self.now, self.warnings, self.answer_seconds = 1000.0, [], 0.0
        monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: self.now))
        settings = load_settings("toy", ["cluster.nodes=2", *overrides])
        self._tuner, self._limits = (
            IntervalTuner(lambda: settings, True, True),
            HangLimits(lambda: settings.watchdog),
        )
        self._services = SimpleNamespace(
            settings=settings,
            journal=SimpleNamespace(ranks={}),
            warn=self.warnings.append,
        )
        self.restart(0)

    def restart(self, step):
        parts = self._services, SimpleNamespace(awake_since=0.0, ask=self._answer), "cpu"
        self.watchdog = ProgressWatchdog(*parts, ["a", "b"], self._tuner, self._limits)
        self.traffic, self.silent, self.stalled_until = {0: BEHIND, 1: WAITING}, {}, 0.0
        self.step = step
        self.stand_at((step, "first_step"), (step, "first_step"))

    def stand_at(self, *places, busy=(0.0, 0.0)):
        self._places, self._moved_at, self._busy = places, self.now, busy
        self.watchdog.hear({rank: self._beat(rank) for rank in (0, 1)})

    def train(self, steps, seconds=1.0, busy=(0.0, 0.0)):
        for _ in range(steps):
            self.now, self.step = self.now + seconds, self.step + 1
            self.watchdog.stepped(self.step, seconds)
            self._tuner.step_seconds.append(seconds)
            self.stand_at(*[(self.step, "training")] * 2, busy=busy)

    def wait(self, seconds):
        """Gives the verdict and how long it took, or None if there is none in that time."""

        async def watch():
            began = self.now
            while self.now < began + seconds:
                self.now += 0.25
                if verdict := await self.watchdog.look_for_hang():
                    return verdict, self.now - began
            return None

        return asyncio.run(watch())

    def limit(self):
        return pytest.approx(self.wait(10_000)[1], abs=1.5)

    def _beat(self, rank):
        return Heartbeat(*self._places[rank], self.now - self._moved_at, self._busy[rank])

    async def _answer(self, requests, expected, seconds):
        """As an agent does: the ranks tell how they stand at once, and storage is given 1.5 s."""
        answers = [{rank: ProbeReply(self._beat(rank), self.traffic[rank])} for rank in (0, 1)]
        self.now += max(min(self.stalled_until - self.now, 1.5), self.answer_seconds)
        answered, still = self.now >= self.stalled_until, self.now - self._moved_at
        return {
            node: wire.ProbeResults(
                {}, {rank: wire.SilentRank(still, self.silent[rank], "")}, answered
            )
            if rank in self.silent
            else wire.ProbeResults(answers[rank], {}, answered)
            for rank, node in enumerate(requests)
        }


@pytest.fixture
def nodes(monkeypatch):
    nodes = TwoNodes(monkeypatch)
    nodes.train(10)
    return nodes


@pytest.mark.parametrize("stall", [12 + half / 2 for half in range(30)])
def test_a_step_has_time_to_end_after_a_stall_of_storage_of_any_length(nodes, stall):
    nodes.stalled_until = nodes.now + stall
    assert nodes.wait(stall + 10) is None
    assert len(nodes.warnings) == 1 or stall < 22


@pytest.mark.parametrize("limit", [3 + quarter / 4 for quarter in range(12)])
def test_a_slow_answer_that_straddles_the_limit_is_asked_for_again_at_once(monkeypatch, limit):
    nodes = TwoNodes(monkeypatch, f"watchdog.hang_seconds={limit}")
    nodes.train(10)
    nodes.answer_seconds = 0.5  # as from a rank that tries its network in vain
    # The answers' own age, the probe that straddles the limit, a tick, and the next probe.
    assert limit <= nodes.wait(100)[1] <= limit + 3 * nodes.answer_seconds + 0.25


def test_a_hang_that_outlasts_a_stall_of_storage_is_still_found(nodes):
    nodes.stalled_until = nodes.now + 100
    verdict, seconds = nodes.wait(1000)
    assert (verdict.cause, verdict.rank) == ("hang", 0) and 110 < seconds < 122


@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_a_pause_counts_on_a_rank_that_has_yet_to_report_the_step(nodes, holds_the_gil):
    nodes.stand_at((9, "paused"), (10, "training"))
    nodes.silent = {0: "running"} if holds_the_gil else {}
    assert nodes.limit() == 1200


def test_a_first_step_counts_on_a_rank_that_the_others_are_ahead_of(nodes):
    nodes.stand_at((0, "first_step"), (10, "training"))
    assert nodes.wait(100) is None
    nodes.silent = {0: "running"}  # then that phase is only the last that was heard of
    assert nodes.wait(2)


@pytest.mark.parametrize("phase", ["starting", "first_step", "evaluating"])
def test_a_resume_has_the_time_that_the_user_set_however_quick_the_start_was(monkeypatch, phase):
    nodes = TwoNodes(monkeypatch, "watchdog.startup_seconds=2000")
    nodes.stand_at((0, phase), (0, phase))
    nodes.train(10)
    nodes.restart(10)
    nodes.stand_at((10, phase), (10, phase))
    assert nodes.limit() == 2000


def test_a_rank_that_is_stopped_as_it_starts_is_not_given_all_that_time(nodes):
    nodes.restart(10)
    nodes.silent = {0: "stopped"}
    verdict, seconds = nodes.wait(1000)
    assert verdict.rank == 0 and 120 <= seconds <= 131


def test_a_timeout_raises_the_limit_until_a_day_passes_without_need(nodes):
    assert nodes.limit() == 19
    nodes.restart(5)
    nodes.train(5)
    assert nodes.wait(300) is None, "the step that timed out"
    nodes.train(1, seconds=300)
    nodes.train(100)
    assert nodes.wait(590) is None, "a step like it, long after it has left the recent ones"
    nodes.now += 86_400
    nodes.train(1)
    assert nodes.limit() == 19


def test_each_timeout_doubles_the_limit_but_that_of_a_stopped_rank(nodes):
    for expected, silent in [(19, {}), (38, {0: "stopped"}), (38, {}), (76, {})]:
        nodes.silent = silent
        assert nodes.limit() == expected
        nodes.restart(nodes.step)
        nodes.train(3)


def test_a_limit_that_the_user_set_stays_as_it_is(monkeypatch):
    nodes = TwoNodes(monkeypatch, "watchdog.hang_seconds=50")
    for _ in range(2):
        nodes.train(10)
        assert nodes.limit() == 50
        nodes.restart(0)


@pytest.mark.parametrize(("traffic", "limit"), [(BEHIND, 1200), (WAITING, 19)])
def test_a_rank_that_is_slow_to_exit_is_not_hung_unless_it_waits_for_another(nodes, traffic, limit):
    nodes.traffic[1] = traffic
    nodes.watchdog.finished(0)
    assert nodes.limit() == limit


def test_a_stall_does_not_make_brief_slowness_last(nodes):
    def drag(steps):
        for _ in range(steps):
            nodes.train(1, busy=(0.2, 0.9))
            if verdict := nodes.watchdog.look_for_straggler():
                return verdict
        return None

    assert drag(5) is None
    nodes.now += 600
    assert drag(5) is None
    assert drag(120).nodes == ("b",)
