"""The commands that look into a failure or a step."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..run.errors import UserError
from ..run.system.files import look_again
from ..run.system.logs import log
from ..run.text import printable
from .arguments import AsJson, Run
from .output import echo, without_megatrons_warnings
from .steer import request_client

if TYPE_CHECKING:
    from ..launch.diagnosis import Diagnosis

Paths = Annotated[
    list[Path],
    typer.Argument(metavar="PATH...", help="A run's directory, or one job's log files or folders."),
]
_RANKS_SHOWN = 16


def diagnose(paths: Paths, as_json: AsJson = False) -> None:
    """Explain a failure, from a run's directory or from any job's logs."""
    from ..launch import diagnosis
    from ..launch.diagnosis.recorded import last_incident
    from ..report.status import read_status
    from ..run.directory import RunDirectory
    from ..run.journal.reading import epochs, read_events

    runs = [run for run in map(RunDirectory, paths) if run.journal.is_dir() and epochs(run.journal)]
    if runs and len(paths) > 1:
        raise UserError(f"{runs[0].root} is a run's directory: give it alone, or its logs")
    if runs:
        is_lost = read_status(runs[0]).state == "lost"
        verdict = last_incident(read_events(runs[0].journal), supervisor_died=is_lost)
    else:
        clues, warnings = diagnosis.read_logs(paths)
        for warning in warnings:
            log.warning(warning)
        verdict = diagnosis.diagnose(clues)
    print(json.dumps(asdict(verdict), indent=2) if as_json else _diagnosis_text(verdict))


def _diagnosis_text(verdict: "Diagnosis") -> str:
    collateral = ", ".join(map(str, verdict.collateral[:_RANKS_SHOWN]))
    if len(verdict.collateral) > _RANKS_SHOWN:
        collateral += f" and {len(verdict.collateral) - _RANKS_SHOWN} more"
    rows = {
        "Cause": verdict.cause if verdict.known else f"{verdict.cause} (unexplained)",
        "Started by": "no single rank" if verdict.rank is None else f"rank {verdict.rank}",
        "Collateral": collateral,
        "Exclude": ",".join(verdict.nodes) or "no node",
        "Advice": verdict.advice,
        "Verify": verdict.verify,
    }
    lines = [f"{name:<12}{value}" for name, value in rows.items() if value]
    if verdict.evidence:
        lines += ["Evidence", *(f"  {line}" for line in verdict.evidence)]
    return "\n".join(printable(part) for line in lines for part in line.splitlines())


def batch(
    run: Run,
    step: Annotated[int, typer.Option(min=1, help="Any step of the run, made or not.")],
    characters: Annotated[
        int, typer.Option(min=0, help="Show this much of each sequence; 0 for all of it.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Print the text and source of each sequence in a step's batch. Needs no GPU."""
    from ..run.control.client import current_settings
    from ..run.directory import RunDirectory
    from ..run.journal.reading import read_state
    from ..run.schedule import TrainingSchedule
    from ..run.schedule.data import find_data

    directory = RunDirectory.existing(run)
    state = read_state(directory.journal)
    if not state.workload.uses_recipe:
        raise UserError(f"{directory.root} supervises a script, which has its own data")
    schedule = TrainingSchedule.of(current_settings(directory, state), state)
    if step > schedule.last_step:
        raise UserError(f"--step {step}: the run has the steps from 1 to {schedule.last_step}")
    with without_megatrons_warnings():
        from ..train.data.showing import read_batch

    sequences = read_batch(schedule, find_data(schedule.base, state), step)
    if as_json:
        print(json.dumps([vars(each) for each in sequences]))
        return
    for each in sequences:
        echo(f"--- row {each.row}: sample {each.position:,} of {each.source}, in {each.shard}")
        echo(each.text[:characters] + "…" if 0 < characters < len(each.text) else each.text)


def stacks(run: Run, as_json: AsJson = False) -> None:
    """Show where every rank of a running run is, without stopping it."""
    import msgspec

    from ..run.directory import RunDirectory
    from ..run.requests import DumpStacks
    from ..run.stack_dump import StackDump

    directory = RunDirectory.existing(run)
    reply = request_client(directory).send(DumpStacks(), wait=True)
    if not reply.done:
        raise UserError(f"{directory.root} stopped running before it had answered")
    path = directory.stack_dump(reply.request)
    look_again(path.parent)
    if as_json:
        print(path.read_text())
        return
    echo(msgspec.json.decode(path.read_bytes(), type=StackDump).summary())
    echo(f"\nIn full: {path.with_suffix('.txt')}")


def profile(
    run: Run,
    rank: Annotated[
        list[int] | None,
        typer.Option(min=0, help="A rank to trace. Repeat it for more. Unless set, profile.ranks."),
    ] = None,
) -> None:
    """Have a running run trace its next step with torch's profiler, and go on."""
    from ..run.directory import RunDirectory
    from ..run.requests import Profile

    client = request_client(RunDirectory.existing(run))
    echo(client.send(Profile(tuple(rank or ())), wait=True).text)


def norms(
    run: Run,
    step: Annotated[
        int | None, typer.Option(help="Show the norms that were recorded at this step instead.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Have a running run measure each layer's gradient and weight norms, and show them."""
    from ..run.directory import RunDirectory
    from ..run.journal.events import Norms
    from ..run.journal.reading import read_events, read_state
    from ..run.model.weights import by_layer
    from ..run.requests import RecordNorms

    directory = RunDirectory.existing(run)
    if step is None:
        reply = request_client(directory).send(RecordNorms(), wait=True)
        if not reply.done:
            log.warning(reply.text)
            return
        if (found := read_state(directory.journal).norms) is None:
            return
    else:
        recorded = {e.step: e for e in read_events(directory.journal) if isinstance(e, Norms)}
        if step not in recorded:
            nearest = sorted(sorted(recorded, key=lambda each: abs(each - step))[:10])
            others = f"These steps have them: {', '.join(map(str, nearest))}. " if nearest else ""
            raise UserError(
                f"no norms were recorded at step {step}. {others}"
                "numerics.norms_every_steps records them as the run goes."
            )
        found = recorded[step]
    if as_json:
        print(
            json.dumps({"step": found.step, "gradients": found.gradients, "weights": found.weights})
        )
        return
    gradients, weights = by_layer(found.gradients), by_layer(found.weights)
    print(f"{f'step {found.step}':<16}{'gradient':>12}{'weight':>12}")
    for layer, gradient in gradients.items():
        print(f"{layer:<16}{gradient:>12.4g}{weights[layer]:>12.4g}")
