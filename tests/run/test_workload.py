import msgspec

from outlast.run.journal import events as ev
from outlast.run.journal.state import RunState
from outlast.run.system.processes import ProcessId
from outlast.run.workload import TRAINER, Workload

FIRST_REPORT = ev.Restored(1, 0, "script", "cpu", "its own", 1e9, "measured", 0, 0)


def started(*script):
    return ev.Started(ev.VERSION, {}, ProcessId.current(), {}, "", list(script))


def capabilities(workload):
    return {name for name, value in vars(workload).items() if value is True}


def test_the_trainer_has_every_capability_and_a_script_has_none():
    script = Workload.of(["train.py", "--lr=1"])
    assert Workload.of([]) == TRAINER
    assert capabilities(TRAINER) == vars(TRAINER).keys() - {"command"}
    assert (script.command, capabilities(script)) == (("train.py", "--lr=1"), set())


def test_the_journal_gives_the_workload_without_a_scripts_arguments():
    assert RunState().workload == RunState.of([started()]).workload == TRAINER
    assert RunState.of([started("-m", "lab", "--token=x")]).workload.command == ("-m", "lab")


def test_a_script_reports_steps_only_once_it_has_used_the_tracker():
    assert RunState.of([started()]).known_step == 0
    state = RunState.of([started("train.py")])
    assert (state.reports_steps, state.known_step) == (False, None)
    state.apply(FIRST_REPORT)
    assert (state.reports_steps, state.known_step) == (True, 0)


def test_the_journal_remembers_that_a_script_has_state_until_it_runs_without():
    restored = msgspec.structs.replace(FIRST_REPORT, source="start")
    state = RunState.of([started("train.py"), restored, started("train.py")])
    assert capabilities(state.workload) == {"has_snapshots", "stops_between_steps"}
    state.apply(FIRST_REPORT)
    assert capabilities(state.workload) == set()
