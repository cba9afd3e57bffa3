import json
from typing import Annotated

import typer

from .arguments import AsJson, Run
from .output import echo


def batch(
    run: Run,
    step: Annotated[int, typer.Option(min=1, help="Any step of the run, made or not.")],
    characters: Annotated[
        int, typer.Option(min=0, help="Show this much of each sequence; 0 for all of it.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Print the text and source of each sequence in a step's batch. Needs no GPU."""
    from ..run.directory import RunDirectory
    from ..run.errors import UserError
    from ..run.journal.reading import read_state
    from ..run.schedule import TrainingSchedule
    from ..run.schedule.data import find_data
    from .asking import settings_of
    from .quiet import without_megatrons_warnings

    directory = RunDirectory.existing(run)
    state = read_state(directory.journal)
    if state.started and state.started.script:
        raise UserError(f"{directory.root} supervises a script, which has its own data")
    schedule = TrainingSchedule.of(settings_of(directory, state), state)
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
