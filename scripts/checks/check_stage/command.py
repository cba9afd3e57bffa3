"""Steps one rank of a recipe's first and last stage on the emulated GPU, and checks its calls.

No kernel runs, so it says nothing about speed or values.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from outlast.run.errors import UserError
from outlast.run.model.layout import Layout
from outlast.run.plan.stage import Stage, stages
from outlast.run.runtime.environment import training_environment, watch_environment
from outlast.run.settings import Settings, load_settings
from outlast.run.settings.kernels import may_use_engine

from .checks import Check, Seen, judge

_EMULATOR = Path(__file__).parents[2] / "emulate-gpu"
# The recipe's model, batch and layout stay. Its data and faults would have no meaning here.
_REPLACED = [
    "data={paths: [sample], tokenizer: bytes, cache: null, validation_fraction: 0.2}",
    "data.validate_every_steps=1",
    "data.validation_sequences=1",
    "model.init_from=null",
    "numerics.matmul_every_steps=0",
    "numerics.replay_every_steps=0",
    "train.device=cuda",
    "train.steps=3",
    "faults=[]",
]


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("scripts/check-stage", description=__doc__)
    parser.add_argument("config", metavar="CONFIG")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--stage", type=int, help="from 0; unless set, the first and the last")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    options = parser.parse_intermixed_args(arguments)
    try:
        settings = settings_to_check(options.config, options.overrides)
        last = settings.parallel.pipeline - 1
        if options.stage not in (None, *range(last + 1)):
            parser.error(f"--stage {options.stage}: the stages are 0 to {last}")
        if "EMULATED_GPU_DRY" not in os.environ:
            _start_again_on_the_emulator(settings, arguments)
        chosen = sorted({0, last}) if options.stage is None else [options.stage]
        return _check(settings, chosen, options.json)
    except UserError as error:
        print(f"scripts/check-stage: {error}", file=sys.stderr)
        return 2


def _start_again_on_the_emulator(settings: Settings, arguments: Sequence[str]) -> NoReturn:
    mode = "--transformer-engine" if may_use_engine(settings) else "--dry"
    gpus = ["--gpus", str(settings.cluster.ranks_per_node)]
    os.execv(_EMULATOR, [_EMULATOR, mode, *gpus, "python", "-P", "-m", __package__, *arguments])


def settings_to_check(config: str, overrides: Sequence[str]) -> Settings:
    return load_settings(config, [*overrides, *_REPLACED])


def set_environment(settings: Settings) -> None:
    """As the agent does for its ranks. Call it before torch is imported."""
    variables = watch_environment(settings) | training_environment(settings, "cuda")
    os.environ.update(variables | dict(os.environ))


def _check(settings: Settings, chosen: list[int], as_json: bool) -> int:
    set_environment(settings)
    from outlast.train.entry.imports import import_shared, run_imports

    from .rank import step_rank

    run_imports(import_shared)
    results, passed = [], True
    for index in chosen:
        # A fork of its own, as a rank is, so that no stage finds another's kernels loaded.
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as rank,
        ):
            seen = rank.submit(step_rank, _in_folder(settings, folder), index).result()
        stage = stages(settings, Layout.of(settings, settings.ranks))[index]
        checks = judge(stage, seen)
        passed &= all(check.passed for check in checks)
        results.append(
            {"stage": index, "device": "emulated", **asdict(seen), "checks": [*map(asdict, checks)]}
        )
        if not as_json:
            _show(stage, seen, checks)
    if as_json:
        print(json.dumps(results))
    return 0 if passed else 1


def _in_folder(settings: Settings, folder: str) -> Settings:
    return settings.model_copy(update={"run": settings.run.model_copy(update={"dir": folder})})


def _show(stage: Stage, seen: Seen, checks: list[Check]) -> None:
    where = f"Stage {stage.index}, rank {seen.rank} of {stage.layout}"
    print(f"{where}, emulated, with train.kernels={seen.kernels}")
    for check in checks:
        verdict = "ok" if check.passed else "MISS"
        print(f"  {verdict:6}{check.name:30}{check.found}; wanted {check.wanted}", flush=True)
