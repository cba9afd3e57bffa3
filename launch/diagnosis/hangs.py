"""Who the others were waiting for, from what they said when they gave up."""

from collections import Counter, defaultdict

from .clues import Clue
from .evidence import Explanation, JobEvidence
from .places import only


def find_hang(job: JobEvidence) -> Explanation | None:
    """Explains a job whose ranks timed out, and names the rank that they waited for if it can."""
    if not job.waits:
        return None
    for search in (_accused, _lagging, _odd_one_out, _stuck, _silent):
        if explanation := search(job):
            return explanation
    note = "The logs do not show which rank the others waited for."
    return Explanation("hang", job.waits, note=note)


def _accused(job: JobEvidence) -> Explanation | None:
    clues = [clue for clue in job.waits if "culprit" in clue.facts]
    rank = only(clue.number("culprit") for clue in clues)
    return None if rank is None else Explanation("hang", clues, rank)


def _lagging(job: JobEvidence) -> Explanation | None:
    """The rank that never enqueued what its group waits in, and waits in nothing itself."""
    groups: dict[str, list[Clue]] = defaultdict(list)
    for clue in job.waits:
        if "enqueued" in clue.facts:
            groups[clue.facts["group"]].append(clue)
    waiting = {clue.rank for clue in _timeouts(job)}
    waiting |= {clue.rank for clues in groups.values() for clue in clues if _is_pending(clue)}
    behind = []
    for clues in groups.values():
        furthest = max(int(clue.facts["enqueued"]) for clue in clues)
        behind += [
            c for c in clues if int(c.facts["enqueued"]) < furthest and c.rank not in waiting
        ]
    rank = only(clue.rank for clue in behind)
    if rank is None:
        return None
    note = f"Rank {rank} enqueued no more than {behind[0].facts['enqueued']}; its group went on."
    return Explanation("hang", [behind[0], *_timeouts(job)], rank, note=note)


def _odd_one_out(job: JobEvidence) -> Explanation | None:
    """The rank that called another collective in the place where all the others agree."""
    calls = {c.rank: c for c in _timeouts(job) if c.rank is not None and "sequence" in c.facts}
    operations = Counter(clue.facts["operation"] for clue in calls.values())
    if only(clue.facts["sequence"] for clue in calls.values()) is None or len(operations) != 2:
        return None
    (usual, many), (odd, few) = operations.most_common()
    if few > 1 or many < 2 or {usual, odd} & {"SEND", "RECV", "COALESCED"}:
        return None
    clue = next(clue for clue in calls.values() if clue.facts["operation"] == odd)
    note = f"Rank {clue.rank} called {odd} where the others called {usual}."
    return Explanation("hang", [clue, *calls.values()], clue.rank, note=note)


def _stuck(job: JobEvidence) -> Explanation | None:
    clues = [clue for clue in job.waits if clue.rule.name == "watchdog stuck"]
    rank = only(clue.rank for clue in clues)
    if rank is None or rank in {clue.rank for clue in _timeouts(job)}:
        return None
    note = f"Rank {rank} was stuck in a CUDA call or held the GIL."
    return Explanation("hang", clues + _timeouts(job), rank, note=note)


def _silent(job: JobEvidence) -> Explanation | None:
    """Every rank but one timed out: that one never joined."""
    timeouts = _timeouts(job)
    spoke = {clue.rank for clue in timeouts} | {c.rank for c in job.waits if _is_pending(c)}
    world = job.places.world
    if None in spoke or len(spoke) != world - 1:
        return None
    rank = only(set(range(world)) - spoke)
    note = f"Of {world} ranks, only rank {rank} never timed out."
    return None if rank is None else Explanation("hang", timeouts, rank, note=note)


def _timeouts(job: JobEvidence) -> list[Clue]:
    return [clue for clue in job.waits if clue.rule.name == "timeout"]


def _is_pending(clue: Clue) -> bool:
    return int(clue.facts.get("enqueued", 0)) > max(0, int(clue.facts.get("completed", 0)))
