import shutil

import pytest

from outlast.run.control.offline import apply_requests_offline
from outlast.run.control.rewinding import undo_steps_after
from outlast.run.directory import RunDirectory
from outlast.run.journal.reading import read_state
from support.in_process import outlast


def after_the_rewind(run):
    apply_requests_offline(run, run.read_settings())
    return read_state(run.journal).step


@pytest.mark.parametrize(
    ("sound_step", "keep", "target"), [(25, 3, 20), (30, 3, 30), (0, 3, 0), (5, 4, 0), (5, 3, 10)]
)
def test_it_goes_back_to_the_newest_state_that_is_beyond_doubt(stopped, sound_step, keep, target):
    said = undo_steps_after(stopped, sound_step, keep)
    assert after_the_rewind(stopped) == target
    assert ("may already have spoiled" in said) == (target > sound_step)


def test_a_fork_never_goes_back_past_its_beginning(stopped, tmp_path):
    outlast("fork", stopped.root, "--at", 20, "--output", tmp_path / "fork")
    shutil.rmtree(stopped.root)
    fork = RunDirectory(tmp_path / "fork")
    assert "spoiled" not in undo_steps_after(fork, 0, keep=3)
    assert after_the_rewind(fork) == 20
