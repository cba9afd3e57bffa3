"""`slurm.setup` in a job that `submit` did not make. test_jobs.py has it under a real sbatch."""

import subprocess
import sys

import pytest

from outlast.launch.slurm.batch_script import resize_script
from outlast.run.settings import load_settings

PROGRAM = """
import os, sys
from outlast.launch.slurm.batch_script import run_setup
run_setup(open("commands").read().splitlines())
print(os.environ.get("TOKEN"), oct(os.umask(0)), os.getcwd(), sys.argv[1:], input())
print([name for name in os.environ if "SETUP" in name], len(os.listdir("/proc/self/fd")))
"""


def run_with(folder, *commands):
    (folder / "commands").write_text("\n".join(commands))
    command = [sys.executable, "-c", PROGRAM, "a b"]
    return subprocess.run(command, cwd=folder, input="typed", capture_output=True, text=True)


def test_the_program_goes_on_with_what_the_commands_set_and_no_command_line_shows_them(tmp_path):
    commands = "export TOKEN=hunter2", "umask 027", "cat /proc/$$/cmdline >line", "cd /"
    first, second = run_with(tmp_path, *commands).stdout.splitlines()
    assert first == f"hunter2 0o27 {tmp_path} ['a b'] typed"
    assert second == run_with(tmp_path).stdout.splitlines()[1]
    assert b"bash" in (line := (tmp_path / "line").read_bytes()) and b"hunter2" not in line


@pytest.mark.parametrize(("command", "status"), [("(exit 7)", 7), ("no-such-command", 127)])
def test_a_command_that_fails_is_an_error_and_the_rest_do_not_run(tmp_path, command, status):
    done = run_with(tmp_path, command, "touch ran")
    assert f"UserError: slurm.setup ended with status {status}" in done.stderr
    assert not (tmp_path / "ran").exists()


def test_an_exit_trap_among_the_commands_keeps_neither_a_run_nor_a_resizer_from_going_on(tmp_path):
    assert "['a b'] typed" in run_with(tmp_path, "trap true EXIT").stdout
    settings = load_settings("toy", ["slurm.setup=[trap true EXIT]", "slurm.python=/bin/echo"])
    command = ["bash", "-c", resize_script(settings, tmp_path)]
    assert "resizing" in subprocess.run(command, capture_output=True, text=True).stdout
