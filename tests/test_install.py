"""The package as users install it, run from a folder with names that could shadow its own."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_an_install_from_git_runs_the_toy_from_any_folder(tmp_path):
    source, venv, folder = tmp_path / "source", tmp_path / "venv", tmp_path / "my work"
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All of it"]):
        call("git", *command, cwd=source)

    call(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    call(*pip, "install", "--no-deps", f"git+file://{source}")  # builds the wheel, and installs it
    shutil.rmtree(source)
    # The dependencies are borrowed. A path entry does not bring this checkout's editable install.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    folder.mkdir()
    for name in ("train", "run", "torch", "outlast"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('the user\\'s own {name}.py')")
    output = call(venv / "bin/outlast", "run", "toy", "train.steps=3", cwd=folder)
    assert f"finished: {folder}/runs/toy" in output
    example = call(venv / "bin/outlast", "path", "examples/own_script.py", cwd=venv).strip()
    assert example.startswith(str(packages))
    (tmp_path / "empty").mkdir()
    output = call(venv / "bin/outlast", "run", "--", example, cwd=tmp_path / "empty")
    assert float(output.partition("step 300: loss ")[2].split()[0]) < 2  # chance is log 32, or 3.5
    where = call(
        venv / "bin/python", "-c", "import outlast.train as t; print(t.__file__)", cwd=venv
    )
    assert where.startswith(str(packages))
    folders = [path.name for path in (ROOT / "src/outlast").iterdir() if path.is_symlink()]
    shipped = call("git", "ls-files", *folders, cwd=ROOT).splitlines()
    missing = [
        name for name in [*shipped, "py.typed"] if not (packages / "outlast" / name).exists()
    ]
    assert missing == ["slurm/Dockerfile.dockerignore"]  # an image is built from a clone


def test_with_no_recent_python_the_scripts_say_how_to_get_one(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "bin").mkdir()
    for name in ("requirements.lock", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for tool in ("bash", "dirname", "readlink", "cat", "cksum"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    environment = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
    result = subprocess.run(
        [tmp_path / "scripts/outlast"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 2
    assert "uv python install 3.12" in result.stderr


@pytest.mark.slow
def test_mypy_checks_a_users_script_against_the_api(tmp_path):
    script = "from outlast.run.api import Tracker\n\nTracker().step('one', 1.0)\n"
    (tmp_path / "train.py").write_text(script)
    command = [sys.executable, "-m", "mypy", "--output", "json", "train.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    errors = list(map(json.loads, result.stdout.splitlines()))
    assert [(each["file"], each["line"], each["code"]) for each in errors] == [
        ("train.py", 3, "arg-type")
    ]
