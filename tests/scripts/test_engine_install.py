"""The README's install of Transformer Engine, and the scripts that the Dockerfile runs."""

import os
import re
import subprocess
import sys

import pytest

from outlast.run.settings.kernels import HOW_TO_INSTALL
from support.engine import ROOT, write_engine


def script(python, name, *arguments, **variables):
    command = [python, ROOT / "scripts" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def with_torch(folder, version):
    (folder / "torch-0.dist-info").mkdir()
    (folder / "torch-0.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    return script(sys.executable, "image-packages", "list", PYTHONPATH=str(folder))


@pytest.mark.parametrize("page", ["README.md", "docs/install.md"])
def test_the_manual_gives_the_steps_that_errors_give(page):
    steps = HOW_TO_INSTALL.partition("run: ")[2].split(" && ")
    assert re.search(r".*\n".join(map(re.escape, steps)), (ROOT / page).read_text())


def test_the_two_environments_share_their_versions():
    main, other = (
        dict(line.split("==") for line in (ROOT / name).read_text().split())
        for name in ("requirements.lock", "requirements-engine.lock")
    )
    assert "torch" in other
    assert [name for name in other if main.get(name, other[name]) != other[name]] == []


@pytest.mark.slow
def test_after_those_steps_transformer_engine_and_then_megatron_import(engine):
    """With no emulated GPU, whose cuBLAS would hide a wrong one."""
    checked = script(engine / "python", "image-packages", "check")
    assert checked.returncode == 0, checked.stderr
    assert "transformer-engine 2.21" in checked.stdout
    # The extension is installed without its requirements, so the extra must hold them all.
    subprocess.run([engine / "python", "-m", "pip", "check"], check=True)


@pytest.mark.slow
def test_the_images_check_fails_on_one_that_does_not_import(engine, tmp_path):
    path = write_engine(tmp_path, {"__init__.py": "raise OSError('no cuDNN')"})
    checked = script(engine / "python", "image-packages", "check", PYTHONPATH=path)
    assert checked.returncode == 1
    assert "transformer_engine.pytorch does not import: OSError: no cuDNN" in checked.stderr


def test_the_images_check_names_what_is_missing_or_too_old(tmp_path):
    checked = script(sys.executable, "image-packages", "check")
    assert checked.returncode == 1 and "transformer-engine is not installed" in checked.stderr
    path = write_engine(tmp_path, {}, "2.17.0")
    checked = script(sys.executable, "image-packages", "check", PYTHONPATH=path)
    assert checked.returncode == 1 and "transformer-engine is 2.17.0" in checked.stderr


def test_the_image_keeps_its_own_torch_and_cuda(tmp_path):
    listed = with_torch(tmp_path, "2.13.0a0+9186a08b2c.nv26.07").stdout.split()
    names = {re.split(r"[\[<>=]", line)[0] for line in listed}
    assert "torch==2.13.0a0+9186a08b2c.nv26.07" in listed
    assert {"megatron-core", "transformer-engine"} <= names
    assert not {"triton", "cuda-toolkit"} & names


@pytest.mark.parametrize("version", ["2.10.0", "2.15.0a0+nv26.11"])
def test_an_image_with_an_untested_torch_is_refused(tmp_path, version):
    listed = with_torch(tmp_path, version)
    assert listed.returncode == 1 and f"torch is {version}" in listed.stderr


def test_the_second_step_alone_names_the_first():
    ended = script(sys.executable, "install-engine")
    assert ended.returncode == 1 and "pip install '.[transformer-engine]'" in ended.stderr
