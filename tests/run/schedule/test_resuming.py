import pytest

from outlast.run.errors import UserError
from outlast.run.journal.events import Changed, Started
from outlast.run.journal.state import RunState
from outlast.run.schedule import check_schedule
from outlast.run.settings import load_settings
from outlast.run.system.processes import ProcessId


def resume(before, after, data="same", step=50):
    settings = load_settings("toy", before).model_dump(mode="json")
    started = Started(1, {}, ProcessId.current(), settings, "same", [])
    past = RunState(step=step, furthest_step=step, started=started)
    return check_schedule(past, load_settings("toy", [*before, *after]), data, [])


def test_changes_that_leave_the_training_as_it_is_are_announced():
    assert resume([], []) == []
    assert resume([], ["train.steps=300", "cluster.nodes=2"]) == [
        "train.steps was 200 and is now 300",
        "cluster.nodes was 1 and is now 2",
    ]


def test_precisions_may_change_as_the_stored_state_is_fp32_under_all_of_them():
    changes = ["train.precision=fp8", "train.gradient_precision=bf16", "parallel.gather_fp8=true"]
    assert resume([], changes) == [
        "train.precision was fp32 and is now fp8",
        "train.gradient_precision was fp32 and is now bf16",
        "parallel.gather_fp8 was false and is now true",
    ]


@pytest.mark.parametrize(
    "change", ["model.layers=2", "run.seed=9", "optimizer.schedule=wsd", "train.seq_len=32"]
)
def test_a_change_to_the_training_is_refused_by_name(change):
    with pytest.raises(UserError, match=f"{change.partition('=')[0]} was"):
        resume([], [change])


def test_other_data_under_the_same_name_is_refused():
    with pytest.raises(UserError, match=r"files in data\.paths"):
        resume([], [], data="other")


def test_a_longer_run_may_not_stretch_its_schedule_unasked():
    follows = ["optimizer.schedule_steps=null"]
    with pytest.raises(UserError, match=r"add optimizer\.schedule_steps=200"):
        resume(follows, ["train.steps=300"])
    assert resume(follows, ["train.steps=300", "optimizer.schedule_steps=200"])


def test_an_end_in_the_past_is_refused():
    with pytest.raises(UserError, match="already beyond"):
        resume([], ["train.steps=10"])


def test_a_run_that_never_made_a_step_may_change_anything():
    assert resume([], ["model.layers=2"], step=0) == []


def test_an_end_that_a_change_has_set_is_not_overridden_in_silence():
    settings = load_settings("toy").model_dump(mode="json")
    started = Started(1, {}, ProcessId.current(), settings, "same", [])
    edits = [Changed(201, {"train.steps": 300})]
    past = RunState(step=250, furthest_step=250, started=started, edits=edits)
    assert check_schedule(past, load_settings("toy"), "same", []) == []
    with pytest.raises(UserError, match="the change at step 201 has set it"):
        check_schedule(past, load_settings("toy", ["train.steps=400"]), "same", [])
