"""Operational settings on a run that is not training: what is taken, and for how long it holds."""

import os

import pytest

from outlast.run import requests
from outlast.run.control.adjusting import needs_new_ranks
from outlast.run.control.offline import apply_requests_offline
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events, read_state
from outlast.run.schedule.in_force import settings_in_force
from outlast.run.schedule.values import CHANGEABLE, OPERATIONAL, dotted
from outlast.run.settings.commands import COMMANDS
from support.in_process import in_process
from support.scripted_run import ScriptedRun, settings_for


@pytest.fixture
def stopped(tmp_path):
    folder = tmp_path / "run"
    ScriptedRun(settings_for(folder)).launch().train(10).save().train(20).save().end("stopped")
    return RunDirectory(folder)


def resumed(run, *overrides):
    """Starts the run again, and gives the settings that then hold."""
    settings = settings_for(run.root, *overrides)
    return settings_in_force(settings, ScriptedRun(settings).end("stopped").journal.state)


def test_no_changeable_setting_holds_a_command_or_a_path():
    settings = dotted(settings_for("run"))
    assert not {*CHANGEABLE, *OPERATIONAL} & set(COMMANDS) and not {*CHANGEABLE} & {*OPERATIONAL}
    texts = {settings[key] for key in OPERATIONAL if isinstance(settings[key], str)}
    assert texts == {"auto", "stop"}


def test_a_change_outlasts_resumes_and_a_rewind_and_is_no_change_of_training(stopped):
    in_process("change", stopped.root, "checkpoint.keep=7", "watchdog={hang_seconds: 99}")
    assert resumed(stopped).checkpoint.keep == 7
    in_process("rewind", stopped.root, "--to", 10)
    assert resumed(stopped).watchdog.hang_seconds == 99
    state = read_state(stopped.journal)
    assert (state.edits, state.step, state.state) == ([], 10, "stopped")
    assert stopped.read_settings().checkpoint.keep == 3


def test_editing_the_same_key_in_the_file_ends_the_change_for_good(stopped):
    in_process("change", stopped.root, "checkpoint.keep=7", "numerics.on_nan=skip")
    in_process("change", stopped.root, "checkpoint.keep=8")
    assert resumed(stopped).checkpoint.keep == 8
    edited = resumed(stopped, "checkpoint.keep=5")
    assert (edited.checkpoint.keep, edited.numerics.on_nan) == (5, "skip")
    assert resumed(stopped).checkpoint.keep == 3


def test_a_fork_takes_the_changes_as_its_own_settings_but_for_profiling(stopped, tmp_path):
    values = "checkpoint.keep=7", "watchdog.hang_seconds=99", "profile.steps=[30]"
    in_process("change", stopped.root, *values)
    fork = RunDirectory(tmp_path / "fork")
    in_process("fork", stopped.root, "--at", 20, "--output", fork.root, "checkpoint.keep=9")
    own = fork.read_settings()
    assert (own.checkpoint.keep, own.watchdog.hang_seconds, own.profile.steps) == (9, 99, ())


@pytest.mark.parametrize(
    "arguments",
    [
        ["checkpoint.keep=0"],
        ["checkpoint.keep=3"],
        ["watchdog.node_seconds=1e9"],
        ["profile.ranks=[1]"],
        ["profile.steps=[20]"],
        ["checkpoint.keep=5", "--from", 30],
        ["checkpoint.keep=5", "optimizer.lr=0.1"],
        ["checkpoint.keep=5", "checkpoint.interface=lo"],
        ["checkpoint.milestone_command=[touch]"],
    ],
    ids=str,
)
def test_a_bad_change_names_its_fault_and_leaves_nothing(stopped, arguments):
    before = list(read_events(stopped.journal))
    assert in_process("change", stopped.root, *arguments, status=2)
    assert (list(read_events(stopped.journal)), requests.waiting(stopped)) == (before, [])


def test_validation_is_refused_if_nothing_is_held_out(tmp_path):
    settings = settings_for(tmp_path, "data.validation_fraction=0")
    ScriptedRun(settings).launch().train(10).save().end("stopped")
    said = in_process("change", tmp_path, "data.validate_every_steps=5", status=2)
    assert "data.validation_fraction" in said


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
@pytest.mark.parametrize("key", [key for key in OPERATIONAL if key.startswith("checkpoint.")])
def test_a_teammate_can_change_the_watchdog_but_not_the_checkpoints(stopped, key):
    value = [1] if key == "checkpoint.keep_steps" else 1
    asked = [{key: value}, {"watchdog.hang_seconds": 99}]
    names = [requests.leave(stopped, requests.Adjust(values)) for values in asked]
    for name in names:
        os.chown(stopped.requests / name, 12345, -1)
    apply_requests_offline(stopped, stopped.read_settings())
    state = read_state(stopped.journal)
    assert [state.answers[name].granted for name in names] == [False, True]
    assert list(state.adjustments) == ["watchdog.hang_seconds"]


def test_a_script_takes_only_what_watches_it_and_stays_finished(tmp_path):
    run = ScriptedRun(settings_for(tmp_path), script=["train.py"])
    run.launch(source="script").train(10).end("finished")
    in_process("change", tmp_path, "checkpoint.keep=7", status=2)
    in_process("change", tmp_path, "watchdog.hang_seconds=99")
    state = read_state(RunDirectory(tmp_path).journal)
    assert (list(state.adjustments), state.state) == (["watchdog.hang_seconds"], "finished")


def test_a_script_with_state_also_takes_how_it_is_saved_but_no_fork(tmp_path):
    run = tmp_path / "run"
    ScriptedRun(settings_for(run), script=["train.py"]).launch().train(10).save().end("finished")
    in_process("change", run, "checkpoint.keep=7")
    in_process("change", run, "data.validate_every_steps=7", status=2)
    in_process("fork", run, "--at", 10, "--output", tmp_path / "fork", status=2)
    assert list(read_state(RunDirectory(run).journal).adjustments) == ["checkpoint.keep"]


def test_changes_that_wait_for_a_start_are_judged_in_order(tmp_path):
    died = ScriptedRun(settings_for(tmp_path)).launch().train(10)
    died.journal.close()
    in_process("change", tmp_path, "checkpoint.keep=1")
    in_process("change", tmp_path, "checkpoint.keep=3")
    waiting = [asked.request.values for asked in requests.waiting(RunDirectory(tmp_path))]
    assert waiting == [{"checkpoint.keep": 1}, {"checkpoint.keep": 3}]


@pytest.mark.parametrize(
    ("override", "restarts"),
    [
        ("watchdog.storage_seconds=7200", True),
        ("watchdog.hang_seconds=7200", True),
        ("data.validation_sequences=8", True),
        ("watchdog.storage_seconds=60", False),
        ("watchdog.hang_seconds=600", False),
        ("data.validate_every_steps=8", False),
        ("checkpoint.keep_every_steps=8", False),
    ],
)
def test_ranks_restart_only_for_what_they_fix_at_their_start(override, restarts):
    assert needs_new_ranks(settings_for("run"), settings_for("run", override)) == restarts


def test_a_journal_cannot_set_what_a_request_cannot(stopped):
    state, settings = read_state(stopped.journal), stopped.read_settings()
    state.apply(ev.Adjusted(20, {"health.script": ["touch"]}, dotted(settings)))
    assert settings_in_force(settings, state) == settings
