"""How a process ended. Launchers give one signal as -9, 137, 247, SIGKILL or Killed."""

from signal import (
    SIGABRT,
    SIGBUS,
    SIGFPE,
    SIGHUP,
    SIGILL,
    SIGINT,
    SIGKILL,
    SIGSEGV,
    SIGTERM,
    Signals,
)

from .clues import Clue

_FIRST_WORDS = {
    "Aborted": SIGABRT,
    "Bus": SIGBUS,
    "Floating": SIGFPE,
    "Hangup": SIGHUP,
    "Illegal": SIGILL,
    "Interrupt": SIGINT,
    "Killed": SIGKILL,
    "Segmentation": SIGSEGV,
    "Terminated": SIGTERM,
}
_NAMES: dict[str, int] = {**_FIRST_WORDS, **Signals.__members__}
# A Python launcher that passes -9 on to sys.exit ends with 247.
_PASSED_ON = {256 - number: number for number in (SIGABRT, SIGBUS, SIGKILL, SIGSEGV, SIGTERM)}
_UNKNOWN_SIGNAL = 0


def signal_of(death: Clue) -> int | None:
    """The number of the signal that ended the process, or None if the line tells of none."""
    if name := death.facts.get("signal") or death.facts.get("status"):
        return int(name) if name.isdigit() else _NAMES.get(name, _UNKNOWN_SIGNAL)
    code = death.number("code") or 0
    if code < 0:
        return -code
    return code - 128 if 128 < code < 160 else _PASSED_ON.get(code)


def was_killed(death: Clue) -> bool:
    return signal_of(death) == SIGKILL


def was_told_to_end(death: Clue) -> bool:
    """A process ends this way when someone else has already decided that it must."""
    return signal_of(death) in (SIGTERM, SIGINT, SIGHUP)
