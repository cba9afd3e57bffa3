"""Requests when storage misbehaves. The journal and the files are real; there are no ranks."""

import asyncio
import os
from types import SimpleNamespace

from outlast.launch.supervisor.requests import RequestHandler
from outlast.launch.supervisor.services import Services
from outlast.launch.supervisor.shutdown import GracefulShutdown
from outlast.launch.waiting import Condition
from outlast.run import requests
from outlast.run.journal import events as ev
from outlast.run.workload import TRAINER
from support.scripted_run import ScriptedRun, settings_for
from support.snapshots import snapshot_bytes


def handler_of(folder, observer=lambda event: None, *overrides):
    settings = settings_for(folder, *overrides)
    journal = ScriptedRun(settings, observer).launch().train(20).journal
    services = Services(settings, TRAINER, journal, Condition(), None)
    pool = SimpleNamespace(active=["node0", "node1"])
    return RequestHandler(services, None, GracefulShutdown(services, None), pool), services


async def serve_once(handler):
    await handler.poll()
    await handler.apply_edits()


def test_a_rewind_waits_for_storage_and_a_change_waits_for_the_rewind(tmp_path):
    def mend(event):
        if isinstance(event, ev.Notice) and "waiting for storage" in event.text:
            checkpoints.rewound.unlink()

    handler, services = handler_of(tmp_path, mend)
    checkpoints = services.run.checkpoints
    for step in (10, 20):
        checkpoints.write_shard(1, step, 0, snapshot_bytes(step))
        checkpoints.commit(1, step)
    checkpoints.rewound.touch()
    requests.leave(services.run, requests.Rewind(10))
    requests.leave(services.run, requests.Change({"optimizer.lr": 1}, 11))
    asyncio.run(serve_once(handler))
    services.journal.close()
    assert [answer.granted for answer in services.journal.state.answers.values()] == [True, True]
    assert checkpoints.steps() == [10]


def test_a_change_whose_data_never_answers_is_refused(tmp_path):
    handler, services = handler_of(
        tmp_path / "run", lambda event: None, "watchdog.startup_seconds=0.2"
    )
    (tmp_path / "stuck.bin").touch()
    os.mkfifo(tmp_path / "stuck.idx")
    name = requests.leave(services.run, requests.Change({"data.paths": [f"{tmp_path}/stuck"]}))
    asyncio.run(serve_once(handler))
    os.close(os.open(tmp_path / "stuck.idx", os.O_RDWR))
    services.journal.close()
    answer = services.journal.state.answers[name]
    assert not answer.granted
    assert "could not be read within" in answer.text


def test_the_schedule_is_built_again_only_after_a_change(tmp_path):
    handler, services = handler_of(tmp_path)
    before = services.schedule
    assert services.schedule is before
    requests.leave(services.run, requests.Change({"train.steps": before.last_step + 7}))
    asyncio.run(serve_once(handler))
    services.journal.close()
    assert services.schedule.last_step == before.last_step + 7


def test_scores_are_taken_in_while_the_run_trains_and_only_once(tmp_path):
    events = []
    handler, services = handler_of(tmp_path, events.append)
    names = [requests.leave(services.run, requests.Score(step, {"arc": 0.5})) for step in (10, 30)]
    for _ in range(2):
        asyncio.run(handler.poll())
    services.journal.close()
    assert [(e.step, e.scores) for e in events if isinstance(e, ev.Scored)] == [(10, {"arc": 0.5})]
    assert [services.state.answers[name].granted for name in names] == [True, False]
    assert (handler.needed_restart(), requests.waiting(services.run)) == (None, [])
