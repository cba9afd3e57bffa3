"""Runs the plans, holds each against the bar, and keeps the runs that miss it."""

import contextlib
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from outlast.run.journal import events as ev
from support.runs import Run

from .checks import CHECKS, FINISHES, Undisturbed
from .faults import KINDS
from .plan import Plan
from .sites import Local, Missed, Site, Slurm, small_disk
from .trial import Notes, Trial, interrupted
from .workloads import Workload


@dataclass
class Outcome:
    plan: Plan
    notes: Notes
    misses: dict[str, list[str]] = field(default_factory=dict)
    """By check, for each that was made."""
    responses: Counter[str] = field(default_factory=Counter)

    @property
    def passed(self) -> bool:
        return not any(self.misses.values())


def soak(plans: Sequence[Plan], at_once: int, mounts: bool, keep: Path) -> list[Outcome]:
    # In /tmp itself, since the path of Slurm's socket must be short.
    with (
        tempfile.TemporaryDirectory(prefix="outlast-soak-", dir="/tmp") as name,
        ThreadPoolExecutor(at_once) as pool,
    ):
        folder = Path(name)
        folder.chmod(0o755)
        undisturbed = {
            workload: pool.submit(_train_in_peace, workload, plans, folder)
            for workload in dict.fromkeys(plan.workload for plan in plans)
        }
        try:
            return list(
                pool.map(lambda p: _try(p, folder, undisturbed[p.workload], mounts, keep), plans)
            )
        except KeyboardInterrupt:
            interrupted.set()  # each run then takes its cluster down
            raise


def _train_in_peace(workload: Workload, plans: Sequence[Plan], folder: Path) -> Undisturbed:
    ends = sorted({plan.steps for plan in plans if plan.workload == workload})
    settings = ["recovery.standby=false", "checkpoint.memory_every_steps=0"]
    settings += [f"train.steps={ends[-1]}", f"checkpoint.keep_steps={ends}"]
    settings += ["cluster={nodes: 1, ranks_per_node: 2}"]
    with Run(folder / f"undisturbed-{workload.name.replace(' ', '-')}") as run:
        run.start("toy", *workload.settings, *settings, script=workload.command(run, ends)).finish()
    return Undisturbed(workload, run)


def _try(
    plan: Plan, folder: Path, undisturbed: Future[Undisturbed], mounts: bool, keep: Path
) -> Outcome:
    def say(text: str) -> None:
        print(f"{time.strftime('%T')} {plan.name}: {text}", flush=True)

    site = _site_for(plan, folder / plan.name)
    site.script = plan.workload.command(site.run, [plan.steps])
    trial = Trial(plan, site, say)
    outcome = Outcome(plan, trial.notes, {FINISHES: []})
    with small_disk(site.disk) if mounts else contextlib.nullcontext():
        try:
            trial.run()
        except Missed as miss:
            outcome.misses[FINISHES].append(str(miss))
        else:
            for name, check in CHECKS.items():
                outcome.misses[name] = list(check(site, trial.notes, undisturbed.result()))
        outcome.responses = _responses(site)
        for name, misses in outcome.misses.items():
            for miss in misses:
                say(f"MISSED, {name}: {miss}")
        say(
            f"passed {len(trial.notes.hits)} faults ({plan.workload.name})"
            if outcome.passed
            else _keep(site, outcome, keep)
        )
    return outcome


def _site_for(plan: Plan, folder: Path) -> Site:
    if plan.site == "local":
        return Local(folder, plan.settings)
    # The history keeps each harmed node out of the later jobs, and spare jobs need others too.
    return Slurm(folder, plan.settings, 4 + sum(KINDS[each.kind].blames for each in plan.faults))


def _responses(site: Site) -> Counter[str]:
    run = site.run
    found = Counter(f"{each.cause}: {each.action}" for each in run.events(ev.Incident))
    found.update(f"resumed from {each.source}" for each in run.events(ev.Restored)[1:])
    found["a lost or cleared node readmitted"] = len(run.events(ev.NodeReadmitted))
    found["spoiled steps undone"] = len(run.events(ev.Rewound))
    found["a spare job started"] = len(run.events(ev.SpareJobStarted))
    found["a save failed"] = sum("could not be saved" in text for text in run.warnings())
    found["a checkpoint set aside"] = sum("was set aside" in text for text in run.warnings())
    found["a port seen down"] = sum("is now DOWN" in text for text in run.warnings())
    found["stalled storage waited for"] = sum("waiting for storage" in t for t in run.warnings())
    found["the same command run again"] = site.reruns
    return +found


def _keep(site: Site, outcome: Outcome, keep: Path) -> str:
    keep.mkdir(parents=True, exist_ok=True)
    kept = Path(tempfile.mkdtemp(prefix=f"{outcome.plan.name}-", dir=keep))
    shutil.copytree(site.folder, kept, symlinks=True, dirs_exist_ok=True)
    (kept / "soak.json").write_bytes(msgspec.json.format(msgspec.json.encode(outcome)))
    plan = outcome.plan
    again = f"--sites {plan.site} --seed {plan.seed} --runs 1 --faults {len(plan.faults)}"
    return f"kept in {kept}. The same plan again: scripts/soak {again}"
