"""Compiles the stand-in libraries, once for each version of their sources and of torch."""

import fcntl
import hashlib
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_NATIVE = PACKAGE / "native"
BUILDS = PACKAGE.parents[1] / "build" / "emulated-gpu"
_NVIDIA = Path(sysconfig.get_path("purelib"), "nvidia")
_HEADERS = [f"-isystem{_NVIDIA / name / 'include'}" for name in ("cu13", "nccl", "cudnn")]
_COMPILE = ["g++", "-std=c++20", "-O1", "-fPIC", "-shared", *_HEADERS]

_REPLACED = [
    "cu13/lib/libcudart.so.13",
    "cu13/lib/libcublas.so.13",
    "cu13/lib/libcublasLt.so.13",
    "cudnn/lib/libcudnn.so.9",
    "nccl/lib/libnccl.so.2",
]
# The real libraries answer these without a device.
_LEFT_REAL = re.compile(
    r"(cublas|cudnn|nccl).*Get(Version|Property|ErrorString|Status\w+|LastError)"
)
_LAUNCHES = re.compile(r"cublas.*([gG]em[mv]|[dD]ot)|cudnnBackendExecute")
_CUDA_NOT_SUPPORTED, _NCCL_INVALID_USAGE = 801, 5


class BuildFailed(Exception):
    """Its message names what is missing, or holds the compiler's errors."""


def driver() -> Path:
    """Gives the folder with the stand-ins for CUDA, cuBLAS, cuDNN, NCCL and NVML.

    It is also the command's PYTHONPATH, with links to this package and its start-up hook.
    """
    sources = [path for path in sorted(_NATIVE.iterdir()) if path.name != "aten.cpp"]

    def build(folder: Path) -> None:
        _run("gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", _NATIVE / "nvml.c")
        (folder / "rest.c").write_text(_other_functions())
        _run("gcc", "-c", "-fPIC", "-o", folder / "rest.o", folder / "rest.c")
        units = [path for path in sources if path.suffix == ".cpp"]
        library = ["-o", str(folder / "libcuda.so.1"), "-Wl,-soname,libcuda.so.1,-Bsymbolic"]
        _run(*_COMPILE, "-Wall", "-Werror", *library, *units, folder / "rest.o")
        (folder / "libcuda.so").symlink_to("libcuda.so.1")
        (folder / "emulated_gpu").symlink_to(PACKAGE)
        (folder / "sitecustomize.py").symlink_to(PACKAGE / "sitecustomize.py")
        # cuDNN's front end opens the runtime by name. This empty one leads on to the stand-in.
        (folder / "runtime.map").write_text("libcudart.so.13 {};")
        options = f"-Wl,-soname,libcudart.so.13,--version-script={folder / 'runtime.map'}"
        needs = ["-Wl,--no-as-needed", str(folder / "libcuda.so.1")]
        _run("gcc", "-shared", "-o", folder / "libcudart.so.13", options, *needs)

    return _built("driver", sources, build)


def aten_kernels(torch: Path) -> Path:
    """Gives the library that computes ATen's kernels, for the torch in that folder."""
    name = "libemulated_aten.so"

    def build(folder: Path) -> None:
        # torch's own libraries are loaded before it, so it needs no path to them.
        needs = [f"-L{torch / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
        include = f"-isystem{torch / 'include'}"
        _run(*_COMPILE, include, "-o", folder / name, _NATIVE / "aten.cpp", *needs)

    sources = [_NATIVE / "aten.cpp", _NATIVE / "emulator.h", torch / "version.py"]
    return _built("aten", sources, build) / name


def _built(name: str, sources: Iterable[Path], build: Callable[[Path], None]) -> Path:
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, Path(__file__)]))
    folder = BUILDS / f"{name}-{digest.hexdigest()[:12]}"
    BUILDS.mkdir(parents=True, exist_ok=True)
    with (BUILDS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"Building {folder} (once)", file=sys.stderr)
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    return folder


def _other_functions() -> str:
    """C source with a weak definition of every function, so that no call reaches a real library."""
    exported = _run("nm", "--dynamic", "--defined-only", *(_NVIDIA / each for each in _REPLACED))
    declared = _run("gcc", "-E", _NVIDIA / "cu13/include/cuda.h")
    names = set(re.findall(r" [TW] ((?:__cuda|cuda|cublas|cudnn|nccl)\w+)", exported))
    names |= set(re.findall(r"CUresult +(cu\w+)\(", declared))
    lines = ["int emulated_gpu_refuse(const char*, int), emulated_gpu_launch(const char*);"]
    for name in sorted(name for name in names if not _LEFT_REAL.match(name)):
        if _LAUNCHES.match(name):
            result = f'emulated_gpu_launch("{name}")'
        elif name.startswith(("cublas", "cudnn")):  # they only describe the work
            result = "0"
        else:
            status = _NCCL_INVALID_USAGE if name.startswith("nccl") else _CUDA_NOT_SUPPORTED
            result = f'emulated_gpu_refuse("{name}", {status})'
        lines.append(f"__attribute__((weak)) int {name}() {{ return {result}; }}")
    return "\n".join(lines)


def _run(*command: str | Path) -> str:
    if not shutil.which(command[0]):
        raise BuildFailed(f"{command[0]} is missing. On Debian or Ubuntu: apt-get install g++")
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        raise BuildFailed(f"{command[0]} failed:\n{ended.stderr}")
    return ended.stdout
