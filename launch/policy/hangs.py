"""Whether a run that makes no progress is hung, and who is to blame if it is.

Each rank counts the collectives and transfers that it has queued, reached and completed. The
supervisor takes the first of these rules that names a rank:

1. Its process is stopped, gone, or blocked in the kernel.
2. Others wait for it, directly or through a chain of groups, and it waits for nobody.
3. It runs but does not answer, because it holds the GIL.
4. It cannot reach torch's store, and others can.
5. It is in a different collective than most of its group, or than in its previous step.
6. It is still in an operation that its peers have completed.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from ...run.link.messages import Device, Phase, ProbeReply
from ...run.settings.schema import Watchdog
from ..protocol import SilentRank
from .verdict import Verdict
from .waits import Waits, trace_waits

STORAGE_PHASES: frozenset[Phase] = frozenset(
    {"indexing", "restoring", "data", "saving", "profiling"}
)

_MOST_EVIDENCE = 4
# InfiniBand tries again for about 30 s before NCCL hears of it, and then names the peer.
_NETWORK_SECONDS = 40.0
# A rank whose launch queue is full may wait with the GIL held, in either state.
_LIVE_STATES = ("running", "sleeping")
_FROZEN_STATES = ("stopped", "zombie", "gone")


def has_frozen_rank(silent: Mapping[int, SilentRank], seconds: float = 0.0) -> bool:
    """Whether a rank has been stopped or gone for so long. More time would not help it."""
    return any(each.state in _FROZEN_STATES and each.seconds >= seconds for each in silent.values())


def is_anyone_waiting(answers: Mapping[int, ProbeReply]) -> bool:
    return any(traffic.waiting for answer in answers.values() for traffic in answer.traffic)


def waits_for_network(watchdog: Watchdog, verdict: Verdict, still_seconds: float) -> bool:
    """Whether a hang on GPUs that points to the network may yet pass, or be explained by NCCL."""
    in_time = watchdog.hang_seconds == "auto" and still_seconds < _NETWORK_SECONDS
    return verdict.test_fabric and in_time


def waits_for_storage(
    answers: Mapping[int, ProbeReply], silent: Mapping[int, SilentRank]
) -> list[int]:
    """Gives the ranks that are reading or writing, unless some rank is silent for another reason.

    A rank may be silent for storage too, since a page fault on a mapped file holds the GIL.
    """
    for silence in silent.values():
        building = (silence.phase, silence.state) == ("indexing", "running")
        if silence.state != "disk-sleep" and not building:
            return []
    # A restore also has collectives, and a rank that is in one is not reading.
    phases = {
        rank: answer.beat.phase
        for rank, answer in answers.items()
        if not any(traffic.waiting for traffic in answer.traffic)
    }
    phases |= {rank: silence.phase for rank, silence in silent.items()}
    return sorted(rank for rank, phase in phases.items() if phase in STORAGE_PHASES)


def judge_hang(
    answers: Mapping[int, ProbeReply],
    silent: Mapping[int, SilentRank],
    node_of: Callable[[int], str],
    still_seconds: float,
    device: Device = "cpu",
) -> Verdict | None:
    """Names the ranks that a hang began with, from the ranks' answers to a probe.

    The strongest evidence decides: a process that is not alive, the end of a chain of waits, a
    live rank's silence, a rank that is cut off or out of sequence, a stalled transfer, and last a
    rank that is not where the others are. It gives None for a script that reports no steps and in
    which nobody waits, since that may only be computing.
    """
    waits = trace_waits(answers)
    waiting = waits.blocked | waits.inside | waits.unfinished
    stepless = all(answer.beat.phase in ("script", "done") for answer in answers.values())
    briefly_silent = all(
        each.phase == "script" and each.seconds < still_seconds / 2 for each in silent.values()
    )
    if stepless and briefly_silent and not waiting:
        return None
    heading = f"no rank has made progress for {still_seconds:.1f} s"
    halted = _halted(silent)
    culprits = (
        halted
        or _waiting_for_nobody(answers, silent, waits)
        or _misbehaving(answers, silent, waits)
    )
    if not culprits and (stalled := _stalled_transfers(waits, node_of)):
        return Verdict("hang", (heading, *stalled[:_MOST_EVIDENCE]), test_fabric=True)
    culprits = culprits or _left_over(answers, waits)
    victims = tuple(sorted(waiting.keys() - culprits.keys()))
    if not culprits:
        places = Counter(waiting.values()).most_common(_MOST_EVIDENCE)
        evidence = [f"{count} ranks are in {place}" for place, count in places]
        evidence = evidence or ["no rank is waiting for another"]
        return Verdict("hang", (heading, *evidence), test_fabric=bool(waits.inside))
    reasons = list(culprits.values())[:_MOST_EVIDENCE]
    nodes = {node_of(rank) for rank in culprits}
    # On GPUs, a live rank's silence may itself come from a stalled link.
    doubtful = not halted and (len(nodes) > 1 or (device == "cuda" and bool(silent)))
    test_fabric = doubtful and bool(waits.inside or waits.unfinished)
    verdict = Verdict("hang", (heading, *reasons), collateral=victims, test_fabric=test_fabric)
    if len(nodes) > 1:
        return verdict
    # All but one of them are only waiting for that one, in user buffers.
    alike = any(len(_user_buffer_group(answers, rank) & culprits.keys()) > 1 for rank in culprits)
    rank = None if alike else min(culprits)
    return replace(verdict, rank=rank, nodes=tuple(nodes), blame="strike")


def _user_buffer_group(answers: Mapping[int, ProbeReply], rank: int) -> set[int]:
    return set(answers[rank].user_buffer_group) if rank in answers else set()


def _halted(silent: Mapping[int, SilentRank]) -> dict[int, str]:
    return {
        rank: _describe_silence(rank, silence)
        for rank, silence in silent.items()
        if silence.state not in _LIVE_STATES
    }


def _waiting_for_nobody(
    answers: Mapping[int, ProbeReply], silent: Collection[int], waits: Waits
) -> dict[int, str]:
    """Gives the ends of the chains of waits, less those that may wait unseen for a silent rank."""
    return {
        rank: f"{waits.awaited[rank]}; it waits for nobody"
        for rank in sorted(waits.awaited.keys() - waits.held_up())
        if _user_buffer_group(answers, rank).isdisjoint(silent)
    }


def _misbehaving(
    answers: Mapping[int, ProbeReply], silent: Mapping[int, SilentRank], waits: Waits
) -> dict[int, str]:
    """Gives the strongest of the other kinds of evidence that names anyone."""
    ends = _waiting_for_nobody(answers, (), waits)
    beside = {each for rank in ends for each in _user_buffer_group(answers, rank)}
    suspects = sorted(beside & silent.keys() or silent)
    return (
        {rank: _describe_silence(rank, silent[rank]) for rank in suspects} | ends
        or _cut_off(answers)
        or waits.mismatched
        or _out_of_sequence(answers, waits)
    )


def _stalled_transfers(waits: Waits, node_of: Callable[[int], str]) -> list[str]:
    """Describes the sends and receives between nodes that only one end has completed.

    They blame no rank: a send can complete into a buffer, so the end that waits may be sound.
    """
    return [
        f"{waits.unfinished[rank]}; it crosses between {node_of(rank)} and {node_of(peer)}"
        for rank, peer in waits.peers.items()
        if node_of(rank) != node_of(peer)
    ]


def _left_over(answers: Mapping[int, ProbeReply], waits: Waits) -> dict[int, str]:
    """Gives the ranks that are not where the others are, which is weaker evidence."""
    return (
        {rank: reason for rank, reason in waits.unfinished.items() if rank not in waits.blocked}
        or _outside(answers, waits)
        or _alone_in_deadlock(waits)
    )


def _describe_silence(rank: int, silence: SilentRank) -> str:
    state = "running, probably with the GIL held" if silence.state == "running" else silence.state
    return f"rank {rank} has been silent for {silence.seconds:.1f} s; its process is {state}"


def _cut_off(answers: Mapping[int, ProbeReply]) -> dict[int, str]:
    cut = [rank for rank, answer in answers.items() if not answer.reaches_store]
    if len(cut) == len(answers) > 1:
        return {0: "no rank can reach the store that rank 0 hosts"}
    return {rank: f"rank {rank} cannot reach the attempt's store, and others can" for rank in cut}


def _out_of_sequence(answers: Mapping[int, ProbeReply], waits: Waits) -> dict[int, str]:
    places = waits.blocked | waits.inside
    astray = [rank for rank in places if answers[rank].sequence_mismatch]
    if 2 * len(astray) > len(answers):
        return {}
    return {rank: f"rank {rank} is in {places[rank]}, unlike in the step before" for rank in astray}


def _outside(answers: Mapping[int, ProbeReply], waits: Waits) -> dict[int, str]:
    """Gives the ranks that are outside any communication, where the counts say nothing.

    That is so of a lone rank, and of the few that the others' first call waits for.
    """
    if len(answers) > 1 and (waits.blocked or not waits.inside):
        return {}
    idle = [
        rank
        for rank, answer in answers.items()
        if rank not in waits.inside and answer.beat.phase != "done"
    ]
    return {rank: f"rank {rank} is stuck outside any communication" for rank in idle}


def _alone_in_deadlock(waits: Waits) -> dict[int, str]:
    """Gives the one rank that is somewhere else than the rest, when all wait for one another."""
    crowds = Counter(waits.blocked.values())
    if (
        waits.inside
        or len(crowds) != 2
        or sorted(crowds.values())[0] != 1
        or len(waits.blocked) < 3
    ):
        return {}
    return {
        rank: f"rank {rank} alone is in {place}, while the others wait for it elsewhere"
        for rank, place in waits.blocked.items()
        if crowds[place] == 1
    }
