"""Where a failed check for silent corruption takes a run, and what is kept for that."""

import json
import shutil

import pytest

from outlast.run.checkpoint.folder import SPOILED
from outlast.run.control.opening import open_run
from outlast.run.control.rewinding import finish_rewind, finish_rollback, plan_rollback
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.journal.coverage import PASSES_AFTER_A_DOUBT
from outlast.run.journal.reading import read_state
from outlast.run.journal.unchecked import Gap
from outlast.run.saving.locating import verified_checkpoint
from outlast.run.saving.store import CheckpointStore
from outlast.run.settings import load_settings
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


def test_kernels_that_never_repeat_do_not_let_a_mismatch_undo_the_whole_run(tmp_path):
    run = CheckedRun(tmp_path).launch().check("doubtful", "node1")
    for step in range(2, 2 * PASSES_AFTER_A_DOUBT + 11, 2):
        run.train(step).check("doubtful")
        if step % 50 == 0:
            run.advance(step)
    assert run.journal.state.coverage.checked_step is None
    assert run.advance(220).check("failed").roll_back() == 200
    run.end()


def turn_checks(run, every):
    keys = "numerics.replay_every_steps", "numerics.matmul_every_steps"
    values, before = dict.fromkeys(keys, every), dict(zip(keys, ("auto", 100), strict=True))
    return run.write(ev.Adjusted(step=run.head, values=values, instead_of=before))


@pytest.mark.parametrize("outcome", ["passed", "undecided"])
def test_a_check_that_was_under_way_as_they_were_turned_off_holds_nothing_back(run, outcome):
    turn_checks(run, 0).check(outcome, *["node0"] * (outcome != "passed")).advance(50, 60)
    assert run.steps == [60]
    assert run.journal.state.coverage.settled_step is None, "the curves would wait for ever"
    assert turn_checks(run, 5).advance(70).check("failed", "node0").roll_back() == 60


def test_a_tie_that_was_left_by_turning_the_checks_off_is_not_undone_much_later(run):
    turn_checks(run.check("undecided", "node0", "node1"), 0).advance(50, 60)
    assert turn_checks(run, 5).advance(70).check().journal.state.coverage.spoiled_after is None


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


@pytest.mark.parametrize("moment", ["tie", "mismatch", "rollback cut short"])
def test_a_spoiled_checkpoint_is_refused_wherever_it_is_named(run, tmp_path, moment):
    run.check("undecided" if moment == "tie" else "failed", "node0")
    if moment == "rollback cut short":
        run.write(plan_rollback(run.directory, run.journal.state))
    run.end("failed")
    folder, output = run.directory.checkpoints.path(40), ("--output", tmp_path / "new")
    said = in_process("fork", run.root, "--at", 40, *output, status=2)
    assert "may have spoiled" in said or "discarded by a rewind" in said
    for command in (("eval", run.root, "--step", 40), ("eval", folder)):
        assert "may have spoiled" in in_process(*command, status=2)
    source = f"model.init_from={folder}", f"run.dir={tmp_path / 'new'}"
    with pytest.raises(UserError, match="may have spoiled"):
        open_run(load_settings("toy", source), lambda event: None, ())

    warnings = []
    with verified_checkpoint(run.root, None, warnings.append) as newest:
        assert newest.checkpoint.manifest.step == 20 and "may have spoiled" in warnings[0]
    assert "SPOILED" in in_process("checkpoints", run.root, status=1)


def test_one_that_was_set_aside_is_refused_until_its_mark_is_deleted(run):
    run.check("failed", "node0").roll_back()
    (mark,) = run.directory.checkpoints.rewound.glob(f"*/*/{SPOILED}")
    assert f"delete {mark}" in in_process("eval", mark.parent, status=2)
    mark.unlink()
    with verified_checkpoint(mark.parent, None, pytest.fail) as reader:
        assert reader.checkpoint.manifest.step == 40


def test_a_fork_keeps_its_first_checkpoint_until_a_check_has_passed(stopped, tmp_path):
    in_process("fork", stopped.root, "--at", 20, "--output", tmp_path / "fork")
    state = read_state((fork := RunDirectory(tmp_path / "fork")).journal)
    state.apply(ev.Launched(1, 1, {"node0": []}, "DP 1"))
    state.apply(ev.Restored(1, 20, "disk", "CPU", "torch", 1, "stated", 1, 1))
    assert state.coverage.sound_steps() == {20}
    state.apply(ev.Checked(1, 25, "interval", "failed", 0, ["node0"]))
    assert plan_rollback(fork, state).step == 20


