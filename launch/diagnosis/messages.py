"""Joins the lines of a message that spans several into one clue."""

from .clues import Clue, Role

_LONGEST_MESSAGE = 80  # lines, which a kernel's stack may need
_SAME_REPORT_SECONDS = 5


class MultilineMessages:
    """Keeps the unfinished messages of one file, and adds their later lines to them."""

    def __init__(self) -> None:
        self._heading: Clue | None = None
        self._summaries: dict[int | None, list[Clue]] = {}
        self._begun: dict[str, Clue] = {}

    def begin(self, clue: Clue) -> None:
        """Notes a first line, to which the rules that continue its rule may add."""
        earlier = self._begun.get(clue.rule.name)
        # The kernel names a blocked task a second time, before its stack.
        again = earlier and "pid" in clue.facts and earlier.facts.get("pid") == clue.facts["pid"]
        if not (earlier and again and _is_same_message(earlier, clue) and not earlier.parts):
            self._begun[clue.rule.name] = clue

    def add_detail(self, detail: Clue, facts: dict[str, str]) -> bool:
        """Gives the facts to the message that this line continues. True if any was new."""
        first = self._begun.get(detail.rule.continues)
        if first is None or not _is_same_message(first, detail):
            return False
        new = {name: value for name, value in facts.items() if name not in first.facts}
        if new:
            first.learn(new)
            first.parts.append(detail)
        return bool(new)

    def join(self, clue: Clue) -> bool:
        """Completes the clue from the lines before it. False if it is only part of a later one."""
        if clue.rule.name.startswith("summary"):
            return self._join_summary(clue)
        if clue.rule.name == "heading":
            self._heading = clue
        elif self._heading and clue.time is None and 0 < clue.line - self._heading.line <= 2:
            clue.time, clue.zone = self._heading.time, self._heading.zone
            clue.host = self._heading.host
            clue.facts = self._heading.facts | clue.facts
        return True

    def _join_summary(self, clue: Clue) -> bool:
        """Gathers the lines of one entry in torchrun's summary. True once it is complete."""
        if clue.rule.name == "summary time":
            self._summaries[clue.task] = []
        parts = self._summaries.setdefault(clue.task, [])
        if clue.role is Role.CONTEXT:
            parts[:] = [*parts[-2:], clue]
            return False
        # Without labels, only adjacent lines surely come from the same launcher.
        for distance, part in enumerate(reversed(self._summaries.pop(clue.task)), 1):
            if clue.task is None and clue.line - part.line != distance:
                break
            clue.time = clue.time or part.time
            clue.host = clue.host or part.host
            clue.rank = part.rank if clue.rank is None else clue.rank
            clue.facts = part.facts | clue.facts
            if part.rule.name != "summary time":
                clue.parts.append(part)
        return True


def _is_same_message(first: Clue, later: Clue) -> bool:
    times = [(first.time, later.time), (first.number("uptime"), later.number("uptime"))]
    return (
        later.line - first.line <= _LONGEST_MESSAGE
        and later.host in (None, first.host, later.facts.get("host", "").partition(".")[0])
        and all(a is None or b is None or abs(b - a) <= _SAME_REPORT_SECONDS for a, b in times)
    )
