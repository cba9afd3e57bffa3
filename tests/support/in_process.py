"""Runs `outlast` in the test's own process, which saves the half second that a start costs."""

import io
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest

from outlast.cli.main import main


def outlast(*arguments, status=0):
    """For commands that start no ranks. With `status=None`, any exit status will do."""
    command, on_sigterm = ["outlast", *map(str, arguments)], signal.getsignal(signal.SIGTERM)
    with (
        patch.multiple(sys, argv=command, excepthook=sys.excepthook),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
        pytest.raises(SystemExit) as ended,
    ):
        main()
    signal.signal(signal.SIGTERM, on_sigterm)
    done = CompletedProcess(command, ended.value.code, output.getvalue(), errors.getvalue())
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def in_process(*arguments, status=0):
    """All that it printed, on either stream."""
    done = outlast(*arguments, status=status)
    return done.stdout + done.stderr
