"""Operational requests, as a live supervisor answers them. There are no ranks."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from outlast.launch import protocol as wire
from outlast.launch.supervisor.requests import RequestHandler
from outlast.launch.supervisor.services import Services
from outlast.launch.supervisor.shutdown import GracefulShutdown
from outlast.launch.waiting import Condition
from outlast.run import requests
from outlast.run.link.stacks import MAIN_THREAD
from outlast.run.settings.commands import COMMANDS
from outlast.run.stack_dump import StackGroup
from outlast.run.workload import TRAINER
from support.scripted_run import ScriptedRun, settings_for


class Agents:
    def __init__(self):
        self.announced = []

    def announce_settings(self, settings):
        self.announced.append(settings)

    async def ask(self, asked, expected, seconds):
        return {"node0": wire.StacksRead([StackGroup(MAIN_THREAD, (), [0])], {})}


class Live:
    def __init__(self, folder):
        settings, self.agents = settings_for(folder), Agents()
        journal = ScriptedRun(settings).launch().train(20).journal
        self.services = services = Services(settings, TRAINER, journal, Condition(), None)
        pool = SimpleNamespace(active=["node0", "node1"])
        self.handler = RequestHandler(services, self.agents, GracefulShutdown(services, None), pool)

    def answer(self, **request):
        """Writes a request's file by hand, as a teammate could, and gives the answer."""
        path = self.services.run.requests / f"{len(self.services.state.answers)}-0123abcd.json"
        path.write_text(json.dumps(request))

        async def serve():
            while requests.waiting(self.services.run):
                await self.handler.poll()

        asyncio.run(serve())
        return self.services.state.answers[path.name]


@pytest.fixture
def live(tmp_path):
    live = Live(tmp_path)
    yield live
    live.services.journal.close()


def test_a_change_holds_at_once_and_the_agents_are_told(live):
    assert live.answer(kind="adjust", values={"watchdog.node_seconds": 90}).granted
    assert live.services.settings.watchdog.node_seconds == 90
    assert live.agents.announced == [live.services.settings]
    assert live.handler.needed_restart() is None


@pytest.mark.parametrize("kind", ["adjust", "change"])
def test_a_hand_written_request_cannot_set_a_command_or_a_place_to_write(live, kind):
    before = live.services.settings
    asked = [{key: value} for key in COMMANDS for value in (["touch", "s3cret"], "s3cret")]
    asked += [{"checkpoint": {"milestone_command": ["s3cret"]}}, {"data.cache": "/s3cret"}]
    asked += [{"watchdog.hang_seconds": 9, "health.script": ["s3cret"]}]
    for values in asked:
        answer = live.answer(kind=kind, values=values)
        assert not answer.granted and "s3cret" not in answer.text
    assert (live.services.settings, live.services.state.edits) == (before, [])


def test_snapshots_cannot_be_turned_on_in_a_job_without_memory_for_them(live):
    live.handler.operations.keeps_snapshots = False
    assert not live.answer(kind="adjust", values={"checkpoint.memory_every_steps": 5}).granted


def test_a_trace_of_a_rank_that_does_not_exist_is_refused(live):
    assert not live.answer(kind="profile", ranks=[2]).granted


def test_the_ranks_of_a_silent_node_are_named_in_the_stacks(live):
    dump = json.loads(live.services.run.stack_dump(live.answer(kind="stacks").request).read_text())
    assert [group["ranks"] for group in dump["groups"]] == [[0]]
    assert [each["ranks"] for each in dump["unanswered"]] == [[1]]
