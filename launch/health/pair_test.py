"""Finds the node behind a fabric fault that names none, by testing nodes in pairs.

The supervisor plans the rounds and reads the results with the pure functions here:

    rounds = []
    while pairs := next_round(nodes, rounds):
        rounds.append([PairTrial(a, b, passed=...) for a, b in pairs])  # all at once
    culprits(nodes, rounds)

For each pair, the two nodes' agents call `pair_test`.
"""

import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import msgspec

from ...run.runtime.burn_in import CANNOT_TEST, PairRate
from ...run.system.commands import run_command
from .burn_in import MODULE, STARTUP_SECONDS

MOST_ROUNDS = 6
# One failure could be the partner's fault, or chance.
FAILURES_TO_BLAME = 2


@dataclass(frozen=True)
class PairTrial:
    """The result of one test between two nodes."""

    first: str
    second: str
    passed: bool | None
    """None where the test itself could not be run, which is evidence of nothing."""
    rate: float = 0.0
    """The bytes per second of a test that has passed."""


type Rounds = Sequence[Sequence[PairTrial]]


def next_round(nodes: Sequence[str], rounds: Rounds) -> list[tuple[str, str]]:
    """Gives disjoint pairs that have not met, or none when testing is over.

    Once some nodes are known to be good, each doubtful node is paired with one of them.
    """
    if len(rounds) >= MOST_ROUNDS:
        return []
    met = _meetings(nodes, rounds)
    good = _good(met)
    if good:
        waiting = [node for node in nodes if node not in good and not _failed_with(node, met, good)]
        free = list(good)
    else:
        waiting = [node for node in nodes if len(met[node]) < FAILURES_TO_BLAME]
        waiting.sort(key=lambda node: len(met[node]))
        # Neighbours share a switch, so partners are sought half the list away.
        half = len(waiting) // 2
        free = waiting[half:] + waiting[:half]
    pairs: list[tuple[str, str]] = []
    busy: set[str] = set()
    for node in waiting:
        partners = (other for other in free if other not in busy and other not in met[node])
        partner = next((other for other in partners if other != node), None)
        if node not in busy and partner is not None:
            pairs.append((node, partner))
            busy |= {node, partner}
    return pairs


def culprits(nodes: Sequence[str], rounds: Rounds) -> dict[str, str]:
    """Gives each node to blame, with the evidence. It blames none unless most are known good."""
    met = _meetings(nodes, rounds)
    good = _good(met)
    if 2 * len(good) <= len(nodes):
        return {}
    return {
        node: f"failed a pair test with each of {', '.join(partners)}, which passed with others"
        for node in nodes
        if node not in good and (partners := _failed_with(node, met, good))
    }


type _Meetings = dict[str, dict[str, bool | None]]


def _meetings(nodes: Sequence[str], rounds: Rounds) -> _Meetings:
    """Gives each node's results by partner, without the trials of nodes that have been lost."""
    met: _Meetings = {node: {} for node in nodes}
    for trial in (trial for trials in rounds for trial in trials):
        if trial.first in met and trial.second in met:
            met[trial.first][trial.second] = met[trial.second][trial.first] = trial.passed
    return met


def _good(met: _Meetings) -> list[str]:
    """Gives the nodes that have passed with any partner."""
    return [node for node, partners in met.items() if any(partners.values())]


def _failed_with(node: str, met: _Meetings, good: Sequence[str]) -> list[str]:
    """Gives the good nodes that this one failed with, if they are enough to blame it."""
    failed = [other for other, passed in met[node].items() if passed is False and other in good]
    return failed if len(failed) >= FAILURES_TO_BLAME else []


class PairResult(msgspec.Struct, frozen=True):
    """The result of one node's half of a test."""

    passed: bool | None
    """None where the test could not be made."""
    detail: str
    rate: float = 0.0
    """The slowest device's bytes per second, if the test has passed."""


def free_port(address: str) -> int:
    """Finds a port at which rank 0 of a pair test can listen."""
    family = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0][0]
    with socket.create_server((address, 0), family=family) as listener:
        return int(listener.getsockname()[1])


def pair_test(rank: int, address: str, port: int, seconds: float, gpus: int) -> PairResult:
    """Runs this node's half of a test, which meets the other at rank 0's address and port.

    It allows `seconds` for the meeting, and as many again for each GPU.
    """
    if find_spec("torch") is None:
        return PairResult(None, "torch is not installed")
    command = [
        *(sys.executable, "-m", MODULE, "pair", f"--rank={rank}", f"--address={address}"),
        *(f"--port={port}", f"--timeout={seconds}", f"--gpus={gpus}"),
    ]
    process = run_command(command, (1 + max(gpus, 1)) * seconds + STARTUP_SECONDS)
    if process.status == -signal.SIGALRM:
        stage = (process.output.splitlines() or ["waiting for the partner"])[-1]
        return PairResult(False, f"no result within {seconds:g} s ({stage})")
    if process.status == 0:
        # NCCL_DEBUG makes NCCL print there too.
        line = next(each for each in reversed(process.output.splitlines()) if each.startswith("{"))
        rate = msgspec.json.decode(line, type=PairRate).bytes_per_second
        return PairResult(True, process.last_output, rate)
    # It has its own alarm, so with no status it never got past importing: storage, most likely.
    passed = None if process.status in (None, CANNOT_TEST) else False
    return PairResult(passed, process.last_output)


def both_passed(first: PairResult, second: PairResult) -> bool | None:
    """Combines the two halves of a test. None if either could not be run.

    The other half then times out, which is no evidence either.
    """
    return None if None in (first.passed, second.passed) else bool(first.passed and second.passed)
