"""The packaged text, as a shard with one document for each of the dictionary's entries."""

import re
import tempfile
from importlib import resources
from pathlib import Path

import msgspec

from ..directory import RunDirectory
from ..settings import Settings
from .shard import Note, Shard, read_shard
from .tokenizer import load_tokenizer
from .writer import ShardWriter, publish


def sample_shard(settings: Settings, *, keep: bool) -> Shard:
    """Describes the shard in the run's cache. Only with `keep` is it really left there."""
    text = (resources.files("outlast.configs") / "sample.txt").read_text(encoding="utf-8")
    tokenizer = load_tokenizer(settings.data.tokenizer)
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
    return msgspec.structs.replace(shard, prefix=str(home))
