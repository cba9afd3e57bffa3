"""The explanations, strongest first. Each takes the case and answers, or passes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from signal import SIGBUS

from .case import Case, Finding
from .clues import Clue, Role
from .endings import signal_of, was_killed
from .places import only
from .prefixes import is_address
from .system import APPLICATION_XIDS, CONTAINED_ECC, SystemLogs
from .waits import find_hang

_SLOW = 0.8  # of the fastest rank's throughput
_LATELY = 600


def explain(case: Case) -> Finding:
    system = SystemLogs(case)
    return (
        _finished(case)
        or system.broken_gpus()
        or _broken_hardware(case, system)
        or _fault(case, case.faults)
        or _lost_node(case, system)
        or _unreachable_node(case, system)
        or _error(case, system)
        or _oom_kill(case, system)
        or _stalled_storage(case, system)
        or _in_another_zone(case, system)
        or _crash(case)
        or _broken_link(case, system)
        or find_hang(case)
        or _diverged(case)
        or _hint(case)
        or _straggler(case)
        or _stopped(case)
        or _unexplained(case, system)
    )


def _finished(case: Case) -> Finding | None:
    """Complaints after the last step are noise, unless a process then failed, as in a last save."""
    timeline, last = case.timeline, case.timeline.last_step
    clues = timeline.named("finished")
    evicted = any(stop.rule.cause for stop in timeline.stops) and not clues
    clues += timeline.named("steps done")
    if last and "steps" in last.facts and last.facts["step"] == last.facts["steps"]:
        clues.insert(0, last)
    if not clues or evicted or _diverged(case):
        return None
    raised = [
        clue
        for clue in case.exceptions + case.symptoms
        if clue.rule.name != "transient" and not timeline.precedes(clue, clues[-1])
    ]
    failed = case.hardware or case.faults or case.waits or case.exits
    if failed or (raised and not timeline.named("in a thread")):
        return None
    return Finding("none", clues, note="The job ran to its end.")


def _broken_hardware(case: Case, system: SystemLogs) -> Finding | None:
    clues = [clue for clue in case.hardware if clue.rule.cause != "node_lost"]
    clues = [clue for clue in clues if clue.rule.cause == "gpu_hardware"] or clues
    if not clues:
        return None
    finding = Finding(clues[0].rule.cause or "gpu_hardware", clues, case.initiator(clues))
    if clues[0].rule.name == "other gpu disagrees":
        same = (clues[0].rank, clues[0].facts["step"])
        before = [c for c in case.timeline.everything if c.rule.name == "reproducible"]
        before = [clue for clue in before if (clue.rank, clue.facts["step"]) == same]
        return replace(finding, clues=clues + before, nodes=[c.host for c in before[:1] if c.host])
    hosts = sorted({host for clue in clues if (host := case.places.host(clue))})
    if not hosts and clues[0].rank is None and (death := case.death_after(clues[0])):
        finding = replace(finding, clues=[*clues, death], rank=death.rank)
        hosts = [death.host] if death.host else []
    if not hosts and not case.victims - {finding.rank}:
        # With no victims, the one host that ended by itself is the one that failed.
        hosts = [host] if (host := only(death.host for death in case.exits)) else []
    nodes = case.places.singled_out(hosts)
    if len(hosts) > 1 and (finding.cause == "interconnect" or not nodes):
        return replace(finding, note="Several nodes report it, so none is singled out.")
    if clues[0].rule.name == "ecc" and (xids := system.xids(CONTAINED_ECC, only(hosts))):
        note = "The error was contained (Xid 94): restart, and exclude only if remapping failed."
        return replace(finding, clues=clues + xids, note=note)
    return replace(finding, nodes=nodes)


def _lost_node(case: Case, system: SystemLogs) -> Finding | None:
    clues, nodes = system.lost_nodes()
    reported = [clue for clue in case.hardware if clue.rule.cause == "node_lost"]
    nodes += [host for clue in reported for host in case.places.hosts(clue)]
    clues = reported + clues + case.timeline.named("cancelled with node")
    if not clues:
        return None
    if not nodes:
        return _without(case, clues + case.unreachable, _unreachable_hosts(case))
    return _without(case, clues, nodes, others_spared=True)


def _unreachable_node(case: Case, system: SystemLogs) -> Finding | None:
    """A launcher also loses a node to an eviction, a lack of memory or the job's own failure."""
    timeline = case.timeline
    evicted = timeline.evictions and not timeline.stalled_before(timeline.evictions[0])
    if not case.unreachable or evicted or system.oom_kills():
        return None
    own = [clue for clue in case.explained if clue.rule.name != "transient"]
    own += [death for death in case.crashes if signal_of(death) is not None]
    own += [death for death in case.exits if "mpi" in death.facts]  # mpirun then ends its daemons
    if any(timeline.precedes(clue, case.unreachable[0]) for clue in own):
        return None
    return _without(case, case.unreachable, _unreachable_hosts(case))


