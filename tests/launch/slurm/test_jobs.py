"""The variations, with a light script in place of Megatron."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

from outlast.run.journal import events as ev
from support.cluster import ClusterRun, start_cluster
from support.runs import SCRIPTS, faults

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

BATCH_SCRIPTS = Path(__file__).parents[3] / "slurm"


def steps_script(cluster):
    return [shutil.copy(SCRIPTS / "steps.py", cluster.work), cluster.work]


def appending_to(file):
    return json.dumps(["sh", "-c", 'echo "$@" >>"$0"', str(file)])


def sentinel_on(cluster, node):
    listed = cluster.do("on", node, "ps", "-eo", "pid,args").splitlines()
    return [line.split()[0] for line in listed if "sentinel" in line and "srun" not in line]


def sentinel_logs(run, job):
    return "".join(log.read_text() for log in run.path.glob(f"jobs/{job}-sentinel-*.log"))


def test_an_ordinary_users_plain_sbatch_goes_on_without_a_dead_node_and_ends_with_scancel():
    with start_cluster(nodes=3, conf="SlurmdTimeout=10", production=True) as cluster:
        run, drained, told = ClusterRun(cluster), cluster.work / "drained", cluster.work / "told"
        arguments = run.arguments(
            *("cluster.nodes=2", "slurm.queue_ahead=true"),
            "slurm.setup=[export FROM_SETUP=yes, ulimit -S -s 7000]",
            f"recovery.drain_command={appending_to(drained)}",
            f"recovery.notify_command={appending_to(told)}",
            script=steps_script(cluster),
        )
        sbatch = ["sbatch", "--nodes=2", "--partition=gentle", "--time=90", "--gpus=4"]
        cluster.login(*sbatch, BATCH_SCRIPTS / "train.sbatch", *arguments)
        first, active = run.until_training()
        for node in active:
            agent = f"/proc/{run.agent_pid(node)}"
            seen = cluster.do("on", node, "cat", f"{agent}/environ", f"{agent}/limits")
            assert "FROM_SETUP=yes" in seen.split("\0")
            assert re.search(f"Max stack size +{7000 * 1024} ", seen)
            run.until(partial(sentinel_on, cluster, node))
        assert {log.stem for log in run.path.glob("logs/*.log")} == set(active)
        assert cluster.job(first, "UserName") == "trainer"
        (ahead,) = run.until(lambda: cluster.jobs("pending"))

        dead = next(node for node in active if node != cluster.job(first, "BatchHost"))
        cluster.do("kill", dead)
        second, active = run.until_training()
        assert (second, cluster.excluded_from(second)) == (ahead, dead)
        assert dead not in active
        assert [cluster.job(second, name) for name in ("Partition", "TimeLimit")] == [
            "gentle",
            "1:30:00",
        ]
        assert run.story() == [("node_lost", "requeue")]
        # With two nodes, the cut may as well have been the batch host's own.
        assert not drained.exists() and "nothing on record" in cluster.login("outlast", "nodes")
        assert f"it goes on in job {second}" in told.read_text()

        (third,) = run.until(lambda: cluster.jobs("pending"))
        cluster.do("user", "scancel", second)
        cluster.until_empty()
        assert cluster.jobs() == [first, second, third]
        assert cluster.job(third, "State") == "CANCELLED"
        assert run.status()["state"] == "stopped"
        assert run.story() == [("node_lost", "requeue")]


def test_a_run_outlives_its_supervisor_an_eviction_and_a_warned_preemption_and_stops_while_queued():
    with start_cluster(nodes=2, production=True) as cluster:
        run, doomed = ClusterRun(cluster), cluster.work / "die in the hand-over"
        (scontrol := cluster.work / "scontrol").write_text(
            f'#!/bin/sh\ncase $3 in Dependency=*) rm "{doomed}" && kill -KILL $PPID; esac\n'
            f'exec {shutil.which("scontrol")} "$@"\n'
        )
        scontrol.chmod(0o755)
        cluster.environment["PATH"] = f"{cluster.work}:{cluster.environment['PATH']}"
        first = run.submit("slurm.partition=gentle", script=steps_script(cluster))
        _, (node,) = run.until_training()
        cluster.do("on", node, "kill", "-KILL", run.status()["supervisor_pid"])
        second, (node,) = run.until_training()
        assert second != first
        assert cluster.login("outlast", "nodes", "exclude-list") == ""

        # As Kubernetes does to a pod, and here the supervisor is in it too.
        doomed.touch()
        cluster.do("on", node, "kill", "-TERM", run.agent_pid(node))
        assert run.until_training()[0] != second
        assert "the run goes on in job" in sentinel_logs(run, second)
        assert cluster.login("outlast", "nodes", "exclude-list") == ""

        # The warning goes to the steps alone, and the script dies of it.
        cluster.sbatch("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=sleep infinity")
        last = run.until_queued()
        causes = "crash", "node_lost", "crash", "preempted"
        assert run.story() == [(cause, "requeue") for cause in causes]
        cluster.until(lambda: cluster.jobs("pending") == [last])

        assert cluster.login("outlast", "stop", run.path).startswith("stopped at step")
        assert cluster.jobs("pending") == []
        assert run.status()["state"] == "stopped"


def test_a_run_swaps_then_shrinks_and_its_job_ends_even_if_the_batch_host_dies_last():
    with start_cluster(nodes=4, conf="SlurmdTimeout=3000") as cluster:
        for number in (1, 2, 3):
            address = f"10.77.0.{100 + number}/24", "dev", "eth0", "label", "eth0:fast"
            cluster.do("on", f"n{number}", "ip", "address", "add", *address)
        run = ClusterRun(cluster)
        job = run.submit(
            *("cluster.nodes=2", "cluster.spares=2", "cluster.min_nodes=1"),
            "checkpoint.interface=eth0:fast",
            # It keeps the supervisor from exiting once the run has finished.
            """recovery.notify_command=[sh, -c, 'case $0 in *finished*) sleep 500; esac']""",
            script=steps_script(cluster),
        )
        _, active = run.until_training()
        (excluded,) = run.events(ev.NodeExcluded)
        assert (excluded.node, "no such interface" in excluded.reason) == ("n4", True)

        (dead,) = sentinel_on(cluster, "n2")
        cluster.do("on", "n2", "kill", "-KILL", dead)
        run.until(lambda: sentinel_on(cluster, "n2") not in ([], [dead]))
        for _ in range(2):
            node = next(node for node in reversed(active) if node != "n1")
            cluster.do("on", node, "kill", "-KILL", run.agent_pid(node))
            _, active = run.until_training()
        assert run.story() == [("node_lost", "swap"), ("node_lost", "shrink")]

        (cluster.work / "finish").touch()
        run.until(lambda: run.events(ev.Ended))
        cluster.do("kill", "n1")
        cluster.until(lambda: cluster.jobs("running") == [])
        assert "n1 cannot end it" in sentinel_logs(run, job)
        assert (cluster.jobs(), run.status()["state"]) == ([job], "finished")


def test_a_reboot_costs_one_agent_and_no_one_waits_for_agents_that_died_with_the_batch_host():
    with start_cluster(nodes=4, conf="SlurmdTimeout=3000") as cluster:
        run = ClusterRun(cluster)
        first = run.submit(
            *("cluster.spares=3", "recovery.revive_seconds=10", "slurm.save_seconds=3000"),
            script=steps_script(cluster),
        )
        run.until_training()
        cluster.do("kill", "n2")
        cluster.do("boot", "n2")
        run.until(lambda: run.events(ev.NodeReadmitted) or run.story())
        assert ([each.node for each in run.events(ev.NodeExcluded)], run.story()) == (["n2"], [])

        cluster.do("on", "n1", "kill", "-STOP", run.status()["supervisor_pid"])
        cluster.do("on", "n2", "kill", "-KILL", run.agent_pid("n2"))
        for node in ("n3", "n1"):
            cluster.do("kill", node)
        run.until(lambda: "the run goes on in job" in sentinel_logs(run, first))
        assert run.directory.checkpoints.unreported_steps("n4").exists()


def test_a_first_job_whose_agents_a_reboot_ends_before_they_have_joined_has_a_next():
    with start_cluster(nodes=2, conf="SlurmdTimeout=3000") as cluster:
        # Stands in for Apptainer, with an image that takes for ever to load in the first job.
        (apptainer := cluster.work / "apptainer").write_text(
            '#!/bin/sh\ntouch "loading-$SLURMD_NODENAME"\n'
            'test $SLURM_JOB_ID != 1 || sleep infinity\nshift 5\nexec "$@"\n'
        )
        apptainer.chmod(0o755)
        for name in ("image.sif", "finish"):
            (cluster.work / name).touch()
        cluster.environment["PATH"] += f":{cluster.work}"
        run = ClusterRun(cluster)
        run.submit("cluster.spares=1", "slurm.image=image.sif", script=steps_script(cluster))
        run.until(lambda: len(list(cluster.work.glob("loading-*"))) == 2)
        cluster.do("kill", "n2")
        cluster.do("boot", "n2")
        cluster.until_empty()
        first, last = run.events(ev.Ended)
        assert (first.state, last.state) == ("queued", "finished")
        assert "A node failed as the agents started" in first.reason
        assert cluster.login("outlast", "nodes", "exclude-list") == ""


def test_under_a_quota_with_hidden_nodes_a_run_takes_what_it_may_and_outlives_its_time_limit():
    # Slurm lets a job overrun, so that a slow machine has time to save.
    conf = "PrivateData=accounts,jobs,nodes,partitions,usage,users\nOverTimeLimit=UNLIMITED"
    with start_cluster(nodes=4, conf=conf, production=True) as cluster:
        cluster.admin("sacctmgr", "-i", "modify", "account", "lab", "set", "GrpTRES=gres/gpu=2")
        cluster.until(lambda: "gres/gpu=2(" in cluster.admin("scontrol", "show", "assoc_mgr"))
        cluster.login("outlast", "nodes", "exclude", "n4", "elsewhere")
        run, gate = ClusterRun(cluster), cluster.work / "gate"
        first = run.submit(
            *("cluster.nodes=1", "cluster.spares=1", "slurm.time=2:00:00"),
            "slurm.full_size_seconds=1",
            f"slurm.setup=['until test -e {gate}; do sleep .1; done']",
            script=steps_script(cluster),
        )
        why = "the job waits: it would exceed a quota (AssocGrpGRES)"
        cluster.until(lambda: why in cluster.login("outlast", "status", run.path))
        gate.touch()
        assert run.until_training()[0] == first
        assert (cluster.job(first, "NumNodes"), cluster.excluded_from(first)) == ("1", "n4")
        assert "cannot see one being drained" in (run.path / f"jobs/{first}.log").read_text()

        cluster.login("scontrol", "update", f"JobId={first}", "TimeLimit=1")
        second, _ = run.until_training()
        assert (second != first, cluster.job(second, "NumNodes")) == (True, "1")
        assert run.story() == [("time_limit", "requeue")]
        (cluster.work / "finish").touch()
        cluster.until_empty()
        assert run.status()["state"] == "finished"


def test_one_node_becomes_a_job_of_the_right_size_whose_agents_run_in_the_image():
    with start_cluster(nodes=2) as cluster:
        # Stands in for Apptainer: `exec --nv --bind=… --pwd=… IMAGE COMMAND…`.
        apptainer, image = cluster.work / "apptainer", cluster.work / "my image.sif"
        apptainer.write_text('#!/bin/sh\necho "$3" >>"$5"\nshift 5\nexec "$@"\n')
        apptainer.chmod(0o755)
        image.touch()
        (cluster.work / "finish").touch()
        cluster.environment["PATH"] += f":{cluster.work}"
        run = ClusterRun(cluster)
        overrides = "cluster.spares=0", "cluster.nodes=2", f"slurm.image={image}"
        arguments = run.arguments(*overrides, script=steps_script(cluster))
        first = cluster.sbatch(BATCH_SCRIPTS / "train.sbatch", *arguments)
        cluster.until_empty()
        assert run.status()["state"] == "finished"
        assert [started.job for started in run.events(ev.Started)] == [str(int(first) + 1)]
        assert cluster.job(int(first) + 1, "State") == "COMPLETED"
        assert "is gone" not in sentinel_logs(run, int(first) + 1)
        assert image.read_text().splitlines() == [f"--bind={cluster.work}:{cluster.work}"] * 2


def test_in_an_interactive_allocation_the_supervisor_stays_on_the_login_node():
    with start_cluster(nodes=2) as cluster:
        run = ClusterRun(cluster)
        fault = faults({"kind": "kill_node", "step": 3, "node": "node0"})
        (cluster.work / "always").write_text(
            "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '1': (folder / 'finish').touch()"
        )
        arguments = run.arguments("cluster.spares=1", fault, script=steps_script(cluster))
        cluster.login("salloc", "--nodes=2", "outlast", "run", *arguments)
        assert run.events(ev.Started)[0].supervisor.host == "login"
        assert [list(each.pids) for each in run.events(ev.Launched)] == [["n1"], ["n2"]]
        assert cluster.login("outlast", "nodes", "exclude-list") == ""


def test_a_job_whose_agents_cannot_start_fails_at_once_sends_mail_and_blames_no_node(tmp_path):
    mailer, mail = tmp_path / "mailer", tmp_path / "mail"
    mailer.write_text(f'#!/bin/sh\necho "$@" >>{mail}\n')
    mailer.chmod(0o755)
    mail.touch()
    with start_cluster(nodes=2, conf=f"MailProg={mailer}") as cluster:
        run = ClusterRun(cluster)
        (cluster.work / "broken.sif").touch()
        job = run.submit("cluster.nodes=2", "slurm.image=broken.sif", "slurm.mail=me@example.org")
        cluster.until_empty()
        assert (cluster.jobs(), cluster.job(job, "State")) == ([job], "FAILED")
        why = "0 nodes fit to train.*broken.sif.*, and the log of n1 ends with: .*apptainer"
        assert re.search(why, run.status()["reason"])
        assert re.search(f"Job_id={job} .*Failed.* me@example.org", cluster.until(mail.read_text))
        assert cluster.login("outlast", "nodes", "exclude-list") == ""


def test_the_prepare_script_shares_files_out_over_an_array():
    with start_cluster(nodes=2) as cluster:
        for name in "ab":
            (cluster.work / f"{name} $x.txt").write_text(name * 100)
        arguments = ["a $x.txt", "b $x.txt", "--tokenizer", "bytes", "--output", "data/corpus"]
        cluster.sbatch("--array=0-1", BATCH_SCRIPTS / "prepare.sbatch", *arguments)
        cluster.until_empty()
        parts = sorted(cluster.work.glob("data/corpus*.bin"))
        assert [b"a" in part.read_bytes() for part in parts] in ([True, False], [False, True])


def test_the_burn_in_script_excludes_a_node_for_its_own_failure_and_none_for_a_common_one():
    with start_cluster(nodes=2, production=True) as cluster:
        check = cluster.work / "my check"
        check.write_text('#!/bin/sh\ntest "$(hostname)" != "${BAD:?}"\n')
        check.chmod(0o755)

        def burn_in(script):
            overrides = "train.device=cpu", f"health.script={script}"
            overrides += ("slurm.setup=[export BAD=ip-n2]",)
            arguments = BATCH_SCRIPTS / "burn-in.sbatch", "toy", "--seconds=0.1", *overrides
            job = cluster.sbatch("--nodes=2", *arguments)
            cluster.until_empty()
            assert cluster.job(job, "State") == "FAILED"
            return (cluster.work / f"slurm-{job}.out").read_text()

        assert burn_in("/bin/false").count("not excluded, since nothing singles it out") == 2
        assert cluster.login("outlast", "nodes", "exclude-list") == ""
        assert "n1: healthy" in burn_in(check)
        assert cluster.login("outlast", "nodes", "exclude-list") == "n2"
        assert list(cluster.work.glob("burn-in-*")) == []
