"""Reads the step times that `plan` and `simulate` take with --rates-from."""

from collections import deque
from pathlib import Path
from statistics import median
from typing import Any

from ..directory import RunDirectory
from ..errors import UserError
from ..journal import events as ev
from ..journal.reading import read_events
from ..plan.measured import Measured, Measurement
from ..settings import Settings
from ..settings.loading import checked
from ..settings.stored import with_dotted
from ..system.files import is_file, is_folder
from ..workload import Workload
from .candidates import with_changes
from .record import WARM_UP_STEPS, Record, TuningFolder, read_record
from .standings import standings

_RECENT_STEPS = 500


def read_measured(name: str, settings: Settings) -> Measured:
    """Reads a run's folder, a tuning's folder or its record, for use with these settings."""
    path = Path(name).expanduser()
    if record := read_record(path if is_file(path) else TuningFolder(path).record):
        measured = _of_tuning(name, record)
    elif is_folder(RunDirectory(path).journal):
        measured = _of_run(name, RunDirectory(path))
    else:
        raise UserError(f"--rates-from {name}: should be a run's folder, or that of `outlast tune`")
    measured.check(settings)
    return measured


def _of_tuning(name: str, record: Record) -> Measured:
    present = checked(record.settings)
    found = standings(record.trials, present.train.precision)
    if not (usable := [one for one in found if one.outcome == "timed"]):
        raise UserError(f"--rates-from {name}: none of its candidates was timed")
    peak = max(trial.peak_flops for one in found for trial in one.timed)
    measurements = [Measurement(with_changes(present, one.changes), one.seconds) for one in usable]
    return Measured(name, record.machine.name, peak, measurements)


def _of_run(name: str, run: RunDirectory) -> Measured:
    """Takes the newest steps that one attempt made at one batch size, after its warm-up."""
    tree: dict[str, Any] = {}
    ranks, restored, newest = 0, None, None
    stretch, seconds = None, deque[float]()
    for event in read_events(run.journal):
        match event:
            case ev.Started() if not Workload.of(event.script).uses_recipe:
                raise UserError(f"--rates-from {name}: it ran a script, whose model is not known")
            case ev.Started():
                tree = event.settings
            case ev.Restarted():
                tree = with_dotted(tree, event.values)
            case ev.Launched():
                ranks = event.ranks
            case ev.Restored():
                restored = event
            case ev.Step() if restored and event.step > restored.step + WARM_UP_STEPS:
                tokens = event.tokens or restored.tokens_per_step
                if stretch != (event.attempt, tokens):
                    stretch, seconds = (event.attempt, tokens), deque(maxlen=_RECENT_STEPS)
                seconds.append(event.seconds)
                newest = tree, ranks, tokens, restored
    if newest is None:
        raise UserError(f"--rates-from {name}: no attempt has made over {WARM_UP_STEPS} steps")
    tree, ranks, tokens, restored = newest
    settings = checked(tree)
    size = {
        "cluster.nodes": ranks // settings.cluster.ranks_per_node,
        "train.global_batch": int(tokens) // settings.train.seq_len,
    }
    measurement = Measurement(with_changes(settings, dict(size)), median(seconds))
    return Measured(name, restored.device, restored.peak_flops, [measurement])
