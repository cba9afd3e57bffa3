"""The commands that show how a run is going."""

import json
import math
import os
import sys
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..run.errors import UserError
from ..run.system.logs import configure_logging, log
from ..run.text import printable_lines
from .arguments import AsJson, Html, Price, Run, check_price, local_path
from .output import echo

if TYPE_CHECKING:
    from ..report.status import RunStatus
    from ..run.directory import RunDirectory

Project = Annotated[str | None, typer.Option(help="The W&B project, if not the run's own.")]
Entity = Annotated[str | None, typer.Option(help="The W&B team, if not the run's own.")]

_WATCH_SECONDS = 1.0
_SLURM_SECONDS = 60.0


def status(
    run: Run,
    as_json: AsJson = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it up to date until the run ends.")
    ] = False,
) -> None:
    """Show where a run stands: its loss, speed, checkpoint, spares and last incident."""
    from ..report.status import status_text
    from ..run.directory import RunDirectory

    statuses = _follow(RunDirectory.existing(run))
    if not sys.stdout.isatty():  # a log gets each change of the run, but not of the ages shown
        statuses = (each for each, _ in groupby(statuses))
    texts = (printable_lines(status_text(each)) for each in statuses)
    if as_json and watch:
        raise UserError("--json prints one document, so it cannot be combined with --watch")
    if not watch:
        print(json.dumps(next(statuses).as_json()) if as_json else next(texts))
    elif sys.stdout.isatty():
        _show_in_place(texts)
    else:
        for text in texts:
            print(text, flush=True)


def _follow(directory: "RunDirectory") -> Iterator["RunStatus"]:
    """Yields the status now, and every second until the run ends. It asks Slurm more rarely."""
    from ..launch.slurm.queue import has_job, waiting_jobs
    from ..report.status import ask_why_jobs_wait, read_status, with_waiting_jobs

    while True:
        found = answered = read_status(directory, has_job)
        reasons = ask_why_jobs_wait(directory, found, waiting_jobs)
        asked = time.monotonic()
        while (found.state, found.pending_jobs) == (answered.state, answered.pending_jobs):
            found.in_queue = answered.in_queue
            yield with_waiting_jobs(found, reasons)
            if not found.may_go_on:
                return
            time.sleep(_WATCH_SECONDS)
            if time.monotonic() - asked > _SLURM_SECONDS:
                break
            found = read_status(directory)


