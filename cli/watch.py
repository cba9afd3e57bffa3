import math
import os
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..run.errors import UserError
from .arguments import Run, local_path


def watch(
    run: Run,
    webhook: Annotated[
        str | None,
        Option(metavar="URL", help="Post alerts here. OUTLAST_WEBHOOK keeps the URL out of `ps`."),
    ] = None,
    command: Annotated[
        str | None, Option(metavar="WORDS", help="Run this, with each alert as a last argument.")
    ] = None,
    once: Annotated[bool, Option("--once", help="Look once and return, for cron.")] = False,
    test: Annotated[bool, Option("--test", help="Only send a test alert.")] = False,
    every_seconds: Annotated[float, Option(help="How often to look.")] = 60,
    stalled_minutes: Annotated[float, Option(help="With no step, before an alert.")] = 20,
    queued_hours: Annotated[float, Option(help="In the queue, before an alert.")] = 6,
    slow_ratio: Annotated[float, Option(help="Step time over the best, for an alert.")] = 1.25,
    slow_minutes: Annotated[float, Option(help="Of steps, to take a mean over.")] = 10,
    wandb: Annotated[bool, Option(help="Upload to W&B whatever the job does not.")] = True,
    state: Annotated[
        Path | None,
        Option(metavar="DIR", parser=local_path, help="Where to remember what has been sent."),
    ] = None,
) -> None:
    """Send an alert when a run is stalled, slow, failed, or neither running nor queued."""
    from ..launch.slurm.queue import has_job
    from ..report.watch.hooks import WEBHOOK_VARIABLE, Command, Hook, Terminal, Webhook
    from ..report.watch.judgement import Limits
    from ..report.watch.mailbox import default_state_folder
    from ..report.watch.watcher import Watcher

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
    hooks: list[Hook] = [] if url is None else [Webhook(url)]
    hooks += [] if command is None else [Command(command)]
    watcher = Watcher(
        # Not resolved, which would wait for the run's storage.
        root=Path(os.path.normpath(Path(run).expanduser().absolute())),
        hooks=hooks or [Terminal()],
        limits=Limits(60 * stalled_minutes, 3600 * queued_hours, slow_ratio, 60 * slow_minutes),
        has_job=has_job,
        state_folder=state or default_state_folder(),
        wandb=wandb,
    )
    if not (watcher.send_test() if test else watcher.watch(None if once else every_seconds)):
        raise Exit(1)
