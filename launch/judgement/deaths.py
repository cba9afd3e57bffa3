"""Why an attempt ended, from what every node had seen when it was halted."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...run.causes import Cause
from ..diagnosis import classify
from ..health.findings import UNKILLABLE, Finding
from ..protocol import Fate
from .verdict import Verdict

_TRACEBACK_LINES = 30
_MOST_EVIDENCE = 4


@dataclass(frozen=True)
class Death:
    node: str
    rank: int | None
    cause: Cause
    evidence: tuple[str, ...]
    hardware: bool = False
    collateral: bool = False
    final: bool = False


def read_fate(node: str, fate: Fate) -> Death:
    who, failed = "torchrun" if fate.rank is None else f"rank {fate.rank}", fate.failed
    if failed and failed.cause:
        hardware = failed.cause == "gpu_hardware"
        evidence: tuple[str, ...] = (f"{who}: {failed.text}",)
        return Death(
            node, fate.rank, failed.cause, evidence, hardware, failed.collateral, failed.final
        )
    if failed:
        evidence = (f"{who} raised:", *failed.text.splitlines()[-_TRACEBACK_LINES:])
    else:
        evidence = (f"{who} {_describe_exit(fate.exit_code)}",)
    if fate.out_of_memory:
        return Death(node, fate.rank, "host_oom", (*evidence, "the kernel's OOM killer has struck"))
    # SIGKILL comes from outside, whatever the log last spoke of.
    text = failed.text if failed else "" if fate.exit_code == -signal.SIGKILL else fate.log
    if reading := classify(text):
        evidence += () if failed else (reading.evidence,)
        return Death(node, fate.rank, reading.cause, evidence, reading.hardware, reading.collateral)
    exited = failed is not None or (fate.exit_code or 0) > 0
    return Death(node, fate.rank, "user_error" if exited else "crash", evidence)


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "died without a word"
    if code >= 0:
        return f"exited with status {code}"
    known = -code in signal.Signals
    return f"was killed by {signal.Signals(-code).name if known else f'signal {-code}'}"


def judge_ending(
    lost: Mapping[str, str],
    findings: Mapping[str, Sequence[Finding]],
    deaths: Sequence[Death],
    suspicion: Verdict | None,
) -> Verdict | None:
    """The hardest evidence wins: victims complain louder than culprits.

    `lost` and `findings` are by active node, and `suspicion` is the watchdog's.
    """
    everyone = tuple(sorted(death.rank for death in deaths if death.rank is not None))
    if lost:
        evidence = tuple(f"{node}: {reason}" for node, reason in lost.items())
        return Verdict("node_lost", evidence, None, tuple(lost), "hardware", everyone)
    fatal = {
        node: finding
        for node, found in findings.items()
        for finding in reversed(found)
        if finding.severity == "exclude"
    }
    stuck = [node for node, finding in fatal.items() if finding.check == UNKILLABLE]
    if len(stuck) > 1 or (stuck and suspicion and suspicion.cause == "storage"):
        # Processes in uninterruptible I/O outlive SIGKILL, and then the nodes are not at fault.
        evidence = tuple(f"{node}: {fatal[node].message}" for node in stuck[:_MOST_EVIDENCE])
        return Verdict("storage", (*(suspicion.evidence if suspicion else ()), *evidence))
    primary = [death for death in deaths if not death.collateral]
    if fatal:
        evidence = tuple(f"{node}: {finding.message}" for node, finding in fatal.items())
        rank = next((death.rank for death in primary if death.node in fatal), None)
        others = tuple(other for other in everyone if other != rank)
        cause = next(iter(fatal.values())).cause
        return Verdict(cause, evidence, rank, tuple(fatal), "hardware", others)
    if primary:
        return _judge_deaths(primary, everyone)
    if suspicion or not deaths:
        return suspicion
    first = deaths[0]
    cause = "interconnect" if first.cause == "crash" else first.cause
    return Verdict(cause, first.evidence, collateral=everyone, test_fabric=cause == "interconnect")


def _judge_deaths(primary: Sequence[Death], everyone: Sequence[int]) -> Verdict:
    first = max(primary, key=lambda death: (death.hardware, death.final, death.cause != "crash"))
    alike = [d for d in primary if (d.cause, d.hardware) == (first.cause, first.hardware)]
    nodes = tuple(dict.fromkeys(death.node for death in alike))
    culprits = {death.rank for death in alike}
    others = [death.evidence[0] for death in alike[1:_MOST_EVIDENCE] if len(death.evidence) == 1]
    # When several nodes fail alike at once, what they share is likelier than each of them.
    alone = len(nodes) == 1
    strike = first.cause in ("crash", "hang", "numerics", "gpu_hardware")
    return Verdict(
        cause=first.cause,
        evidence=(*first.evidence, *([] if first.final else others)),
        rank=first.rank if alone else None,
        nodes=nodes if alone else (),
        blame="none"
        if not alone
        else "hardware"
        if first.hardware
        else "strike"
        if strike
        else "none",
        collateral=tuple(rank for rank in everyone if rank not in culprits),
        final=first.final,
        test_fabric=first.cause == "interconnect" and not (alone and first.hardware),
    )
