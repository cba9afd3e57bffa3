"""Advises the one change that would gain most: the remedy for the largest loss of goodput."""

from collections import Counter

from ...run.settings import Settings
from ...run.text import duration, plural
from ..ledger import Ledger
from ..ledger.time_account import CATEGORIES, Category
from .schema import Advice

# The least share of the wall time that a loss must reach to get advice.
_WORTH_MENTIONING = 0.001


def best_advice(ledger: Ledger, settings: Settings | None) -> Advice | None:
    """Gives the advice, or None if no step was kept or next to no time was lost."""
    seconds, wall = ledger.seconds, ledger.wall_seconds
    if not seconds["productive"]:
        return None
    worst = max((each for each in CATEGORIES if each != "productive"), key=seconds.__getitem__)
    slowed = ledger.sizes.loss().seconds
    if max(slowed, seconds[worst]) < _WORTH_MENTIONING * wall:
        return None
    if slowed > seconds[worst]:
        text = _stay_at_full_size(ledger, settings or Settings())
        return Advice(loss="shrinking", share=slowed / wall, text=text)
    text = _remedy(worst, ledger, settings or Settings())
    return Advice(loss=worst, share=seconds[worst] / wall, text=text)


def _stay_at_full_size(ledger: Ledger, settings: Settings) -> str:
    cost = f"Training on fewer than cluster.nodes cost {duration(ledger.sizes.loss().seconds)}."
    has_jobs = ledger.job_started is not None and ledger.job_started.job is not None
    if has_jobs and not settings.slurm.replenish:
        return f"{cost} Set slurm.replenish=true, or raise cluster.spares."
    if not any(each.incident.action == "shrink" for each in ledger.interruptions):
        return f"{cost} The run began short of nodes: raise cluster.min_nodes to wait for them."
    return f"{cost} Raise cluster.spares (now {settings.cluster.spares})."


def _remedy(category: Category, ledger: Ledger, settings: Settings) -> str:
    saves_itself = not ledger.run.workload.has_snapshots
    match category:
        case "queued" | "startup":
            return _fewer_jobs(category, ledger)
        case "undetected":
            return _notice_sooner(ledger, settings)
        case "restart":
            return _restart_sooner(ledger, settings)
        case "recomputed" if saves_itself:
            return "Have the script save more often."
        case "recomputed":
            return _lose_fewer_steps(ledger, settings)
        case "discarded":
            return "Try changes on a fork, and keep checkpoints close enough for short rewinds."
        case "saving" if saves_itself:
            return "Shorten the script's pauses, and what it does after its last step."
        case "saving":
            return save_less(settings)
        case "data":
            return "Put the data on faster storage, or on the nodes' own disks."
        case "checking":
            return "Raise numerics.replay_every_steps, or set it to auto."
        case "suspended":
            return "Ask for a partition or QOS whose jobs are not suspended."
        case "evaluation":
            return (
                "Raise data.validate_every_steps, lower data.validation_sequences, or use a "
                "smaller source of weight 0."
            )
    return "Resume sooner after the run fails or loses its supervisor: run `outlast watch`."


def _fewer_jobs(category: Category, ledger: Ledger) -> str:
    incidents = [each.incident for each in ledger.interruptions]
    limits = sum(each.cause == "time_limit" for each in incidents)
    shortages = sum(each.action == "stop" and bool(each.nodes) for each in incidents)
    if shortages > limits:
        return f"Raise cluster.spares: the run ran out of nodes {plural(shortages, 'time')}."
    if limits:
        return f"Ask for a longer time limit: the run reached it {plural(limits, 'time')}."
    if category == "queued":
        return "Ask for a reservation or a higher priority, to wait less for nodes."
    return "Train for longer between starts: start-up is paid once for each."


def _notice_sooner(ledger: Ledger, settings: Settings) -> str:
    waited: Counter[str] = Counter()
    for each in ledger.interruptions:
        waited[each.incident.cause] += round(each.undetected_seconds * 1000)
    cause, _ = waited.most_common(1)[0]
    watchdog = settings.watchdog
    if cause in ("hang", "interconnect"):
        return f"Lower watchdog.hang_seconds (now {watchdog.hang_seconds}), to notice hangs sooner."
    if cause == "node_lost":
        return (
            f"Lower watchdog.node_seconds (now {watchdog.node_seconds:g}), to miss a node sooner."
        )
    if cause == "storage":
        return "Move run.dir and the data to storage that does not stall."
    return _commonest_failure(ledger)


def _restart_sooner(ledger: Ledger, settings: Settings) -> str:
    testing = sum(start.testing for start in ledger.starts)
    starting = ledger.seconds["restart"] - testing
    if testing > starting:
        return f"Testing nodes and links took {duration(testing)}. {_commonest_failure(ledger)}"
    each = duration(starting / max(len(ledger.interruptions), 1))
    if settings.recovery.standby is False:
        return f"Set recovery.standby=auto: restarts took {each} each, imports included."
    return f"Restarts took {each} each. {_commonest_failure(ledger)}"


def _commonest_failure(ledger: Ledger) -> str:
    incidents = [each.incident for each in ledger.interruptions if each.incident.cause != "none"]
    if not incidents:
        return "None followed a failure: each swap, change, rewind and return of a node costs one."
    if all(each.rehearsed for each in incidents):
        return "Every incident was rehearsed: set faults=[] to train without them."
    suspects = Counter(each.suspect for each in incidents if each.suspect).most_common(1)
    if suspects and suspects[0][1] >= max(3, len(incidents) / 3):
        node, count = suspects[0]
        return f"Exclude {node} with `outlast nodes`: it was behind {count} incidents."
    cause, count = Counter(each.cause for each in incidents).most_common(1)[0]
    return f"Look into the commonest cause, {cause}: {count} of {len(incidents)} incidents."


def _lose_fewer_steps(ledger: Ledger, settings: Settings) -> str:
    memory = settings.checkpoint.memory_every_steps
    if not any(each.steps_lost for each in ledger.interruptions):
        return "Keep checkpoints in place: a job resumed from an older one, with no failure."
    if memory == 0:
        return "Set checkpoint.memory_every_steps=auto: each failure goes back to the disk now."
    if ledger.run.restored and ledger.run.restored.source == "disk":
        return f"Lower checkpoint.every_steps (now {settings.checkpoint.every_steps})."
    if memory == "auto":
        return "Set recovery.mttf_hours to the MTTF shown here, so that snapshots are paced for it."
    return f"Lower checkpoint.memory_every_steps (now {memory}), or set it to auto."


def save_less(settings: Settings) -> str:
    checkpoint = settings.checkpoint
    if checkpoint.memory_every_steps not in (0, "auto"):
        return f"Set checkpoint.memory_every_steps=auto (now {checkpoint.memory_every_steps})."
    if checkpoint.every_steps != "auto":
        return f"Set checkpoint.every_steps=auto (now {checkpoint.every_steps})."
    return "Put run.dir on faster storage, or keep fewer milestones."
