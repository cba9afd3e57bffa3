"""Numbers and names as people read them, and text made safe for a terminal."""

import re


def natural_order(name: str) -> list[tuple[int, str]]:
    """Gives a sort key that puts gpu2 before gpu10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [(int(part), "") if index % 2 else (0, part) for index, part in enumerate(parts)]


def printable(text: str) -> str:
    """Escapes control characters, so that text from elsewhere cannot command the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def percent(share: float | None) -> str:
    """Formats a share, with a second decimal near 0% and 100%, where people compare it."""
    if share is None:
        return "-"
    return f"{share:.2%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.1%}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} min"
    if seconds < 172_800:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86_400:.1f} d"


def size(count: float) -> str:
    return si(count, " ") + "B"


def si(count: float, gap: str = "") -> str:
    """Formats a number with three significant digits and a metric prefix: 30.6G, 8.39M."""
    prefixes = ["", "k", "M", "G", "T", "P", "E"]
    while count >= 999.5 and len(prefixes) > 1:
        count /= 1000
        prefixes.pop(0)
    return f"{count:.3g}{gap}{prefixes[0]}"


def at_step(step: int | None) -> str:
    return "at an unknown step" if step is None else f"at step {step}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
