"""The diagnoser's two entry points. Neither does any I/O."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...run.journal.causes import Cause
from .advice import advice_for, verify_command
from .clues import Clue, Role
from .evidence import Explanation, JobEvidence
from .explanations import explain
from .scanner import LogScanner

_MOST_EVIDENCE = 10
_MOST_OF_A_KIND = 3
_WHEN_UNKNOWN = "Add the other ranks' output, the nodes' kernel logs and slurmctld.log."


@dataclass(frozen=True)
class Diagnosis:
    """Why a job failed, as `outlast diagnose` shows it."""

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
class RankError:
    """What the end of one rank's output says about its failure."""

    cause: Cause
    collateral: bool
    """The rank only suffered from another's failure, so look elsewhere for the cause."""
    hardware: bool
    """It is evidence against the rank's own node."""
    evidence: str
    advice: str


def diagnose(clues: Sequence[Clue]) -> Diagnosis:
    """Judges the clues that `read_logs` found in one job's logs."""
    job = JobEvidence(clues)
    explanation = explain(job)
    nodes = sorted(set(explanation.nodes))
    suspects = nodes or sorted(
        {
            host
            for clue in explanation.clues
            if explanation.rank is not None
            and job.places.rank(clue) == explanation.rank
            and (host := job.places.host(clue))
        }
    )
    job_id = next((clue.facts["job"] for clue in job.timeline.stops if "job" in clue.facts), None)
    victims = {rank for rank in job.victims if rank is not None and rank != explanation.rank}
    return Diagnosis(
        cause=explanation.cause,
        nodes=nodes,
        rank=explanation.rank,
        collateral=[] if explanation.cause == "none" else sorted(victims),
        evidence=list(_evidence(explanation.clues))[:_MOST_EVIDENCE],
        advice=_advice(explanation),
        verify=verify_command(explanation.cause, suspects, job_id),
        known=explanation.known,
    )


def classify(text: str) -> RankError | None:
    """Reads one rank's traceback or last log lines. None if they show no error."""
    scanner = LogScanner()
    scanner.scan("", [text.encode(errors="replace")])
    job = JobEvidence(scanner.clues())
    ports = [clue for clue in job.links if clue.rule.name == "port down"]
    victim = ports + job.links + job.waits + job.collateral
    # Having lost a peer, a rank may raise anything on its way out.
    exceptions = [c for c in job.exceptions if not any(v.line < c.line for v in victim)]
    own = job.hardware + job.faults + job.symptoms + exceptions[::-1]
    for clue in own + victim + job.crashes:
        # One rank cannot tell a GPU's fault from its own bug: a second try decides.
        cause = "crash" if clue.role is Role.GPU_SYMPTOM else clue.rule.cause or "crash"
        hardware = clue.role is Role.HARDWARE or clue in ports
        collateral = clue in victim and not hardware
        advice = f"{clue.rule.advice} {advice_for(cause)}".strip()
        return RankError(cause, collateral, hardware, clue.text, advice)
    return None


def _evidence(clues: Sequence[Clue]) -> Iterator[str]:
    shown: Counter[str] = Counter()
    for clue in dict.fromkeys(clues):
        shown[clue.rule.name] += 1
        if shown[clue.rule.name] <= _MOST_OF_A_KIND or clue.role is Role.SYSTEM:
            for part in sorted([clue, *clue.parts], key=lambda part: part.line):
                yield f"{part.file}:{part.line}: {part.text}"


def _advice(explanation: Explanation) -> str:
    particular = explanation.clues[0].rule.advice if explanation.clues else ""
    general = advice_for(explanation.cause) if explanation.known else _WHEN_UNKNOWN
    unnamed = explanation.cause in ("gpu_hardware", "node_lost") and not explanation.nodes
    caveat = "These logs single out no node, so none is excluded." if unnamed else ""
    return " ".join(filter(None, [explanation.note, particular, general, caveat]))
