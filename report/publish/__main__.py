"""A supervisor's publisher. Standard input holds the settings, and ends when the run does."""

import contextlib
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn, cast

import msgspec

from ...run.directory import RunDirectory
from ...run.settings import Settings
from ...run.system.logs import configure_logging
from .redaction import without_secrets
from .supervised import Remark, Target, drain_seconds, kill_descendants

_NICENESS = 5


def main(target: Target, run: RunDirectory) -> NoReturn:
    os.nice(_NICENESS)
    # Whatever libraries and their children print goes to the log.
    remarks = os.dup(1)
    os.dup2(2, 1)
    settings = Settings.model_validate_json(sys.stdin.buffer.readline())
    ending = threading.Event()

    def remark(message: Remark) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(remarks, msgspec.json.encode(message) + b"\n")

    def announce(where: str) -> None:
        remark(Remark("where", where))

    def end_with_the_supervisor() -> None:
        sys.stdin.buffer.read()
        ending.set()
        # A supervisor that is still alive keeps the same deadline, and is first.
        time.sleep(drain_seconds(target, settings) + 1)
        _leave(1)

    threading.Thread(target=end_with_the_supervisor, daemon=True).start()
    try:
        if target == "wandb":
            from .to_wandb import publish_for_supervisor

            publish_for_supervisor(run, settings.wandb, ending, announce)
        else:
            from .to_prometheus import serve

            serve(run, settings.prometheus, ending, announce)
    except Exception as error:
        print(without_secrets(traceback.format_exc()), file=sys.stderr, flush=True)
        remark(Remark("problem", without_secrets(str(error) or repr(error)).splitlines()[0]))
        _leave(1)
    _leave(0)


def _leave(status: int) -> NoReturn:
    """Skips wandb's exit hooks, which wait for a server without limit."""
    kill_descendants(os.getpid())
    os._exit(status)


if __name__ == "__main__":
    configure_logging(times=True)
    main(cast(Target, sys.argv[1]), RunDirectory(Path(sys.argv[2])))
