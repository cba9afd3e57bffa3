import json
import re
import shutil
import subprocess
import sys
from operator import itemgetter
from pathlib import Path

import pytest

from outlast.launch.slurm.images import fetch_image, python_command
from outlast.launch.slurm.preflight import check_job
from outlast.launch.slurm.submission import Submission
from outlast.run.errors import UserError
from outlast.run.settings import load_settings
from support.cluster import ClusterRun, start_cluster
from support.runs import OUTLAST, outlast

RECORDED = Path(__file__).with_name("llama3-30b.sbatch")
NASTY = """a "b" 'c' $(touch ran) `touch ran` #d %j; e"""


def test_a_dry_run_prints_the_recorded_script_and_what_stands_in_the_way(tmp_path):
    overrides = ["slurm.account=lab", "slurm.time=4:00:00", "slurm.time_min=60"]
    overrides += ["slurm.mail=me", "slurm.options=[--constraint=h100&ib]"]
    overrides += ["slurm.setup=[module load cuda]"]
    done = outlast("submit", "llama3-30b", *overrides, "--dry-run", cwd=tmp_path, status=2)
    script = done.stdout.replace(str(tmp_path), "/project").replace(sys.executable, "/venv/python")
    assert re.sub(r"PYTHON=\S+", "PYTHON=/venv/python", script) == RECORDED.read_text()
    assert "data/llama3/corpus" in done.stderr
    assert "has no transformer_engine" in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        ("llama3-30b", "slurm.gpu=l40s", "slurm.gpu=l40s has"),
        ("llama3-30b-fp8", "slurm.gpu=a100", "has no fp8"),
        ("llama3-30b", "train={mask_documents: true, micro_batch: 2}", "Try train.micro_batch=1"),
        ("toy", "slurm.gpu=h1000", "should be one of"),
        ("toy", "checkpoint.keep=1000000000000", "Lower checkpoint.keep"),
        ("toy", "slurm.image=/no/such.sqsh", "no such file"),
        ("drill", "slurm.options=[--nodes=1-3]", "the run needs 2 nodes"),
        ("toy", "slurm.enabled=false", "only one of its nodes"),
    ],
)
def test_what_would_fail_in_the_job_fails_before_it(tmp_path, config, override, message):
    settings = load_settings(config, [f"run.dir={tmp_path}/run", override])
    assert message in "\n".join(check_job(settings, []).problems)


