"""Finds the shards that a run began with among the files that are there now."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from ..errors import UserError
from ..settings import Settings
from ..settings.data import SAMPLE
from ..system.outages import is_an_outage
from .catalogue import Catalogue, Paths, in_order, in_parallel, shard_at
from .checksums import DataChanged
from .prefixes import list_prefixes
from .sample import first_sample_shard, sample_again
from .shard import NOTE, Shard, read_note

Sources = dict[Paths, list[Shard]]


class OtherData(UserError):
    """The settings name data that is not the run's."""


def verified(shard: Shard) -> Shard:
    """Verifies a shard's files, or raises DataChanged.

    It gives the shard with its files' present times, which spare the next check from reading them.
    """
    try:
        tokens, index = shard.open()
    except OSError as error:
        raise UserError(f"cannot read {error.filename or shard.prefix}: {error.strerror}") from None
    checked = replace(shard, checksums=(tokens.checksum, index.checksum))
    if shard.noted_checksum and not tokens.checksum.is_whole and checked != shard:
        note = read_note(shard.prefix)
        if note and note.checksum not in (None, shard.noted_checksum):
            raise DataChanged(tokens.path, f"has changed, as its {NOTE} shows,")
    return checked


def find_in_place(shards: Sequence[Shard], paths: Paths, settings: Settings) -> list[Shard]:
    """Finds a source's shards at the paths where they were, though perhaps under other names."""

    def look(shard: Shard) -> Shard | DataChanged:
        if shard.dropped:
            return shard
        try:
            return _packaged(shard, settings) if shard.packaged else verified(shard)
        except DataChanged as error:
            return error

    looks = in_parallel(look, shards)
    found = [each for each in looks if isinstance(each, Shard)]
    if len(found) < len(shards):
        taken = {shard.prefix for shard in found}
        others = _Candidates([s for s in _readable(paths, settings) if s.prefix not in taken])
        for shard, outcome in zip(shards, looks, strict=True):
            if isinstance(outcome, DataChanged):
                if (renamed := others.take(shard)) is None:
                    raise outcome
                found.append(renamed)
    return in_order(found)


def find_moved(shards: Sequence[Shard], paths: Paths, settings: Settings) -> list[Shard]:
    """Finds a source's shards at the other paths that the user has named. Raises OtherData."""
    present = _readable(paths, settings)
    for recorded in (shard for shard in shards if shard.packaged):
        present = _with_sample(present, sample_again(recorded, settings, keep=False))
    candidates = _Candidates(present)
    found = []
    for shard, copy in zip(shards, map(candidates.take, shards), strict=True):
        if copy is None and not shard.dropped:
            raise _other_data(f"{', '.join(paths)} has no copy of {shard.prefix}.bin")
        found.append(copy or shard)
    used = {SAMPLE if shard.packaged else shard.prefix for shard in found}
    dropped = {Path(shard.prefix).name for shard in shards if shard.dropped}
    for path in paths:
        if used.isdisjoint(list_prefixes(path)) and Path(path).name not in dropped:
            raise _other_data(f"{path} has none of the run's files")
    return in_order(found)


def find_by_fingerprint(
    fingerprint: str, settings: Settings, known: Sources, earlier: Sequence[Catalogue]
) -> Sources | None:
    """Finds the shards of a blend of which the run has only the fingerprint, or gives None.

    The packaged text may have been tokenised as version 0.1.0 did it, or as it is now.
    """
    wanted = [source.path for source in settings.data.paths]
    present = {paths: _readable(paths, settings) for paths in wanted if paths not in known}
    now = [shard for shards in present.values() for shard in shards if shard.packaged]
    if now and (first := first_sample_shard(settings)).identity != now[0].identity:
        as_then = {paths: _with_sample(shards, first) for paths, shards in present.items()}
        if (found := _choose(fingerprint, settings, known, earlier, as_then)) is not None:
            return found
    return _choose(fingerprint, settings, known, earlier, present)


