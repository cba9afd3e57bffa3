"""Finds the data of every blend in a run's schedule, checks it, and keeps its record."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ..data import check_data
from ..data.boundaries import boundary_warnings
from ..data.catalogue import Paths, scan_source
from ..data.checksums import DataChanged
from ..data.locating import OtherData, Sources, find_by_fingerprint, find_in_place, find_moved
from ..data.prefixes import list_prefixes
from ..data.record import DataRecord, earlier_catalogues
from ..data.shard import Shard
from ..directory import RunDirectory
from ..errors import UserError
from ..journal.events import Changed
from ..journal.state import RunState
from ..settings import Settings
from ..settings.data import SAMPLE
from ..settings.stored import relocated_path
from ..system.outages import is_an_outage
from ..text import plural
from .schedule import TrainingSchedule
from .validation_cost import ValidationCost, validation_cost

_SHOWN_FILES = 3


@dataclass(frozen=True)
class RunData:
    """A run's data, once it has been found and checked."""

    record: DataRecord
    fingerprint: str
    """Identifies the first blend's sample order."""
    warnings: list[str]


def check_run_data(settings: Settings, past: RunState, run: RunDirectory | None = None) -> RunData:
    """Finds and checks the data of every blend. It writes nothing.

    Raises UserError for data that has changed, or cannot be trained on. `run` holds the record, if
    that is not `run.dir`, as for a fork.
    """
    record = find_data(settings, past, run)
    fingerprints = [check_data(blend, record) for blend in _blends(settings, past)]
    warnings = [] if past.furthest_step else boundary_warnings(record.shards, settings)
    if past.furthest_step and (before := DataRecord.read(run or RunDirectory.of(settings))):
        warnings += _partly_compared(before, record)
    if costly := validation_cost(TrainingSchedule.of(settings, past), record).warning:
        warnings.append(costly)
    return RunData(record, fingerprints[0], warnings + unused_files(record))


def find_data(settings: Settings, past: RunState, run: RunDirectory | None = None) -> DataRecord:
    """Finds the files that the run began with, or before its first step all that there are."""
    if past.started is None or not past.workload.uses_recipe or past.furthest_step == 0:
        return _with_present_files(settings, past, DataRecord.of(settings, {}))
    run = run or RunDirectory.of(settings)
    record = _read_record(run, past)
    found = _find_first_blend(settings, record) if record else {}
    recorded = record.by_paths if record else {}
    if not record:
        found = _match_fingerprint(run, settings, past.started.data, {}, "data.paths")
    for span in TrainingSchedule.of(settings, past).blends:
        for paths in (source.path for source in span.settings.data.paths):
            if record and paths in recorded and paths not in found:
                try:
                    found[paths] = _find_later_source(paths, settings, record, found, run)
                except DataChanged as error:
                    raise UserError(f"in the blend from step {span.first_step}, {error}") from None
        found |= _later_blend(run, span.settings, span.first_step, past, found)
    return DataRecord.of(settings, found).with_dropped(_dropped(past))


def data_problem(settings: Settings, state: RunState) -> str | None:
    """Says why the next start would refuse the data, if it would."""
    if not state.workload.uses_recipe:
        return None
    try:
        find_data(settings, state)
    except (UserError, OSError) as error:
        return None if is_an_outage(error) else str(error)
    return None


def data_ahead(settings: Settings, past: RunState) -> DataRecord:
    """Finds the data as `find_data` does, for `index` and `plan`, which may name a future blend."""
    try:
        return find_data(settings, past)
    except OtherData:
        record = _read_record(RunDirectory.of(settings), past) or DataRecord()
        found = {
            source.paths: find_in_place(source.shards, source.paths, settings)
            for source in record.only(_blends(settings, past)).sources
            if SAMPLE not in source.paths
            and record.validation_fraction == settings.data.validation_fraction
        }
        return _with_present_files(settings, past, DataRecord.of(settings, found))


def validation_ahead(settings: Settings, past: RunState) -> ValidationCost | None:
    """Gives what validation will cost, or None if the data cannot be found from here."""
    if not settings.data.validate_every_steps:
        return ValidationCost(0.0, 0, None)
    try:
        return validation_cost(TrainingSchedule.of(settings, past), data_ahead(settings, past))
    except UserError:
        return None


def recorded_data(settings: Settings, state: RunState) -> DataRecord:
    """Gives the files that the run reads, with no look at them if its record is current."""
    record = _read_record(RunDirectory.of(settings), state)
    if record and record.is_current(settings):
        return record.only(_blends(settings, state))
    return find_data(settings, state)


def record_change(settings: Settings, state: RunState) -> None:
    """Records the sources as the last edit leaves them. The journal's holder calls it."""
    run, before = RunDirectory.of(settings), replace(state, edits=state.edits[:-1])
    if _paths(settings, state) == _paths(settings, before) and _dropped(state) == _dropped(before):
        return
    record = recorded_data(settings, before)
    found = record.by_paths
    for span in TrainingSchedule.of(settings, state).blends:
        found |= _later_blend(run, span.settings, span.first_step, state, found)
    sources = DataRecord.of(settings, found).only(_blends(settings, state))
    try:
        sources.with_dropped(_dropped(state)).with_checksums(settings).write(run)
    except OSError as error:
        raise UserError(f"the new blend cannot be recorded in {run.root}: {error}") from None