@pytest.mark.parametrize(
    "override",
    [
        'slurm.account="a\\nb"',
        "slurm.time=soon",
        "slurm.options=[-N4]",
        "slurm.options=[--array=4]",
    ],
)
def test_settings_that_would_break_the_script_are_refused(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        load_settings("toy", [override])


def test_pyxis_gets_the_image_and_every_folder_that_the_run_names(tmp_path, monkeypatch):
    for name in ("here/runs", "data"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    overrides = [f"data.paths=[{tmp_path}/data/web*]", "slurm.mounts=[/opt/efa]"]
    settings = load_settings("toy", [*overrides, "slurm.image=lab/outlast:1"])
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    options, python = python_command(settings, [], Path("/code"))
    assert options == [
        "--container-image=lab/outlast:1",
        f"--container-mounts={tmp_path}/data:{tmp_path}/data,"
        f"{tmp_path}/here:{tmp_path}/here,/opt/efa:/opt/efa",
        f"--container-workdir={tmp_path}/here",
    ]
    assert {"PYTHONPATH=/code", "NCCL_DEBUG=INFO"} <= set(python)


def test_a_container_gets_the_hubs_cache_and_the_files_that_the_site_names(tmp_path):
    hub, logs = tmp_path / "scratch/huggingface/hub", tmp_path / "logs"
    for folder in (hub, logs, tmp_path / "here"):
        folder.mkdir(parents=True)
    for file in (logs / "kern.log", tmp_path / "topology.xml"):
        file.touch()
    variables = {
        "XDG_CACHE_HOME": tmp_path / "scratch",
        "NCCL_TOPO_FILE": tmp_path / "topology.xml",
        "NCCL_DEBUG_FILE": tmp_path / "nccl.%h.log",
        "NCCL_HOME": "/usr",
    }
    overrides = ["slurm.image=lab/x:1", "data.tokenizer=lab/words", "health.script=/usr/bin/true"]
    overrides.append(f"health.kernel_log={logs}/kern.log")
    # In a new process, since the hub's client reads its variables once.
    code = (
        "import json, sys; from outlast.launch.slurm.images import python_command;"
        "from outlast.run.settings import load_settings;"
        "print(json.dumps(python_command(load_settings('toy', sys.argv[1:]), [], '/code')))"
    )
    command = [sys.executable, "-c", code, *overrides]
    options, python = json.loads(
        subprocess.check_output(command, env=variables, cwd=tmp_path / "here")
    )
    mounted = {each.partition(":")[0] for each in options[1].partition("=")[2].split(",")}
    expected = hub, logs, tmp_path / "here", tmp_path / "topology.xml", "/usr/bin/true"
    assert mounted == set(map(str, expected))
    assert f"HF_HUB_CACHE={hub}" in python


def test_python_in_an_image_has_what_its_bash_sets_unless_the_job_sets_it(tmp_path, monkeypatch):
    (start_up := tmp_path / "shinit").write_text("export NCCL_NET_PLUGIN=ofi NCCL_DEBUG=WARN")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    _, python = python_command(load_settings("toy", ["slurm.image=lab/x:1"]), [], tmp_path)
    code = "import os; print(os.environ['NCCL_NET_PLUGIN'], os.environ['NCCL_DEBUG'])"
    image = {"BASH_ENV": start_up, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    said = subprocess.check_output([*python, "-c", code], env=image, stdin=subprocess.DEVNULL)
    assert said == b"ofi INFO\n"


def test_the_images_build_is_given_every_file_that_it_copies():
    folder = Path(__file__).parents[3] / "slurm"
    copied = re.findall(r"^COPY (.*) \S+$", (folder / "Dockerfile").read_text(), re.MULTILINE)
    given = re.findall(r"^!(.*)", (folder / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    assert " ".join(copied).split() == given != []


@pytest.mark.parametrize(
    ("image", "arguments"),
    [("lab/x:1", "import --arch aarch64 --output"), ("oras://lab/x:1", "pull --arch arm64")],
)
def test_an_image_is_fetched_for_the_nodes_processor(tmp_path, monkeypatch, image, arguments):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("enroot", "apptainer"):
        script = 'for each; do file=$last last=$each; done; echo "$@" >"$file"'
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    for chosen in ([], ["slurm.architecture=aarch64"]):  # the first must not do for the second
        fetched = fetch_image(load_settings("toy", [f"slurm.image='{image}'", *chosen]), tmp_path)
    assert Path(fetched.slurm.image).read_text().startswith(arguments)


@pytest.mark.parametrize(
    ("image", "command", "suffix"),
    [
        ("nvcr.io#lab/x:1", "enroot import --output FILE docker://nvcr.io#lab/x:1", ".sqsh"),
        ("oras://lab/x:1", "apptainer pull FILE oras://lab/x:1", ".sif"),
    ],
)
def test_a_registrys_image_is_fetched_once(tmp_path, monkeypatch, capsys, image, command, suffix):
    settings, cache = load_settings("toy", [f"slurm.image='{image}'"]), tmp_path / "cache"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert fetch_image(settings, cache) == settings
    assert "every node of every job will pull" in capsys.readouterr().err

    name, *arguments = command.split()
    file = f"${arguments.index('FILE') + 1}"
    (tool := tmp_path / name).write_text(f'#!/bin/sh\necho half >"{file}"; exit 1')
    tool.chmod(0o755)
    with pytest.raises(UserError, match="could not fetch"):
        fetch_image(settings, cache)
    assert list(cache.iterdir()) == []
    tool.write_text(f'#!/bin/sh\necho "$@" >"{file}"')
    fetched = Path(fetch_image(settings, cache).slurm.image)
    assert fetched.suffix == suffix
    assert re.sub(r" /\S+", " FILE", fetched.read_text()).split() == arguments
    tool.unlink()
    assert fetch_image(settings, cache).slurm.image == str(fetched)


def test_the_job_runs_the_frozen_code_and_needs_no_torch_on_the_host(tmp_path):
    settings = load_settings("toy", [f"run.dir={tmp_path}/run"])
    (frozen := Submission(tmp_path / "0001")).freeze(settings, [])
    assert frozen.read_settings() == settings
    modules = (
        "cli.main",
        "launch.slurm.scheduler",
        "launch.slurm.sentinel",
        "launch.supervisor.main",
    )
    code = "import sys; sys.modules.update(torch=None, megatron=None);"
    code += "".join(f"import outlast.{name} as m; print(m.__file__);" for name in modules)
    files = subprocess.check_output([sys.executable, "-c", code], env={"PYTHONPATH": frozen.code})
    assert all(file.startswith(str(frozen.code)) for file in files.decode().splitlines())


@pytest.mark.slow
def test_a_submitted_run_is_queued_once_with_its_text_intact_until_it_is_stopped():
    with start_cluster(nodes=2) as cluster:
        cluster.login("scontrol", "update", "PartitionName=train", "State=DOWN")
        cluster.login(OUTLAST, "nodes", "exclude", "n2", "elsewhere")
        run = ClusterRun(cluster, NASTY.replace(" #", "#"))
        comment = f"slurm.options={json.dumps([f'--comment={NASTY}\\'])}"
        refusal = cluster.login(
            OUTLAST, "submit", *run.arguments("slurm.partition=nowhere"), status=2
        )
        assert "invalid partition" in refusal.lower()

        job = run.submit(comment, "slurm.setup=[echo set up, 'false']")
        assert itemgetter("state", "job")(run.status()) == ("queued", job)
        assert cluster.excluded_from(job) == "n2"
        again = cluster.login(OUTLAST, "submit", *run.arguments(), status=2)
        assert f"already has job {job}" in again
        by_hand = cluster.sbatch(shutil.copy(run.path / "jobs/0001/train.sbatch", cluster.work))
        assert {cluster.job(each, "Comment") for each in (job, by_hand)} == {NASTY + "\\"}

        assert cluster.login(OUTLAST, "stop", run.path).startswith("stopped")
        assert cluster.job(job, "State") == "CANCELLED"
        cluster.login("scontrol", "update", "PartitionName=train", "State=UP")
        cluster.until_empty()
        assert (run.path / f"jobs/{by_hand}.log").read_text() == "set up\n"
        assert cluster.job(by_hand, "State") == "FAILED"
        assert not (cluster.work / "ran").exists()

        cluster.login("scancel", run.submit("slurm.options=[--hold]"))
        assert run.status()["state"] == "stopped"
