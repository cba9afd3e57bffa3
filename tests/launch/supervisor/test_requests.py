"""Requests when storage misbehaves. The journal and the files are real; there are no ranks."""

import asyncio
import os

from outlast.launch.local import LocalScheduler
from outlast.launch.supervisor.context import Context
from outlast.launch.supervisor.requests import RequestHandler
from outlast.launch.waiting import Condition
from outlast.run import requests
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from support.scripted_run import ScriptedRun, settings_for
from support.snapshots import snapshot_bytes


def handler_of(folder, observer=lambda event: None, *overrides):
    settings = settings_for(folder, *overrides)
    scripted, run = ScriptedRun(settings, observer).launch().train(20), RunDirectory(folder)
    parts = LocalScheduler(settings), run, scripted.journal, None, Condition(), None
    context = Context(settings, (), *parts)
    return RequestHandler(context, None), context


async def serve_once(handler):
    await handler.look()
    await handler.steer()


def test_a_rewind_waits_for_storage_and_a_change_waits_for_the_rewind(tmp_path):
    def mend(event):
        if isinstance(event, ev.Notice) and "waiting for storage" in event.text:
            checkpoints.rewound.unlink()

    handler, context = handler_of(tmp_path, mend)
    checkpoints = context.run.checkpoints
    for step in (10, 20):
        checkpoints.write_shard(1, step, 0, snapshot_bytes(step))
        checkpoints.commit(1, step)
    checkpoints.rewound.touch()
    requests.leave(context.run, requests.Rewind(10))
    requests.leave(context.run, requests.Change({"optimizer.lr": 1}, 11))
    asyncio.run(serve_once(handler))
    context.journal.close()
    assert [answer.granted for answer in context.journal.state.answers.values()] == [True, True]
    assert checkpoints.steps() == [10]


def test_a_change_whose_data_never_answers_is_refused(tmp_path):
    handler, context = handler_of(
        tmp_path / "run", lambda event: None, "watchdog.startup_seconds=0.2"
    )
    (tmp_path / "stuck.bin").touch()
    os.mkfifo(tmp_path / "stuck.idx")
    name = requests.leave(context.run, requests.Change({"data.paths": [f"{tmp_path}/stuck"]}))
    asyncio.run(serve_once(handler))
    os.close(os.open(tmp_path / "stuck.idx", os.O_RDWR))
    context.journal.close()
    assert "could not be read within" in context.journal.state.answers[name].text


def test_the_course_is_laid_out_again_only_after_a_change(tmp_path):
    handler, context = handler_of(tmp_path)
    before = context.schedule
    assert context.schedule is before
    requests.leave(context.run, requests.Change({"train.steps": before.last_step + 7}))
    asyncio.run(serve_once(handler))
    context.journal.close()
    assert context.schedule.last_step == before.last_step + 7
