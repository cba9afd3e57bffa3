"""The tokens that open and close a run's documents, which `sample` and the export follow."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.stored import is_checkpoint
from ..errors import UserError
from ..pretrained.copies import Copy, readable_tokenizer
from ..pretrained.files import find_source
from ..pretrained.tokenizer_files import TOKENIZER, needs_no_network
from ..settings import Settings
from ..settings.data import BYTES
from .shard import Shard
from .tokenizer import Tokenizer, load_any
from .tokenizer_json import shares_ids

Begin = tuple[int, ...]


@dataclass(frozen=True)
class Boundaries:
    """The tokens that a run's documents begin and end with."""

    begin: Begin
    """What a document begins with: nothing, or BOS."""
    ends: tuple[int, ...]
    """Each token that documents end with, the most used first. Empty if the data does not show."""

    @classmethod
    def of(cls, shards: Sequence[Shard], tokenizer: Tokenizer | None) -> "Boundaries":
        """Finds them from the shards. Where those differ, the majority of the tokens decides."""
        begins: Counter[Begin] = Counter()
        ends: Counter[int] = Counter()
        special = tokenizer.special_ids if tokenizer else frozenset()
        for shard, begin in zip(shards, _begins(shards, tokenizer), strict=True):
            begins[begin] += shard.tokens
            # Documents from another tool may all end with a full stop, and no end-of-text.
            if shard.closing_token is not None and (
                shard.tokenizer or shard.closing_token in special
            ):
                ends[shard.closing_token] += shard.tokens
        begin = begins.most_common(1)[0][0] if begins else ()
        return cls(begin, tuple(end for end, _ in ends.most_common()))


def check_boundaries(shards: Sequence[Shard], settings: Settings) -> None:
    """Raises UserError unless documents begin alike in all of a run's blends.

    Shards that version 0.1.0 could have been given train as they did, with `boundary_warnings`.
    """
    noted = [shard.tokenizer for shard in shards if shard.tokenizer]
    if all(used.has_first_rules for used in noted):
        return
    if problem := _disagreement(shards, _tokenizer_if_needed(shards, settings)):
        raise UserError(
            f"data.paths: {problem}, and a model's tokenizer can follow only one of them. "
            "Prepare one like the other: `outlast prepare --bos`, or `--no-bos`."
        )
    if settings.train.mask_documents and any(u.end_of_text in u.begin_of_text for u in noted):
        raise UserError(
            "train.mask_documents: documents begin and end with the same token, so none would see "
            "its BOS. Prepare them with --no-bos, or with another --end-of-text."
        )


def boundary_warnings(shards: Sequence[Shard], settings: Settings) -> list[str]:
    """Gives warnings where documents begin unlike each other or unlike `model.init_from`'s."""
    tokenizer, warnings = _tokenizer_if_needed(shards, settings), []
    begin = Boundaries.of(shards, tokenizer).begin
    outcome = f"`sample` and the export will put {describe_begin(begin)} before a text"
    if problem := _disagreement(shards, tokenizer):
        warnings.append(f"data.paths: {problem}. As in most of the data, {outcome}.")
    source, name = settings.model.init_from, settings.data.tokenizer
    if source is None or not needs_no_network(name):
        return warnings
    # A source that is gone, or has no tokenizer that can be read, gives nothing to compare.
    with contextlib.suppress(UserError):
        folder = find_source(source)
        theirs = (Copy.of_tokenizer(folder).folder if is_checkpoint(folder) else folder) / TOKENIZER
        their_begin = load_any(str(theirs)).vocabulary.begin_of_text
        if name != source and not shares_ids(theirs, load_any(name).ids):
            warnings.append(
                f"data.tokenizer={name} gives tokens other ids than model.init_from={source} was "
                "trained with, so the model has to learn its embeddings anew."
            )
        # A checkpoint's BOS was its data's, which its tokenizer does not tell.
        elif begin != their_begin and name != BYTES and not is_checkpoint(folder):
            flag = "--bos" if their_begin else "--no-bos"
            warnings.append(
                f"model.init_from={source} puts {describe_begin(their_begin)} before a text, but "
                f"the documents in data.paths begin with {describe_begin(begin)}. The model will "
                f"learn that, and {outcome}. To avoid it, prepare the data again with {flag}."
            )
    return warnings


def describe_begin(begin: Begin) -> str:
    return f"BOS (token {', '.join(map(str, begin))})" if begin else "no BOS"


def _disagreement(shards: Sequence[Shard], tokenizer: Tokenizer | None) -> str | None:
    examples = dict(zip(_begins(shards, tokenizer), shards, strict=True))
    if len(examples) < 2:
        return None
    one, other, *_ = (
        f"with {describe_begin(begin)} in {shard.prefix}.bin" for begin, shard in examples.items()
    )
    return f"documents begin {one}, but {other}"


def _begins(shards: Sequence[Shard], tokenizer: Tokenizer | None) -> list[Begin]:
    """Gives what each shard's documents begin with.

    A shard from another tool has no note. It counts as having BOS if its documents open with one.
    """
    known = [shard.tokenizer.begin_of_text for shard in shards if shard.tokenizer]
    if tokenizer:
        known += [tokenizer.vocabulary.begin_of_text, tokenizer.named_bos]
    by_first: dict[int | None, Begin] = {begin[0]: begin for begin in reversed(known) if begin}
    return [
        shard.tokenizer.begin_of_text if shard.tokenizer else by_first.get(shard.opening_token, ())
        for shard in shards
    ]


def _tokenizer_if_needed(shards: Sequence[Shard], settings: Settings) -> Tokenizer | None:
    name = readable_tokenizer(settings)
    is_needed = any(shard.tokenizer is None for shard in shards)
    return load_any(name) if is_needed and needs_no_network(name) else None
