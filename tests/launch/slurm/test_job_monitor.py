"""The supervisor's side of a job, on a real Slurm."""

import asyncio
import errno
import time
from functools import partial

import pytest

from outlast.launch.scheduler import Exclusions
from outlast.launch.slurm import job_chain
from outlast.launch.slurm.commands import clean_environment
from outlast.launch.slurm.job import SlurmJob
from outlast.launch.slurm.queue import find_job
from outlast.launch.slurm.scheduler import choose_scheduler
from outlast.launch.slurm.steps import JobStep, gpu_options
from outlast.launch.supervisor.job_monitor import JobMonitor
from outlast.run.journal import events as ev
from support.runs import PATIENCE
from support.supervising import supervising

pytestmark = pytest.mark.slow


def busy_at_first(times, message):
    return f'echo >>"$0.asked"; [ $(wc -l <"$0.asked") -gt {times} ] || ' + (
        f'{{ echo "{message}: Socket timed out" >&2; exit 1; }}; REAL'
    )


def follow(site, scenario, journalled=None):
    job = SlurmJob(site.settings)

    async def main():
        following = asyncio.create_task(job_monitor.follow())
        try:
            return await scenario(parts, job_monitor)
        finally:
            following.cancel()

    with supervising(site.settings, job.record.nodes, job) as parts:
        job_monitor = JobMonitor(parts.services, parts.shutdown, parts.pool, job)
        result = asyncio.run(main())
    if journalled is not None:
        journalled += parts.events
    return result


def test_a_failed_last_save_at_the_time_limit_still_hands_the_run_over(empty_site):
    site = empty_site.start("slurm.time=1")
    # The job then seems to be in the second half of its minute.
    site.wrap("squeue", r"REAL | sed -E 's/\x1f(1:00|0:[0-9]+)\x1f1:00\x1f/\x1f0:20\x1f1:00\x1f/'")

    async def scenario(parts, job_monitor):
        parts.services.state.state = "training"
        await parts.shutdown.stops_within(PATIENCE)
        return await job_monitor.conclude(ev.Ended("failed", "the disk is full"))

    ended = follow(site, scenario)
    (successor,) = site.jobs("pending")
    assert ended.state == "queued"
    assert ended.reason.endswith(f"it goes on in job {successor}")


def test_a_script_has_until_the_time_limit_and_its_kill_is_in_the_hand_over(empty_site):
    site = empty_site.start("slurm.time=60", "slurm.save_seconds=900")
    site.wrap("squeue", r"REAL | sed -E 's/\x1f[0-9:]+\x1f1:00:00\x1f/\x1f14:00\x1f1:00:00\x1f/'")

    async def scenario(parts, job_monitor):
        began = time.monotonic()
        await parts.shutdown.stops_within(PATIENCE)
        assert began + 840 <= parts.shutdown.job_ends_at <= time.monotonic() + 840
        assert parts.services.state.leaving == "time_limit"
        parts.shutdown.note_killed_script("the script was killed")
        return await job_monitor.conclude(ev.Ended.as_asked())

    ended = follow(site, scenario, events := [])
    (incident,) = (each for each in events if isinstance(each, ev.Incident))
    assert (ended.state, incident.cause, incident.killed_saving) == ("queued", "time_limit", True)
    assert "the script was killed" in incident.evidence


def test_a_hand_over_outlasts_a_full_disk_and_queues_one_job(empty_site, monkeypatch):
    site, write = empty_site.start(), job_chain.write_atomically
    refusals = [OSError(errno.ENOSPC, "No space left on device")]

    def write_once_there_is_room(*arguments):
        if refusals:
            raise refusals.pop()
        write(*arguments)

    monkeypatch.setattr(job_chain, "write_atomically", write_once_there_is_room)
    monkeypatch.setattr(job_chain, "CALL_SECONDS", 10 * PATIENCE)
    ended = follow(
        site, lambda parts, job_monitor: job_monitor.conclude(ev.Ended("queued", "too few nodes"))
    )
    (successor,) = site.jobs("pending")
    assert (ended.state, refusals) == ("queued", [])
    assert ended.reason.endswith(f"it goes on in job {successor}")


def test_after_scancel_the_job_queued_ahead_goes_before_the_save_has_ended(empty_site):
    site = empty_site.start("slurm.queue_ahead=true", "slurm.poll_seconds=0.1")
    site.saving.touch()

    async def scenario(parts, job_monitor):
        (ahead,) = await asyncio.to_thread(site.cluster.until, lambda: site.jobs("pending"))
        site.cluster.login("scancel", site.job)
        await asyncio.to_thread(site.until_state, ahead, "CANCELLED")
        return parts.shutdown.is_final

    assert follow(site, scenario)
    assert site.cluster.job(site.job, "State") == "COMPLETING"


def test_a_job_that_starts_while_the_controller_is_busy_waits_for_it(site, capsys):
    site.wrap("squeue", busy_at_first(13, "slurm_load_jobs error"))
    site.wrap("sinfo", "echo n1 127.0.0.1")  # outside the cluster, its names mean nothing
    assert choose_scheduler(site.settings, ()).job.id == site.job
    assert capsys.readouterr().err.count("waiting for Slurm's controller") == 2


def test_a_job_takes_over_at_once_only_from_one_that_has_ended(site):
    job, other = SlurmJob(site.settings), site.cluster.sbatch("--hold", "--wrap=true")
    assert not job.outlives(other)
    site.cluster.login("scancel", other)
    site.until_state(other, "CANCELLED")
    assert job.outlives(other)
    # A requeued job can end in these ways, which the private cluster cannot bring about quickly.
    for state in ("BOOT_FAIL", "DEADLINE"):
        site.wrap("squeue", f"REAL | sed s/CANCELLED/{state}/")
        assert find_job(other)["State"] == state and job.outlives(other)


def test_with_time_min_a_job_fits_in_before_maintenance_and_knows_its_shorter_limit(empty_site):
    scontrol = partial(empty_site.cluster.login, "scontrol")
    window = "StartTime=now+20minutes", "Duration=600", "Nodes=ALL", "Users=root", "Flags=MAINT"
    scontrol("create", "ReservationName=firmware", *window)
    try:
        site = empty_site.start("slurm.time=5:00:00", "slurm.time_min=10")
        assert 600 <= SlurmJob(site.settings).status().limit_seconds <= 1200
        successor = site.chain().queue(Exclusions())
        assert site.cluster.job(successor, "TimeLimit") == "5:00:00"
    finally:
        scontrol("delete", "ReservationName=firmware")


def test_a_step_outlasts_a_busy_controller_and_gets_gpus_that_came_with_the_node(
    empty_site, monkeypatch
):
    site = empty_site.start("train.device=cpu")  # so the job asks for none
    site.wrap("srun", busy_at_first(7, "srun: error: Unable to confirm allocation for job 1"))
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    on_gpus = site.settings.model_copy(
        update={"train": site.settings.train.model_copy(update={"device": "auto"})}
    )
    command = [*gpu_options(on_gpus, find_job(site.job)), "printenv", "CUDA_VISIBLE_DEVICES"]
    nodes, log = [site.cluster.job(site.job, "NodeList")], site.folder / "log"
    JobStep(site.job, nodes, command, clean_environment(), log).wait(PATIENCE)
    assert log.read_text().splitlines()[-1] == "0,1"
