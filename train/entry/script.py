"""The main program of a rank that runs a user's script: `… SCRIPT [ARG…]` or `… -m MODULE`."""

import atexit
import contextlib
import gc
import io
import logging
import os
import runpy
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from ...run.link.client import AgentClient, StateKeeper
from ...run.link.messages import SCRIPT_TEXT, STANDBY, Done
from .imports import import_shared
from .joining import connect, join_attempt, report_failure, wait_to_be_killed
from .script_imports import correct_imported_rank, import_leading


def _run(command: list[str]) -> None:
    """Runs the script or module as `python` would."""
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        sys.path.insert(0, str(Path(command[0]).resolve().parent))
        _run_file(command[0], os.environ.pop(SCRIPT_TEXT, command[0]))


def _run_file(name: str, frozen: str) -> None:
    """Runs the text that the script had when it was frozen, as if it still lay at `name`."""
    text = Path(frozen).read_bytes()
    if Path(name).is_file() and Path(name).read_bytes() == text:
        runpy.run_path(name, run_name="__main__")
        return
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = name
    exec(compile(text, frozen, "exec"), vars(module))


def _import_ahead(command: list[str]) -> None:
    """Imports torch. A standby has the time for what the script will import, too."""
    import_module("..watch.probe", __package__)
    if STANDBY in os.environ:
        import_shared()
        import_module("..script.keeper", __package__)
        if command[0] != "-m":
            text = Path(os.environ.get(SCRIPT_TEXT, command[0]))
            import_leading(text, Path(command[0]).resolve().parent)
        elif command[1].startswith("outlast.") and (spec := find_spec(command[1])) and spec.origin:
            import_leading(Path(spec.origin), Path.cwd())


def _keep_state(*arguments: Any, **options: Any) -> StateKeeper:
    from ..script.keeper import ScriptKeeper

    return ScriptKeeper(*arguments, **options)


def _stop(client: AgentClient) -> NoReturn:
    """Ends a script at a step boundary. None of it runs on, or it would take this for its end."""
    _finish(client, stopped=True)
    wait_to_be_killed()


def _finish(client: AgentClient, stopped: bool = False) -> None:
    """Tells the agent that the script has ended well, or has been stopped."""
    client.enter("done")
    # The agent kills the ranks once all are done, so do what the interpreter's exit would have.
    logging.shutdown()
    for file in gc.get_objects():
        if issubclass(type(file), io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
    client.send(Done(client.step, stopped, bool(client.keeper and client.keeper.skips_last_save)))
    # The attempt's store lives in rank 0, and the slower ranks may still need it.
    if client.assignment.rank == 0:
        wait_to_be_killed()


def main(command: list[str]) -> None:
    client = connect()
    try:
        settings = join_attempt(client, partial(_import_ahead, command))
        correct_imported_rank(client.assignment.rank)
        from ..script.ddp import notice_wrappers
        from ..watch.probe import ScriptMonitor

        monitor = client.monitor = ScriptMonitor(client, settings)
        stop = partial(_stop, client)
        client.keep_state = partial(_keep_state, client, settings, monitor.collectives, stop)
        notice_wrappers()
        # Registered first, so it runs after the script's own exit handlers.
        atexit.register(_finish, client)
        client.enter("script")
        try:
            _run(command)
        except SystemExit as error:
            if error.code:
                raise
        if client.keeper:
            client.keeper.finish()
    except (Exception, SystemExit) as error:
        report_failure(client, error)
    client.enter("saving")  # the script's threads and exit handlers may still be writing


if __name__ == "__main__":
    main(sys.argv[1:])
