import subprocess
import sys

# The process is a second old when it execs into Outlast, as a wrapper that installs it would be.
WRAPPED = """
import time
began = time.monotonic()
from outlast.run.system.processes import seconds_alive
print(seconds_alive() <= time.monotonic() - began)
"""


def test_what_a_process_did_before_it_became_outlast_is_not_start_up():
    command = ["sh", "-c", 'sleep 1; exec "$@"', "sh", sys.executable, "-c", WRAPPED]
    assert subprocess.check_output(command, text=True) == "True\n"
