"""Makes private the commands that an earlier release has left readable in a run's folder."""

import fnmatch
import re
import shutil
from pathlib import Path

import msgspec

from ..directory import RunDirectory
from ..errors import UserError
from ..journal.reading import epochs, segment_path
from ..journal.state import FOLD
from ..settings.commands import COMMANDS, commands_in, without_arguments, without_commands
from ..settings.stored import SETTINGS, store_tree
from ..settings.yaml_text import parse_yaml
from ..system.files import is_there, names_in, replacing
from ..system.logs import log
from ..system.small_files import MALFORMED, MAX_JSON_BYTES

_KEYS = "|".join(map(re.escape, COMMANDS)).encode()
# A resumed run announced each setting that had changed, with both of its values.
_CHANGE = re.compile(rb'("text":"(?:%s)) was (?:[^"\\]|\\.)*"' % _KEYS)


class _FirstLine(msgspec.Struct):
    settings: dict[str, object]
    script: list[str]


def hide_stored_commands(run: RunDirectory, last_epoch: int) -> None:
    """Rewrites the files up to `last_epoch`, which no supervisor may still be writing.

    With nothing to hide, it writes nothing.
    """
    try:
        _hide(run, last_epoch)
    except (OSError, UserError) as error:
        log.warning(f"commands in the run's older files stay readable: {error}")


def _hide(run: RunDirectory, last_epoch: int) -> None:
    ended = [epoch for epoch in epochs(run.journal) if epoch <= last_epoch]
    segments = [segment_path(run.journal, epoch) for epoch in ended]
    exposed = [index for index, segment in enumerate(segments) if _begins_with_commands(segment)]
    for name in filter(str.isdecimal, names_in(run.jobs)):
        _hide_submission(run.jobs / name)
    if not exposed:
        return
    _hide_settings(run.root)
    for name in fnmatch.filter(names_in(run.root / "logs"), "milestone-*.log"):
        (run.root / "logs" / name).chmod(0o600)
    for name in names_in(run.root / "wandb"):  # its own files hold the config that was sent
        if name.startswith(("run-", "offline-run-")):
            (run.root / "wandb" / name).chmod(0o700)
    # A later segment may announce that they have gone. Newest first, so that the next start still
    # finds the rest after a kill.
    for segment in reversed(segments[exposed[0] :]):
        segment.with_name(FOLD).unlink(missing_ok=True)
        if is_there(segment):
            _rewrite(segment)


def _begins_with_commands(segment: Path) -> bool:
    try:
        with segment.open("rb") as file:
            first = msgspec.json.decode(file.readline(MAX_JSON_BYTES), type=_FirstLine)
    except (FileNotFoundError, *MALFORMED):  # its supervisor was killed at once
        return False
    return bool(commands_in(first.settings)) or first.script != without_arguments(first.script)


def _hide_submission(folder: Path) -> None:
    script = folder / "train.sbatch"
    if is_there(script) and script.stat().st_mode & 0o077:
        _hide_settings(folder)
        (folder / "options.json").chmod(0o600)
        script.chmod(0o600)


def _hide_settings(folder: Path) -> None:
    store_tree(folder, parse_yaml((folder / SETTINGS).read_bytes(), str(folder / SETTINGS)))


def _rewrite(segment: Path) -> None:
    """Takes the commands out of a segment. Each line keeps its length, so that cuts still hold."""
    with segment.open("rb") as old, replacing(segment) as new:
        for number, line in enumerate(old):
            if (text := line.removesuffix(b"\n")) != line:
                hidden = _CHANGE.sub(rb'\1 has changed"', text) if number else _first_line(text)
                line = hidden.ljust(len(text)) + b"\n"
            new.write(line)
        shutil.copymode(segment, new.name)


def _first_line(text: bytes) -> bytes:
    try:
        first = msgspec.json.decode(text)
    except MALFORMED:
        return text
    first["settings"] = without_commands(first["settings"])
    first["script"] = without_arguments(first["script"])
    return msgspec.json.encode(first)
