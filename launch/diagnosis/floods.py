"""Tells which lines of a flood of errors can be skipped unread."""

from collections import Counter

from .clues import Role, Rule

PATIENCE = 100  # repeats of one wording that tell nothing new
# What such a line means can turn on a number in it: an Xid, a signal, a host, a peer.
_NUMBERS_MATTER = (Role.SYSTEM, Role.HARDWARE, Role.DEATH, Role.UNREACHABLE, Role.LINK)
_HEX_DIGITS = b"0123456789abcdef"


def wording(text: bytes) -> bytes:
    """The text without its numbers, such as times, ranks and addresses."""
    return text.translate(None, _HEX_DIGITS)


class Flood:
    """A line is stale if it differs only in its numbers from many that told nothing new."""

    def __init__(self) -> None:
        self.stale_lines: set[bytes] = set()
        self.stale_wordings: set[bytes] = set()
        self._repeats: Counter[bytes] = Counter()

    def note(self, rule: Rule, text: bytes, *, was_new: bool) -> None:
        words = wording(text)
        if was_new or rule.role is Role.DETAIL:  # the same detail may belong to the next message
            self._repeats[words] = 0
        elif rule.role in _NUMBERS_MATTER:
            self.stale_lines.add(text)
        else:
            self._repeats[words] += 1
            if self._repeats[words] > PATIENCE:
                self.stale_wordings.add(words)
