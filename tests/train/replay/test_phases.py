"""What the check tells the watchdog. A stand-in votes."""

import support.one_rank  # noqa: F401  # isort: skip

from unittest import mock

from outlast.launch.policy.limits import SLOW_PHASES
from outlast.run.settings import load_settings
from outlast.train.callbacks import replay
from outlast.train.replay.ballot import Result
from outlast.train.step import StepTimer


def test_the_first_check_has_time_to_compile_though_they_are_turned_on_in_mid_attempt():
    client, other = mock.Mock(), mock.Mock(last_step=100)
    client.in_force.return_value = load_settings("toy", ["numerics.replay_every_steps=0"])
    with mock.patch.object(replay, "Ballot") as ballot, mock.patch.object(replay, "Redo"):
        ballot.return_value.hold.return_value = Result()
        check = replay.CorruptionCheck(other, other, client, other, other, StepTimer(), other)
    check.before_training(0)
    for number in (5, 10):
        step = mock.Mock(number=number)
        check.before_report(step, mock.Mock(flags=mock.Mock(replay_on=True, replay_due=True)))
        check.after_step(step)
    assert [call.args[0] in SLOW_PHASES for call in client.enter.call_args_list] == [True, False]
