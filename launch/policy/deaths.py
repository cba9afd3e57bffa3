"""Why an attempt ended, from what every node had seen when it was halted."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...run.journal.causes import Cause
from ..diagnosis import classify
from ..health.findings import UNKILLABLE, HealthFinding
from ..protocol import RankExit
from .blame import is_shared
from .verdict import Verdict

_TRACEBACK_LINES = 30
_MOST_EVIDENCE = 4


@dataclass(frozen=True)
class Death:
    """How one rank, or a node's torchrun, failed, and what its own error suggests."""

    node: str
    rank: int | None
    cause: Cause
    evidence: tuple[str, ...]
    hardware: bool = False
    collateral: bool = False
    """It failed only because another rank had, as on a closed connection."""
    final: bool = False
    segfault: bool = False

    @property
    def is_decisive(self) -> bool:
        """Whether to halt at once. Bad numbers count against a node only if others have none."""
        return not self.collateral and self.cause not in ("numerics", "gpu_hardware")


def read_rank_exit(node: str, rank_exit: RankExit) -> Death:
    """Finds the cause in the rank's own report, or else in its traceback, log or exit status."""
    who = "torchrun" if rank_exit.rank is None else f"rank {rank_exit.rank}"
    failed = rank_exit.failed
    if failed and failed.cause:
        hardware = failed.cause == "gpu_hardware"
        evidence: tuple[str, ...] = (f"{who}: {failed.text}",)
        return Death(
            node, rank_exit.rank, failed.cause, evidence, hardware, failed.collateral, failed.final
        )
    if failed:
        evidence = (f"{who} raised:", *failed.text.splitlines()[-_TRACEBACK_LINES:])
    else:
        evidence = (f"{who} {_describe_exit(rank_exit.exit_code)}",)
    if rank_exit.out_of_memory:
        return Death(
            node, rank_exit.rank, "host_oom", (*evidence, "the kernel's OOM killer has struck")
        )
    if failed:
        text = failed.text
    elif rank_exit.exit_code == -signal.SIGKILL:  # it comes from outside, whatever the log says
        text = ""
    else:
        text = rank_exit.log
    segfault = rank_exit.exit_code == -signal.SIGSEGV
    if reading := classify(text):
        if not failed:
            evidence += (reading.evidence,)
        flags = reading.hardware, reading.collateral
        return Death(node, rank_exit.rank, reading.cause, evidence, *flags, segfault=segfault)
    exited = failed is not None or (rank_exit.exit_code or 0) > 0
    return Death(
        node, rank_exit.rank, "user_error" if exited else "crash", evidence, segfault=segfault
    )


def not_from_the_dump[K](before: Mapping[K, Death], after: Mapping[K, Death]) -> dict[K, Death]:
    """Gives the deaths that count, from those known before and after a hang's stacks were dumped.

    faulthandler reads other threads' frames without the GIL, which can crash a sound rank. Its
    peers then lose their connections to it, so none of the new deaths says anything of the hang.
    """
    dump_crashed = any(death.segfault for key, death in after.items() if key not in before)
    return dict(before if dump_crashed else after)


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "died without a word"
    if code >= 0:
        return f"exited with status {code}"
    known = -code in signal.Signals
    return f"was killed by {signal.Signals(-code).name if known else f'signal {-code}'}"


def judge_ending(
    lost: Mapping[str, str],
    findings: Mapping[str, Sequence[HealthFinding]],
    deaths: Sequence[Death],
    suspicion: Verdict | None,
) -> Verdict | None:
    """Gives the verdict on an attempt that has been halted, or None if nothing went wrong.

    The hardest evidence wins, since victims complain louder than culprits: a lost node, then a
    health finding, then a rank's own error, then the suspicion, and last a secondary error.
    `lost` and `findings` are by active node, and `suspicion` is the watchdog's.
    """
    everyone = tuple(sorted(death.rank for death in deaths if death.rank is not None))
    if lost:
        evidence = tuple(f"{node}: {reason}" for node, reason in lost.items())
        return Verdict("node_lost", evidence, None, tuple(lost), "hardware", everyone)
    primary = [death for death in deaths if not death.collateral]
    stuck = {
        node: finding
        for node, found in findings.items()
        for finding in found
        if finding.check == UNKILLABLE
    }
    waited_for_storage = stuck and suspicion and suspicion.cause == "storage"
    if is_shared("hang", len(stuck)) or waited_for_storage:
        # Processes in uninterruptible I/O outlive SIGKILL, and then the nodes are not at fault.
        return Verdict("storage", (*(suspicion.evidence if suspicion else ()), *_listed(stuck)))
    # A finding that may pass explains a failure, but is none by itself.
    telling = {
        node: [each for each in found if deaths or suspicion or not each.may_pass]
        for node, found in findings.items()
    }
    if unfit := judge_findings(telling):
        rank = next((death.rank for death in primary if death.node in unfit.nodes), None)
        return replace(unfit, rank=rank, collateral=tuple(n for n in everyone if n != rank))
    if primary:
        return _judge_deaths(primary, everyone)
    if suspicion or not deaths:
        return suspicion
    first = deaths[0]
    cause = "interconnect" if first.cause == "crash" else first.cause
    return Verdict(cause, first.evidence, collateral=everyone, test_fabric=cause == "interconnect")


def judge_findings(findings: Mapping[str, Sequence[HealthFinding]]) -> Verdict | None:
    """Names the nodes that their findings keep from training, if there are any."""
    fatal = {
        node: finding
        for node, found in findings.items()
        for finding in reversed(found)
        if finding.severity == "exclude"
    }
    if not fatal:
        return None
    cause = next(iter(fatal.values())).cause
    return Verdict(cause, _listed(fatal), None, tuple(fatal), "hardware", by_health_check=True)


def _listed(findings: Mapping[str, HealthFinding]) -> tuple[str, ...]:
    lines = [f"{node}: {finding.message}" for node, finding in findings.items()]
    more = [f"and {len(lines) - _MOST_EVIDENCE} more"] if lines[_MOST_EVIDENCE:] else []
    return (*lines[:_MOST_EVIDENCE], *more)


def _judge_deaths(primary: Sequence[Death], everyone: Sequence[int]) -> Verdict:
    """Goes by the most telling death, and blames its node unless other nodes had the same."""
    first = max(primary, key=lambda death: (death.hardware, death.final, death.cause != "crash"))
    alike = [d for d in primary if (d.cause, d.hardware) == (first.cause, first.hardware)]
    nodes = tuple(dict.fromkeys(death.node for death in alike))
    culprits = {death.rank for death in alike}
    others = [death.evidence[0] for death in alike[1:_MOST_EVIDENCE] if len(death.evidence) == 1]
    verdict = Verdict(
        cause=first.cause,
        evidence=(*first.evidence, *([] if first.final else others)),
        collateral=tuple(rank for rank in everyone if rank not in culprits),
        final=first.final,
        test_fabric=first.cause == "interconnect",
    )
    if is_shared(first.cause, len(nodes)):
        return verdict
    verdict = replace(verdict, rank=first.rank, nodes=nodes)
    # A link's error may have passed, or have been the switch's. The pair tests will tell.
    if first.hardware and first.cause != "interconnect":
        return replace(verdict, blame="hardware")
    if first.hardware or first.cause in ("crash", "hang", "numerics", "gpu_hardware"):
        return replace(verdict, blame="strike")
    return verdict
