"""`outlast restart` as a user meets it, on runs without Slurm."""

import os

import pytest

from outlast.launch.new_code import freeze_restart
from outlast.launch.slurm.submission import Submission
from outlast.run.control.opening import open_run
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.frozen import FrozenRun
from outlast.run.journal import events as ev
from outlast.run.settings import load_settings
from support.checkout import Checkout
from support.runs import SCRIPTS, TINY, Run, outlast


@pytest.fixture
def live(tmp_path):
    """A run that has lost one of its two nodes, and whose journal this process holds."""
    cluster = "cluster={nodes: 2, min_nodes: 1, ranks_per_node: 2}"
    settings = load_settings("toy", [f"run.dir={tmp_path / 'run'}", cluster])
    journal, _ = open_run(settings, lambda event: None)
    run = RunDirectory.of(settings)
    FrozenRun.next_of(run).freeze(settings, [])
    journal.write(ev.Launched(1, 2, {"node0": [1, 2]}, "DP", submission=1))
    journal.sync()
    yield run, journal
    journal.close()


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("parallel.tensor=3", "parallel.tensor"),
        ("model.layers=8", "would change its training"),
        ("slurm.time=5", "only a new job can change slurm.time. `outlast submit`"),
        ("train.microbatch=2", "train.micro_batch"),
    ],
)
def test_refused_settings_leave_nothing_behind(live, override, says):
    run, _ = live
    with pytest.raises(UserError, match=says):
        freeze_restart(run, [override])
    assert len(run.frozen()) == 1


def test_only_the_owner_of_a_run_of_this_release_can_restart_it(live, monkeypatch):
    run, journal = live
    with monkeypatch.context() as patch, pytest.raises(UserError, match="only its owner"):
        patch.setattr(os, "geteuid", lambda: run.owner() + 1)
        freeze_restart(run, [])
    journal.write(ev.Launched(2, 2, {"node0": [1, 2]}, "DP"))
    journal.sync()
    with pytest.raises(UserError, match="earlier Outlast"):
        freeze_restart(run, [])


def test_a_run_that_has_ended_is_pointed_to_the_commands_that_resume_it(tmp_path):
    settings = load_settings("toy", [f"run.dir={tmp_path}"])
    journal, _ = open_run(settings, lambda event: None)
    journal.close()
    with pytest.raises(UserError, match="not running"):
        freeze_restart(RunDirectory.of(settings), [])


@pytest.mark.parametrize(
    ("name", "old", "new", "says"),
    [
        ("train/loop.py", "import torch\n", "import torch(\n", "compile: train/loop.py, line"),
        ("launch/agent/agent.py", "import msgspec\n", "import nothing_such\n", "nothing_such"),
        ("run/link/messages.py", "class Stop(Message)", "class Stop(Message, tag='x')", "submit"),
        ("run/settings/schema.py", "    z_loss: ", "    new: int = 1\n    z_loss: ", "submit"),
    ],
)
def test_code_that_the_run_could_not_use_is_refused(live, tmp_path, name, old, new, says):
    run, _ = live
    checkout = Checkout(tmp_path / "checkout")
    checkout.edit(name, old, new)
    refused = outlast("restart", run.root, "--no-wait", status=2, env=checkout.environment)
    assert says in refused.stderr
    assert (len(run.frozen()), list(run.requests.iterdir())) == (1, [])


def test_a_folder_is_frozen_for_its_owner_alone_whatever_the_umask(live):
    run, _ = live
    umask = os.umask(0)
    try:
        (frozen := Submission.next_of(run)).freeze(run.read_settings(), [])
    finally:
        os.umask(umask)
    frozen.refuse_unless_mine()


def test_runs_that_lie_among_the_code_are_not_frozen_with_it(tmp_path, monkeypatch):
    code = Checkout(tmp_path / "checkout").folder / "outlast"
    monkeypatch.setattr("outlast.run.frozen.CODE", code)
    (code / "configs/earlier/journal").mkdir(parents=True)
    (code / "configs/earlier/settings.yaml").touch()
    settings = load_settings("toy", [f"run.dir={code / 'configs/runs/toy'}"])
    (frozen := FrozenRun.next_of(RunDirectory.of(settings))).freeze(settings, [])
    copied = {path.name for path in (frozen.code / "outlast/configs").iterdir()}
    assert copied & {"toy.yaml", "earlier", "runs"} == {"toy.yaml"}


def test_a_running_job_can_submit_one_with_settings_that_it_does_not_know(live):
    run, journal = live
    first, staged = (Submission.numbered(run, number) for number in (2, 3))
    first.freeze(settings := run.read_settings(), [])
    staged.freeze(settings, [])
    stored = staged.folder / "settings.yaml"
    stored.write_text(stored.read_text().replace("train:\n", "later: {}\ntrain:\n  new: 1\n"))
    assert first.newest() == first
    journal.write(ev.Staged(3))
    journal.sync()
    assert first.newest() == staged
    assert staged.read_known_settings() == settings
    assert not staged.needs_another_job_than(first)


@pytest.mark.slow
def test_a_script_gets_its_new_text_and_goes_back_to_its_old(tmp_path):
    script, text = tmp_path / "train.py", (SCRIPTS / "steps.py").read_text()
    text = text.replace("loss = 1 + 1 / step", "import losses; loss = losses.at(step)")
    script.write_text(text)
    (module := tmp_path / "losses.py").write_text("def at(step): return 1 + 1 / step")
    with Run(tmp_path / "run") as run:
        run.start("toy", script=[script, tmp_path]).until_step(3)

        script.write_text("raise SystemExit(0)")
        module.write_text("def at(step): return 0.25")
        outlast("restart", run.path, status=1)
        old = run.until_step(attempt=3)
        assert old.loss > 1

        script.write_text(text.replace("loss = losses.at", "loss = 2 * losses.at"))
        outlast("restart", run.path)
        assert run.until_step(attempt=4).loss == 0.5
        (started,), (restarted,) = run.events(ev.Started), run.events(ev.Restarted)
        for name in ("script", "modules"):
            assert restarted.software[name] != started.software[name]
        assert all(each.planned for each in run.events(ev.Incident))
        (tmp_path / "finish").touch()
        run.finish()


@pytest.mark.slow
def test_a_local_run_takes_another_layout_but_no_code_that_cannot_be_imported(tmp_path):
    checkout = Checkout(tmp_path / "checkout")
    restart = ["restart", tmp_path / "a:run"]  # which PYTHONPATH cannot hold
    with Run(restart[1]) as run:
        settings = [*TINY, "train.steps=1000000", "cluster.ranks_per_node=2"]
        run.start("toy", *settings, environment=checkout.environment).until_step(3)

        checkout.on_import("import nothing_such")
        assert "nothing_such" in outlast(*restart, status=1, env=checkout.environment).stderr
        assert len(run.events(ev.Launched)) == 1

        checkout.in_each_step("print('a one-line fix')")
        outlast(*restart, "parallel.tensor=2", env=checkout.environment)
        outlast("stop", run.path)
        run.finish()
    assert "a one-line fix" in run.directory.rank_log(2, 0).read_text()
    assert [each.source for each in run.events(ev.Restored)] == ["start", "disk"]
    steps = run.events(ev.Step)
    assert [each.step for each in steps] == list(range(1, len(steps) + 1))
    assert run.report()["restarts"][0]["values"] == {"parallel.tensor": 2}
