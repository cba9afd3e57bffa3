"""The packaged text, as a shard with one document for each of the dictionary's entries."""

import contextlib
import re
import tempfile
from importlib import resources
from pathlib import Path

import msgspec

from ..directory import RunDirectory
from ..errors import UserError
from ..pretrained.copies import readable_tokenizer
from ..settings import Settings
from ..settings.data import SAMPLE
from .boundaries import Boundaries
from .prefixes import find_prefixes
from .shard import Note, Shard, read_shard
from .tokenizer import Tokenizer, load_any, load_like, load_tokenizer
from .writer import ShardWriter, publish


def sample_shard(settings: Settings, *, keep: bool) -> Shard:
    """Describes the shard in the run's cache. Only with `keep` is it really left there."""
    return _tokenised(settings, _like_the_blend(settings), keep)


def sample_again(recorded: Shard, settings: Settings, *, keep: bool) -> Shard:
    """Does as `sample_shard` for a run that has begun, by the rules that it began with."""
    name = readable_tokenizer(settings)
    if recorded.tokenizer is None or recorded.tokenizer.digest != load_any(name).vocabulary.digest:
        return sample_shard(settings, keep=keep)  # the caller finds that it is another
    return _tokenised(settings, load_like(name, recorded.tokenizer), keep)


def first_sample_shard(settings: Settings) -> Shard:
    """Describes the shard as version 0.1.0 made it, which put no BOS before a document."""
    tokenizer = load_tokenizer(readable_tokenizer(settings), bos=False, parse_special_tokens=True)
    return _tokenised(settings, tokenizer, keep=False)


def _tokenised(settings: Settings, tokenizer: Tokenizer, keep: bool) -> Shard:
    text = (resources.files("outlast.configs") / "sample.txt").read_text(encoding="utf-8")
    home = RunDirectory.of(settings).cache / f"sample-{tokenizer.vocabulary.digest}"
    if keep:
        home.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home.parent if keep else None) as folder:
        work = Path(folder)
        prefix = str(home if keep else work / "sample")
        with ShardWriter(work, tokenizer.dtype) as writer:
            writer.append(*tokenizer.encode_documents(re.split(r"\n\n(?=[A-Z]{2})", text)))
            writer.seal(Note(tokenizer.vocabulary, writer.documents, writer.tokens))
        publish(work, prefix)
        shard = read_shard(prefix, settings.data.validation_fraction)
    return msgspec.structs.replace(shard, prefix=str(home), packaged=True)


def _like_the_blend(settings: Settings) -> Tokenizer:
    """Loads the tokenizer so that the packaged text has BOS if the data beside it has."""
    name = readable_tokenizer(settings)
    for path in (path for path in settings.data.all_paths if path != SAMPLE):
        with contextlib.suppress(UserError):  # the scan of that source explains it
            other = read_shard(find_prefixes(path)[0])
            return load_tokenizer(name, bos=Boundaries.of([other], load_any(name)).begin)
    return load_tokenizer(name)
