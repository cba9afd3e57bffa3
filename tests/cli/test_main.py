import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from outlast.run.frozen import copy_code
from support.in_process import outlast
from support.scripted_run import ScriptedRun, settings_for

ROOT = Path(__file__).parents[2]


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert outlast("--version").stdout == f"outlast {version}\n"


def test_path_finds_each_file_that_it_lists():
    names = outlast("path").stdout.split()
    assert {"slurm/burn-in.sbatch", "configs/llama3-30b.yaml"} <= set(names)
    assert {"examples", "examples/own_script.py", "examples/lm_eval_milestone.sh"} <= set(names)
    for name in names:
        assert Path(outlast("path", name).stdout.strip()).samefile(ROOT / name)


def test_path_works_in_a_job_whose_frozen_code_hides_the_installed_package(tmp_path, monkeypatch):
    copy_code(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [Path(sys.executable).with_name("outlast"), "path", "examples"]
    assert subprocess.check_output(command, text=True) == f"{tmp_path}/outlast/examples\n"


def test_path_answers_an_unknown_name_with_the_known_ones():
    done = outlast("path", "../pyproject.toml", status=2)
    assert done.stdout == "" and "slurm/train.sbatch" in done.stderr


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        ("status toy", "it does not exist. Did you mean runs/toy?"),
        ("stop toy.yaml", "it does not exist. Did you mean runs/toy?"),
        ("stop other/toy", "it does not exist."),
        ("status runs", "it has no journal."),
        ("submit runs/toy", "Did you mean runs/toy/settings.yaml?"),
        ("run train.py", "-- train.py"),
        ("submit toy train.py", "-- train.py"),
        ("submit drill model.init_from=runs/toy/settings.yaml", "the folder that holds it."),
        ("change runs/toy lr=1e-4", "Did you mean optimizer.lr?"),
    ],
)
def test_a_newcomers_mistake_is_answered_with_what_was_meant(
    command, ending, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    ScriptedRun(settings_for("runs/toy")).launch().train(2).save().end("stopped")
    assert outlast(*command.split(), status=2).stderr.rstrip().endswith(ending)


@pytest.mark.parametrize("config", [[], ["train.yaml"]])
def test_a_script_gets_anothers_checkpoints_only_if_their_folder_is_named(
    config, tmp_path, monkeypatch
):
    def submit(*arguments, status):
        return outlast("submit", "--dry-run", *config, *arguments, status=status).stderr

    monkeypatch.chdir(tmp_path)
    Path("other").mkdir()
    Path("train.yaml").write_text("cluster: {nodes: 2}")
    for script in ("train.py", "other/train.py"):
        Path(script).touch()
    run = ScriptedRun(settings_for("runs/train"), script=["train.py", "--lr=1"])
    run.launch().train(2).save().end("stopped")

    assert "has checkpoints of train.py." in submit("--", "other/train.py", status=2)
    submit("run.dir=runs/train", "--", "other/train.py", status=0)
    submit("--", tmp_path / "train.py", "--lr=2", status=0)
    forgotten = outlast("submit", "--dry-run", "runs/train/settings.yaml", status=2)
    assert "add `-- train.py`" in forgotten.stderr


def without_torch(folder, *arguments):
    code = "import sys; sys.modules['torch'] = None; from outlast.cli.main import main; main()"
    command = [sys.executable, "-P", "-c", code, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stderr


def test_without_torch_a_command_that_needs_it_says_so(tmp_path):
    status, errors = without_torch(tmp_path, "index", "toy")
    assert status == 2 and errors.startswith("outlast: this command needs torch")


def test_without_torch_a_job_is_refused_unless_something_may_provide_it(tmp_path):
    def submit(*overrides):
        status, errors = without_torch(tmp_path, "submit", "toy", "--dry-run", *overrides)
        return status, "has no torch" in errors

    (tmp_path / "image.sqsh").touch()
    assert submit() == (2, True)
    assert submit("slurm.setup=[module load pytorch]") == (0, True)
    assert submit("slurm.image=./image.sqsh") == (0, False)
