"""Changes, rewinds and forks with no supervisor. Real training is in tests/test_steering.py."""

import json
import os
import subprocess
from pathlib import Path

import msgspec
import pytest

from outlast.run import requests
from outlast.run.control.applying import plan_edit
from outlast.run.control.forking import make_fork, plan_fork
from outlast.run.control.offline import apply_requests_offline
from outlast.run.control.opening import open_offline, open_run
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events, read_state
from outlast.run.requests import Change, Rewind
from outlast.run.schedule import TrainingSchedule
from outlast.run.system.processes import ProcessId
from support.in_process import in_process
from support.runs import OUTLAST
from support.shards import numbered, prepared


def schedule_of(run):
    return TrainingSchedule.of(run.read_settings(), read_state(run.journal))


def contents(run):
    return {path: path.read_bytes() for path in run.root.rglob("*") if path.is_file()}


def test_a_rewind_sets_later_checkpoints_aside(stopped):
    said = in_process("rewind", stopped.root, "--to", 10, "--skip", "12-14")
    assert "discards 25 steps" in said
    assert stopped.checkpoints.steps() == [10]
    aside = stopped.checkpoints.folder / "rewound" / "attempt-1"
    assert str(aside) in said
    assert sorted(path.name for path in aside.iterdir()) == ["step-000000020", "step-000000030"]
    state = read_state(stopped.journal)
    assert (state.state, state.step) == ("stopped", 10)
    assert schedule_of(stopped).samples(12) == TrainingSchedule(stopped.read_settings()).samples(15)
    assert requests.waiting(stopped) == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["rewind", "--to", 15], "These steps have one: 10, 20, 30"),
        (["rewind", "--to", 20, "--skip", "20-25"], "from step 21 to 200 can"),
        (["rewind", "--to", 20, "--skip", "many"], "such as 120-135"),
        (["fork", "--at", 35, "--output", "new"], "These steps have one: 10, 20, 30"),
        (["fork", "--at", 30, "--output", "run"], "exists"),
        (["fork", "--at", 30, "--output", "new", "model.layers=2"], "model.layers was 4"),
        (["change", "--from", 35, "optimizer.lr=1"], "any step from 36 to 201"),
        (["change", "--from", 202, "optimizer.lr=1"], "the run ends at step 200"),
        (["change", "train.steps=30"], "Try train.steps=36"),
        (["change", "train.global_batch=7"], "Try train.global_batch=8"),
        (["change", "optimizer.lr=-1"], "optimizer.lr=-1"),
        (["change", "optimizer.lr=3e-3"], "nothing would change"),
        (["change", "optimizer.lr="], "optimizer.lr=null"),
        (["change", "train.steps=100000000000000"], "train.steps"),
        (["change", "run.seed=2"], "These can be, from a step on: optimizer.lr"),
        (["change", "data.paths=[missing]"], "missing"),
        (["change"], "key=value"),
        (["save"], "neither running nor queued"),
        (["swap", "node1"], "neither running nor queued"),
        (["norms", "--step", 3], "no norms were recorded"),
        (["batch", "--step", 201], "from 1 to 200"),
    ],
)
def test_a_refusal_gives_the_way_out_and_changes_nothing(stopped, monkeypatch, arguments, words):
    monkeypatch.chdir(stopped.root.parent)
    before = contents(stopped)
    assert words in in_process(arguments[0], stopped.root, *arguments[1:], status=2)
    assert contents(stopped) == before
    assert [path.name for path in Path().iterdir()] == ["run"]


@pytest.mark.parametrize("command", [["rewind", "--to"], ["fork", "--output", "new", "--at"]])
def test_a_damaged_checkpoint_is_refused(stopped, monkeypatch, command):
    monkeypatch.chdir(stopped.root.parent)
    os.truncate(stopped.checkpoints.path(20) / "rank-00000.safetensors", 100)
    said = in_process(command[0], stopped.root, *command[1:], 20, status=2)
    assert "step 20 is damaged" in said
    assert "These steps have one: 10, 30" in said
    assert stopped.checkpoints.steps() == [10, 20, 30]
    assert not stopped.checkpoints.is_pinned(20)
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_a_rewind_that_was_killed_halfway_is_finished_and_not_repeated(stopped):
    settings, name = stopped.read_settings(), requests.leave(stopped, Rewind(10, (11, 12)))
    journal, _ = open_offline(stopped, settings, trains=False)
    journal.write(ev.Rewound(10, 1, ev.Skipped(11, 12), request=name))
    journal.close()
    assert stopped.checkpoints.steps() == [10, 20, 30]
    journal, _ = open_run(settings, lambda event: None)
    journal.close()
    assert stopped.checkpoints.steps() == [10]
    apply_requests_offline(stopped, settings)
    assert read_state(stopped.journal).edits == [ev.Skipped(11, 12)]
    assert requests.waiting(stopped) == []


