"""What must hold between the data and the settings before a rank starts."""

import math
from pathlib import Path

from ..errors import UserError
from ..pretrained.copies import readable_tokenizer
from ..settings import Settings
from ..settings.data import BYTES
from ..text import plural
from .catalogue import Catalogue
from .shard import Shard
from .tokenizer import load_any


def check_catalogue(catalogue: Catalogue, settings: Settings) -> None:
    """Raises UserError unless the blend suits the tokenizer, vocabulary and sequence length."""
    _check_tokenizer(catalogue, settings)
    _check_sizes(catalogue, settings)
    for shard in catalogue.shards:
        if shard.largest_token_seen >= settings.model.vocab:
            raise outside_vocabulary(shard, shard.largest_token_seen, settings.model.vocab)
    if settings.train.mask_documents:
        end_of_text(catalogue)


def outside_vocabulary(shard: Shard, token: int, vocab: int) -> UserError:
    return UserError(
        f"{shard.prefix}.bin holds token {token}, which is outside the vocabulary "
        f"(model.vocab={vocab}). The file is damaged, or from a larger tokenizer."
    )


def end_of_text(catalogue: Catalogue) -> int:
    """Gives the one token that all documents end with, or raises UserError."""
    first = catalogue.shards[0]
    for shard in catalogue.shards:
        if shard.closing_token is None:
            raise UserError(
                f"train.mask_documents: the documents in {shard.prefix}.bin do not all end with "
                "one token. Megatron-LM's preprocessing needs --append-eod for that."
            )
        if shard.closing_token != first.closing_token:
            raise UserError(
                f"train.mask_documents: documents end with token {first.closing_token} in "
                f"{first.prefix}.bin, but with {shard.closing_token} in {shard.prefix}.bin"
            )
    assert first.closing_token is not None
    return first.closing_token


def _check_tokenizer(catalogue: Catalogue, settings: Settings) -> None:
    name = settings.data.tokenizer
    recorded = {shard.tokenizer: shard.prefix for shard in catalogue.shards if shard.tokenizer}
    # A name on the hub is looked up only when it is in doubt, as there may be no network.
    is_local = name == BYTES or Path(name).is_absolute()
    if is_local or any(used.name != name for used in recorded):
        known = [load_any(readable_tokenizer(settings)).vocabulary, *recorded]
    else:
        known = list(recorded)
    for used, prefix in recorded.items():
        if used.digest != known[0].digest:
            if used.name == name:
                way_out = "That tokenizer has changed since."
            elif name == settings.model.init_from:
                way_out = f"model.init_from needs it prepared with --tokenizer {name}."
            else:
                way_out = f"Try data.tokenizer={used.name}."
            raise UserError(
                f"data.tokenizer={name}: {prefix} was prepared with {used.name}. {way_out}"
            )
    if known:
        _check_vocab(settings, known[0].size)


def check_without_data(settings: Settings) -> None:
    """Checks what the settings alone show, for a plan made before any data is prepared."""
    if settings.data.tokenizer == BYTES:
        _check_vocab(settings, load_any(BYTES).vocabulary.size)


def _check_vocab(settings: Settings, tokens: int) -> None:
    if tokens > (vocab := settings.model.vocab):
        raise UserError(
            f"model.vocab={vocab}: must hold the {tokens:,} tokens of {settings.data.tokenizer}. "
            f"Try model.vocab={math.ceil(tokens / 128) * 128}."
        )


def _check_sizes(catalogue: Catalogue, settings: Settings) -> None:
    seq_len, data = settings.train.seq_len, settings.data
    weighted = (source for source in catalogue.sources if source.weight != 0)
    trained = {shard.identity for source in weighted for shard in source.shards}
    for source in catalogue.sources:
        if trained.isdisjoint(shard.identity for shard in source.shards):
            continue  # it is only for validation, which reads it whole
        if source.sequences(seq_len) == 0:
            largest = max(source.shards, key=lambda shard: shard.training_tokens)
            raise UserError(
                f"too little data in {source.name}: {largest.prefix}.bin has "
                f"{plural(largest.training_tokens, 'token')} to train on, and one sequence takes "
                f"train.seq_len + 1 = {seq_len + 1:,}"
            )
        if data.validate_every_steps and source.held_out_sequences(seq_len) == 0:
            documents = sum(shard.documents for shard in source.shards)
            raise UserError(
                f"data.validation_fraction={data.validation_fraction}: holds out less than one "
                f"sequence from the {plural(documents, 'document')} of {source.name}. "
                "Raise it, or try data.validate_every_steps=0."
            )
