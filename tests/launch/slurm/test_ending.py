"""Whatever ends a chain of jobs reaches the journal, `status`, the notify command and `watch`."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from outlast.launch.scheduler import Exclusions, JobCancelled
from outlast.launch.slurm import sentinel
from outlast.launch.slurm.batch_script import SUBMISSION
from outlast.launch.slurm.commands import SlurmRefused
from outlast.launch.slurm.ending import EndingJob, end_chain, error_in
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.reading import epochs, read_state
from outlast.run.system.logs import configure_logging, log
from support.cluster import ClusterRun, start_cluster
from support.in_process import in_process, outlast
from support.scripted_run import ScriptedRun, settings_for
from support.shards import numbered, prepared
from support.snapshots import snapshot_bytes

TRAIN = Path(__file__).parents[3] / "slurm/train.sbatch"
FAILED = ev.Ended("failed", "the reason")


def notifying(told):
    return f"recovery.notify_command={json.dumps(['sh', '-c', f'echo "$0" >>{told}'])}"


@pytest.fixture
def told(tmp_path, monkeypatch):
    monkeypatch.delenv(SUBMISSION, raising=False)
    (path := tmp_path / "told").touch()
    return path


@pytest.fixture
def settings(tmp_path, told):
    return settings_for(tmp_path / "run", notifying(told))


def job_7(supervisor_is_gone=False):
    return EndingJob("7", None, None, supervisor_is_gone)


def test_it_is_recorded_once_and_the_run_can_be_resumed(settings, told, tmp_path):
    run = ScriptedRun(settings).launch().train(5).end("queued")
    end_chain(settings, job_7(), FAILED)
    end_chain(settings, job_7(supervisor_is_gone=True), ev.Ended("failed", "status 2"))
    assert told.read_text() == f"{run.root}: failed: the reason\n"
    assert in_process("status", run.root).startswith("failed at step 5, attempt 1: the reason\n")
    assert json.loads(outlast("report", run.root, "--json").stdout)["steps"] == 5
    ScriptedRun(settings).end("stopped")


def test_the_journal_of_a_live_rival_is_left_alone(settings, told):
    rival = ScriptedRun(settings).launch().train(5)
    end_chain(settings, job_7(), FAILED)
    assert epochs(rival.root / "journal") == [1]
    assert "the reason" in told.read_text()
    rival.journal.close()


def test_a_folder_that_is_not_this_jobs_is_left_alone(settings, told, monkeypatch):
    run = RunDirectory.of(settings)
    with monkeypatch.context() as patch:  # moved away while its job waited
        patch.setenv(SUBMISSION, str(run.root / "jobs/0001"))
        end_chain(settings, job_7(), FAILED)
    assert not run.root.exists()
    run.root.mkdir()
    run.settings.write_text("someone's own")
    end_chain(settings, job_7(), FAILED)
    assert list(run.root.iterdir()) == [run.settings]
    assert told.read_text().count("the reason") == 2


def test_a_refusal_at_a_terminal_changes_nothing(tmp_path, told):
    arguments = f"run.dir={tmp_path}/run", f"data.paths={tmp_path}/none", notifying(told)
    assert "nothing matches" in in_process("run", "toy", *arguments, status=2)
    assert (list(tmp_path.iterdir()), told.read_text()) == ([told], "")


@pytest.mark.parametrize(
    ("error", "state"),
    [(SlurmRefused("sbatch failed"), "failed"), (JobCancelled("it was"), "stopped")],
)
def test_a_sentinel_says_why_no_job_follows(settings, told, monkeypatch, error, state):
    def hand_over(*_):
        raise error

    run = ScriptedRun(settings).launch().train(5)
    run.journal.close()
    monkeypatch.setattr(EndingJob, "current", lambda **how: job_7(**how))
    watcher = sentinel.Sentinel.__new__(sentinel.Sentinel)
    watcher._settings, watcher._run, watcher._first_step = settings, RunDirectory(run.root), 0
    watcher._job = SimpleNamespace(id="7", hand_over=hand_over)
    assert watcher._hand_over(Exclusions(), run.journal.state) is None
    ended = read_state(run.root / "journal").ended
    assert (ended.state, ended.reason.endswith(str(error))) == (state, True)
    assert ended.reason in told.read_text()


@pytest.mark.parametrize("times", [False, True])
def test_of_outlasts_lines_in_a_jobs_log_only_an_error_is_quoted(capsys, times):
    configure_logging(times=times)
    log.info("step 5")
    log.warning("the disk is slow")
    log.error("the disk is full")
    configure_logging(times=False)
    lines = "".join(capsys.readouterr()).splitlines()
    assert list(map(error_in, lines)) == [None, None, "the disk is full"]


def test_of_other_lines_in_a_jobs_log_only_a_python_exception_is_quoted():
    exception = "ModuleNotFoundError: No module named 'yaml'"
    assert (error_in(exception), error_in("export TOKEN=hunter2")) == (exception, None)


@pytest.mark.slow
def test_each_way_in_which_a_job_cannot_start_is_told_with_its_reason():
    with start_cluster(nodes=2) as cluster:
        run, told = ClusterRun(cluster), cluster.work / "told"
        data = prepared(cluster.work / "pool/text", numbered("w", 200))
        given = [f"data.paths={cluster.work}/pool", "train.device=cpu", notifying(told)]
        begun = ScriptedRun(settings_for(run.path, *given)).launch().train(10)
        run.directory.checkpoints.write_shard(1, 10, 0, snapshot_bytes(10))
        run.directory.checkpoints.commit(1, 10)
        begun.save().end("stopped")

        def reason_of(job):
            cluster.until_empty()
            status = json.loads(outlast("status", run.path, "--json").stdout)
            assert (status["state"], status["step"], status["job"]) == ("failed", 10, job)
            assert told.read_text() == f"{run.path}: failed: {status['reason']}\n"
            told.unlink()
            options = "--once", "--no-wandb", "--state", cluster.work / "watch"
            assert status["reason"].splitlines()[0] in in_process("watch", run.path, *options)
            return status["reason"]

        def submitted(*overrides, then=lambda frozen: None):
            job = run.submit(*given, "slurm.options=[--hold]", *overrides)
            then(max(run.path.glob("jobs/0*")))
            cluster.login("scontrol", "release", job)
            return reason_of(job)

        reason = submitted('slurm.setup=["echo ValueError: hunter2", "exit 3"]')
        assert "slurm.setup ended with status 3" in reason and "hunter2" not in reason

        def break_code(frozen):
            (frozen / "code/outlast/run/errors.py").write_text("import no_such_package")

        assert "No module named 'no_such_package'" in submitted(then=break_code)

        plain = cluster.sbatch(TRAIN, *run.arguments(*given, "train.stepz=5"))
        assert "train.stepz" in reason_of(plain)

        def change_data(frozen):
            prepared(Path(data), numbered("w", 200)[::-1])

        assert f"{data}.bin has changed" in submitted(then=change_data)
