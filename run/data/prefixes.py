"""The shards that one entry of `data.paths` names."""

import glob
import re
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

from ..errors import UserError
from ..settings.data import SAMPLE
from ..system.files import is_file, is_there
from ..system.globbing import matching
from .shard import part_prefix

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})")
_ANY_PART = f"-{'[0-9]' * 5}-of-{'[0-9]' * 5}"


def find_prefixes(path: str) -> list[str]:
    """Gives the shards that `path` names. Raises UserError if any is missing or unfinished.

    `path` is a prefix, the prefix that a job array's parts share, a folder, or a glob.
    """
    if path == SAMPLE or is_there(Path(f"{path}.idx")) or is_there(Path(f"{path}.bin")):
        return [path]
    for pattern in _patterns(path):
        # Leaving out a shard that is not there yet would train on less than was asked for.
        if unfinished := _matches(pattern, ".partial"):
            raise UserError(
                f"`outlast prepare` has not finished {unfinished[0]}. "
                f"Run it again, or delete {unfinished[0]}.partial."
            )
        if prefixes := sorted({*_matches(pattern, ".idx"), *_matches(pattern, ".bin")}):
            _require_every_part(prefixes, pattern)
            return prefixes
    if is_file(Path(path)):
        raise UserError(f"data.paths: {path} is not prepared data. Run `outlast prepare` on it.")
    hint = "`outlast prepare` makes such files."
    if similar := _matches(f"{glob.escape(path)}*", ".idx"):
        hint = f"Did you mean {similar[0] if len(similar) == 1 else path + '*'}?"
    raise UserError(f"data.paths: nothing matches {path}.idx. {hint}")


def list_prefixes(path: str) -> list[str]:
    """Gives the finished shards that `path` could name. It refuses nothing, and may find none."""
    if path == SAMPLE:
        return [path]
    patterns = (glob.escape(path), *_patterns(path))
    return sorted({prefix for pattern in patterns for prefix in _matches(pattern, ".idx")})


def _patterns(path: str) -> tuple[str, ...]:
    literal = glob.escape(path)
    return literal + _ANY_PART, f"{literal}/**/*", path


def _matches(pattern: str, suffix: str) -> list[str]:
    found = map(str, matching(pattern + suffix))
    return sorted(name.removesuffix(suffix) for name in found)


def _require_every_part(prefixes: list[str], pattern: str) -> None:
    splits: dict[str, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for match in filter(None, map(_PART.fullmatch, prefixes)):
        splits[match[1]][int(match[3])].add(int(match[2]))
    for stem, by_count in splits.items():
        if len(by_count) > 1:
            counts = " and ".join(map(str, sorted(by_count)))
            raise UserError(f"{stem} was prepared twice, in {counts} parts. Delete one set.")
        ((parts, present),) = by_count.items()
        first = 1 if parts in present else 0  # other tools count from 1
        for number in sorted(set(range(first, first + parts)) - present):
            missing = part_prefix(stem, number, parts)
            if fnmatchcase(missing, pattern.replace("**/", "")):
                raise UserError(
                    f"{missing}.idx is missing. `outlast prepare --part {number}/{parts}` makes it."
                )
