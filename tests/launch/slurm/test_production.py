"""What jobs ask for on the production profile. They only sleep: those of test_jobs.py train."""

import platform
import re

import pytest

from outlast.launch.scheduler import Exclusions
from outlast.launch.slurm.commands import clean_environment
from outlast.launch.slurm.queue import find_job, first_pending_reason
from outlast.launch.slurm.resizing import Resizer
from outlast.launch.slurm.site import SiteConfig, with_architecture
from outlast.launch.slurm.steps import NO_GPUS, NODE, JobStep, gpu_options, logged_by_node
from outlast.launch.slurm.submitting import cancel_jobs
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.settings import load_settings
from support.cluster import start_cluster
from support.runs import PATIENCE

pytestmark = pytest.mark.slow

TWO_TO_FOUR = "cluster.nodes=2", "cluster.spares=2", "slurm.options=[]"


@pytest.fixture(scope="module")
def shared_cluster():
    with start_cluster(conf="Epilog=/bin/true", production=True) as cluster:
        cluster.user = "root"  # as this process is, which writes the jobs' private scripts
        yield cluster


@pytest.fixture(autouse=True)
def _with_every_node_idle(shared_cluster):
    idle = "sinfo", "--noheader", "--partition=train", "--format=%D %t"
    shared_cluster.until(lambda: shared_cluster.login(*idle) == "4 idle")


def resizers(cluster):
    return [name for name in cluster.login("squeue", "-h", "-o%j").split() if "resize" in name]


def occupy(cluster, nodes):
    job = cluster.sbatch(f"--nodelist={nodes}", "--exclusive", "--wrap=sleep infinity")
    cluster.until(lambda: cluster.job(job, "State") == "RUNNING")


def test_with_blocks_a_job_gets_all_the_nodes_that_there_are(empty_site):
    site = empty_site.start("cluster.spares=3")  # which leaves out n4
    assert SiteConfig.ask("train") == SiteConfig(
        True, True, True, has_slingshot=False, fewest_nodes=1
    )
    assert site.cluster.job(site.job, "NodeList") == "n[1-3]"
    successor = site.chain().queue(Exclusions())
    assert site.cluster.job(successor, "NumNodes") == "3"
    site.chain().queue(Exclusions(unfit=frozenset(["n3"])))
    assert site.cluster.job(successor, "NumNodes") == "2"
    assert f"outlast-resize-{successor}" in resizers(site.cluster)
    site.chain().end_run_here()
    assert f"outlast-resize-{successor}" not in resizers(site.cluster)


def test_a_job_that_has_waited_for_busy_nodes_takes_the_idle_ones(empty_site):
    occupy(empty_site.cluster, "n[3-4]")
    partition = "scontrol", "update", "PartitionName=train"
    empty_site.cluster.login(*partition, "MinNodes=2")  # which the resizer must meet too
    try:
        site = empty_site.start(*TWO_TO_FOUR, "slurm.full_size_seconds=1")
    finally:
        empty_site.cluster.login(*partition, "MinNodes=0")
    log = (site.submission.folder.parent / f"{site.job}-resize.log").read_text()
    assert re.search(f"job {site.job} has waited for 4 nodes .*, and asks for 2", log)
    assert site.cluster.job(site.job, "NodeList") == "n[1-2]"


def test_a_waiting_job_says_why_and_takes_its_resizer_with_it(empty_site):
    job = empty_site.submit("cluster.spares=3", "slurm.options=[--hold]")
    assert first_pending_reason(job) == "it is held until `scontrol release` (JobHeldUser)"
    assert resizers(empty_site.cluster) == [f"outlast-resize-{job}"]
    assert cancel_jobs(RunDirectory.of(empty_site.settings), "stopped")
    assert empty_site.cluster.login("squeue", "-h") == ""


def test_where_no_second_job_is_allowed_a_job_asks_for_a_range(empty_site, capsys):
    occupy(empty_site.cluster, "n4")
    refusal = "echo AssocMaxSubmitJobLimit >&2; exit 1"
    empty_site.wrap("sbatch", f'case "$*" in *--wrap*) {refusal}; esac; REAL')
    site = empty_site.start(*TWO_TO_FOUR)
    assert "no job can be queued to adjust" in capsys.readouterr().err
    assert (site.cluster.job(site.job, "NumNodes"), resizers(site.cluster)) == ("2", [])


def test_a_job_that_starts_as_its_size_is_lowered_keeps_its_nodes(empty_site, capsys):
    site = empty_site.start(*TWO_TO_FOUR)
    Resizer(site.settings, site.submission.folder, site.job, SiteConfig.ask())._resize(2, 2)
    assert "cannot change the size" in capsys.readouterr().err
    assert site.cluster.job(site.job, "NumNodes") == "4"


def test_the_size_is_a_multiple_of_the_segment(empty_site):
    site = empty_site.start("cluster.spares=2", "slurm.options=[--segment=2]")
    assert site.cluster.job(site.job, "NumNodes") == "2"


def test_the_next_job_waits_for_a_slow_epilog_if_it_could_start_with_fewer_nodes(empty_site):
    site = empty_site.start(*TWO_TO_FOUR)
    dependency = site.cluster.job(site.chain().hand_over(Exclusions(), None), "Dependency")
    assert int(dependency.partition("+")[2].partition("(")[0]) >= 30


@pytest.mark.parametrize(
    "options",
    [
        "--gpus=6",
        "--gpus-per-task=1, --ntasks=6",
        "--gpus-per-socket=1, --sockets-per-node=2",
        "--gres=gpu:h100:2",
    ],
)
def test_however_gpus_are_asked_for_an_agent_has_its_nodes_and_a_sentinel_none(empty_site, options):
    asked = "cluster.nodes=3", "cluster.ranks_per_node=2", f"slurm.options=[{options}]"
    site = empty_site.start(*asked, "train.global_batch=24")
    job, log = find_job(site.job), site.folder / "log"
    agents = gpu_options(site.settings, job)
    for nodes, gpus in ((job.nodes, agents), (job.nodes[-1:], agents), (job.nodes[:1], [NO_GPUS])):
        task = logged_by_node(site.folder / f"{NODE}.log")
        task += ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES $SLURM_OOM_KILL_STEP"]
        environment = clean_environment()
        JobStep(site.job, nodes, [*gpus, *task], environment, log).wait(PATIENCE)
        assert log.read_text() == ""
    said = [(site.folder / f"{node}.log").read_text() for node in job.nodes]
    assert said == ["0,1 0\n0\n", "0,1 0\n", "0,1 0\n0,1 0\n"]


def test_a_login_node_of_another_kind_needs_the_nodes_own_python(empty_site, monkeypatch):
    settings, nodes = load_settings("toy"), platform.machine()
    assert with_architecture(settings) == settings
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(UserError, match=f"nodes are {nodes} and this machine is riscv64"):
        with_architecture(settings)
    settings = with_architecture(load_settings("toy", ["slurm.python=/opt/python"]))
    assert settings.slurm.architecture == nodes
    empty_site.submit("slurm.python=/opt/python", "slurm.options=[--hold]")
    assert "OUTLAST_HOST_PYTHON=/opt/python\n" in empty_site.submission.script.read_text()
