"""Starts train/burn_in.py, which needs torch, in other processes, and judges what it reports."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import msgspec

from ...run.errors import UserError
from ...run.journal.causes import Cause
from ...run.runtime.burn_in import BurnInResult
from ...run.system.commands import run_command
from .findings import HealthFinding
from .gpus import Gpu

# This allows for importing torch from a cold shared file system, and for NCCL's start.
STARTUP_SECONDS = 240.0
SLOW_SHARE = 0.7

MODULE = "outlast.train.burn_in"
_CPU_RANKS = 2
_ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


def burn_in(seconds: float, gpus: Sequence[Gpu]) -> tuple[list[BurnInResult], list[HealthFinding]]:
    """Loads these GPUs, or with none the CPU, and gives the results with their findings."""
    if find_spec("torch") is None:
        raise UserError("a burn-in needs torch, which is not installed here")
    ranks = len(gpus) or _CPU_RANKS
    with tempfile.TemporaryDirectory(prefix="outlast-burn-in-") as name:
        folder = Path(name)
        command = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file,is_host=true"),
            *(f"--rdzv-endpoint={folder / 'rendezvous'}", "--local-addr=127.0.0.1"),
            *(f"--log-dir={folder / 'logs'}", "--redirects=2"),
            *("-m", MODULE, "node", "--device", "cuda" if gpus else "cpu"),
            *("--seconds", str(seconds), "--folder", name),
        ]
        # They go by UUID, because CUDA may number the GPUs otherwise than NVML does.
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}
        torchrun = run_command(command, seconds + STARTUP_SECONDS, _ON_LOOPBACK | devices)
        if (folder / "refused").exists():
            raise UserError(f"cannot burn in the GPUs: {(folder / 'refused').read_text()}")
        if torchrun.status != 0:
            why = _first_error(folder / "logs") or torchrun.last_output
            message = f"the burn-in did not finish: {why}"
            return [], [HealthFinding("burn_in", "exclude", "crash", None, message)]
        results = [
            msgspec.json.decode((folder / f"{rank}.json").read_bytes(), type=BurnInResult)
            for rank in range(ranks)
        ]
    return results, list(judge_burn_in(results, [gpu.index for gpu in gpus]))


def _first_error(logs: Path) -> str:
    """Gives the error of the rank that failed first, which says more than torchrun's summary."""
    for path in sorted(logs.rglob("stderr.log"), key=lambda path: path.stat().st_mtime):
        lines = path.read_text(errors="replace").splitlines()
        if errors := [line for line in lines if "Error" in line]:
            return f"rank {path.parent.name}: {errors[-1].strip()[:500]}"
    return ""


def judge_burn_in(results: Sequence[BurnInResult], gpus: Sequence[int]) -> Iterator[HealthFinding]:
    """Finds wrong answers, and GPUs that are slow.

    Speed is judged against the node's other GPUs, so that no table of cards is needed.
    """
    if any("all_reduce" in result.wrong for result in results):
        # Every rank gets the wrong sum, so it names none.
        yield HealthFinding(
            "burn_in", "exclude", "interconnect", None, "an all-reduce gave a wrong sum"
        )
    for test, rates in [
        ("matmul", [result.matmul_flops for result in results]),
        ("memory", [result.memory_bytes_per_second for result in results]),
    ]:
        for result, rate in zip(results, rates, strict=True):
            gpu = gpus[result.rank] if gpus else None
            device = "the CPU" if gpu is None else f"GPU {gpu}"
            cause: Cause = "gpu_hardware" if gpus else "numerics"
            if test in result.wrong:
                message = f"{device} gave a wrong answer in the {test} test"
                yield HealthFinding("burn_in", "exclude", cause, gpu, message, test)
            elif gpus and (share := rate / median(rates)) < SLOW_SHARE:
                message = f"{device} ran the {test} test at {share:.0%} of the node's median speed"
                yield HealthFinding("burn_in", "swap", "straggler", gpu, message, test)
