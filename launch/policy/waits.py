"""Follows who waits for whom, to the ranks that others wait for and that wait for nobody."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...run.link.messages import CollectiveCounts, ProbeReply


@dataclass
class Waits:
    """The ranks, by their part in the waits. Each field but `peers` says why a rank is in it."""

    awaited: dict[int, str] = field(default_factory=dict)
    """These have not reached an operation that others are in."""
    unfinished: dict[int, str] = field(default_factory=dict)
    """These are still in an operation that others have completed."""
    peers: dict[int, int] = field(default_factory=dict)
    """Where that operation is a send or a receive: the rank at its other end."""
    mismatched: dict[int, str] = field(default_factory=dict)
    """These are in another kind of operation than most of their group."""
    blocked: dict[int, str] = field(default_factory=dict)
    """These are in an operation that someone else has not reached."""
    inside: dict[int, str] = field(default_factory=dict)
    """These are in an operation that all its members have reached."""

    def held_up(self) -> set[int]:
        return self.blocked.keys() | self.inside.keys() | self.unfinished.keys()


def trace_waits(answers: Mapping[int, ProbeReply]) -> Waits:
    """Compares the ranks' counts of operations, in linear time however large their groups are."""
    channels: dict[str, dict[int, CollectiveCounts]] = defaultdict(dict)
    for rank, answer in answers.items():
        for traffic in answer.traffic:
            channels[traffic.channel][rank] = traffic
    waits = Waits()
    for name, members in channels.items():
        # A recorder's group lists no members, and its absentees may never have used it.
        everyone = next(iter(members.values())).members or members
        unused = CollectiveCounts(name, 0, 0, 0, False, "")
        _trace(
            name, {rank: members.get(rank, unused) for rank in everyone if rank in answers}, waits
        )
    _trace_user_buffers(answers, waits)
    return waits


def _trace_user_buffers(answers: Mapping[int, ProbeReply], waits: Waits) -> None:
    """Adds the waits inside user buffers' kernels, which no count shows.

    The ranks of such a group make the same calls. So one that is in none of them, and has
    completed more than another, is in a kernel that waits for that one.
    """
    progress = {
        rank: sum(traffic.completed for traffic in answer.traffic)
        for rank, answer in answers.items()
        if answer.user_buffer_group
    }
    for rank in progress.keys() - waits.held_up():
        group = [each for each in answers[rank].user_buffer_group if each in progress]
        last = min(group, key=progress.__getitem__)
        if progress[last] < progress[rank]:
            waits.blocked[rank] = "user buffers"
            waits.awaited.setdefault(last, f"rank {rank} waits for rank {last} in user buffers")


def _trace(channel: str, members: Mapping[int, CollectiveCounts], waits: Waits) -> None:
    """Adds the waits within one group or pair of ranks."""
    # The host may be waiting for an operation that its own GPU has yet to reach.
    within = {
        rank: traffic
        for rank, traffic in members.items()
        if traffic.waiting and traffic.started > traffic.completed
    }
    if not within:
        return
    least_started = min(traffic.started for traffic in members.values())
    most_completed = max(traffic.completed for traffic in members.values())
    leader = max(within, key=lambda rank: within[rank].completed)
    wanted = within[leader].completed + 1
    for rank, traffic in members.items():
        if traffic.started < wanted:
            waits.awaited[rank] = (
                f"rank {leader} waits in {within[leader].operation} {wanted} of {channel}, "
                f"and rank {rank} has reached only {traffic.started}"
            )
    for rank, traffic in within.items():
        place = f"{traffic.operation} {traffic.completed + 1} of {channel}"
        if traffic.completed >= least_started:
            waits.blocked[rank] = place
        elif traffic.completed < most_completed:
            waits.unfinished[rank] = f"rank {rank} has not completed {place}, and others have"
            if traffic.operation in ("send", "recv") and len(members) == 2:
                (waits.peers[rank],) = members.keys() - {rank}
        else:
            waits.inside[rank] = place
    abreast = {
        rank: each.operation for rank, each in within.items() if each.completed + 1 == wanted
    }
    usual, count = Counter(abreast.values()).most_common(1)[0]
    if 2 * count > len(abreast):
        for rank, operation in abreast.items():
            if operation != usual:
                waits.mismatched[rank] = (
                    f"rank {rank} called {operation} as operation {wanted} of {channel}, "
                    f"where {count} other ranks called {usual}"
                )