def _unreachable_hosts(case: Case) -> list[str]:
    named = [clue for clue in case.unreachable if "hosts" in clue.facts]
    return [host for clue in named for host in case.places.hosts(clue)]


def _without(
    case: Case, clues: list[Clue], hosts: list[str], *, others_spared: bool = False
) -> Finding:
    """The finding for a job that lost these hosts."""
    nodes = case.places.singled_out(hosts, others_spared=others_spared)
    lost = sorted(set(hosts))
    note = ""
    if len(lost) > 1 and not nodes:
        note = f"{len(lost)} nodes were lost at once: check their network, power and controller."
    elif lost and not nodes:
        note = f"The logs give only its address, {lost[0]}."
    return Finding("node_lost", clues, nodes=nodes, note=note)


def _fault(case: Case, clues: Sequence[Clue]) -> Finding | None:
    if not clues:
        return None
    cause = clues[0].rule.cause or "crash"
    clues = [clue for clue in clues if clue.rule.cause == cause]
    if relayed := case.timeline.named("relayed"):
        # The coordinator of a checkpoint prints the errors of others as its own.
        ranks = map(int, re.findall(r"\d{1,9}", relayed[0].facts["ranks"]))
        return Finding(cause, [*clues, relayed[0]], only(ranks))
    if any(clue.rank is not None for clue in clues):
        return Finding(cause, clues, case.initiator(clues))
    # The lines name no rank, but the launcher may have seen just one die.
    deaths = [d for d in case.exits if case.places.rank(d) not in {None, *case.victims}]
    if cause == "host_oom":
        deaths = list(filter(was_killed, deaths)) or deaths
    elif len({(clue.file, clue.task, clue.host) for clue in clues}) > 1:
        return Finding(cause, clues, case.initiator(clues))
    rank = case.initiator(clues)
    if rank is None and (rank := only(map(case.places.rank, deaths))) is not None:
        clues += deaths[-1:]
    # torchrun's --tee gives only local ranks. Where others were victims, its report tells whose.
    local_ranks = {clue.facts.get("local") for clue in clues}
    alone = case.collateral and len(local_ranks) == 1 and None not in local_ranks
    if rank is None and alone and (death := case.death_after(clues[0])):
        return Finding(cause, [*clues, death], death.rank)
    return Finding(cause, clues, rank)


def _error(case: Case, system: SystemLogs) -> Finding | None:
    clues = sorted(case.exceptions + case.symptoms, key=case.timeline.order)
    if clues and clues[0].rule.name == "transient" and system.oom_kills():
        return None
    if case.timeline.evictions and case.timeline.last_step and _ended_in_good_health(case):
        return None
    finding = _fault(case, clues)
    if not finding or finding.cause != "crash" or clues[0].role is not Role.GPU_SYMPTOM:
        return finding
    if xids := system.xids(APPLICATION_XIDS, case.places.host(clues[0])):
        note = "The driver logged an application's fault, which is no evidence against the GPU."
        return replace(finding, cause="user_error", clues=[*finding.clues, *xids], note=note)
    if len({case.places.host(clue) for clue in finding.clues} - {None}) > 1:
        return replace(finding, cause="user_error", note="It struck several nodes at once.")
    return replace(finding, note="The node's kernel log would tell whether the GPU is at fault.")


def _oom_kill(case: Case, system: SystemLogs) -> Finding | None:
    kills = system.oom_kills()
    if not kills or _ended_in_good_health(case):
        return None
    deaths = list(filter(was_killed, case.crashes))
    return Finding("host_oom", kills + deaths, only(map(case.places.rank, deaths)))


def _stalled_storage(case: Case, system: SystemLogs) -> Finding | None:
    """It explains a hang, or the bus error of a process that had mapped a file."""
    clues = system.stalled_storage()
    other_crashes = [death for death in case.crashes if signal_of(death) != SIGBUS]
    if not clues or other_crashes or case.links or _ended_in_good_health(case):
        return None
    rank = only(map(case.places.rank, case.crashes))
    return Finding("storage", clues + case.crashes + case.waits, rank)


def _in_another_zone(case: Case, system: SystemLogs) -> Finding | None:
    stalled = any(map(case.timeline.stalled_before, case.timeline.stops[:1]))
    if _ended_in_good_health(case) or not (case.failures or stalled):
        return None
    return system.in_another_zone()


def _crash(case: Case) -> Finding | None:
    if not case.crashes:
        return None
    clues = [death for death in case.crashes if signal_of(death) == signal_of(case.crashes[0])]
    ranked = [death for death in case.crashes if case.places.rank(death) is not None]
    note = "A process died, and the logs do not say why."
    if was_killed(clues[0]):
        note = "A process was killed. The node's kernel log would show an out-of-memory kill."
    return Finding("crash", clues + ranked, case.initiator(ranked), note=note)


