import errno
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from outlast.run.control.opening import open_run
from outlast.run.data.shard import read_shard
from outlast.run.errors import UserError
from outlast.run.settings import load_settings
from outlast.run.system import outages
from outlast.train.failures import describe_failure

# A real one: a small tmpfs in a mount namespace of the test's own.
ON_A_FULL_DISK = """
import contextlib, sys
from pathlib import Path
from types import SimpleNamespace
from outlast.run.control import opening
from outlast.run.system import outages
from outlast.run.errors import UserError
from outlast.run.journal.reading import epochs
from outlast.run.settings import load_settings

disk = Path(sys.argv[1])

def open_and_close(*overrides):
    settings = load_settings("toy", [f"run.dir={disk / 'run'}", *overrides])
    opening.open_run(settings, lambda event: None, ["train.py"])[0].close()

open_and_close()
with contextlib.suppress(OSError):
    (disk / "filler").write_bytes(bytes(5_000_000))
try:
    open_and_close("watchdog.storage_seconds=0.01")
except UserError as error:
    print(error)
outages.log = SimpleNamespace(warning=lambda text: (print(text), (disk / "filler").unlink()))
open_and_close()
print(epochs(disk / "run/journal"))
"""


@pytest.mark.slow
def test_a_resumed_run_waits_for_room_but_not_for_ever(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("namespaces are not allowed here")
    mounted = ["sh", "-c", 'mount -t tmpfs -o size=4m full "$0" && exec "$@"', tmp_path]
    command = [*private, *mounted, sys.executable, "-c", ON_A_FULL_DISK, tmp_path]
    *_, refusal, warning, epochs = subprocess.check_output(command, text=True).splitlines()
    assert refusal.startswith("run.dir=") and "No space left on device" in refusal
    assert "No space left on device. Waiting up to" in warning
    assert epochs == "[1, 2]"


@pytest.fixture
def failing_listings(monkeypatch):
    """A file server that gives each error in this list once."""
    numbers, listdir = [], os.listdir

    def flaky(path):
        if numbers:
            raise OSError(number := numbers.pop(), os.strerror(number))
        return listdir(path)

    monkeypatch.setattr(os, "listdir", flaky)
    monkeypatch.setattr(outages, "_RETRY_SECONDS", 0)
    return numbers


def test_a_listing_that_fails_is_not_taken_for_no_checkpoints(run, failing_listings):
    checkpoints = run.directory.checkpoints
    assert (checkpoints.steps(), checkpoints.pending()) == ([], [])
    for listing in (checkpoints.steps, checkpoints.pending):
        failing_listings.append(errno.EIO)
        with pytest.raises(UserError, match=r"cannot list .*checkpoints.*: Input/output error"):
            listing()


def test_a_job_waits_out_an_outage_and_a_person_is_told_at_once(run, failing_listings, capsys):
    settings = load_settings("toy", [f"run.dir={run.path}"])

    def open_and_close(job):
        open_run(settings, lambda event: None, ["train.py"], job)[0].close()

    job = SimpleNamespace(id="1", eligible_at=None)
    for number, opener in ((errno.ESTALE, None), (errno.EACCES, job)):
        failing_listings.append(number)
        with pytest.raises(UserError, match=os.strerror(number)):
            open_and_close(opener)
    failing_listings += [errno.ESTALE] * 3
    open_and_close(job)
    assert capsys.readouterr().err.count("Stale file handle. Waiting up to") == 1


def test_an_unreadable_shard_ends_the_run_only_if_it_is_missing(tmp_path):
    def failure():
        with pytest.raises(UserError) as raised:
            read_shard(str(tmp_path / "text"))
        failed = describe_failure(raised.value)
        return failed.cause, failed.final

    assert failure() == ("user_error", True)
    for suffix in ("idx", "bin"):
        (tmp_path / f"text.{suffix}").symlink_to("/proc/self/mem")  # reading its start gives EIO
    assert failure() == ("storage", False)