def marks(run):
    """Gives, for each checkpoint, whether it is checked and by peers, and what is left out."""
    assert run.journal.sync()
    listed = json.loads(in_process("checkpoints", run.root, "--json"))
    return {
        each["step"]: (
            each["checked"],
            each["checked_by_peers"],
            [tuple(gap.values()) for gap in each["unchecked"]],
        )
        for each in listed
    }


CHECKED = True, True, []


def test_a_nodes_last_steps_are_unchecked_until_it_returns_and_passes(run):
    run.train(44).launch(43, "memory", ["node0", "node2"]).check().advance(50).check()
    assert marks(run) == {
        20: CHECKED,
        40: (False, False, [(26, 40, ["node1"])]),
        50: (False, False, [(26, 43, ["node1"])]),
    }
    assert "partly checked (not steps 26 to 43 of node1)" in in_process("checkpoints", run.root)
    run.launch(50, "disk").check()
    assert marks(run) == dict.fromkeys((20, 40, 50), CHECKED)


def test_unchecked_steps_that_are_made_again_leave_no_gap(run):
    run.launch(20, "disk", ["node0", "node2"]).check().train(40).check()
    assert marks(run) == {20: CHECKED, 40: CHECKED}


def test_many_gaps_are_summed_up(run):
    for number, step in enumerate((41, 42, 50)):
        run.launch(run.head, "memory", [f"a{number}", f"b{number}"]).check().train(step)
    run.launch(50, "memory", ["node2"]).save().check().end()
    mark = "(not steps 26 to 40 of 2 nodes, nor step 41 of 2 nodes, nor 2 more ranges)"
    assert mark in in_process("checkpoints", run.root).splitlines()[-1]


def test_a_node_that_erred_once_leaves_its_steps_unchecked(run):
    run.check("doubtful", "node1").check()
    assert marks(run)[40] == (False, False, [(26, 40, ["node1"])])


def test_later_peers_do_not_vouch_for_a_node_that_had_none(run):
    run.write(ev.Checked(run.attempt, 40, "end", "passed", 0, by_peers=False))
    run.launch(40, "disk", ["node0", "node2"]).check()
    assert marks(run) == {20: CHECKED, 40: (True, False, [])}


def test_a_fork_inherits_the_unchecked_steps(stopped, tmp_path):
    in_process("fork", stopped.root, "--at", 20, "--output", tmp_path / "fork")
    state = read_state(RunDirectory(tmp_path / "fork").journal)
    state.apply(ev.Launched(1, 2, {"node0": [], "other": []}, "DP 2"))
    state.apply(ev.Restored(1, 20, "disk", "CPU", "torch", 1, "stated", 1, 1))
    state.apply(ev.Checked(1, 20, "start", "passed", 0))
    assert state.coverage.unchecked.gaps(20) == [Gap(1, 20, ["node1"])]


def rewind(run, step):
    run.write(ev.Rewound(step, run.attempt))
    finish_rewind(run.directory.checkpoints, run.journal.state)
    return run


def marked_aside(run):
    """Gives the steps with a mark, once a start has finished what the journal has decided."""
    finish_rewind(run.directory.checkpoints, run.journal.state)
    found = run.directory.checkpoints.rewound.glob(f"*/*/{SPOILED}")
    return [int(mark.parent.name.removeprefix("step-")) for mark in found]


@pytest.mark.parametrize(
    ("checks", "spoiled"),
    [
        ([("failed", "node1")], [40]),
        ([("failed",)], [40]),
        ([("undecided", "node0", "node1"), ("passed",)], [40]),
        ([("doubtful", "node1"), ("passed",), ("failed", "node1")], [40]),
        ([("passed",), ("failed", "node1")], []),
        ([("failed", "node2")], []),
    ],
)
def test_what_a_rewind_set_aside_is_spoiled_by_the_failure_of_a_node_that_made_it(
    run, checks, spoiled
):
    rewind(run, 0).launch(nodes=["node0", "node1", "node2"])
    assert marked_aside(run) == []
    for check in checks:
        run.check(*check)
    assert marked_aside(run) == spoiled


@pytest.mark.parametrize("outcome", ["failed", "undecided"])
def test_a_rewind_in_place_of_the_rollback_marks_what_is_in_doubt(run, outcome):
    assert marked_aside(rewind(run.check(outcome, "node1"), 0)) == [40]


def test_a_late_score_of_spoiled_weights_is_refused(run, monkeypatch):
    run.check("failed", "node0").roll_back()
    run.launch(20, "disk").advance(40).end()
    monkeypatch.setenv("OUTLAST_MILESTONE_ATTEMPT", "1")
    assert "made again since" in in_process("score", run.root, "--step", 40, "a=1", status=2)
    monkeypatch.setenv("OUTLAST_MILESTONE_ATTEMPT", "2")
    in_process("score", run.root, "--step", 40, "a=1")
