"""What the next job runs, when more has happened since its code and settings were frozen."""

import math
import shutil

import pytest

from outlast.launch.slurm import job
from outlast.run import requests
from outlast.run.frozen import FrozenRun
from outlast.run.journal import events as ev
from support.in_memory.world import Cue, World, step


def staged_and_then(folder, override, request):
    world = World(folder, "optimizer.schedule_steps=16", job_seconds=math.inf, freezes=True)
    world.plan(
        Cue(step(2), lambda: world.ask(requests.Stage(world.freeze(override).number))),
        Cue(ev.Answered, lambda: request and world.ask(request)),
    )
    world.run_to_the_end()
    return world


@pytest.mark.parametrize(
    ("override", "asked", "granted"),
    [
        ("checkpoint.keep=1", requests.Adjust({"checkpoint.keep": 9}), False),
        ("checkpoint.keep=9", requests.Adjust({"checkpoint.keep": 9}), True),
        ("train.steps=30", requests.Adjust({"checkpoint.keep": 9}), True),
        ("train.steps=30", requests.Change({"train.steps": 20}, None), False),
        ("checkpoint.keep=1", requests.Change({"train.steps": 20}, None), True),
    ],
)
def test_a_change_that_the_staged_job_would_undo_or_die_of_is_refused(
    tmp_path, override, asked, granted
):
    answers = staged_and_then(tmp_path, override, asked).events(ev.Answered)
    assert [each.granted for each in answers] == [True, granted]


def test_the_number_of_a_deleted_folder_that_the_journal_names_is_not_used_again(tmp_path):
    run = staged_and_then(tmp_path, "checkpoint.keep=1", None).run
    shutil.rmtree(run.jobs)
    assert FrozenRun.next_of(run).number == 3


def test_a_job_from_plain_sbatch_keeps_a_restarts_code_however_often_it_is_requeued(
    tmp_path, monkeypatch
):
    world = World(tmp_path, job_seconds=math.inf, freezes=True)
    world.plan(Cue(step(3), world.ask_to_restart), Cue(ev.Restarted, world.ask_to_stop))
    world.supervise()
    restarted = FrozenRun.numbered(world.run, 2)
    (restarted.folder / "train.sbatch").touch()
    monkeypatch.setattr(world, "freeze", lambda: restarted)
    world.supervise()
    monkeypatch.setenv("SLURM_JOB_ID", world.events(ev.Started)[-1].job)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    assert job._newer_submission(world.run).number == 2
