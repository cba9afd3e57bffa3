"""What people ask of a run, as files in its `requests/` folder.

A command leaves a file, and whoever holds the journal answers it there and removes it. Teammates
may leave requests too, so a request is only data, and never names a command.
"""

import contextlib
import os
import pwd
import re
import secrets
import stat
import time
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from .directory import RunDirectory
from .errors import UserError
from .system.files import look_again, names_in, write_atomically

MAX_BYTES = 1_000_000
_NAME = re.compile(r"\d{1,20}-[0-9a-f]{8}\.json")

StepNumber = Annotated[int, msgspec.Meta(ge=0, le=10**12)]
FolderNumber = Annotated[int, msgspec.Meta(ge=1, le=10**9)]


class _Request(msgspec.Struct, tag_field="kind", tag=str.lower, kw_only=True, frozen=True):
    version: Literal[1] = 1


class Save(_Request, frozen=True):
    """Asks for a checkpoint of the present step."""


class RecordNorms(_Request, tag="norms", frozen=True):
    """Asks for the norm of each weight and of its gradient at the next step."""


class Swap(_Request, frozen=True):
    """Asks for a node to be replaced by a spare, at a step boundary."""

    node: str


class StopJob(_Request, tag="stop", frozen=True):
    """Asks a queued job to stop once it starts. It is for one that this user cannot cancel."""

    job: str | None
    """The job that is to stop. Unless set, whichever starts next."""


class Change(_Request, frozen=True):
    """Asks for new values of dotted settings, or for a cool-down over that many steps."""

    values: dict[str, Any]
    step: StepNumber | None = None
    """The step from which they hold. Unless set, the first that has not been made."""
    cool_down: StepNumber | None = None
    drop: tuple[str, ...] = ()
    """The prefixes of shards that are not to be read any more."""


class Adjust(_Request, frozen=True):
    """Asks for new values of operational settings, which hold at once."""

    values: dict[str, Any]


class Profile(_Request, frozen=True):
    """Asks for a trace of the next step, on these ranks or else on `profile.ranks`."""

    ranks: tuple[Annotated[int, msgspec.Meta(ge=0, le=10**9)], ...] = ()


class DumpStacks(_Request, tag="stacks", frozen=True):
    """Asks for the Python stacks of every rank."""


class Restart(_Request, frozen=True):
    """Asks for the ranks to go on with the code and settings in this folder of `jobs/`."""

    submission: FolderNumber


class Stage(_Request, frozen=True):
    """Asks for the run's next job to run this folder of `jobs/`."""

    submission: FolderNumber


class Rewind(_Request, frozen=True):
    """Asks to go back to a checkpoint, and perhaps to skip the batches of a range of steps."""

    step: StepNumber
    skip: tuple[StepNumber, StepNumber] | None = None


class Score(_Request, frozen=True):
    """Asks for scores of a step's checkpoint to be recorded, by name."""

    step: StepNumber
    scores: dict[str, float]
    attempt: int | None = None
    """For a milestone's job, the attempt that was running as it began."""


Request = (
    Save
    | RecordNorms
    | Swap
    | StopJob
    | Change
    | Rewind
    | Adjust
    | Profile
    | DumpStacks
    | Restart
    | Stage
    | Score
)


@dataclass(frozen=True)
class PendingRequest:
    """A request's file: its name, the user who owns it, and what it asks."""

    name: str
    by: str
    request: Request | str
    """The request, or else the reason why the file holds none."""
    is_owners: bool = False
    """Whether that user is the run's owner, and no teammate could have written to the file."""

    @property
    def is_edit(self) -> bool:
        """Whether it is a change or a rewind, which waits until no rank is training."""
        return isinstance(self.request, Change | Rewind)


def open_for_requests(run: RunDirectory) -> None:
    """Makes the folder for requests, with the run directory's permissions.

    Whoever may write to the run's directory may then ask, whatever the owner's umask.
    """
    with contextlib.suppress(FileExistsError):
        run.requests.mkdir()
        run.requests.chmod(stat.S_IMODE(run.root.stat().st_mode))


def leave(run: RunDirectory, request: Request) -> str:
    """Writes a request's file, and gives its name."""
    name = f"{time.time_ns()}-{secrets.token_hex(4)}.json"
    umask = os.umask(0o022)  # the run's owner must be able to read it
    try:
        open_for_requests(run)
        write_atomically(run.requests / name, msgspec.json.encode(request))
    except OSError as error:
        raise UserError(f"cannot write to {run.requests}: {error.strerror}") from None
    finally:
        os.umask(umask)
    return name


def waiting(run: RunDirectory) -> list[PendingRequest]:
    """Gives the pending requests, oldest first. Raises OSError if the folder cannot be read."""
    found = []
    for name in names_in(run.requests):
        if _NAME.fullmatch(name):
            with contextlib.suppress(FileNotFoundError):  # withdrawn
                found.append(_read(run, name))
    return found


def who_asked_to_stop(run: RunDirectory) -> str | None:
    """Gives the user who has asked the run to stop, if anyone has.

    A stop is only an empty file, so that `touch` can ask for one, on a full disk too.
    """
    look_again(run.requests)
    try:
        return user_name(run.stop_request.lstat().st_uid)
    except FileNotFoundError:
        return None


def remove(run: RunDirectory, name: str) -> None:
    """Removes a request's file. One that stays is harmless, since the journal has its answer."""
    with contextlib.suppress(OSError):
        (run.requests / name).unlink()


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def _read(run: RunDirectory, name: str) -> PendingRequest:
    path = run.requests / name
    found = path.lstat()
    by = user_name(found.st_uid)
    # A link would be read with the owner's rights, and a pipe would never end.
    if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_BYTES:
        return PendingRequest(name, by, f"it is not a plain file of at most {MAX_BYTES:,} bytes")
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            request = msgspec.json.decode(file.read(MAX_BYTES), type=Request)
            # It asks the open file, since a teammate could put another under its name meanwhile.
            opened = os.fstat(file.fileno())
            is_private = not opened.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            is_owners = is_private and opened.st_uid == found.st_uid == run.owner()
            return PendingRequest(name, by, request, is_owners)
    except (PermissionError, msgspec.MsgspecError, ValueError, RecursionError) as error:
        return PendingRequest(name, by, f"it cannot be read: {str(error)[:200]}")
