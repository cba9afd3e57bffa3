"""Finds and checks the text that `outlast eval` reads. It writes nothing to the run's folder."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from ..data.checks import outside_vocabulary
from ..data.locating import find_in_place
from ..data.record import RECORD, DataRecord
from ..data.shard import NOTE, Shard
from ..data.tokenizer import load_any
from ..directory import RunDirectory
from ..errors import UserError
from ..journal.reading import read_state
from ..saving.locating import OpenedCheckpoint
from ..schedule.data import find_data
from ..schedule.validation import HeldOutSet, validation_sets
from ..settings import Settings
from ..settings.data import Data, Source
from ..system.logs import log


def given_sets(paths: Sequence[str], trained: Settings, scratch: Path) -> list[HeldOutSet]:
    """Gives a set for each path, with all its tokens. The packaged text is written to `scratch`."""
    try:
        # A shell's wildcard gives each of a shard's files.
        sources = dict.fromkeys(Source(path=(path.removesuffix(NOTE),)) for path in paths)
        data = Data(paths=tuple(sources), tokenizer=trained.data.tokenizer, validation_fraction=0)
    except ValidationError as error:
        raise UserError(f"--data: {error.errors()[0]['msg']}") from None
    settings = _in_folder(trained, scratch).model_copy(update={"data": data})
    try:
        record = DataRecord().including(settings).with_checksums(settings)
    except UserError as error:
        raise UserError(str(error).replace("data.paths:", "--data:", 1)) from None
    _check_tokens(record.shards, trained)
    sets = [HeldOutSet(s.name, s.shards, is_whole=True) for s in record.catalogue(settings).sources]
    for each in sets:
        if not each.tokens:
            raise UserError(f"--data: {each.name} has under two tokens, so none to predict")
    return sets


def run_sets(checkpoint: OpenedCheckpoint, scratch: Path) -> list[HeldOutSet]:
    """Gives the sets that the checkpoint's run validates on at its step."""
    settings = _in_folder(checkpoint.schedule.base, scratch)
    try:
        if run := checkpoint.run:
            record = find_data(settings, read_state(run.journal), run)
        else:
            record = _carried_record(checkpoint.folder, settings)
        record = record.with_checksums(settings)
        sets = validation_sets(checkpoint.schedule, record, checkpoint.step)
    except UserError as error:
        raise UserError(f"{error}\nTo evaluate without the run's data, give --data.") from None
    if not sets:
        raise UserError("the run holds no text out of its training. Give some with --data.")
    return sets


def _carried_record(checkpoint: Path, settings: Settings) -> DataRecord:
    """Finds the files in the record that a checkpoint has taken along from its run."""
    if (record := DataRecord.read(RunDirectory(checkpoint))) is None:
        raise UserError(f"{checkpoint} has no {RECORD}, which would list the run's data")
    found = {s.paths: find_in_place(s.shards, s.paths, settings) for s in record.sources}
    return DataRecord.of(settings, found)


def _in_folder(settings: Settings, folder: Path) -> Settings:
    run = settings.run.model_copy(update={"dir": str(folder)})
    return settings.model_copy(update={"run": run})


def _check_tokens(shards: Sequence[Shard], trained: Settings) -> None:
    name = trained.data.tokenizer
    digest = load_any(name).vocabulary.digest
    for shard in shards:
        if shard.tokenizer and shard.tokenizer.digest != digest:
            raise UserError(
                f"{shard.prefix} was prepared with {shard.tokenizer.name}, which is not the "
                f"model's tokenizer. Prepare it with --tokenizer {name}."
            )
        if shard.largest_token_seen >= trained.model.vocab:
            raise outside_vocabulary(shard, shard.largest_token_seen, trained.model.vocab)
    if unknown := next((shard for shard in shards if not shard.tokenizer), None):
        log.warning(f"{unknown.prefix} has no {NOTE}, so nothing shows that {name} tokenised it")
