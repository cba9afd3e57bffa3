"""A rank that an agent started, to run the user's own script: `… SCRIPT [ARG…]` or `-m MODULE`."""

import atexit
import contextlib
import gc
import io
import logging
import runpy
import sys
from importlib import import_module
from pathlib import Path

from ...run.link.messages import Done
from ...run.link.to_agent import AgentClient
from .joining import connect, report_failure, take_place, wait_for_the_end


def _run(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        sys.path.insert(0, str(Path(command[0]).resolve().parent))
        runpy.run_path(command[0], run_name="__main__")


def _finish(link: AgentClient) -> None:
    link.enter("done")
    # The agent kills the ranks once all are done, so do what the interpreter's exit would have.
    logging.shutdown()
    for file in gc.get_objects():
        if issubclass(type(file), io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
    link.send(Done(link.step))
    # The attempt's store lives in rank 0, and the slower ranks may still need it.
    if link.assignment.rank == 0:
        wait_for_the_end()


def main(command: list[str]) -> None:
    link = connect()
    try:
        settings = take_place(link, lambda: import_module("..watch.probe", __package__))
        from ..peak import describe_script_device
        from ..watch.probe import watch_script

        watch_script(link, settings)
        link.describe_device = lambda: describe_script_device(settings, link.assignment.config)
        # Registered first, so it runs after the script's own exit handlers.
        atexit.register(_finish, link)
        link.enter("script")
        _run(command)
    except SystemExit as error:
        if error.code:
            report_failure(link, error)
    except Exception as error:
        report_failure(link, error)
    link.enter("saving")


if __name__ == "__main__":
    main(sys.argv[1:])
