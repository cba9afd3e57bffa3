import os
import signal
import subprocess
from pathlib import Path

import pytest

from outlast.run.system import linux


def test_a_memory_file_has_its_name_and_is_not_passed_to_programs():
    with os.fdopen(linux.memfd_create("notes"), "w+b") as file:
        assert "memfd:notes" in str(Path(f"/proc/self/fd/{file.fileno()}").readlink())
        assert not os.get_inheritable(file.fileno())


def test_a_pidfd_signals_its_process_and_none_that_comes_after():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        descriptor = linux.pidfd_open(child.pid)
        linux.pidfd_send_signal(descriptor, signal.SIGKILL)
        assert child.wait() == -signal.SIGKILL
    with pytest.raises(ProcessLookupError):
        linux.pidfd_send_signal(descriptor, signal.SIGKILL)
    os.close(descriptor)
