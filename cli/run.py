import os
import sys
import traceback
from contextlib import closing
from pathlib import Path

import typer

from ..run.errors import UserError
from ..run.system.logs import configure_logging, log
from .arguments import Config, Overrides


def run(config: Config, overrides: Overrides = None) -> None:
    """Train under supervision. The same command resumes.

    After `--`, give SCRIPT [ARG...] or -m MODULE [ARG...] to supervise your own torchrun script.
    """
    from ..launch.slurm.ending import report_error

    configure_logging(times=not sys.stdout.isatty())
    try:
        status = _run(config, overrides or [])
    except Exception as error:
        report_error(config, overrides or [], error)
        raise
    if status:
        raise typer.Exit(status)


def _run(config: str, overrides: list[str]) -> int:
    """Gives the exit status."""
    from ..launch.slurm.choosing import choose_scheduler
    from ..launch.slurm.ending import report_error
    from ..launch.supervisor.main import supervise
    from ..report.live import LiveReport
    from ..report.publish import publishing
    from ..run.directory import RunDirectory
    from ..run.journal.events import AnyEvent
    from ..run.settings import load_settings

    overrides, script = split_off_script(overrides)
    settings = load_settings(config, overrides)
    if (scheduler := choose_scheduler(settings, script)) is None:
        return 0
    directory = RunDirectory.of(settings)
    report = LiveReport(directory)

    def observe(event: AnyEvent) -> None:
        report.observe(event)
        publish(event)

    try:
        with closing(report), publishing(settings) as publish:
            ended = supervise(settings, script, scheduler, observe)
    except Exception as error:
        if scheduler.job is None or isinstance(error, UserError):
            raise
        traceback.print_exception(error)
        report_error(config, overrides, error)
        return os.EX_SOFTWARE  # the batch script then waits for the rescue
    if ended and ended.state == "queued":
        log.info(ended.reason)
    log.info(f"\n{ended.state if ended else 'already finished'}: {directory.root}")
    if failure := report.conclude():
        log.error(failure)
    if ended and ended.state == "failed":
        saved = directory.checkpoints.steps()
        last = f" The last checkpoint is of step {saved[-1]}." if saved else ""
        log.error(f"{ended.reason.rstrip('.')}.{last}")
        return 2 if ended.bad_input else 1
    return 1 if failure and not (ended and ended.state == "queued") else 0


def split_off_script(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The parser drops the `--`, so it is looked for in the command line itself."""
    if "--" not in sys.argv:
        return arguments, []
    script = sys.argv[sys.argv.index("--") + 1 :]
    if script in ([], ["-m"]):
        raise UserError("`--` must be followed by a script, or by -m and a module")
    if script[0] != "-m" and not Path(script[0]).is_file():
        raise UserError(
            f"{script[0]} is not a file. After `--`, name a Python script, as to torchrun."
        )
    return arguments[: -len(script)], script
