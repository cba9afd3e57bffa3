"""The tokens that open, close and stop a text for a run's model, and where its files are."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...run.data.boundaries import Boundaries
from ...run.data.record import DataRecord, earlier_catalogues
from ...run.data.shard import Shard, read_shard
from ...run.data.tokenizer import Tokenizer, Vocabulary, load_any, load_tokenizer
from ...run.data.tokenizer_json import shares_ids
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.events import Changed
from ...run.journal.reading import read_state
from ...run.pretrained.copies import Copy
from ...run.pretrained.files import description_files, description_in, inherited_seq_len
from ...run.pretrained.hf_config import CONFIG, GENERATION_CONFIG, read_object, stop_tokens
from ...run.pretrained.tokenizer_files import TOKENIZER
from ...run.schedule.data import find_data
from ...run.settings import Settings
from ...run.settings.data import BYTES

Warn = Callable[[str], None]


class UnknownTokenizer(UserError):
    """`data.tokenizer` has changed, or was left at its default for data from another tool."""


@dataclass(frozen=True)
class SourceModel:
    """The configs and the tokenizer of `model.init_from`. A run from a seed has no files."""

    files: dict[str, Path]

    @classmethod
    def of(cls, settings: Settings, warn: Warn) -> "SourceModel":
        source = settings.model.init_from
        copy = Copy.of_source(Path(settings.run.dir))
        if source is None:
            return cls({})
        if copy.origin == source:
            return cls(description_in(copy.folder))
        try:
            return cls(description_files(source))
        except UserError as error:
            warn(
                f"{error}. The run has no copy of its configs, so its context length and stop "
                "tokens are not known. Put its JSON files back to keep them."
            )
            return cls({})

    def read(self, name: str) -> dict[str, Any]:
        return read_object(self.files[name]) if name in self.files else {}

    def longest_seq_len(self, settings: Settings) -> int:
        """Gives the longest length that the run, or one that it continues, has trained at."""
        return max(settings.train.seq_len, inherited_seq_len(self.files))

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens at which transformers' `generate` stops."""
        return stop_tokens(self.read(GENERATION_CONFIG)) or stop_tokens(self.read(CONFIG))

    def uses(self, tokenizer: Tokenizer) -> bool:
        """Whether the ids in its configs mean the same tokens in the run's tokenizer."""
        if TOKENIZER in self.files:
            return shares_ids(self.files[TOKENIZER], tokenizer.ids)
        named = {*self.stop_tokens, *stop_tokens(self.read(CONFIG))}
        return bool(named & tokenizer.special_ids)


@dataclass(frozen=True)
class SpecialTokens:
    """How a run's model was taught to begin and end a text, for an export or a sample to follow."""

    tokenizer: Tokenizer
    """It begins and ends documents as the run's data does, and parses special tokens in a text."""
    stops: list[int]
    """The tokens that the data's documents end with, after those that the source stops at."""
    source: SourceModel
    follows_source: bool
    """Whether the run has kept its source's vocabulary."""

    @classmethod
    def of(cls, settings: Settings, warn: Warn) -> "SpecialTokens":
        name = settings.data.tokenizer
        copy = Copy.of_tokenizer(Path(settings.run.dir))
        if name != BYTES and copy.origin == name:
            name = str(copy.folder)
        shards = _shards(settings, warn)
        loaded = load_any(name)
        _check_tokenizer(shards, loaded.vocabulary, settings)
        found = Boundaries.of(shards, loaded)
        end = str(found.ends[0]) if found.ends else None
        tokenizer = load_tokenizer(name, end, bos=found.begin, parse_special_tokens=True)
        source = SourceModel.of(settings, warn)
        follows = source.uses(tokenizer)
        stops = [*(source.stop_tokens if follows else ()), tokenizer.vocabulary.end_of_text]
        return cls(tokenizer, list(dict.fromkeys([*stops, *found.ends])), source, follows)


def _check_tokenizer(shards: list[Shard], vocabulary: Vocabulary, settings: Settings) -> None:
    for shard in shards:
        has_changed = shard.tokenizer and shard.tokenizer.digest != vocabulary.digest
        if has_changed or shard.largest_token_seen >= vocabulary.size:
            raise UnknownTokenizer(
                f"{shard.prefix}.bin was not made with data.tokenizer={settings.data.tokenizer}, "
                f"as that is now. Name its tokenizer in {RunDirectory.of(settings).settings}."
            )


def _shards(settings: Settings, warn: Warn) -> list[Shard]:
    """Lists the run's shards from its record. A run of version 0.1.0 has only its cache."""
    run = RunDirectory.of(settings)
    if record := DataRecord.read(run):
        return record.shards
    state = read_state(run.journal)
    blends = {edit.data for edit in state.edits if isinstance(edit, Changed)}
    blends |= {state.started.data} if state.started else set()
    if cached := [each for each in earlier_catalogues(run) if each.fingerprint in blends]:
        return [_with_opening_token(shard) for each in cached for shard in each.shards]
    try:
        return find_data(settings, state).shards
    except UserError as error:
        if settings.data.tokenizer != BYTES:
            warn(f"{error}\nWithout the data, its documents are taken to have had no BOS.")
        return []


def _with_opening_token(shard: Shard) -> Shard:
    if shard.tokenizer is None:
        with contextlib.suppress(UserError):  # the data need not outlive the run
            return read_shard(shard.prefix)
    return shard
