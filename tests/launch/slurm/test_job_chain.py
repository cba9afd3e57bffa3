"""Successors on a real Slurm, for jobs that only sleep."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.launch.history import NodeRecord
from outlast.launch.scheduler import Exclusions, JobCancelled
from outlast.launch.slurm import commands
from outlast.launch.slurm.queue import JobRecord, find_job, has_job, waiting_jobs
from outlast.launch.slurm.submission import TooFewNodes
from outlast.run.directory import RunDirectory
from outlast.run.system.backoff import Backoff

pytestmark = pytest.mark.slow

NONE = Exclusions()


def without(*unfit, lost=()):
    return Exclusions(frozenset(unfit), frozenset(lost))


def test_many_that_ask_at_once_get_one_successor_without_the_bad_nodes(site):
    with ThreadPoolExecutor() as pool:
        answers = set(pool.map(lambda _: site.chain().queue(without("n3", "retired")), range(4)))
    assert site.jobs() == [site.job, *answers]
    assert site.cluster.excluded_from(*answers) == "n[3-4]"
    assert site.cluster.job(*answers, "Dependency").startswith(f"afterany:{site.job}")


def test_a_successor_is_explained_though_no_event_names_it(site):
    run, successor = RunDirectory.of(site.settings), site.chain().queue(NONE)
    site.cluster.until(lambda: waiting_jobs(run, [site.job])[successor])
    ((job, reason),) = waiting_jobs(run, [site.job]).items()
    assert job == successor and reason.endswith("(Dependency)")


def test_a_job_takes_as_many_nodes_as_there_are(empty_site):
    site = empty_site.start("cluster.spares=3")
    assert site.cluster.job(site.job, "NodeList") == "n[1-3]"
    assert find_job(site.job).asks_for_gpus


def test_nodes_that_were_only_lost_are_left_out_unless_the_job_could_not_start(empty_site, capsys):
    site = empty_site.start("cluster.nodes=2")
    successor = site.chain().queue(without(lost=["n3"]))
    assert (site.cluster.excluded_from(successor), capsys.readouterr()) == ("n[3-4]", ("", ""))
    site.chain().hand_over(without("n1", lost=["n3"]), None)
    assert site.cluster.excluded_from(successor) == "n[1,4]"
    assert "too few nodes would be left without n3" in capsys.readouterr().err


def test_a_node_that_has_booted_since_its_exclusion_is_let_in_to_be_identified(site):
    def left_out(when, **fields):
        record = NodeRecord("exclude", "n2", when, "gpu_hardware", seconds="forever", **fields)
        return site.submission.exclusion(Exclusions.of([record], time.time()))

    assert left_out(time.time(), gpus=("GPU-a",)) == left_out(1.0) == "n[2,4]"
    assert left_out(1.0, gpus=("GPU-a",)) == "n4"


def test_with_too_few_fit_nodes_the_run_fails_rather_than_wait_for_ever(site):
    with pytest.raises(TooFewNodes, match="outlast nodes forgive"):
        site.chain().hand_over(without("n1", "n2", "n3"), None)
    assert site.cluster.job(site.job, "State") == "RUNNING"


def test_an_sbatch_that_was_heard_but_timed_out_is_not_repeated(site):
    site.wrap("sbatch", "REAL; echo 'Socket timed out on send/recv operation' >&2; exit 1")
    successor = site.chain().queue(NONE)
    assert site.jobs() == [site.job, successor]


def test_an_earlier_job_that_lingers_is_not_taken_for_the_next(site):
    second = site.chain().hand_over(NONE, None)
    third = site.chain(second).queue(NONE)
    assert site.jobs() == [site.job, second, third]


def test_a_sites_banners_are_not_taken_for_jobs(site):
    for name in ("sbatch", "squeue"):
        site.wrap(name, "echo Maintenance on Monday; REAL")
    successor = site.chain().hand_over(NONE, None)
    assert site.jobs() == [site.job, successor]


def test_a_job_that_runs_again_after_preemption_is_not_taken_for_preempted(site):
    site.until_state(urgent := site.preempt(), "RUNNING")
    assert find_job(site.job).ending(restarts=0) == "preempted"
    site.cluster.login("scancel", urgent)
    # A node refuses a job that returns within the second in which it was ended there.
    site.cluster.login("scontrol", "update", f"JobId={site.job}", "StartTime=now+2")
    assert find_job(site.running(site.job)).ending(restarts=1) is None


def test_where_sbatch_is_refused_the_job_is_requeued(site):
    site.wrap("sbatch", "echo QOSMaxSubmitJobPerUserLimit >&2; exit 1")
    assert site.chain().hand_over(without("n3"), None) == site.job
    site.cluster.until(lambda: site.jobs("pending") == [site.job])
    assert site.cluster.excluded_from(site.job) == "n[3-4]"


def test_a_job_that_slurm_requeued_is_replaced_by_one_that_need_not_wait(site):
    site.cluster.login("scontrol", "requeue", site.job)
    assert find_job(site.job).ending(restarts=0) == "preempted"
    successor = site.chain().hand_over(NONE, None)
    site.running(successor)
    assert site.cluster.job(site.job, "State") == "CANCELLED"
    assert not site.chain(successor).is_unwanted()
    site.chain().end_run_here()  # as a supervisor would that was only cut off, and sees the scancel
    assert site.jobs("running") == [successor]


def test_a_job_that_a_person_holds_gets_no_successor(site):
    site.cluster.login("scontrol", "requeuehold", site.job)
    assert site.chain().hand_over(NONE, None) == site.job
    assert site.jobs() == [site.job]


def test_a_cancelled_job_gets_no_successor(site):
    site.cluster.login("scancel", site.job)
    with pytest.raises(JobCancelled):
        site.chain().hand_over(NONE, None)
    assert site.jobs() == [site.job]


@pytest.mark.parametrize("partition", ["gentle", "train"], ids=["in its grace time", "requeued"])
def test_scancel_ends_a_run_that_is_saving_for_a_preemption(empty_site, partition):
    site = empty_site.start(f"slurm.partition={partition}")
    site.saving.touch()
    site.preempt()
    job_chain = site.chain()
    assert job_chain.ending(find_job(site.job)) == "preempted"
    successor = job_chain.queue(NONE)
    site.cluster.login("scancel", site.job)
    assert site.cluster.job(site.job, "State") == "COMPLETING"
    with pytest.raises(JobCancelled):
        job_chain.hand_over(NONE, None)
    assert site.cluster.job(successor, "State") == "CANCELLED"


@pytest.mark.parametrize(
    ("state", "preempted_at", "ends", "ending"),
    [
        ("COMPLETING", "100", "130", "cancelled"),
        ("COMPLETING", "400", "400", "preempted"),  # PreemptMode=CANCEL, once the time is up
        ("RESIZING", "N/A", "9000", None),
        ("SIGNALING", "N/A", "9000", None),
    ],
)
def test_only_an_early_end_is_taken_for_an_scancel(state, preempted_at, ends, ending):
    columns = {"State": state, "PreemptTime": preempted_at, "EndTime": ends}
    record = JobRecord(columns | {"Reason": "None", "RestartCnt": "0"})
    assert record.ending(restarts=0, grace_ends=400) == ending


def test_a_run_has_a_job_until_the_last_is_cancelled_and_a_busy_slurm_says_neither(site):
    run, elsewhere = RunDirectory.of(site.settings), site.cluster.sbatch("--hold", "--wrap=true")
    assert has_job(run, None) is True
    site.cluster.login("scancel", site.job)
    site.cluster.until(lambda: has_job(run, site.job) is False)
    assert has_job(run, elsewhere) is True
    site.wrap("squeue", "echo Socket timed out >&2; exit 1")
    assert has_job(run, None) is None


@pytest.mark.parametrize("handed_over", [False, True])
def test_a_successor_that_nobody_lived_to_cancel_does_nothing(site, handed_over):
    successor = site.chain().hand_over(NONE, None) if handed_over else site.chain().queue(NONE)
    site.cluster.login("scancel", site.job)
    assert site.chain(site.running(successor)).is_unwanted()


def test_a_cancelled_successor_is_not_replaced(site):
    site.cluster.login("scancel", successor := site.chain().queue(NONE))
    with pytest.raises(JobCancelled, match=f"its next job, {successor}"):
        site.chain().hand_over(NONE, None)
    assert site.jobs("pending") == []


def test_jobs_that_get_nowhere_do_not_go_on_for_ever(site):
    second = site.chain().hand_over(NONE, stalled_at=7)
    site.cluster.login("scancel", site.job)
    with pytest.raises(commands.SlurmRefused, match="2 jobs in a row reached no new step"):
        site.chain(site.running(second)).hand_over(NONE, stalled_at=7)
    assert site.jobs("pending") == []


def test_a_command_that_hangs_is_given_up_and_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "BACKOFF", Backoff(0.01, 0.01))
    monkeypatch.setattr(commands, "RETRIES", 1)
    monkeypatch.setattr(commands, "CALL_SECONDS", 0.2)
    with pytest.raises(commands.SlurmBusy, match="no answer"):
        commands.call("sleep", "1000")
    monkeypatch.setattr(commands, "CALL_SECONDS", 500)
    busy_once = 'mkdir "$0" 2>&- && echo Unable to contact slurm controller >&2 && exit 1; echo 7'
    assert commands.call("sh", "-c", busy_once, str(tmp_path / "asked")) == "7\n"
    with pytest.raises(commands.SlurmRefused, match="Invalid account"):
        commands.call(sys.executable, "-c", "exit('Invalid account')")


# Last, since `jobs` would list its tasks in later tests.
def test_the_task_whose_id_is_its_arrays_leaves_the_other_tasks_alone(empty_site):
    site, cluster = empty_site, empty_site.cluster
    cluster.login("scancel", site.submit("slurm.options=[--hold]"))
    last = cluster.sbatch("--array=0-1", "--exclusive", "--wrap=sleep infinity")
    cluster.until(lambda: cluster.job(last, "State").split() == ["RUNNING"] * 2)
    assert find_job(last)["JobID"] == last
    successor = site.chain(last).hand_over(NONE, None)
    assert f"{last}_*" not in cluster.job(successor, "Dependency")
    site.chain(last).end_job()
    assert cluster.job(f"{last}_0", "State") == "RUNNING"
    assert cluster.job(f"{last}_1", "State") != "RUNNING"
