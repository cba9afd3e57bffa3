"""Where a failed check for silent corruption takes a run, and what is kept for that."""

import shutil

import pytest

from outlast.run.control.rewinding import finish_rollback, plan_rollback
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.coverage import PASSES_AFTER_A_DOUBT
from outlast.run.journal.reading import read_state
from outlast.run.saving.store import CheckpointStore
from support.in_process import in_process
from support.scripted_run import ScriptedRun, settings_for


class CheckedRun(ScriptedRun):
    """It keeps one checkpoint, and what a rollback needs."""

    def __init__(self, folder, *overrides):
        self.settings = settings_for(folder, "checkpoint.keep=1", *overrides)
        super().__init__(self.settings)
        self.directory = RunDirectory(self.root)
        self.store = CheckpointStore(self.settings, self.journal, starts_jobs=False)

    def advance(self, *steps):
        for step in steps:
            self.train(step).save().store.prune(step)
        return self

    def check(self, outcome="passed", *nodes):
        return self.write(ev.Checked(self.attempt, self.head, "interval", outcome, 0, list(nodes)))

    @property
    def steps(self):
        return self.directory.checkpoints.steps()

    def roll_back(self):
        self.write(rewound := plan_rollback(self.directory, self.journal.state))
        self.said = finish_rollback(self.directory, self.journal)
        return rewound.step


@pytest.fixture
def run(tmp_path):
    """Its last passed check is after step 25, and its checkpoints are of every tenth."""
    run = CheckedRun(tmp_path / "run").launch().advance(10, 20).train(25).check().advance(30, 40)
    yield run
    if not run.journal.state.ended:
        run.end()


def test_it_goes_back_to_the_newest_checkpoint_that_the_culprit_passed_a_check_after(run):
    assert run.steps == [20, 40]
    assert run.check("failed", "node1").roll_back() == 20
    assert run.steps == [20]
    assert run.journal.state.coverage.spoiled_after is None


def test_a_node_that_joined_later_answers_only_for_the_steps_since(run):
    run.launch(40, "disk", ["node0", "node2"]).advance(50, 60)
    assert run.steps == [20, 40, 60]
    assert run.check("failed", "node2").roll_back() == 40


def test_a_state_is_kept_for_an_unchecked_spare_but_not_for_a_node_that_has_gone(run):
    run.launch(40, "disk", ["node0", "node2"]).advance(50).check().advance(60).check().advance(70)
    assert run.steps == [20, 60, 70]
    run.write(ev.NodeExcluded("node1", "lost")).check().advance(80)
    assert run.steps == [70, 80]


def test_a_node_that_erred_once_is_not_cleared_by_its_next_passes(run):
    run.check("doubtful", "node1").advance(50).check().advance(60).check()
    assert run.check("failed", "node1").roll_back() == 20


def test_a_doubt_runs_out(run):
    run.check("doubtful", "node1")
    for _ in range(PASSES_AFTER_A_DOUBT + 1):
        run.check()
    assert run.advance(50).steps == [40, 50]


def test_what_is_kept_outlives_the_job(run, tmp_path):
    run.end("queued")
    again = CheckedRun(tmp_path / "run").launch(40, "disk").advance(50)
    assert again.check("failed", "node0").roll_back() == 20
    again.end()


def test_after_a_rewind_its_checkpoint_is_kept(run):
    run.write(ev.Rewound(20, run.attempt)).directory.checkpoints.set_aside_after(20, "asked")
    run.launch(20, "disk").advance(22, 30)
    assert run.check("failed", "node0").roll_back() == 20


def test_a_rewind_that_is_too_short_does_not_stand_in_for_the_rollback(run):
    run.check("failed", "node0").write(ev.Rewound(40, run.attempt))
    assert run.roll_back() == 20


def test_before_the_first_checkpoint_it_starts_over(tmp_path):
    run = CheckedRun(tmp_path).launch().train(5).check().advance(10, 20)
    assert run.check("failed", "node0").roll_back() == 0
    run.end()


def test_if_the_checkpoint_was_deleted_it_takes_the_oldest_and_says_so(run):
    shutil.rmtree(run.directory.checkpoints.path(20))
    assert run.check("failed", "node0").roll_back() == 40
    assert "may be spoiled too" in run.said


def test_without_checks_nothing_more_is_kept(tmp_path):
    off = "numerics.replay_every_steps=0", "numerics.matmul_every_steps=0"
    run = CheckedRun(tmp_path, *off).launch().advance(10).launch(10, "disk", ["node2"])
    assert run.advance(20).end().steps == [20]


def test_a_spoiled_checkpoint_cannot_be_forked(run, tmp_path):
    run.check("failed", "node0").end("failed")
    said = in_process("fork", run.root, "--at", 40, "--output", tmp_path / "fork", status=2)
    assert "may have spoiled the steps after 25" in said


def test_a_fork_keeps_its_first_checkpoint_until_a_check_has_passed(stopped, tmp_path):
    in_process("fork", stopped.root, "--at", 20, "--output", tmp_path / "fork")
    state = read_state((fork := RunDirectory(tmp_path / "fork")).journal)
    state.apply(ev.Launched(1, 1, {"node0": []}, "DP 1"))
    state.apply(ev.Restored(1, 20, "disk", "CPU", "torch", 1, "stated", 1, 1))
    assert state.coverage.sound_steps() == {20}
    state.apply(ev.Checked(1, 25, "interval", "failed", 0, ["node0"]))
    assert plan_rollback(fork, state).step == 20


def test_a_late_score_of_spoiled_weights_is_refused(run, monkeypatch):
    run.check("failed", "node0").roll_back()
    run.launch(20, "disk").advance(40).end()
    monkeypatch.setenv("OUTLAST_MILESTONE_ATTEMPT", "1")
    assert "made again since" in in_process("score", run.root, "--step", 40, "a=1", status=2)
    monkeypatch.setenv("OUTLAST_MILESTONE_ATTEMPT", "2")
    in_process("score", run.root, "--step", 40, "a=1")
