"""Works the GPUs of every node in a job, in the run's image, and excludes the nodes that fail."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ...run.errors import UserError
from ...run.frozen import copy_code
from ...run.settings import Settings
from .. import history
from ..health.burn_in import STARTUP_SECONDS
from ..health.findings import HealthFinding
from ..health.infiniband import judge_against_peers
from ..health.monitor import longest_check_seconds
from ..policy.blame import singles_out
from .batch_script import run_setup
from .commands import clean_environment
from .images import check_image, fetch_image, python_command
from .queue import find_job
from .site import history_folder
from .steps import NODE, JobStep, gpu_options, gpus_of_a_node, logged_by_node

_OUTLAST = "from outlast.cli.main import main; main()"


class _HealthOutput(msgspec.Struct):
    """The fields of `outlast health --json` that a burn-in reads."""

    findings: list[HealthFinding]
    gpu_uuids: tuple[str, ...] = ()
    port_rates: list[float] | None = None


@dataclass(frozen=True)
class NodeBurnIn:
    """What the burn-in found on one node."""

    failures: Sequence[HealthFinding] = ()
    problem: str | None = None
    """Why the node could not be checked, which says nothing about it."""
    gpu_uuids: tuple[str, ...] = ()
    port_rates: list[float] | None = None


def burn_in_job(settings: Settings, seconds: float) -> dict[str, NodeBurnIn]:
    """Runs `outlast health --burn-in` on every node of this job, and compares their ports."""
    job = find_job(os.environ["SLURM_JOB_ID"]) if "SLURM_JOB_ID" in os.environ else None
    if job is None or not job.nodes:
        raise UserError(
            "this is not in a running job. Try sbatch $(outlast path slurm/burn-in.sbatch), or for "
            "this one node `outlast health --burn-in 600`."
        )
    run_setup(settings.slurm.setup)
    check_image(settings)
    # In the working folder, which the nodes share and a container mounts.
    with tempfile.TemporaryDirectory(prefix="burn-in-", dir=Path.cwd()) as name:
        folder = Path(name)
        copy_code(folder)
        here = settings.model_copy(update={"run": settings.run.model_copy(update={"dir": name})})
        options, python = python_command(fetch_image(here, folder), (), folder)
        options += ["--job-name=burn-in", *gpu_options(settings, job)]
        command = logged_by_node(folder / f"{NODE}.json", folder / f"{NODE}.log")
        command += [*python, "-P", "-c", _OUTLAST, *_health_arguments(settings, seconds)]
        log = folder / "srun.log"
        step = JobStep(job["JobID"], job.nodes, [*options, *command], clean_environment(), log)
        starting = settings.watchdog.startup_seconds + STARTUP_SECONDS
        step.wait(seconds + starting + longest_check_seconds(settings.health))
        step.end()
        outcomes = {node: _read_outcome(folder, node) for node in job.nodes}
    rates = {n: each.port_rates for n, each in outcomes.items() if each.port_rates is not None}
    for node, finding in judge_against_peers(rates).items():
        if finding.check not in settings.health.ignore:
            outcomes[node] = replace(outcomes[node], failures=[*outcomes[node].failures, finding])
    return outcomes


def at_fault(outcomes: Mapping[str, NodeBurnIn]) -> dict[str, list[HealthFinding]]:
    """Gives the failures that count against their nodes.

    A check that several nodes fail alike points at the settings, the image or the site.
    """
    checked = sum(outcome.problem is None for outcome in outcomes.values())
    counts: Counter[str] = Counter()
    for outcome in outcomes.values():
        counts.update({finding.check for finding in outcome.failures})
    own = {
        node: [each for each in outcome.failures if singles_out(each, counts[each.check], checked)]
        for node, outcome in outcomes.items()
    }
    return {node: findings for node, findings in own.items() if findings}


def exclude(
    settings: Settings, node: str, findings: Sequence[HealthFinding], gpus: tuple[str, ...]
) -> None:
    """Excludes a node from later runs, until a person forgives it or its GPUs are replaced."""
    evidence = tuple(finding.message for finding in findings)
    source = f"the burn-in in job {os.environ['SLURM_JOB_ID']}"
    cause = findings[0].cause
    record = history.NodeRecord(
        "exclude", node, time.time(), cause, evidence, source, "forever", gpus=gpus
    )
    try:
        history.write_record(history_folder(settings), record)
    except OSError as error:
        raise UserError(f"node history cannot be written: {error}") from None


def _health_arguments(settings: Settings, seconds: float) -> list[str]:
    given = settings.health.model_dump(mode="json", exclude_defaults=True)
    overrides = [f"health.{key}={msgspec.json.encode(v).decode()}" for key, v in given.items()]
    count = []
    if settings.train.device == "cpu":
        count = ["--gpus=0"]
    elif settings.train.device == "cuda" or gpus_of_a_node(settings):
        count = [f"--gpus={settings.cluster.ranks_per_node}"]
    return ["health", "--json", f"--burn-in={seconds}", *count, *overrides]


def _read_outcome(folder: Path, node: str) -> NodeBurnIn:
    try:
        # A container may greet first.
        report = msgspec.json.decode(_last_line(folder / f"{node}.json"), type=_HealthOutput)
    except msgspec.MsgspecError:
        said = _last_line(folder / f"{node}.log") or _last_line(folder / "srun.log")
        return NodeBurnIn(problem=said or "it gave no answer")
    failures = [finding for finding in report.findings if finding.severity != "warning"]
    return NodeBurnIn(failures, None, report.gpu_uuids, report.port_rates)


def _last_line(path: Path) -> str:
    text = path.read_text(errors="replace") if path.exists() else ""
    return text.strip().rpartition("\n")[2]