def _with_sample(shards: Sequence[Shard], sample: Shard) -> list[Shard]:
    return in_order(sample if shard.packaged else shard for shard in shards)


def _choose(
    fingerprint: str,
    settings: Settings,
    known: Sources,
    earlier: Sequence[Catalogue],
    present: Sources,
) -> Sources | None:
    """Picks those of the `present` shards that give the fingerprint.

    Files may have been added. So it tries an `earlier` list of the blend's shards, and then all
    that are there, leaving out the newest one by one.
    """
    wanted = [source.path for source in settings.data.paths]

    def fits(sources: Sources) -> bool:
        return Catalogue.of(settings, known | sources).fingerprint == fingerprint

    for catalogue in (each for each in earlier if each.fingerprint == fingerprint):
        listed = dict(zip(wanted, (source.shards for source in catalogue.sources), strict=False))
        chosen = {}
        for paths, shards in present.items():
            copies = list(map(_Candidates(shards).take, listed.get(paths, [])))
            chosen[paths] = [copy for copy in copies if copy]
            for shard, copy in zip(listed.get(paths, []), copies, strict=True):
                if copy is None and any(shard.prefix == each.prefix for each in shards):
                    raise DataChanged(f"{shard.prefix}.bin")
        if fits(chosen):
            return chosen
    if fits(present):
        return present
    prefixes = {s.prefix for shards in present.values() for s in shards if not s.packaged}
    # A file that is moved in keeps its mtime, and a later chmod renews every ctime.
    for time in ("st_ctime_ns", "st_mtime_ns"):
        times = {prefix: getattr(Path(f"{prefix}.idx").stat(), time) for prefix in prefixes}
        chosen = present
        for newest in sorted(prefixes, key=times.__getitem__, reverse=True):
            chosen = {p: [s for s in shards if s.prefix != newest] for p, shards in chosen.items()}
            if fits(chosen):
                return chosen
    return None


class _Candidates:
    """The shards that are there now, to be matched with recorded ones by their contents."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._by_identity: dict[str, list[Shard]] = defaultdict(list)
        for shard in shards:
            self._by_identity[shard.identity].append(shard)

    def take(self, shard: Shard) -> Shard | None:
        """Gives one with this shard's contents, and never the same one twice."""
        alike = self._by_identity[shard.identity]
        for candidate in sorted(alike, key=lambda each: each.prefix != shard.prefix):
            copy = candidate
            if shard.checksums and not candidate.packaged:
                copy = replace(copy, checksums=shard.checksums, noted_checksum=shard.noted_checksum)
                try:
                    copy = verified(copy)
                except DataChanged:
                    continue
            alike.remove(candidate)
            return copy
        return None


def _packaged(shard: Shard, settings: Settings) -> Shard:
    """Tokenises the packaged text anew and compares it, since its cached files may have gone."""
    if (now := sample_again(shard, settings, keep=False)).identity != shard.identity:
        raise OtherData(
            f"with data.tokenizer={settings.data.tokenizer}, the packaged text has other tokens "
            "than the run began with. Restore the setting, or start a new run with another run.dir."
        )
    return now


def _readable(paths: Paths, settings: Settings) -> list[Shard]:
    """Gives the shards at these paths, passing over any that are unfinished or damaged."""

    def read(prefix: str) -> Shard | None:
        try:
            return shard_at(prefix, settings)
        except UserError as error:
            if prefix == SAMPLE or is_an_outage(error):
                raise
            return None

    prefixes = dict.fromkeys(prefix for path in paths for prefix in list_prefixes(path))
    return in_order(filter(None, in_parallel(read, prefixes)))


def _other_data(problem: str) -> OtherData:
    return OtherData(
        f"data.paths names other data than the run began with: {problem}. Restore the setting, "
        "or start a new run with another run.dir. `outlast change` alters the blend from a step on."
    )