def test_a_change_is_shown_first_and_a_dry_run_stops_there(stopped):
    change = ["change", stopped.root, "--from", 50, "optimizer={lr: 1e-3}", "train.steps=300"]
    shown = in_process(*change, "--dry-run")
    assert "optimizer.lr: 0.003 -> 0.001" in shown
    assert "200 steps and 205k tokens -> 300 steps and 307k tokens" in shown
    assert "at step 300: ended -> 0.0001" in shown
    assert read_state(stopped.journal).edits == []
    assert in_process(*change).startswith(shown)
    assert (schedule_of(stopped).last_step, schedule_of(stopped).at(50).optimizer.lr) == (300, 1e-3)


def test_a_cool_down_falls_in_a_straight_line_from_the_present_rate(stopped):
    rate = TrainingSchedule(stopped.read_settings()).learning_rate(35)
    in_process("change", stopped.root, "--cool-down", 5)
    schedule = schedule_of(stopped)
    rates = [schedule.learning_rate(step) for step in range(35, 41)]
    assert rates == pytest.approx([rate * left / 5 for left in (5, 4, 3, 2, 1, 0)])
    assert schedule.last_step == 40


def test_a_source_that_gained_files_is_refused_since_it_would_repeat(stopped, tmp_path):
    old, new = (prepared(tmp_path / name, numbered(name, 200)) for name in ("old", "new"))
    in_process("change", stopped.root, f"data.paths=[{old}]")
    joined = f"data.paths=[{{path: [{old}, {new}]}}]"
    assert "would repeat" in in_process("change", stopped.root, "--from", 50, joined, status=2)
    said = in_process("change", stopped.root, "--from", 50, f"data.paths=[3, {old}, 1, {new}]")
    assert "old 100.0% -> old 75.0%, new 25.0%" in said
    prepared(tmp_path / "new", numbered("other", 200))
    with pytest.raises(UserError, match="the blend from step 50"):
        open_run(stopped.read_settings(), lambda event: None)


def test_in_containers_new_data_must_lie_in_a_mounted_folder(stopped, tmp_path):
    data = prepared(tmp_path / "new" / "text", numbered("new", 200))
    fork = ["fork", stopped.root, "--at", 20, "--output", tmp_path / "fork"]
    fork += [f"data.paths=[{data}]", "slurm.image=nvcr.io/image"]
    assert f"do not mount {tmp_path / 'new'}" in in_process(*fork, status=2)
    in_process(*fork, f"slurm.mounts=[{tmp_path / 'new'}]")


def test_a_fork_keeps_its_own_values_and_the_sources_other_changes(stopped, tmp_path):
    in_process("change", stopped.root, "--from", 50, "optimizer.lr=1", "optimizer.clip=2")
    options = ["optimizer.lr=5", "cluster.nodes=2"]
    said = in_process("fork", stopped.root, "--at", 20, "--output", tmp_path / "new", *options)
    assert "cluster.nodes was 1 and is now 2" in said
    fork = RunDirectory(tmp_path / "new")
    later = schedule_of(fork).at(60)
    assert (later.optimizer.lr, later.optimizer.clip, later.run.dir) == (5, 2, str(fork.root))
    assert schedule_of(fork).at(20).optimizer == stopped.read_settings().optimizer
    (lineage,) = (event for event in read_events(fork.journal) if isinstance(event, ev.Forked))
    assert (lineage.source, lineage.step) == (str(stopped.root), 20)
    assert stopped.checkpoints.is_pinned(20)
    assert json.loads(in_process("checkpoints", fork.root, "--json"))[0]["valid"]


def test_a_fork_that_cannot_link_copies(stopped, tmp_path, monkeypatch):
    def another_file_system(*_):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", another_file_system)
    make_fork(plan_fork(stopped, 20, tmp_path / "new", {}, None))
    assert RunDirectory(tmp_path / "new").checkpoints.open(20).verify()