def unused_files(record: DataRecord) -> list[str]:
    """Gives a warning if the run's paths now match files that it does not read."""
    used = {SAMPLE, *(shard.prefix for shard in record.shards)}
    matched: set[str] = set()
    for source in record.sources:
        there = {prefix for path in source.paths for prefix in list_prefixes(path)}
        if there & used:  # otherwise the source has moved, and these are what it left behind
            matched |= there
    if not (unused := sorted(matched - used)):
        return []
    return [
        f"data.paths matches {plural(len(unused), 'shard')} that the run did not begin with, and "
        f"leaves unused: {_listed(unused)}. To train on new files, add them as a source of their "
        "own with `outlast change RUN data.paths=…`"
    ]


def _dropped(state: RunState) -> set[str]:
    return {shard for edit in state.edits if isinstance(edit, Changed) for shard in edit.dropped}


def _read_record(run: RunDirectory, state: RunState) -> DataRecord | None:
    """Reads the record, with the journal's word on which shards are dropped."""
    record = DataRecord.read(run)
    return record and record.with_dropped(_dropped(state))


def _partly_compared(before: DataRecord, now: DataRecord) -> list[str]:
    """Gives a warning for shards that were touched, and were too large to compare whole."""

    def mtimes(record: DataRecord) -> set[tuple[str, int]]:
        sums = ((shard.prefix, shard.checksums[0]) for shard in record.shards if shard.checksums)
        return {(prefix, each.times[0]) for prefix, each in sums if not each.is_whole}

    if not (touched := sorted(prefix for prefix, _ in mtimes(now) - mtimes(before))):
        return []
    return [
        f"{plural(len(touched), 'shard')} with a new path or mtime seemed unchanged, but the data "
        f"is too large to compare whole: {_listed(touched)}"
    ]


def _listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= _SHOWN_FILES else [*names[:_SHOWN_FILES], "…"])


def _find_first_blend(settings: Settings, record: DataRecord) -> Sources:
    """Finds the sources in `data.paths`. One at new paths stands for the one in its position."""
    wanted, recorded = [source.path for source in settings.data.paths], record.by_paths
    if len(wanted) != len(record.first_blend):
        raise OtherData(
            f"data.paths has {plural(len(wanted), 'source')}, and the run began with "
            f"{len(record.first_blend)}. Restore the setting, or start a new run with another "
            "run.dir. `outlast change` alters the blend from a step on."
        )
    if settings.data.validation_fraction != record.validation_fraction:
        raise OtherData(
            f"data.validation_fraction was {record.validation_fraction} and is now "
            f"{settings.data.validation_fraction}, which would change the run's sample order. "
            "Restore it, or start a new run with another run.dir."
        )
    return {
        paths: (find_in_place if paths == old else find_moved)(recorded[old], paths, settings)
        for paths, old in zip(wanted, record.first_blend, strict=True)
    }


def _find_later_source(
    paths: Paths, settings: Settings, record: DataRecord, first: Sources, run: RunDirectory
) -> list[Shard]:
    """Finds a source that a change added, whose paths are fixed in the journal.

    Its shards follow a source of the `first` blend that has the same files, or else the run's
    folder.
    """
    recorded = record.by_paths
    prefixes = [shard.prefix for shard in recorded[paths]]
    for source, old in zip(settings.data.paths, record.first_blend, strict=True):
        if prefixes == [shard.prefix for shard in recorded[old]]:
            return first[source.path]
    before = Path(record.folder or run.root)
    shards = [
        msgspec.structs.replace(shard, prefix=relocated_path(shard.prefix, before, run.root))
        for shard in recorded[paths]
    ]
    return find_in_place(shards, paths, settings)


def _later_blend(
    run: RunDirectory, blend: Settings, step: int, state: RunState, known: Sources
) -> Sources:
    """Finds the shards of those of a blend's sources that are not `known`."""
    lacking = [source.path for source in blend.data.paths if source.path not in known]
    given = {
        edit.step: edit.data for edit in state.edits if isinstance(edit, Changed) and edit.data
    }
    if lacking and step in given:
        return _match_fingerprint(run, blend, given[step], known, f"the blend from step {step}")
    return {paths: scan_source(paths, blend) for paths in lacking}


def _match_fingerprint(
    run: RunDirectory, blend: Settings, fingerprint: str, known: Sources, name: str
) -> Sources:
    """Finds the shards that give the journal's fingerprint, or raises OtherData."""
    earlier = list(earlier_catalogues(run))
    if (found := find_by_fingerprint(fingerprint, blend, known, earlier)) is not None:
        return found
    for source in blend.data.paths:
        if source.path not in known:
            scan_source(source.path, blend)  # names a file that is missing or damaged
    raise OtherData(
        f"the files in {name}, with their weights and data.validation_fraction, are not the ones "
        f"that {run.root} was given, and it has no list of those. Restore them and take away any "
        "that were added since, or start a new run with another run.dir."
    )


def _with_present_files(settings: Settings, state: RunState, record: DataRecord) -> DataRecord:
    for blend in _blends(settings, state):
        record = record.including(blend)
    return record.with_dropped(_dropped(state))


def _blends(settings: Settings, state: RunState) -> list[Settings]:
    """Gives each blend's settings. The run's own come first, even if replaced from step 1."""
    spans = TrainingSchedule.of(settings, state).blends
    # A fork's first blend was read at its source's length, and may be too small for its own.
    train = settings.train.model_copy(update={"seq_len": spans[0].settings.train.seq_len})
    first = settings.model_copy(update={"train": train})
    later = (span.settings for span in spans)
    return [first, *(s for s in later if (s.data, s.train.seq_len) != (first.data, train.seq_len))]


def _paths(settings: Settings, state: RunState) -> set[tuple[str, ...]]:
    return {source.path for blend in _blends(settings, state) for source in blend.data.paths}
