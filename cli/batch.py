import json
from typing import Annotated

import typer

from .arguments import AsJson, Run


def batch(
    run: Run,
    step: Annotated[int, typer.Option(min=1, help="Any step of the run, made or not.")],
    characters: Annotated[
        int, typer.Option(min=0, help="Show this much of each sequence; 0 for all of it.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Print the text and source of each sequence in a step's batch. Needs no GPU."""
    from ..run.course import Course
    from ..run.course.data import find_data
    from ..run.directory import RunDirectory
    from ..run.errors import UserError
    from ..run.journal.reading import read_state
    from ..run.progress import say
    from .asking import settings_of
    from .quiet import without_megatrons_warnings

    directory = RunDirectory.existing(run)
    state = read_state(directory.journal)
    if state.started and state.started.script:
        raise UserError(f"{directory.root} supervises a script, which has its own data")
    course = Course.of(settings_of(directory, state), state)
    if step > course.last_step:
        raise UserError(f"--step {step}: the run has the steps from 1 to {course.last_step}")
    with without_megatrons_warnings():
        from ..train.data.showing import read_batch

    sequences = read_batch(course, find_data(course.base, state), step)
    if as_json:
        print(json.dumps([vars(each) for each in sequences]))
        return
    for each in sequences:
        say(f"--- row {each.row}: sample {each.position:,} of {each.source}, in {each.shard}")
        say(each.text[:characters] + "…" if 0 < characters < len(each.text) else each.text)
