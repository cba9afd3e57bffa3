import signal

import pytest

from outlast.launch.protocol import RankExit
from outlast.launch.supervisor.script import ScriptPauses, failure_to_save
from outlast.run.journal.events import Step
from outlast.run.link.messages import Failed


def test_a_pause_is_charged_once_whichever_ranks_made_it_and_timed_the_step():
    def charged(seconds):
        step = pauses.charge(Step(1, 1, None, seconds))
        return step.seconds, step.save_seconds

    pauses = ScriptPauses()
    pauses.note(60)
    assert charged(61) == (1, 60)
    pauses.note(59)  # another rank's, which was late to tell
    assert charged(1) == (1, 0)
    pauses.note(90)
    assert charged(1) == (1, 30), "timed by a rank that had paused before its last report"


FULL = RankExit(0, Failed("Traceback (most recent call last):\nOSError: No space left on device\n"))


@pytest.mark.parametrize(
    ("rank_exits", "told"),
    [
        ([FULL], "rank 0 raised OSError: No space left on device"),
        ([FULL, RankExit(1, exit_code=-signal.SIGTERM)], None),
        ([RankExit(0, Failed("Traceback (most recent call last):\nSystemExit: 143\n"))], None),
    ],
)
def test_a_save_that_fails_is_told_from_an_exit_on_the_signal(rank_exits, told):
    assert failure_to_save(rank_exits) == told