def _broken_link(case: Case, system: SystemLogs) -> Finding | None:
    # An undated port event may be from the boot: only the job's network errors make it count.
    ports = [c for c in system.recent("kernel link down") if c.time or case.links]
    ports += [clue for clue in case.links if clue.rule.name == "port down"]
    if not (ports or case.links) or _ended_in_good_health(case):
        return None
    finding = Finding("interconnect", ports + case.links)
    if ports:
        hosts = {case.places.host(clue) for clue in ports}
        if len(hosts - {None}) > 1:
            return replace(finding, note="Ports on several nodes went down: check their switch.")
        return replace(finding, nodes=[host for host in hosts if host])
    # A failed transfer has two ends. Only an end common to several different pairs is guilty.
    ends = ((case.places.host(clue), case.places.peer(clue)) for clue in case.links)
    pairs = {frozenset((host, peer)) for host, peer in ends if host and peer}
    common = frozenset.intersection(*pairs) if len(pairs) > 1 else frozenset()
    names = [host for host in common if not is_address(host)]
    # A host that left first, with no network error of its own, may simply have crashed.
    left_first = {next((death.host for death in case.exits if death.host), None)}
    left_first -= {case.places.host(clue) for clue in case.links}
    accused = {case.places.peer(clue) for clue in case.links} - left_first
    if names := [name for name in names if name in accused]:
        return replace(finding, nodes=names, note="Every failed transfer involves this node.")
    return replace(finding, note="The failed transfers single out no node by name.")


def _diverged(case: Case) -> Finding | None:
    last = case.timeline.last_step
    if last and re.search(r"(?i)loss'?[:= ]+-?(?:nan|inf)\b", last.text):
        return Finding("numerics", [last])
    return None


def _hint(case: Case) -> Finding | None:
    """Such lines also appear in healthy runs, so they explain only a job that failed by itself."""
    hints = case.timeline.having(Role.HINT)
    if case.timeline.last_step:
        hints = [clue for clue in hints if clue.rule.name != "no store"]
    if not (case.exits or case.unexplained):
        hints = [clue for clue in hints if clue.rule.name != "logged"]
    # The launcher's own complaint outranks an exception that a logger only mentioned.
    hints.sort(key=lambda clue: clue.rule.name == "logged")
    return None if _ended_in_good_health(case) else _fault(case, hints)


def _straggler(case: Case) -> Finding | None:
    """A slow rank ends no job, so it is the answer only where nothing else did."""
    timeline = case.timeline
    if case.failures or timeline.evictions:
        return None
    reports = [clue for clue in timeline.everything if clue.rule.name == "throughput"][-1:]
    clues = [c for c in reports if int(c.facts["least"]) < _SLOW * int(c.facts["most"])]
    clues += [clue for clue in timeline.everything if clue.rule.name == "slow rank"]
    if timeline.last_step_time is not None:
        clues = [c for c in clues if timeline.when(c) > timeline.last_step_time - _LATELY]
    return Finding("straggler", clues, only(map(case.places.rank, clues))) if clues else None


def _stopped(case: Case) -> Finding | None:
    timeline = case.timeline
    # Slurm's reason outranks the launcher's bare report of the signal, whichever came first.
    stops = timeline.evictions
    if not stops and not (case.exits or timeline.named("step ended")):
        stops = timeline.named("cancelled", "interrupted") or timeline.named("signalled")
    if not stops:
        return None
    if timeline.last_step and timeline.stalled_before(stops[0]):
        note = "Steps had ceased long before the job was ended, and no rank said why."
        return None if case.exits else Finding("hang", [timeline.last_step, stops[0]], note=note)
    cause = stops[0].rule.cause or "none"
    if cause == "none" and case.failures:
        return None
    return Finding(cause, stops)


def _unexplained(case: Case, system: SystemLogs) -> Finding:
    deaths = case.exits or case.timeline.having(Role.DEATH)
    others = case.collateral + case.unexplained + case.timeline.named("step ended")
    if clues := deaths + others or case.failures:
        deaths = [death for death in case.exits if case.places.rank(death) not in case.victims]
        note = "The job failed, but these logs do not show why."
        if peer := only(map(case.places.peer, case.collateral)):
            note += f" Ranks lost their connection to {peer}: read that node's logs."
        return Finding("crash", clues, only(map(case.places.rank, deaths)), note=note, known=False)
    if finding := system.lesser_trouble():
        return finding
    note = "These logs show neither a failure nor a finished job."
    last = case.timeline.last_step
    return Finding("none", [last] if last else [], note=note, known=False)


def _ended_in_good_health(case: Case) -> bool:
    """Whether the job was still training when it was told to end."""
    stops = [stop for stop in case.timeline.stops if stop.rule.cause]
    if not stops or case.exits or case.waits or case.timeline.stalled_before(stops[0]):
        return False
    # Slurm also cancels a step that has failed, in the same words as when a user does.
    return stops[0].rule.cause != "none" or not (case.unexplained or case.links)
