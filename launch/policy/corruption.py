"""What a mismatch in a check for silent corruption says of the nodes, and how a tie is broken."""

from collections.abc import Sequence
from itertools import takewhile

from ...run.journal.events import Checked, Incident
from ...run.settings import Settings
from .blame import is_shared
from .verdict import Verdict

_UNBROKEN_TIE = "an earlier check was tied, and no device has erred since, so no node is blamed"


def judge_check(check: Checked, among: int) -> Verdict:
    """Gives the verdict on an attempt of `among` nodes that this check has ended."""
    evidence, nodes = tuple(check.evidence), tuple(check.nodes)
    match check.outcome:
        case "undecided":
            return Verdict("gpu_hardware", evidence, check.rank, nodes, check="tie")
        case "failed":
            # A majority singles its culprits out. A known answer may be wrong for all alike.
            is_software = check.trigger == "known_answer" and is_shared(
                "gpu_hardware", len(nodes), among
            )
            if nodes and not is_software:
                return Verdict(
                    "gpu_hardware", evidence, check.rank, nodes, "hardware", check="mismatch"
                )
            return Verdict("gpu_hardware", evidence, check="mismatch")
    return Verdict("gpu_hardware", (_UNBROKEN_TIE,), check="mismatch")


def break_tie(
    settings: Settings,
    suspects: Sequence[str],
    active: Sequence[str],
    spares: Sequence[str],
    incidents: Sequence[Incident],
) -> list[str] | None:
    """Gives an order of nodes in which a third device does a suspect's work, or None.

    A spare takes the suspect's place first. If that has not settled it, or there is none, the
    suspect changes places with a node that has another share of the model. `incidents` are the
    job's so far, which show what has been tried.
    """
    tried = sum(1 for _ in takewhile(_was_a_tie, reversed(incidents)))
    place = max((index for index, node in enumerate(active) if node in suspects), default=None)
    if place is None:
        return None
    orders = []
    if spares:
        orders.append([*active[:place], spares[0], *active[place + 1 :]])
    shares = [_share(settings, index, len(active)) for index in range(len(active))]
    if others := [index for index, share in enumerate(shares) if share != shares[place]]:
        other = min(others, key=lambda index: active[index] in suspects)
        order = list(active)
        order[place], order[other] = order[other], order[place]
        orders.append(order)
    return orders[tried] if tried < len(orders) else None


def unexplained_rollbacks(incidents: Sequence[Incident], step: int) -> int:
    """Counts the mismatches without a culprit that the run has not got beyond."""
    return sum(
        (each.cause, each.action) == ("gpu_hardware", "restart") and (each.step or 0) >= step
        for each in incidents
    )


def _was_a_tie(incident: Incident) -> bool:
    return (incident.cause, incident.action) == ("gpu_hardware", "replay")


def _share(settings: Settings, place: int, nodes: int) -> tuple[int, int]:
    """Gives the stage and the tensor-parallel rank of a node's first rank, in Megatron's order."""
    parallel, per_node = settings.parallel, settings.cluster.ranks_per_node
    rank = place * per_node
    return rank // (nodes * per_node // parallel.pipeline), rank % parallel.tensor
