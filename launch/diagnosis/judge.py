"""The diagnoser's two entry points. Neither does any I/O."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...run.journal.causes import Cause
from .advice import advice_for, verify_command
from .case import Case, Finding
from .clues import Clue, Role
from .findings import explain
from .scanner import Scanner

_MOST_EVIDENCE = 10
_MOST_OF_A_KIND = 3
_WHEN_UNKNOWN = "Add the other ranks' output, the nodes' kernel logs and slurmctld.log."


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    nodes: list[str]
    """Those to exclude."""
    rank: int | None
    """The initiator."""
    collateral: list[int]
    evidence: list[str]
    """Each as `file:line: text`."""
    advice: str
    verify: str
    """A shell command that confirms the cause."""
    known: bool = True
    """False when the logs do not explain what happened."""


@dataclass(frozen=True)
class Reading:
    """What one rank's last words say."""

    cause: Cause
    collateral: bool
    """The rank only suffered from another's failure, so look elsewhere for the cause."""
    hardware: bool
    """It is evidence against the rank's own node."""
    evidence: str
    advice: str


def diagnose(clues: Sequence[Clue]) -> Diagnosis:
    """Judges the clues that `read_logs` found in one job's logs."""
    case = Case(clues)
    finding = explain(case)
    nodes = sorted(set(finding.nodes))
    suspects = nodes or sorted(
        {
            host
            for clue in finding.clues
            if finding.rank is not None
            and case.places.rank(clue) == finding.rank
            and (host := case.places.host(clue))
        }
    )
    job = next((clue.facts["job"] for clue in case.timeline.stops if "job" in clue.facts), None)
    victims = {rank for rank in case.victims if rank is not None and rank != finding.rank}
    return Diagnosis(
        cause=finding.cause,
        nodes=nodes,
        rank=finding.rank,
        collateral=[] if finding.cause == "none" else sorted(victims),
        evidence=list(_evidence(finding.clues))[:_MOST_EVIDENCE],
        advice=_advice(finding),
        verify=verify_command(finding.cause, suspects, job),
        known=finding.known,
    )


def classify(text: str) -> Reading | None:
    """Reads one rank's traceback or last log lines. None if they show no error."""
    scanner = Scanner()
    scanner.scan("", [text.encode(errors="replace")])
    case = Case(scanner.clues())
    ports = [clue for clue in case.links if clue.rule.name == "port down"]
    victim = ports + case.links + case.waits + case.collateral
    # Having lost a peer, a rank may raise anything on its way out.
    exceptions = [c for c in case.exceptions if not any(v.line < c.line for v in victim)]
    own = case.hardware + case.faults + case.symptoms + exceptions[::-1]
    for clue in own + victim + case.crashes:
        # One rank cannot tell a GPU's fault from its own bug: a second try decides.
        cause = "crash" if clue.role is Role.GPU_SYMPTOM else clue.rule.cause or "crash"
        hardware = clue.role is Role.HARDWARE or clue in ports
        collateral = clue in victim and not hardware
        advice = f"{clue.rule.advice} {advice_for(cause)}".strip()
        return Reading(cause, collateral, hardware, clue.text, advice)
    return None


def _evidence(clues: Sequence[Clue]) -> Iterator[str]:
    shown: Counter[str] = Counter()
    for clue in dict.fromkeys(clues):
        shown[clue.rule.name] += 1
        if shown[clue.rule.name] <= _MOST_OF_A_KIND or clue.role is Role.SYSTEM:
            for part in sorted([clue, *clue.parts], key=lambda part: part.line):
                yield f"{part.file}:{part.line}: {part.text}"


def _advice(finding: Finding) -> str:
    particular = finding.clues[0].rule.advice if finding.clues else ""
    general = advice_for(finding.cause) if finding.known else _WHEN_UNKNOWN
    unnamed = finding.cause in ("gpu_hardware", "node_lost") and not finding.nodes
    caveat = "These logs prove no node guilty, so none is excluded." if unnamed else ""
    return " ".join(filter(None, [finding.note, particular, general, caveat]))