def test_a_dead_supervisors_last_save_is_part_of_the_past(scripted):
    scripted.journal.close()
    run = scripted.directory
    run.checkpoints.pending_path(1, 37).mkdir(parents=True)
    with pytest.raises(UserError, match="from 38 to 201"):
        plan_edit(
            run, run.read_settings(), read_state(run.journal), Change({"optimizer.lr": 1}, 37)
        )
    assert "when it next starts" in in_process("rewind", run.root, "--to", 10)
    assert [asked.request for asked in requests.waiting(run)] == [Rewind(10)]


def test_files_that_are_no_requests_are_named_and_never_followed(stopped, tmp_path):
    (secret := tmp_path / "secret").write_text('{"kind": "save"}')
    paths = [stopped.requests / f"{number}-00000000.json" for number in range(6)]
    paths[0].symlink_to(secret)
    os.mkfifo(paths[1])
    paths[2].write_text(" " * requests.MAX_BYTES + '{"kind": "save"}')
    paths[3].write_text('{"kind": "run", "command": "id"}')
    paths[4].write_text('{"kind": "change", "values": {"a": ' + "[" * 100_000)
    paths[5].write_text('{"kind": "save", "version": 2}')
    assert [type(asked.request) for asked in requests.waiting(stopped)] == [str] * 6


def test_a_request_written_by_hand_cannot_set_a_command(stopped):
    name = requests.leave(stopped, Change({"checkpoint.milestone_command": ["id"]}))
    apply_requests_offline(stopped, stopped.read_settings())
    state = read_state(stopped.journal)
    assert not state.answers[name].granted
    assert state.edits == []


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_a_teammate_needs_only_the_requests_folder(stopped):
    # The capability lets it read the interpreter and pytest's folder. It allows no writing.
    caps = "+dac_read_search"
    other = ["setpriv", "--reuid=nobody", f"--inh-caps={caps}", f"--ambient-caps={caps}"]
    command = [*other, OUTLAST, "rewind", stopped.root, "--to", "20"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, "cannot write to" in refused.stderr) == (2, True)
    stopped.requests.chmod(0o777)
    assert "when it next starts" in subprocess.check_output(command, text=True, umask=0o077)
    (left,) = stopped.requests.iterdir()
    assert left.stat().st_mode & 0o044 == 0o044
    assert stopped.checkpoints.steps() == [10, 20, 30]
    apply_requests_offline(stopped, stopped.read_settings())
    assert (read_state(stopped.journal).rewound.by, stopped.checkpoints.steps()) == (
        "nobody",
        [10, 20],
    )


def test_a_command_counts_the_requests_that_wait_before_it(scripted):
    scripted.journal.close()
    rewind = ["rewind", scripted.root, "--to", 10, "--skip", "12-14"]
    in_process(*rewind)
    assert "has asked for that already" in in_process(*rewind, status=2)
    assert "goes with the rewind to 10" in in_process("rewind", scripted.root, "--to", 20, status=2)
    said = in_process("change", scripted.root, "--cool-down", 20)
    assert "First comes a rewind to step 10" in said
    assert "From step 11:" in said


def test_a_change_that_a_longer_run_reaches_again_is_shown(stopped):
    in_process("change", stopped.root, "--from", 150, "train.global_batch=32")
    assert "step 150 is not reached" in in_process("change", stopped.root, "train.steps=100")
    said = in_process("change", stopped.root, "train.steps=300")
    assert "At step 150, an earlier change still sets train.global_batch" in said


def test_a_control_fork_leaves_out_the_sources_later_change(stopped, tmp_path):
    in_process("change", stopped.root, "--from", 100, "optimizer.lr=1")
    in_process("fork", stopped.root, "--at", 30, "--output", tmp_path / "new", "optimizer.lr=3e-3")
    assert len(schedule_of(RunDirectory(tmp_path / "new")).spans) == 1


def test_a_rewind_is_refused_until_a_later_milestones_job_has_ended(stopped):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        stopped.checkpoints.hold_path(30).write_bytes(msgspec.json.encode(ProcessId.of(job.pid)))
        said = in_process("rewind", stopped.root, "--to", 10, status=2)
        assert "step 30 is being read by its milestone's job" in said
        assert (stopped.checkpoints.steps(), requests.waiting(stopped)) == ([10, 20, 30], [])
    in_process("rewind", stopped.root, "--to", 10)
    assert stopped.checkpoints.steps() == [10]
