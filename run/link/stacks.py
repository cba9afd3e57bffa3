"""The Python stacks of a rank's threads: how they are sent, and the two ways of reading them."""

import re
import sys
import threading
from types import FrameType

import msgspec

from ..text import printable

# These bound the size of an answer, whatever a script does.
MAX_THREADS = 64
MAX_FRAMES = 100
_MAX_TEXT = 200

_DUMPED_THREAD = re.compile(r"(?:Current thread|Thread) 0x")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')


class Frame(msgspec.Struct, frozen=True):
    """One call that is under way."""

    file: str
    line: int
    function: str


class ThreadStack(msgspec.Struct, frozen=True):
    """Where one thread is."""

    thread: str
    """Its name, without numbers, so that it is the same on every rank."""
    frames: tuple[Frame, ...]
    """The innermost call comes first."""


MAIN_THREAD = "MainThread"


def read_own_stacks() -> list[ThreadStack]:
    """Gives the stacks of this process's other threads, the main one first.

    It holds the GIL as it reads each frame, and opens no source file. So it cannot harm the
    process, and works on stalled storage.
    """
    names = {thread.ident: re.sub(r"\d+", "N", thread.name) for thread in threading.enumerate()}
    names[threading.main_thread().ident] = MAIN_THREAD
    stacks = [
        ThreadStack(_tidy(names.get(ident, "unnamed")), _calls(frame))
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    ]
    return sorted(stacks, key=lambda stack: stack.thread != MAIN_THREAD)[:MAX_THREADS]


def parse_dump(dump: str) -> list[ThreadStack]:
    """Reads what faulthandler has written. It names no thread, but the main one comes last."""
    threads: list[list[Frame]] = []
    for line in dump.splitlines():
        if _DUMPED_THREAD.match(line):
            threads.append([])
        elif threads and (found := _DUMPED_FRAME.fullmatch(line)):
            number = int(found[2]) if found[2].isdecimal() else 0
            threads[-1].append(Frame(_tidy(found[1]), number, _tidy(found[3])))
    return [
        ThreadStack("unnamed" if index else MAIN_THREAD, tuple(frames))
        for index, frames in enumerate(reversed(threads))
    ]


def _calls(frame: FrameType | None) -> tuple[Frame, ...]:
    calls: list[Frame] = []
    while frame and len(calls) < MAX_FRAMES:
        code = frame.f_code
        calls.append(Frame(_tidy(code.co_filename), frame.f_lineno or 0, _tidy(code.co_name)))
        frame = frame.f_back
    return tuple(calls)


def _tidy(text: str) -> str:
    """Shortens a name, and escapes what JSON or a terminal could not take."""
    return (text if text.isprintable() else printable(text))[-_MAX_TEXT:]
