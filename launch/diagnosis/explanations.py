"""Each way of explaining a failed job. One gives None where the evidence does not support it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from signal import SIGBUS

from .clues import Clue, Role, signal_of, was_killed
from .evidence import Explanation, JobEvidence
from .hangs import find_hang
from .places import only
from .prefixes import is_address
from .system import APPLICATION_XIDS, CONTAINED_ECC, SystemLogs

_SLOW = 0.8  # of the fastest rank's throughput
_LATELY = 600
_OUTRIGHT = ("launcher error", "task failure", "runtime abort")


def explain(job: JobEvidence) -> Explanation:
    """Gives the strongest explanation that the evidence supports."""
    system = SystemLogs(job)
    return (
        _finished(job)
        or system.broken_gpus()
        or _broken_hardware(job, system)
        or _fault(job, job.faults)
        or _lost_node(job, system)
        or _unreachable_node(job, system)
        or _error(job, system)
        or _oom_kill(job, system)
        or _stalled_storage(job, system)
        or _in_another_zone(job, system)
        or _crash(job)
        or _broken_link(job, system)
        or find_hang(job)
        or _diverged(job)
        or _hint(job)
        or _straggler(job)
        or _stopped(job)
        or _unexplained(job, system)
    )


def _finished(job: JobEvidence) -> Explanation | None:
    """Recognises a job that ran to its end.

    Complaints after the last step are noise, unless a process then failed, as in a last save.
    """
    timeline, last = job.timeline, job.timeline.last_step
    clues = timeline.named("finished")
    evicted = any(stop.rule.cause for stop in timeline.stops) and not clues
    clues += timeline.named("steps done")
    if last and "steps" in last.facts and last.facts["step"] == last.facts["steps"]:
        clues.insert(0, last)
    if not clues or evicted or _diverged(job):
        return None
    lost_peers = [clue for clue in job.collateral if clue.uncaught]
    transfers = [clue for clue in job.links if clue.rule.name != "port down"]
    raised = [
        clue
        for clue in job.exceptions + job.symptoms + lost_peers + transfers
        if clue.rule.name != "transient" and not timeline.precedes(clue, clues[-1])
    ]
    aborts = [clue for clue in job.unexplained if clue.rule.name in _OUTRIGHT]
    failed = job.hardware or job.faults or job.waits or job.exits or job.unreachable or aborts
    if failed or (raised and not timeline.named("in a thread")):
        return None
    return Explanation("none", clues, note="The job ran to its end.")


def _broken_hardware(job: JobEvidence, system: SystemLogs) -> Explanation | None:
    """Explains by an error in which a rank reports that its own node is broken."""
    clues = [clue for clue in job.hardware if clue.rule.cause != "node_lost"]
    clues = [clue for clue in clues if clue.rule.cause == "gpu_hardware"] or clues
    if not clues:
        return None
    explanation = Explanation(clues[0].rule.cause or "gpu_hardware", clues, job.initiator(clues))
    if clues[0].rule.name == "other gpu disagrees":
        same = (clues[0].rank, clues[0].facts["step"])
        before = [c for c in job.timeline.everything if c.rule.name == "reproducible"]
        before = [clue for clue in before if (clue.rank, clue.facts["step"]) == same]
        return replace(
            explanation, clues=clues + before, nodes=[c.host for c in before[:1] if c.host]
        )
    hosts = sorted({host for clue in clues if (host := job.places.host(clue))})
    if not hosts and clues[0].rank is None and (death := job.death_after(clues[0])):
        explanation = replace(explanation, clues=[*clues, death], rank=death.rank)
        hosts = [death.host] if death.host else []
    if not hosts and not job.victims - {explanation.rank}:
        # With no victims, the one host that ended by itself is the one that failed.
        hosts = [host] if (host := only(death.host for death in job.exits)) else []
    nodes = job.places.singled_out(hosts)
    if len(hosts) > 1 and (explanation.cause == "interconnect" or not nodes):
        return replace(explanation, note="Several nodes report it, so none is singled out.")
    if clues[0].rule.name == "ecc" and (xids := system.xids(CONTAINED_ECC, only(hosts))):
        note = "The error was contained (Xid 94): restart, and exclude only if remapping failed."
        return replace(explanation, clues=clues + xids, note=note)
    return replace(explanation, nodes=nodes)


def _lost_node(job: JobEvidence, system: SystemLogs) -> Explanation | None:
    """Explains by a node that Slurm or its kernel reported as down."""
    clues, nodes = system.lost_nodes()
    reported = [clue for clue in job.hardware if clue.rule.cause == "node_lost"]
    nodes += [host for clue in reported for host in job.places.hosts(clue)]
    clues = reported + clues + job.timeline.named("cancelled with node")
    if not clues:
        return None
    if not nodes:
        return _lost_hosts(job, clues + job.unreachable, _unreachable_hosts(job))
    return _lost_hosts(job, clues, nodes, others_spared=True)


def _unreachable_node(job: JobEvidence, system: SystemLogs) -> Explanation | None:
    """Explains by a node that a launcher lost touch with, if nothing else failed first.

    A launcher also loses a node to an eviction, a lack of memory or the job's own failure.
    """
    timeline = job.timeline
    evicted = timeline.evictions and not timeline.stalled_before(timeline.evictions[0])
    if not job.unreachable or evicted or system.oom_kills():
        return None
    own = [clue for clue in job.explained if clue.rule.name != "transient"]
    own += [death for death in job.crashes if signal_of(death) is not None]
    own += [death for death in job.exits if "mpi" in death.facts]  # mpirun then ends its daemons
    if any(timeline.precedes(clue, job.unreachable[0]) for clue in own):
        return None
    return _lost_hosts(job, job.unreachable, _unreachable_hosts(job))


def _unreachable_hosts(job: JobEvidence) -> list[str]:
    named = [clue for clue in job.unreachable if "hosts" in clue.facts]
    return [host for clue in named for host in job.places.hosts(clue)]


def _lost_hosts(
    job: JobEvidence, clues: list[Clue], hosts: list[str], *, others_spared: bool = False
) -> Explanation:
    """Gives the explanation for a job that lost these hosts."""
    nodes = job.places.singled_out(hosts, others_spared=others_spared)
    lost = sorted(set(hosts))
    note = ""
    if len(lost) > 1 and not nodes:
        note = f"{len(lost)} nodes were lost at once: check their network, power and controller."
    elif lost and not nodes:
        note = f"The logs give only its address, {lost[0]}."
    return Explanation("node_lost", clues, nodes=nodes, note=note)


def _fault(job: JobEvidence, clues: Sequence[Clue]) -> Explanation | None:
    """Explains by the first of these clues, and finds the rank that it is about."""
    if not clues:
        return None
    cause = clues[0].rule.cause or "crash"
    clues = [clue for clue in clues if clue.rule.cause == cause]
    if relayed := job.timeline.named("relayed"):
        # The coordinator of a checkpoint prints the errors of others as its own.
        ranks = map(int, re.findall(r"\d{1,9}", relayed[0].facts["ranks"]))
        return Explanation(cause, [*clues, relayed[0]], only(ranks))
    if any(clue.rank is not None for clue in clues):
        return Explanation(cause, clues, job.initiator(clues))
    # The lines name no rank, but the launcher may have seen just one die.
    deaths = [d for d in job.exits if job.places.rank(d) not in {None, *job.victims}]
    if cause == "host_oom":
        deaths = list(filter(was_killed, deaths)) or deaths
    elif len({(clue.file, clue.task, clue.host) for clue in clues}) > 1:
        return Explanation(cause, clues, job.initiator(clues))
    rank = job.initiator(clues)
    if rank is None and (rank := only(map(job.places.rank, deaths))) is not None:
        clues += deaths[-1:]
    # torchrun's --tee gives only local ranks. Where others were victims, its report tells whose.
    local_ranks = {clue.facts.get("local") for clue in clues}
    alone = job.collateral and len(local_ranks) == 1 and None not in local_ranks
    if rank is None and alone and (death := job.death_after(clues[0])):
        return Explanation(cause, [*clues, death], death.rank)
    return Explanation(cause, clues, rank)


def _error(job: JobEvidence, system: SystemLogs) -> Explanation | None:
    """Explains by a Python exception or a GPU error, which may be a bug or hardware."""
    clues = sorted(job.exceptions + job.symptoms, key=job.timeline.order)
    if clues and clues[0].rule.name == "transient" and system.oom_kills():
        return None
    if job.timeline.evictions and job.timeline.last_step and _ended_in_good_health(job):
        return None
    explanation = _fault(job, clues)
    if not explanation or explanation.cause != "crash" or clues[0].role is not Role.GPU_SYMPTOM:
        return explanation
    if xids := system.xids(APPLICATION_XIDS, job.places.host(clues[0])):
        note = "The driver logged an application's fault, which is no evidence against the GPU."
        return replace(
            explanation, cause="user_error", clues=[*explanation.clues, *xids], note=note
        )
    if len({job.places.host(clue) for clue in explanation.clues} - {None}) > 1:
        return replace(explanation, cause="user_error", note="It struck several nodes at once.")
    return replace(
        explanation, note="The node's kernel log would tell whether the GPU is at fault."
    )


def _oom_kill(job: JobEvidence, system: SystemLogs) -> Explanation | None:
    kills = system.oom_kills()
    if not kills or _ended_in_good_health(job):
        return None
    deaths = list(filter(was_killed, job.crashes))
    return Explanation("host_oom", kills + deaths, only(map(job.places.rank, deaths)))


def _stalled_storage(job: JobEvidence, system: SystemLogs) -> Explanation | None:
    """Explains a hang, or the bus error of a mapped file, by a stalled file system."""
    clues = system.stalled_storage()
    other_crashes = [death for death in job.crashes if signal_of(death) != SIGBUS]
    if not clues or other_crashes or job.links or _ended_in_good_health(job):
        return None
    rank = only(map(job.places.rank, job.crashes))
    return Explanation("storage", clues + job.crashes + job.waits, rank)


def _in_another_zone(job: JobEvidence, system: SystemLogs) -> Explanation | None:
    stalled = any(map(job.timeline.stalled_before, job.timeline.stops[:1]))
    if _ended_in_good_health(job) or not (job.failures or stalled):
        return None
    return system.in_another_zone()


def _crash(job: JobEvidence) -> Explanation | None:
    if not job.crashes:
        return None
    clues = [death for death in job.crashes if signal_of(death) == signal_of(job.crashes[0])]
    ranked = [death for death in job.crashes if job.places.rank(death) is not None]
    note = "A process died, and the logs do not say why."
    if was_killed(clues[0]):
        note = "A process was killed. The node's kernel log would show an out-of-memory kill."
    return Explanation("crash", clues + ranked, job.initiator(ranked), note=note)


def _broken_link(job: JobEvidence, system: SystemLogs) -> Explanation | None:
    # An undated port event may be from the boot: only the job's network errors make it count.
    ports = [c for c in system.recent("kernel link down") if c.time or job.links]
    ports += [clue for clue in job.links if clue.rule.name == "port down"]
    if not (ports or job.links) or _ended_in_good_health(job):
        return None
    explanation = Explanation("interconnect", ports + job.links)
    if ports:
        hosts = {job.places.host(clue) for clue in ports}
        if len(hosts - {None}) > 1:
            return replace(
                explanation, note="Ports on several nodes went down: check their switch."
            )
        return replace(explanation, nodes=[host for host in hosts if host])
    # A failed transfer has two ends. Only an end common to several different pairs is blamed.
    ends = ((job.places.host(clue), job.places.peer(clue)) for clue in job.links)
    pairs = {frozenset((host, peer)) for host, peer in ends if host and peer}
    common = frozenset.intersection(*pairs) if len(pairs) > 1 else frozenset()
    names = [host for host in common if not is_address(host)]
    # A host that left first, with no network error of its own, may simply have crashed.
    left_first = {next((death.host for death in job.exits if death.host), None)}
    left_first -= {job.places.host(clue) for clue in job.links}
    accused = {job.places.peer(clue) for clue in job.links} - left_first
    if names := [name for name in names if name in accused]:
        return replace(explanation, nodes=names, note="Every failed transfer involves this node.")
    return replace(explanation, note="The failed transfers single out no node by name.")


def _diverged(job: JobEvidence) -> Explanation | None:
    last = job.timeline.last_step
    if last and re.search(r"(?i)loss'?[:= ]+-?(?:nan|inf)\b", last.text):
        return Explanation("numerics", [last])
    return None


def _hint(job: JobEvidence) -> Explanation | None:
    """Explains a job that failed by itself by a line that healthy runs print too."""
    hints = job.timeline.having(Role.HINT)
    if job.timeline.last_step:
        hints = [clue for clue in hints if clue.rule.name != "no store"]
    if not (job.exits or job.unexplained):
        hints = [clue for clue in hints if clue.rule.name != "logged"]
    # The launcher's own complaint outranks an exception that a logger only mentioned.
    hints.sort(key=lambda clue: clue.rule.name == "logged")
    return None if _ended_in_good_health(job) else _fault(job, hints)


def _straggler(job: JobEvidence) -> Explanation | None:
    """Names a slow rank. That ends no job, so it is the answer only where nothing else is."""
    timeline = job.timeline
    if job.failures or timeline.evictions:
        return None
    reports = [clue for clue in timeline.everything if clue.rule.name == "throughput"][-1:]
    clues = [c for c in reports if int(c.facts["least"]) < _SLOW * int(c.facts["most"])]
    clues += [clue for clue in timeline.everything if clue.rule.name == "slow rank"]
    if timeline.last_step_time is not None:
        clues = [c for c in clues if timeline.when(c) > timeline.last_step_time - _LATELY]
    return Explanation("straggler", clues, only(map(job.places.rank, clues))) if clues else None


def _stopped(job: JobEvidence) -> Explanation | None:
    """Explains by a time limit, a preemption or a cancellation, or by a hang before it."""
    timeline = job.timeline
    # Slurm's reason outranks the launcher's bare report of the signal, whichever came first.
    stops = timeline.evictions
    if not stops and not (job.exits or timeline.named("step ended")):
        stops = timeline.named("cancelled", "interrupted") or timeline.named("signalled")
    if not stops:
        return None
    if timeline.last_step and timeline.stalled_before(stops[0]):
        note = "Steps had ceased long before the job was ended, and no rank said why."
        return None if job.exits else Explanation("hang", [timeline.last_step, stops[0]], note=note)
    cause = stops[0].rule.cause or "none"
    if cause == "none" and job.failures:
        return None
    return Explanation(cause, stops)


def _unexplained(job: JobEvidence, system: SystemLogs) -> Explanation:
    """Says whether the job failed at all, when nothing explains why."""
    deaths = job.exits or job.timeline.having(Role.DEATH)
    others = job.collateral + job.unexplained + job.timeline.named("step ended")
    if clues := deaths + others or job.failures:
        deaths = [death for death in job.exits if job.places.rank(death) not in job.victims]
        note = "The job failed, but these logs do not show why."
        if peer := only(map(job.places.peer, job.collateral)):
            note += f" Ranks lost their connection to {peer}: read that node's logs."
        return Explanation(
            "crash", clues, only(map(job.places.rank, deaths)), note=note, known=False
        )
    if explanation := system.lesser_trouble():
        return explanation
    note = "These logs show neither a failure nor a finished job."
    last = job.timeline.last_step
    return Explanation("none", [last] if last else [], note=note, known=False)


def _ended_in_good_health(job: JobEvidence) -> bool:
    """Whether the job was still training when it was told to end."""
    stops = [stop for stop in job.timeline.stops if stop.rule.cause]
    if not stops or job.exits or job.waits or job.timeline.stalled_before(stops[0]):
        return False
    # Slurm also cancels a step that has failed, in the same words as when a user does.
    return stops[0].rule.cause != "none" or not (job.unexplained or job.links)
