"""Runs a command on emulated GPUs. See docs/emulated-gpu.md."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from . import build

_ROOT = build.PACKAGE.parents[1]
_MOST_GPUS = 64


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/emulate-gpu", description=__doc__)
    parser.add_argument("--gpus", type=int, default=8, help="how many there are; 8 unless set")
    parser.add_argument(
        "--dry",
        action="store_true",
        help="for models of any size: compile, but compute only ATen's kernels on small tensors",
    )
    pythons = parser.add_mutually_exclusive_group()
    pythons.add_argument(
        "--transformer-engine", action="store_true", help="--dry, in the environment that has it"
    )
    pythons.add_argument("--python", help="the Python whose torch the command uses")
    parser.add_argument("--machine", type=Path, help="a folder whose files give the GPUs faults")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    options = parser.parse_args()
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("a command is needed, such as: outlast run toy")
    if not 1 <= options.gpus <= _MOST_GPUS:
        parser.error(f"--gpus {options.gpus}: must be from 1 to {_MOST_GPUS}")
    if options.python and not shutil.which(options.python):
        parser.error(f"--python {options.python}: no such program")
    if platform.machine() != "x86_64":
        parser.error("it needs an x86-64 machine")
    if {" ", ":"} & set(str(_ROOT)):
        parser.error(f"LD_PRELOAD cannot hold the space or colon in {_ROOT}. Move the checkout.")
    return options


def choose_python(options: argparse.Namespace) -> Path:
    if not options.transformer_engine:
        return Path(shutil.which(options.python or sys.executable) or "").absolute()
    if subprocess.run([_ROOT / "scripts/engine-env"]).returncode:
        raise build.BuildFailed("scripts/engine-env could not install Transformer Engine")
    return _ROOT / ".venv-engine/bin/python"


def torch_of(python: Path) -> Path:
    code = "import importlib.util as u; print(u.find_spec('torch').origin)"
    found = subprocess.run([python, "-P", "-c", code], capture_output=True, text=True)
    torch = Path(found.stdout.strip()).parent
    if not (torch / "lib/libtorch_cuda.so").exists():
        raise build.BuildFailed(f"{python} has no CUDA build of torch")
    return torch


def new_machine() -> Path:
    """A folder named for this process, which the command replaces. Ended ones' are removed."""
    machines = build.BUILDS / "machines"
    for folder in machines.glob("*"):
        if int(folder.name) == os.getpid() or not psutil.pid_exists(int(folder.name)):
            shutil.rmtree(folder, ignore_errors=True)
    return machines / str(os.getpid())


def environment(options: argparse.Namespace) -> dict[str, str]:
    python = choose_python(options)
    with ThreadPoolExecutor() as pool:
        aten = pool.submit(build.aten_kernels, torch_of(python))
        driver = build.driver()
    machine = (options.machine or new_machine()).absolute()
    machine.mkdir(parents=True, exist_ok=True)
    (machine / "count").write_text(str(options.gpus))
    (machine / "xids").touch()
    variables = {
        "NVML_STAND_IN": str(machine),
        "EMULATED_GPU_ATEN": str(aten.result()),
        "TRITON_LIBCUDA_PATH": str(driver),
    }
    if options.dry or options.transformer_engine:
        variables["EMULATED_GPU_DRY"] = "1"
        # Runs cache compiled kernels there. A real GPU must not inherit what was tuned on this one.
        (build.BUILDS / "tmp").mkdir(exist_ok=True)
        variables["TMPDIR"] = os.environ.get("TMPDIR", str(build.BUILDS / "tmp"))
    else:  # compiled kernels could not be computed
        variables["TORCHDYNAMO_DISABLE"] = "1"
    for name, first in {
        "PATH": python.parent,
        "PYTHONPATH": driver,
        "LD_LIBRARY_PATH": driver,
        "LD_PRELOAD": f"{driver / 'libcuda.so.1'}:{driver / 'libcudart.so.13'}",
    }.items():
        variables[name] = ":".join(filter(None, [str(first), os.environ.get(name)]))
    return os.environ | variables


def main() -> int:
    options = parse()
    try:
        os.execvpe(options.command[0], options.command, environment(options))
    except build.BuildFailed as error:
        print(f"scripts/emulate-gpu: {error}", file=sys.stderr)
    except OSError as error:
        print(f"scripts/emulate-gpu: {options.command[0]}: {error}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
