"""The command that finds the fastest settings on the real hardware."""

import json
import signal
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..run.errors import UserError
from ..run.system.logs import log
from ..run.text import plural
from .arguments import AsJson, Config, Overrides, local_path
from .output import echo

if TYPE_CHECKING:
    from ..launch.tuning.session import Options
    from ..run.settings import Settings
    from ..run.tuning.record import Trial, TuningFolder

_CHOICES = "micro_batch,overlap_data,overlap_tensor,bucket_size,norm_kernels"


def tune(
    config: Config,
    overrides: Overrides = None,
    layouts: Annotated[
        int, typer.Option(min=0, help="How many of the best-ranked layouts to time.")
    ] = 5,
    choices: Annotated[
        str, typer.Option(metavar="NAME,...", help="What to vary in the best layout, or none.")
    ] = _CHOICES,
    steps: Annotated[int, typer.Option(min=2, max=10_000, help="Timed steps in each trial.")] = 8,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", parser=local_path, help="Unless set, run.dir with -tune added."
        ),
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Try again what has failed.")] = False,
    submit: Annotated[bool, typer.Option("--submit", help="Queue it with sbatch.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check, and print the batch script. Needs no Slurm.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Time the best-ranked layouts and other choices, and print the fastest. The same resumes."""
    from ..launch.tuning import submitting
    from ..launch.tuning.session import Options
    from ..run.pretrained.resolving import resolve_settings
    from ..run.tuning.record import TuningFolder

    names = () if choices == "none" else tuple(name.strip() for name in choices.split(","))
    options = Options(layouts, names, steps, retry)
    settings = resolve_settings(config, overrides or ())
    try:
        folder = TuningFolder.of(settings, output)
        if dry_run:
            script = submitting.batch_script(settings, folder, options)
            print(json.dumps({"script": script}) if as_json else script.rstrip("\n"))
            return
        submitting.refuse_if_queued(folder)
        if not submit:
            _tune_here(settings, folder, options, as_json)
            return
        job = submitting.submit(settings, folder, options)
    except OSError as error:
        if error.filename is None:
            raise
        raise UserError(f"cannot tune: {error.filename}: {error.strerror}") from None
    output = folder.starts / f"{job}.log"
    if as_json:
        print(json.dumps({"job": job, "output": str(output)}))
    else:
        echo(f"Submitted job {job}. Its output goes to {output}")


def _tune_here(
    settings: "Settings", folder: "TuningFolder", options: "Options", as_json: bool
) -> None:
    from ..launch.tuning import session
    from ..launch.tuning.nodes import AllocationLost
    from ..report.summary.text import table_text
    from ..run.settings.stored import SETTINGS
    from ..run.system.files import write_atomically
    from ..run.tuning.result import make_result, remarks, table, trial_line

    def show(trial: "Trial") -> None:
        log.info(trial_line(settings, trial))

    # So that scancel and the time limit, like Ctrl-C, end the ranks and record nothing of them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(sys.stderr):  # standard output is for the result alone
            tuned = session.tune(settings, folder, options, show)
    except (KeyboardInterrupt, AllocationLost) as error:
        log.error(f"{str(error) or 'interrupted'}. The same command resumes.")
        raise typer.Exit(1) from None
    stored = tuned.frozen.folder / SETTINGS
    result = make_result(settings, tuned.record.machine, tuned.standings, stored)
    if result.yaml:
        write_atomically(folder.fastest, result.yaml.encode())
    else:
        folder.fastest.unlink(missing_ok=True)
    if as_json:
        print(json.dumps(asdict(result) | {"folder": str(folder.root)}))
    else:
        if result.yaml:
            echo(f"Measured with {plural(result.ranks, 'rank')} on {result.device}")
            echo(table_text(table(result, settings)))
        echo("\n".join(remarks(result, settings)))
        if result.yaml:
            echo(f"\n# {folder.fastest}\n{result.yaml.rstrip()}")
    if result.fastest is None:
        log.error("no candidate could be timed")
        raise typer.Exit(1)
