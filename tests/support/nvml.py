"""A machine with GPUs, as the real nvidia-ml-py binding sees it through nvml.c.

machine = GpuMachine(tmp_path / "nvml", gpus=4)
subprocess.Popen(..., env=os.environ | machine.environment)  # or machine.attach(monkeypatch)
machine.set(2, celsius=95)  # the names are those in nvml.c
machine.xid(1, 79)
"""

import atexit
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pynvml

HANG = "hang"
UNSUPPORTED = "error 3"
NO_DRIVER = "error 9"
LOST = "error 15"
RESET_REQUIRED = "error 16"
UNKNOWN_ERROR = "error 999"


@functools.cache
def library():
    """Compiled once for each test process."""
    folder = tempfile.mkdtemp(prefix="nvml-stand-in-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, "libnvidia-ml.so.1")
    source = Path(__file__).parents[2] / "scripts/emulated_gpu/native/nvml.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", path, source], check=True)
    return path


class GpuMachine:
    def __init__(self, folder, gpus):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.kernel_log = self.folder / "kernel.log"
        """For the setting health.kernel_log."""
        self.kernel_log.touch()
        (self.folder / "xids").touch()
        self.set(None, count=gpus)

    @property
    def environment(self):
        paths = [str(library().parent), os.environ.get("LD_LIBRARY_PATH")]
        return {"LD_LIBRARY_PATH": ":".join(filter(None, paths)), "NVML_STAND_IN": str(self.folder)}

    def attach(self, monkeypatch):
        """For this process, whose LD_LIBRARY_PATH was read when it started."""
        monkeypatch.setenv("NVML_STAND_IN", str(self.folder))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library())))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def set(self, gpu, **values):
        """Numbers, or this module's constants. `all` covers every call; gpu None is the driver."""
        for name, value in values.items():
            partial = self.folder / "partial"
            partial.write_text(str(value))
            partial.replace(self.folder / (name if gpu is None else f"gpu{gpu}.{name}"))

    def xid(self, gpu, code):
        """An NVML event. Only monitors that have already looked once will hear it."""
        with (self.folder / "xids").open("a") as file:
            file.write(f"{gpu} {code}\n")

    def log(self, line):
        with self.kernel_log.open("a") as file:
            file.write(f"{line}\n")

    @staticmethod
    def uuid(gpu):
        return f"GPU-{0xA0 + gpu:08x}-0000-0000-0000-000000000000"

    @staticmethod
    def address(gpu):
        return f"0000:{0x18 + gpu:02x}:00"
