"""Finds the node behind a fabric fault that names none, by testing nodes in pairs. Pure.

rounds = []
while pairs := next_round(nodes, rounds):
    rounds.append([Trial(a, b, passed=...) for a, b in pairs])  # all at once
culprits(nodes, rounds)
"""

import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import msgspec

from ...run.runtime.burn_in import CANNOT_TEST
from ...run.system.commands import run_command
from .burn_in import MODULE, STARTUP_SECONDS

MOST_ROUNDS = 6
# One failure could be the partner's fault, or chance.
FAILURES_THAT_CONVICT = 2


@dataclass(frozen=True)
class PairTrial:
    first: str
    second: str
    passed: bool | None
    """None where the test itself could not be run, which is evidence of nothing."""


type Rounds = Sequence[Sequence[PairTrial]]


def next_round(nodes: Sequence[str], rounds: Rounds) -> list[tuple[str, str]]:
    """Disjoint pairs that have not met. Empty when testing is over."""
    if len(rounds) >= MOST_ROUNDS:
        return []
    met = _meetings(nodes, rounds)
    good = _good(met)
    if good:
        waiting = [node for node in nodes if node not in good and not _convicted(node, met, good)]
        free = list(good)
    else:
        waiting = [node for node in nodes if len(met[node]) < FAILURES_THAT_CONVICT]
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
    """Each node to blame, with the evidence. Nobody, unless most nodes are known to be good."""
    met = _meetings(nodes, rounds)
    good = _good(met)
    if 2 * len(good) <= len(nodes):
        return {}
    return {
        node: f"failed a pair test with each of {', '.join(partners)}, which passed with others"
        for node in nodes
        if node not in good and (partners := _convicted(node, met, good))
    }


type _Meetings = dict[str, dict[str, bool | None]]


def _meetings(nodes: Sequence[str], rounds: Rounds) -> _Meetings:
    """A node may be lost between rounds: its trials then count for nothing."""
    met: _Meetings = {node: {} for node in nodes}
    for trial in (trial for trials in rounds for trial in trials):
        if trial.first in met and trial.second in met:
            met[trial.first][trial.second] = met[trial.second][trial.first] = trial.passed
    return met


def _good(met: _Meetings) -> list[str]:
    return [node for node, partners in met.items() if any(partners.values())]


def _convicted(node: str, met: _Meetings, good: Sequence[str]) -> list[str]:
    """The good nodes that it failed with, if they are enough."""
    failed = [other for other, passed in met[node].items() if passed is False and other in good]
    return failed if len(failed) >= FAILURES_THAT_CONVICT else []


class PairResult(msgspec.Struct, frozen=True):
    passed: bool | None
    """None where the test could not be made."""
    detail: str


def free_port(address: str) -> int:
    """For rank 0 of a pair test to offer its partner."""
    family = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0][0]
    with socket.create_server((address, 0), family=family) as listener:
        return int(listener.getsockname()[1])


def pair_test(rank: int, address: str, port: int, seconds: float, gpus: int) -> PairResult:
    """This node's half. The address is rank 0's. `seconds` are for meeting, and for each GPU."""
    if find_spec("torch") is None:
        return PairResult(None, "torch is not installed")
    command = [
        *(sys.executable, "-m", MODULE, "pair", f"--rank={rank}", f"--address={address}"),
        *(f"--port={port}", f"--timeout={seconds}", f"--gpus={gpus}"),
    ]
    outcome = run_command(command, (1 + max(gpus, 1)) * seconds + STARTUP_SECONDS)
    if outcome.status == -signal.SIGALRM:
        stage = (outcome.output.splitlines() or ["waiting for the partner"])[-1]
        return PairResult(False, f"no result within {seconds:g} s ({stage})")
    # It has its own alarm, so with no status it never got past importing: storage, most likely.
    passed = None if outcome.status in (None, CANNOT_TEST) else outcome.status == 0
    return PairResult(passed, outcome.last_output)


def both_passed(first: PairResult, second: PairResult) -> bool | None:
    """A half that could not start makes its partner time out, which is no evidence either."""
    return None if None in (first.passed, second.passed) else bool(first.passed and second.passed)
