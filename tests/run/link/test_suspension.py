import signal
import subprocess
import sys
import time

import pytest

from outlast.run.journal import events as ev
from outlast.run.link.suspension import Suspensions

WATCHED = """
import ctypes, sys
from outlast.run.link import suspension

suspension._SHORTEST_SECONDS = 0.5
reports = []
watch = suspension.SuspensionWatch(reports.append)
ctypes.PyDLL(None).sleep(1)  # holds the GIL
watch.catch_up()
print(len(reports), flush=True)
sys.stdin.readline()
watch.catch_up()
print(sum(reports), flush=True)
"""


def test_a_stopped_process_is_suspended_and_one_that_holds_the_gil_is_not():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WATCHED], **pipes) as process:
        assert process.stdout.readline() == "0\n"
        process.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        process.send_signal(signal.SIGCONT)
        assert float(process.communicate("\n")[0]) >= 1


def timings(step):
    return step.seconds, step.data_seconds, step.save_seconds


@pytest.mark.parametrize(
    "measured", [(73, 1, 2), (73, 71, 2), (3, 1, 72)], ids=["computing", "data", "saving"]
)
def test_it_is_taken_out_of_the_part_of_the_step_that_it_fell_in(measured):
    suspensions, (seconds, data, save) = Suspensions(), measured
    assert suspensions.for_journal(ev.Suspended(70), 1000)
    assert suspensions.for_journal(ev.Suspended(70.2), 1000.5) is None, "another rank's report"
    step = ev.Step(1, 5, 1.0, seconds, data_seconds=data, save_seconds=save)
    assert timings(suspensions.for_journal(step, 1001)) == (3, 1, 2)
    assert timings(suspensions.for_journal(step, 1080)) == measured, "only once"


def test_it_may_fall_after_steps_that_are_yet_to_be_reported_or_in_an_evaluation():
    suspensions = Suspensions()
    suspensions.for_journal(ev.Suspended(70), 1000)
    steps = [suspensions.for_journal(ev.Step(1, 5, 1.0, s), 1001) for s in (1, 1, 1, 71)]
    assert [step.seconds for step in steps] == [1] * 4
    suspensions.for_journal(ev.Suspended(30), 1050)
    assert suspensions.for_journal(ev.Evaluated(6, {}, 34), 1051).seconds == 4


def test_one_that_fell_in_the_set_up_is_in_no_step():
    suspensions = Suspensions()
    suspensions.for_journal(ev.Suspended(70), 1000)
    suspensions.for_journal(ev.Restored(1, 0, "start", "CPU", "", 1, "", 1, 1), 1001)
    assert suspensions.for_journal(ev.Step(1, 1, 1.0, 100), 1101).seconds == 100
