"""Checks on one GPU what no CPU test can. `--fetch` only downloads wheels, for use offline."""

import argparse
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import pynvml

from . import commands
from .results import Context, Result, judged

TARGET_SECONDS = 480


def in_a_rank(context: Context) -> Iterator[Result]:
    """A process of its own returns all GPU memory, and keeps a CUDA error from later parts."""
    found = context.folder / f"{context.part}.jsonl"
    found.touch()
    try:
        arguments = context.part, context.device, context.kernels, found
        context.python("-m", "gpu_check.rank", *arguments, logged=True)
    except Exception:
        yield from _read(found)
        raise
    yield from _read(found)


def in_two_ranks(context: Context) -> Iterator[Result]:
    """Runs the part twice, each time with newly compiled kernels, and compares the fingerprints."""
    found = []
    for name in ("first", "second"):
        folder = context.folder / f"{context.part}-{name}"
        folder.mkdir()
        caches = {f"{kind}_CACHE_DIR": str(folder / kind) for kind in ("TORCHINDUCTOR", "TRITON")}
        with patch.dict(os.environ, caches):
            results = list(in_a_rank(replace(context, folder=folder)))
        yield from (each for each in results if name == "first" or each.status == "FAIL")
        found.append([each.figures.get("fingerprints") for each in results])
    same = found[0] == found[1]
    yield judged("replay, again", same, f"a second process gets {'the same' if same else 'others'}")


def _read(path: Path) -> list[Result]:
    return [Result(**json.loads(line)) for line in path.read_text().splitlines()]


# Each with the seconds after which it is ended.
PARTS: dict[str, tuple[Callable[[Context], Iterator[Result]], int]] = {
    "standby": (commands.standby, 120),
    "slice": (in_a_rank, 240),
    "stock": (in_a_rank, 120),
    "gradients": (in_a_rank, 150),
    "replay": (in_two_ranks, 240),
    "toy": (commands.toy, 150),
    "recovery": (commands.recovery, 240),
    "health": (commands.health, 120),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try the checks at toy size on a CPU")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="these parts")
    parser.add_argument(
        "--kernels", choices=["auto", "torch", "transformer_engine"], default="auto"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("runs", time.strftime("gpu-check-%Y%m%d-%H%M%S")),
        help="an empty folder for record.json, the logs and the runs",
    )
    options = parser.parse_args()
    try:
        options.hardware = "this CPU, at toy size" if options.cpu else gpu_name()
    except pynvml.NVMLError as error:
        parser.error(f"no GPU was found ({error}). --cpu tries the checks without one.")
    options.emulated = options.hardware.startswith("Emulated GPU")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        if any(options.output.iterdir()):
            parser.error(f"--output {options.output} is not empty")
    except OSError as error:
        parser.error(f"--output {options.output}: {error.strerror}")
    return options


def gpu_name() -> str:
    pynvml.nvmlInit()
    name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
    return f"{name}, driver {pynvml.nvmlSystemGetDriverVersion()}"


def results_of(part: str, options: argparse.Namespace) -> Iterator[Result]:
    check, seconds = PARTS[part]
    deadline = time.monotonic() + seconds * (3 if options.cpu or options.emulated else 1)
    device = "cpu" if options.cpu else "cuda"
    try:
        yield from check(
            Context(part, options.output.absolute(), device, options.kernels, deadline)
        )
    except Exception as error:
        yield judged(part, False, f"{type(error).__name__}: {error}")


def main() -> int:
    options, began = parse(), time.monotonic()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    versions = {name: version(name) for name in ("outlast", "torch", "megatron-core")}
    results: list[Result] = []
    seconds: dict[str, float] = {}
    how = "say nothing of a real GPU. They are" if options.emulated else "are measured"
    print(f"Figures {how} on {options.hardware}, with torch {versions['torch']}.\n")

    def keep(result: Result) -> None:
        results.append(result)
        print(f"{result.status:<8} {result.check:<19} {result.text}", flush=True)
        record = {
            "version": 1,
            "date": time.strftime("%Y-%m-%d"),
            "measured_on": options.hardware,
            "packages": versions,
            "seconds": seconds,
            "results": [asdict(each) for each in results],
        }
        (options.output / "record.json").write_text(json.dumps(record, indent=2) + "\n")

    for part in dict.fromkeys(options.only):
        part_began = time.monotonic()
        for result in results_of(part, options):
            keep(result)
        seconds[part] = time.monotonic() - part_began
    total, whole = time.monotonic() - began, not options.cpu and len(seconds) == len(PARTS)
    parts = ", ".join(f"{part} {taken:.0f}" for part, taken in seconds.items())
    in_time = total < TARGET_SECONDS if whole and not options.emulated else None
    keep(judged("duration", in_time, f"{total:.0f} s ({parts}); target {TARGET_SECONDS} s in all"))
    failed = [result.check for result in results if result.status == "FAIL"]
    print(f"\n{'FAILED: ' + ', '.join(failed) if failed else 'Passed'}. See {options.output}")
    return 1 if failed else 0


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        sys.exit(main())
    sys.exit(130)
