"""A Transformer Engine that is broken stops only the runs that want it, and names the cure."""

import importlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.settings import load_settings
from outlast.run.settings.kernels import HOW_TO_INSTALL
from outlast.train import engine as loading
from outlast.train.model.kernels import choose_kernels
from support.emulator import emulated, run_emulated
from support.engine import ROOT, lend_engine, write_engine
from support.runs import OUTLAST, TINY

SOUND = {"__init__.py": "", "pytorch.py": ""}
NO_CUDNN = {"__init__.py": "raise OSError('libcudnn_graph.so.9: cannot open shared object file')"}
BROKEN = {
    "OSError: libcudnn_graph.so.9": (NO_CUDNN, "2.21.0"),
    "RuntimeError: Found empty": ({"__init__.py": "raise RuntimeError('Found empty')"}, "2.21.0"),
    "No module named 'transformer_engine.pytorch'": ({"__init__.py": ""}, "2.21.0"),
    "No module named 'its_dependency'": (
        {
            "__init__.py": "from . import common",
            "common.py": "",
            "pytorch.py": "import its_dependency",
        },
        "2.21.0",
    ),
    "it is version 2.17.0+2e559f06, and Outlast needs 2.21": (SOUND, "2.17.0+2e559f06"),
}
SHORT = [*TINY, "train.steps=2", "numerics={matmul_every_steps: 0, replay_every_steps: 0}"]


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the path of this process, which has not yet looked for Transformer Engine."""

    def forget():
        names = [name for name in sys.modules if name.startswith("transformer_engine")]
        return {name: sys.modules.pop(name) for name in names}

    monkeypatch.setattr(loading, "_fault", None)
    monkeypatch.syspath_prepend(tmp_path)
    before = forget()
    yield tmp_path
    forget()
    sys.modules.update(before)


def kernels_for(*overrides):
    return choose_kernels(load_settings("toy", overrides), "cuda")


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_one_stops_every_run_that_would_use_it_and_no_other(site, cause):
    write_engine(site, *BROKEN[cause])
    loading.load_engine()
    for wanted in ("precision=bf16", "precision=fp8", "kernels=transformer_engine"):
        with pytest.raises(UserError) as refusal:
            kernels_for(f"train.{wanted}")
        for part in (cause, HOW_TO_INSTALL, "train.kernels=torch"):
            assert part in str(refusal.value)
    assert kernels_for("train.precision=bf16", "train.kernels=torch") == "torch"
    assert kernels_for("train.precision=fp32") == "torch"
    # Megatron survives no other error, and would use whatever did import.
    for name in ("transformer_engine", "transformer_engine.common", "transformer_engine_torch"):
        with pytest.raises(ImportError):
            importlib.import_module(name)


def test_a_sound_one_is_used(site):
    write_engine(site, SOUND)
    assert kernels_for("train.precision=bf16") == "transformer_engine"


def test_the_folder_that_an_uninstall_leaves_counts_as_absent(site):
    (site / "transformer_engine/__pycache__").mkdir(parents=True)
    assert kernels_for("train.precision=bf16") == "torch"
    with pytest.raises(UserError, match="not installed") as refusal:
        kernels_for("train.kernels=transformer_engine")
    assert HOW_TO_INSTALL in str(refusal.value)


def test_the_oldest_version_that_ranks_take_is_the_one_that_pip_takes():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = Requirement(project["optional-dependencies"]["transformer-engine"][0])
    assert ">={}.{}".format(*loading.OLDEST) in map(str, wanted.specifier)


@pytest.mark.slow
def test_the_real_one_fails_with_torchs_own_cublas_and_megatron_still_imports(engine, tmp_path):
    """Not on the emulated GPU, which stands in for cuBLAS."""
    code = "from outlast.train.engine import *; print(load_engine()); import megatron.core"
    path = {"PYTHONPATH": lend_engine(engine, tmp_path / "lent")}
    said = subprocess.check_output([sys.executable, "-c", code], env=path, text=True)
    assert "undefined symbol: cublasLtGroupedMatrixLayoutInit" in said
    assert "newer cuBLAS" in said and "run: scripts/install-engine" in said


@pytest.mark.slow
def test_the_real_one_imports_where_the_system_has_another_cuda(engine, tmp_path):
    cudnn = [f"libcudnn_{part}.so.9" for part in ("graph", "ops", "cnn", "adv")]
    for name in ("libcudnn.so.8", "libnvrtc.so.12", "libcurand.so.10", *cudnn):
        subprocess.run(["gcc", "-shared", "-xc", "/dev/null", "-o", tmp_path / name], check=True)
    code = "from outlast.train.engine import *; print(load_engine(), has_engine())"
    toolkit = {"CUDA_HOME": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
    said = subprocess.check_output([engine / "python", "-c", code], env=toolkit, text=True)
    assert said == "None True\n"


@pytest.mark.slow
def test_a_supervised_run_ends_at_once_with_the_cure(run, tmp_path):
    path = {"PYTHONPATH": write_engine(tmp_path / "site", NO_CUDNN)}
    run.start("toy", *SHORT, "train.precision=bf16", environment=path, prefix=emulated()).finish(2)
    assert len(run.events(ev.Launched)) == 1
    assert "libcudnn_graph.so.9" in run.output and HOW_TO_INSTALL in run.output
    assert "Traceback" not in run.output


@pytest.mark.slow
def test_plain_torchrun_prints_the_cure(run, tmp_path):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = ["-m", "outlast.train", "toy", f"run.dir={run.path}", *SHORT, "train.precision=bf16"]
    path = {"PYTHONPATH": write_engine(tmp_path / "site", NO_CUDNN)}
    run.spawn([*emulated(), *torchrun, *job], path).finish(1)
    assert run.output.count("outlast: Transformer Engine is installed but unusable") == 1
    assert HOW_TO_INSTALL in run.output


@pytest.mark.slow
def test_what_does_not_need_it_never_imports_it(run, tmp_path, monkeypatch):
    """So not even one that kills the process can stop these."""
    deadly = {"__init__.py": "import os; os._exit(99)"}
    monkeypatch.setenv("PYTHONPATH", write_engine(tmp_path / "site", deadly))
    options = ["train.kernels=torch", "train.precision=bf16", "train.device=cuda"]
    run.start("toy", *SHORT, *options, prefix=emulated()).finish()
    assert len(run.events(ev.Launched)) == 1
    assert run_emulated(OUTLAST, "sample", run.path, "Once", "--tokens=1").stdout.startswith("Once")
    assert "--- row 0" in run_emulated(OUTLAST, "batch", run.path, "--step=1").stdout
    run_emulated(OUTLAST, "export", run.path, "--format=megatron", "--output", tmp_path / "out")
