"""Makes a new run from another's checkpoint. The new run appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from ..checkpoint.snapshot import Damaged
from ..checkpoint.stored import MANIFEST, shard_name
from ..data.record import RECORD, DataRecord
from ..directory import RunDirectory
from ..errors import UserError
from ..journal import events as ev
from ..journal.coverage import Coverage
from ..journal.reading import read_events, read_state
from ..journal.state import RunState
from ..journal.writing import Journal
from ..pretrained.copies import Copy
from ..pretrained.resolving import resolve_settings
from ..requests import Change, open_for_requests, user_name
from ..saving.description import describe
from ..saving.locating import schedule_of
from ..saving.readers import reading
from ..saving.spoiled import refuse_spoiled
from ..schedule import TrainingSchedule, check_schedule
from ..schedule.data import RunData, check_run_data
from ..schedule.in_force import with_restarts
from ..schedule.resuming import changed_settings, journalled_settings
from ..schedule.values import CHANGEABLE, CONTEXT, OPERATIONAL, SCHEDULE, dotted, with_values
from ..settings import Settings, store_settings
from ..settings.callbacks import enabled_by_name
from ..settings.explain import show
from ..settings.length import superseded
from ..system.files import is_folder, is_there, link_or_copy, sync_folder
from ..system.logs import log
from ..system.processes import ProcessId
from .changing import NoChange, plan_change
from .dropping import shards_at
from .rebasing import REBASED, is_recut, rebased_values, with_past
from .rewinding import require_checkpoint
from .stages import stage_change, stage_values


@dataclass(frozen=True)
class Fork:
    """A fork that has been checked, and that `make_fork` can write."""

    source: RunDirectory
    step: int
    schedule: TrainingSchedule
    """The schedule before the fork's own change."""
    changed: ev.Changed | None
    data: RunData
    notes: list[str]
    """Other settings that differ from the source's."""
    coverage: Coverage
    """The source's."""


def plan_fork(
    source: RunDirectory,
    step: int,
    output: Path,
    values: Mapping[str, Any],
    cool_down: int | None,
    drop: tuple[str, ...] = (),
    recipe: str | None = None,
) -> Fork:
    """Checks a fork, and writes nothing.

    Those of the `values` that may change in mid-run become a change after `step`. The others become
    the fork's own settings, as do the source's operational changes, but for its profiling. A
    new sequence length, RoPE or batch is both. A stage's `recipe` gives further values.
    """
    state = read_state(source.journal)
    if not state.workload.uses_recipe:
        raise UserError(f"{source.root} supervises a script, whose run cannot be forked")
    if is_there(output) and (not is_folder(output) or any(output.iterdir())):
        raise UserError(f"{output} exists. Choose a new folder.")
    require_checkpoint(source.checkpoints, step)
    if step > state.furthest_step:
        raise UserError(f"step {step} was discarded by a rewind")
    refuse_spoiled(source.checkpoints.path(step))
    if recipe:
        values = stage_values(recipe, values)
    theirs = TrainingSchedule.of(source.read_settings(), state)
    rebased = rebased_values(theirs, step, values, is_stage=bool(recipe))
    others = {key: value for key, value in values.items() if key not in CHANGEABLE}
    settings = _own_settings(source, state, output, others | rebased)

    wanted = dotted(settings)
    changes = {key: values[key] for key in values if key in CHANGEABLE}
    changes |= {key: wanted[key] for key in REBASED if any(k.startswith(key) for k in rebased)}
    change = Change(changes, None, cool_down, drop)
    if recipe:
        change = stage_change(theirs, step, settings, change)
    own = {*change.values, *superseded(change.values, "train.")}
    own |= {*SCHEDULE} if change.cool_down else set()
    # A skip names samples, which are other text once they have another length.
    void = [e for e in state.edits if is_recut(theirs, step, values) and _is_later_skip(e, step)]
    kept = [_without(edit, own, step) for edit in state.edits if edit not in void]
    edits = with_past(kept, theirs.base, settings)
    past = replace(state, step=step, edits=edits)

    # The files of a shard that the fork drops may be damaged already.
    gone = shards_at(drop, DataRecord.read(source) or DataRecord())
    without = replace(past, edits=[*edits, ev.Changed(step + 1, {}, dropped=gone)])
    data = check_run_data(settings, without, source)
    schedule, changed = TrainingSchedule(settings, edits), None
    # With no change, it is a control, which only leaves out the source's later changes.
    with contextlib.suppress(NoChange):
        if own or drop:
            allowed = (*CHANGEABLE, *CONTEXT)
            changed = plan_change(schedule, step, change, lambda: data.record, allowed)
    as_it_was = with_values(settings, {k: dotted(theirs.base)[k] for k in REBASED}, REBASED)
    after = replace(past, edits=[*kept, changed] if changed else kept)
    check_schedule(after, as_it_was, data.fingerprint, [])

    differing = changed_settings(state.started, as_it_was) if state.started else {}
    differences = [text for key, text in differing.items() if key in values]
    if (checked := state.coverage.checked_step) is not None and step > checked:
        differences.append(f"No check for silent corruption covers step {step} yet.")
    if "train.callbacks" not in values:
        differences += _other_callbacks(source, step, settings)
    if void:
        differences.append("The source's later skips are left out: their samples are cut anew.")
    if changed:
        blend = schedule.edited(changed).at(changed.step)
        data = replace(data, record=data.record.including(blend))
    return Fork(source, step, schedule, changed, data, differences, state.coverage)