def _show_in_place(texts: Iterator[str]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for text in texts:
            live.update(Text(text), refresh=True)


def watch(
    run: Run,
    webhook: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Post alerts here. OUTLAST_WEBHOOK keeps the URL out of `ps`."
        ),
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(metavar="WORDS", help="Run this, with each alert as a last argument."),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Look once and return, for cron.")] = False,
    test: Annotated[bool, typer.Option("--test", help="Only send a test alert.")] = False,
    every_seconds: Annotated[float, typer.Option(help="How often to look.")] = 60,
    stalled_minutes: Annotated[float, typer.Option(help="With no step, before an alert.")] = 20,
    queued_hours: Annotated[float, typer.Option(help="In the queue, before an alert.")] = 6,
    slow_ratio: Annotated[
        float, typer.Option(help="Step time over the best, for an alert.")
    ] = 1.25,
    slow_minutes: Annotated[float, typer.Option(help="Of steps, to take a mean over.")] = 10,
    wandb: Annotated[bool, typer.Option(help="Upload to W&B whatever the job does not.")] = True,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", parser=local_path, help="Where to remember what has been sent."
        ),
    ] = None,
) -> None:
    """Send an alert when a run is stalled, slow, failed, or neither running nor queued."""
    from ..launch.slurm.queue import has_job
    from ..report.watch.alert_queue import default_state_folder
    from ..report.watch.hooks import WEBHOOK_VARIABLE, CommandHook, Hook, TerminalHook, Webhook
    from ..report.watch.rules import AlertLimits
    from ..report.watch.watcher import Watcher

    configure_logging(times=not sys.stdout.isatty())
    for flag, value, floor in [
        ("every-seconds", every_seconds, 0),
        ("stalled-minutes", stalled_minutes, 0),
        ("queued-hours", queued_hours, 0),
        ("slow-ratio", slow_ratio, 1),
        ("slow-minutes", slow_minutes, 0),
    ]:
        if not floor < value < math.inf:
            raise UserError(f"--{flag} {value:g}: should be a number above {floor}")
    # Taken out, so that no child process inherits the secret.
    inherited = os.environ.pop(WEBHOOK_VARIABLE, None)
    url = inherited if webhook is None else webhook
    hooks: list[Hook] = []
    if url is not None:
        hooks.append(Webhook(url))
    if command is not None:
        hooks.append(CommandHook(command))
    watcher = Watcher(
        # Not resolved, which would wait for the run's storage.
        root=Path(os.path.normpath(Path(run).expanduser().absolute())),
        hooks=hooks or [TerminalHook()],
        limits=AlertLimits(
            60 * stalled_minutes, 3600 * queued_hours, slow_ratio, 60 * slow_minutes
        ),
        has_job=has_job,
        state_folder=state or default_state_folder(),
        wandb=wandb,
    )
    interval = None if once else every_seconds
    succeeded = watcher.send_test() if test else watcher.watch(interval)
    if not succeeded:
        raise typer.Exit(1)


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Several are compared.")],
    as_json: AsJson = False,
    html: Html = None,
    steps: Annotated[
        bool, typer.Option("--steps", help="Print each kept step, as JSON Lines.")
    ] = False,
    price: Price = None,
) -> None:
    """Show where a run's time went: goodput, MFU, ETTR, MTTF and incidents."""
    from ..report.ledger import read_ledger
    from ..report.summary.figures import build_report, step_fields
    from ..report.summary.text import drill_failure, summary_text, table_text
    from ..report.summary.wording import comparison
    from ..run.directory import RunDirectory

    check_price(price)
    if steps and len(runs) > 1:
        raise UserError("--steps takes one run")
    directories = {run: RunDirectory.existing(run) for run in runs}
    ledgers = {run: read_ledger(directory) for run, directory in directories.items()}
    found = {run: build_report(ledger, price) for run, ledger in ledgers.items()}
    if html:
        from ..report.page import write_page

        write_page(html, ledgers, found)
    if steps:
        for step in ledgers[runs[0]].kept_steps:
            print(json.dumps(step_fields(step)))
    elif as_json:
        named = [{"run": run, **found[run]} for run in runs]
        print(json.dumps(named if len(runs) > 1 else named[0]))
    elif len(runs) > 1:
        echo(table_text(comparison(found)))
    else:
        echo(summary_text(ledgers[runs[0]], found[runs[0]]))
    failures = {run: why for run, ledger in ledgers.items() if (why := drill_failure(ledger))}
    if failures and not steps:
        for run, why in failures.items():
            log.error(f"{run}: {why}")
        raise typer.Exit(1)


def publish(
    run: Run,
    project: Project = None,
    entity: Entity = None,
    id_suffix: Annotated[
        str | None, typer.Option(help="Makes a new W&B run, as after the last was deleted there.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Do not follow a live run.")] = False,
    offline: Annotated[
        bool, typer.Option("--offline", help="Write W&B's offline files, and upload nothing.")
    ] = False,
) -> None:
    """Send Weights & Biases what it lacks of a run, and follow a live one to its end."""
    from ..report.publish.destination import wandb_settings
    from ..report.publish.errors import exiting_on_error
    from ..run.directory import RunDirectory

    directory = RunDirectory.existing(run)
    chosen = wandb_settings(directory, project, entity, id_suffix)
    with exiting_on_error():
        from ..report.publish.to_wandb import publish_run

        step = publish_run(
            directory,
            chosen,
            mode="offline" if offline else "online",
            follow="nothing" if once else "run",
            announce=lambda where: echo(f"W&B: {where}"),
        )
    echo("published all that there is" if step is None else f"published up to step {step}")


def dashboard(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run, whose W&B project is meant.")
    ] = None,
    project: Project = None,
    entity: Entity = None,
) -> None:
    """Create a Weights & Biases dashboard for a project's runs."""
    from ..report.publish.destination import wandb_settings
    from ..report.publish.errors import exiting_on_error
    from ..run.directory import RunDirectory

    chosen = wandb_settings(None if run is None else RunDirectory.existing(run), project, entity)
    with exiting_on_error():
        from ..report.publish.client import project_of, require_login

        require_login()
        from ..report.publish.dashboard import create_dashboard

        print(create_dashboard(chosen.entity, project_of(chosen)))
