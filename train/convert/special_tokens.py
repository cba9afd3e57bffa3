"""The tokens that open and close a document, as a run's model has seen them."""

import contextlib
from collections.abc import Iterator
from itertools import takewhile

import msgspec

from ...run.data import load_tokenizer, tokenizer_files
from ...run.data.catalogue import Catalogue
from ...run.data.prefixes import find_prefixes
from ...run.data.shard import read_note
from ...run.data.tokenizer import Vocabulary
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.settings import Settings
from ...run.settings.llama_config import read_object


def end_of_text(settings: Settings) -> int:
    """`outlast prepare` may have been told another token than the tokenizer's own."""
    prepared = next(_prepared_with(settings), None)
    return (prepared or load_tokenizer(settings.data.tokenizer).vocabulary).end_of_text


def opening_tokens(settings: Settings) -> list[int]:
    """What the tokenizer puts before a text, such as Llama 3's begin-of-text.

    `outlast prepare` adds none, so a model that has trained on its data alone has seen none.
    """
    main = tokenizer_files(settings.data.tokenizer).get("tokenizer.json")
    if main is None or (settings.model.init_from is None and any(_prepared_with(settings))):
        return []
    outer = read_object(main).get("post_processor") or {}
    return [
        token
        for processor in outer.get("processors", [outer])
        for piece in takewhile(lambda piece: "SpecialToken" in piece, processor.get("single", ()))
        for token in processor["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    ]


def _prepared_with(settings: Settings) -> Iterator[Vocabulary]:
    """From the run's lists of its shards, wherever it ran, and else from the data's own notes."""
    kept = RunDirectory.of(settings).cache.glob("catalogue-*.json")
    for path in sorted(kept, key=lambda path: -path.stat().st_mtime):
        with contextlib.suppress(msgspec.DecodeError):
            for shard in msgspec.json.decode(path.read_bytes(), type=Catalogue).shards:
                if shard.tokenizer:
                    yield shard.tokenizer
    with contextlib.suppress(UserError):  # the data need not outlive the run
        for source in settings.data.paths:
            for prefix in (prefix for path in source.path for prefix in find_prefixes(path)):
                if note := read_note(prefix):
                    yield note.tokenizer
