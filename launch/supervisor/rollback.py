"""Undoes the steps that a faulty device may have spoiled, and tells whoever was using them."""

from ...run.control.rewinding import finish_rollback, mark_spoiled_aside, plan_rollback
from ...run.errors import UserError
from ...run.journal.state import RunState
from ..policy.corruption import judge_check
from ..policy.recovery import incident_of
from ..policy.rules import Decision
from .nodes import NodePool
from .services import Services


async def roll_back(services: Services) -> None:
    """Goes back to the newest checkpoint that is beyond doubt, if any state is spoiled.

    No rank may be training, and no save under way. Each stage is durable before the next begins,
    and whichever a kill cuts short is left for the next start to finish.
    """
    journal, state, run = services.journal, services.state, services.run
    if state.coverage.spoiled_after is None:
        return
    try:
        journal.write(await services.from_storage(lambda: plan_rollback(run, state)))
        services.warn(await services.from_storage(lambda: finish_rollback(run, journal)))
    except OSError as error:
        raise UserError(f"the spoiled checkpoints cannot be set aside: {error}") from None


async def mark_rewound(services: Services) -> None:
    """Marks the checkpoints of earlier rewinds that a failed check has put in doubt."""
    state, checkpoints = services.state, services.run.checkpoints
    if not state.coverage.spoiled_aside:
        return
    try:
        marked = await services.from_storage(lambda: mark_spoiled_aside(checkpoints, state))
    except OSError as error:
        raise UserError(f"the spoiled checkpoints cannot be marked: {error}") from None
    if marked:
        services.warn(
            "a device may have spoiled what a rewind had set aside. Discard any export or fork of "
            + ", ".join(map(str, marked))
        )


def is_injected(state: RunState, nodes: tuple[str, ...]) -> bool:
    """Whether a `corrupt` fault has made a device of theirs err, in whichever attempt."""
    return any(node in nodes for _, node, _ in state.corrupt_devices)


def inherit_mismatch(services: Services, pool: NodePool, past: RunState) -> None:
    """Excludes the culprits of a check whose supervisor died before it could launch again."""
    if past.ended or (check := past.coverage.mismatch) is None:
        return
    verdict = judge_check(check, len(past.active))
    culprits = verdict.nodes if verdict.removes_nodes else ()
    injected = is_injected(past, verdict.nodes)
    if not (past.last_incident and past.last_incident.attempt == check.attempt):
        decision = Decision("swap" if culprits else "restart", exclude=culprits)
        incident = incident_of(
            verdict,
            decision,
            attempt=check.attempt,
            step=past.step_under_way,
            noticed=check.t,
            rehearsed=injected,
        )
        services.journal.write(incident)
    for node in culprits:
        if node not in pool.records.in_state("excluded"):
            record = pool.records.new("exclude", node, verdict.cause, verdict.evidence)
            pool.records.add(record, lasting=not injected)
            pool.records.drain(record)
        if node in pool.names:
            pool.exclude(node, verdict.cause)