def _own_settings(
    source: RunDirectory, state: RunState, output: Path, values: Mapping[str, Any]
) -> Settings:
    adjusted = {key: each.value for key, each in state.adjustments.items()}
    inherited = {k: adjusted[k] for k in OPERATIONAL if k in adjusted and "profile." not in k}
    values = {"faults": [], "wandb.name": None, **inherited, **values, "run.dir": str(output)}
    overrides = [f"{key}={msgspec.json.encode(value).decode()}" for key, value in values.items()]
    return resolve_settings(str(source.settings), overrides)


def _other_callbacks(source: RunDirectory, step: int, settings: Settings) -> list[str]:
    """Names each callback that the source has added, changed or turned off since it made `step`."""
    starts, given = RunState(), None
    for event in read_events(source.journal):
        if isinstance(event, ev.Started | ev.Restarted):
            starts.apply(event)
        elif isinstance(event, ev.Step) and event.step == step:
            given = replace(starts)
    if given is None or given.started is None:
        return []
    then = with_restarts(journalled_settings(given.started, source.root), given)
    old, new = (
        {name: f"has args {show(entry.args)}" for name, entry in enabled_by_name(each).items()}
        for each in (then.train.callbacks, settings.train.callbacks)
    )
    return [
        f"warning: as in the source now, the callback {name} {new.get(name, 'is off')}. At step "
        f"{step} it {old.get(name, 'was off').replace('has', 'had', 1)}."
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _is_later_skip(edit: ev.Changed | ev.Skipped, step: int) -> bool:
    return isinstance(edit, ev.Skipped) and edit.first_step > step


def _without(
    edit: ev.Changed | ev.Skipped, own: Container[str], step: int
) -> ev.Changed | ev.Skipped:
    """Drops the fork's `own` keys from a later edit of the source, which would undo them."""
    if isinstance(edit, ev.Skipped) or edit.step <= step:
        return edit
    values = {key: value for key, value in edit.values.items() if key not in own}
    fingerprint = edit.data if "data.paths" in values else ""
    return msgspec.structs.replace(edit, values=values, data=fingerprint)


def make_fork(fork: Fork) -> None:
    """Writes the new run, and pins the source's checkpoint. A fork that fails leaves no pin."""
    checkpoints, step = fork.source.checkpoints, fork.step
    # The pin comes first, since a live run could prune the checkpoint while it is being verified.
    pinned_here = False
    try:
        if not checkpoints.is_pinned(step):
            checkpoints.pin(step, f"forked to {fork.schedule.base.run.dir}")
            pinned_here = True
    except OSError as error:
        log.warning(f"step {step} cannot be pinned ({error.strerror}). The fork has its own copy.")
    try:
        with reading(fork.source, step):
            write_fork(fork)
    except BaseException:
        if pinned_here:
            checkpoints.unpin(step)
        raise


def write_fork(fork: Fork) -> None:
    """Verifies the checkpoint, builds the new run in a hidden folder, and renames that."""
    require_checkpoint(fork.source.checkpoints, fork.step, verify=True)
    output = Path(fork.schedule.base.run.dir)
    draft = RunDirectory(output.with_name(f".{output.name}.{secrets.token_hex(4)}.partial"))
    try:
        draft.root.mkdir(parents=True)
        fork.data.record.with_checksums().write(draft)
        size = _take_checkpoint(fork, draft)
        settings = _take_copies(fork, draft)
        _take_indexes(fork.source, draft)
        store_settings(draft.root, settings)
        open_for_requests(draft)
        _begin_journal(fork, draft, settings, size)
        draft.root.rename(output)
        sync_folder(output.parent)
    except Damaged as error:
        raise UserError(f"the checkpoint of step {fork.step} is damaged: {error}") from None
    except OSError as error:
        raise UserError(f"cannot make {output}: {error.strerror} ({error.filename})") from None
    finally:
        shutil.rmtree(draft.root, ignore_errors=True)


def _take_checkpoint(fork: Fork, draft: RunDirectory) -> int:
    """Links or copies the checkpoint into the new run, and gives its bytes."""
    original, folder = fork.source.checkpoints.open(fork.step), draft.checkpoints.path(fork.step)
    folder.mkdir(parents=True)
    for name in [*map(shard_name, range(original.ranks)), MANIFEST]:
        link_or_copy(original.folder / name, folder / name)
    if not is_there(fork.source.root / RECORD):  # a run of the last release has none
        link_or_copy(draft.root / RECORD, folder / RECORD)
    describe(folder, fork.step, schedule_of(original.folder))
    sync_folder(folder)
    return sum(shard.bytes for shard in original.manifest.shards)


def _take_indexes(source: RunDirectory, draft: RunDirectory) -> None:
    """Links the data's indexes where it can. The fork builds those that it lacks."""
    with contextlib.suppress(OSError):
        for index in source.indexes.glob("[!.]*"):  # a hidden one is being written
            draft.indexes.mkdir(parents=True, exist_ok=True)
            (draft.indexes / index.name).hardlink_to(index)


def _take_copies(fork: Fork, draft: RunDirectory) -> Settings:
    """Takes the source's copies of its tokenizer and configs, which must not go when it does."""
    settings, kept = fork.schedule.base, Copy.of_tokenizer(fork.source.root).folder
    for folder in (kept, Copy.of_source(fork.source.root).folder):
        if is_folder(folder):
            shutil.copytree(folder, draft.root / folder.name)
    if settings.data.tokenizer != str(kept):
        return settings
    data = settings.data.model_copy(update={"tokenizer": f"{settings.run.dir}/{kept.name}"})
    return settings.model_copy(update={"data": data})


def _begin_journal(fork: Fork, draft: RunDirectory, settings: Settings, size: int) -> None:
    journal = Journal(draft.journal, 1, RunState(), lambda event: None)
    try:
        me, dumped = ProcessId.current(), settings.model_dump(mode="json")
        journal.write(
            ev.Started(ev.VERSION, {}, me, dumped, fork.data.fingerprint, [], trains=False)
        )
        forked = ev.Forked(str(fork.source.root), fork.step, fork.schedule.edits)
        forked.unchecked = fork.coverage.unchecked.through(fork.step)
        forked.unchecked_by_peers = fork.coverage.unchecked_by_peers.through(fork.step)
        journal.write(forked)
        journal.write(ev.Saved(fork.step, size, 0.0))
        if fork.changed:
            journal.write(msgspec.structs.replace(fork.changed, by=user_name(os.getuid())))
        done = fork.step == TrainingSchedule.of(settings, journal.state).last_step
        journal.write(ev.Ended("finished", "") if done else ev.Ended.as_asked())
        if not journal.sync():
            raise UserError(f"the journal in {draft.journal} cannot be written")
    finally:
        journal.close()
