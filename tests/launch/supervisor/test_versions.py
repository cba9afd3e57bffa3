"""`outlast restart` and staging, as the real supervisor serves them on a virtual clock."""

import math
import random
from functools import partial

import pytest

from outlast.launch import history
from outlast.launch import protocol as wire
from outlast.report.ledger import Ledger
from outlast.report.summary.figures import steering_fields
from outlast.run import requests
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_state
from outlast.run.link import messages as link
from support.in_memory.invariants import check_invariants
from support.in_memory.world import Cue, World, step


@pytest.fixture
def world(tmp_path):
    return World(tmp_path, "cluster.nodes=2", "cluster.spares=1", freezes=True)


def on_trial(seen):
    return isinstance(seen, ev.Launched) and seen.on_trial


def restart(world, *overrides, **origin):
    return Cue(step(3), partial(world.ask_to_restart, *overrides, **origin))


def finish(world):
    """Gives the answers, once the run has ended with every invariant whole."""
    world.run_to_the_end()
    check_invariants(world)
    return world.events(ev.Answered)


def launches(world):
    return [(each.submission, each.on_trial) for each in world.events(ev.Launched)]


def sources(world):
    return [each.source for each in world.events(ev.Restored)]


def say(world, message):
    """Has rank 0 of the present attempt say something that sound code would not."""
    agent = world.life.scheduler.agents[world.node(0)]
    agent.tell(wire.RankMessage(agent.ranks.config.attempt, 0, message))


def test_new_code_goes_on_from_memory_and_serves_later_attempts(world):
    world.plan(restart(world, "train.micro_batch=2"), Cue(step(12), partial(world.lose_node, 1)))
    configs = []
    world.plan(
        Cue(lambda seen: isinstance(seen, wire.WarmUp) and configs.append(seen.program), None)
    )
    (answer,) = finish(world)
    (restarted,) = world.events(ev.Restarted)
    assert answer.granted
    assert launches(world) == [(1, False), (2, True), (2, False)]
    assert sources(world)[:2] == ["start", "memory"]
    assert restarted.step == world.events(ev.Restored)[1].step
    assert (configs[0].folder[-4:], configs[-1].folder[-4:]) == ("0001", "0002")
    assert '"micro_batch":2' in configs[-1].settings
    assert world.run.read_settings().train.micro_batch == 2
    assert read_state(world.run.journal).started.settings["train"]["micro_batch"] == 2
    ledger = Ledger.of(world.events())
    assert [each.incident.planned for each in ledger.interruptions] == [True, False]
    assert ledger.interruptions[0].steps_lost == 0
    assert [each["values"] for each in steering_fields(ledger)["restarts"]] == [restarted.values]


def test_another_layout_goes_through_the_disk(world):
    world.plan(restart(world, "parallel.tensor=2"))
    finish(world)
    assert sources(world) == ["start", "disk"]
    first, second = world.events(ev.Launched)
    assert first.layout != second.layout


@pytest.mark.parametrize("flaw", ["crash_rank", "hang_rank"])
@pytest.mark.parametrize("override", ["train.micro_batch=2", "parallel.tensor=2"])
def test_code_that_makes_no_step_is_given_up_and_no_node_is_blamed(world, flaw, override):
    breaks = Cue(ev.Restored, partial(getattr(world, flaw), 1))
    world.plan(restart(world, override), breaks)
    (answer,) = finish(world)
    assert not answer.granted
    assert world.events(ev.Restarted) == []
    assert launches(world) == [(1, False), (2, True), (1, False)]
    assert [(each.planned, each.suspect) for each in world.events(ev.Incident)] == [
        (True, None)
    ] * 2
    assert history.read_records(world.run.root.parent / "history")[0] == []
    assert Ledger.of(world.events()).seconds["recomputed"] == 0


def test_a_node_that_is_lost_in_a_trial_is_replaced_as_ever(world):
    world.plan(restart(world), Cue(ev.Restored, partial(world.lose_node, 1)))
    (answer,) = finish(world)
    last = world.events(ev.Incident)[-1]
    assert (answer.granted, last.cause, last.action) == (False, "node_lost", "swap")


def test_code_that_does_not_import_never_interrupts_training(world):
    world.import_error = "ImportError: no such name"
    world.plan(restart(world))
    (answer,) = finish(world)
    assert (answer.granted, launches(world)) == (False, [(1, False)])
    assert world.import_error in answer.text


def test_code_that_loads_an_older_step_is_given_up(world):
    older = link.JournalEvent(ev.Restored(2, 0, "start", "cpu", "", 1, "", 1, 1))
    world.plan(restart(world), Cue(ev.Restored, partial(say, world, older)))
    (answer,) = finish(world)
    assert not answer.granted
    assert launches(world)[-1] == (1, False)


def test_code_on_trial_cannot_have_a_checkpoint_set_aside(world):
    def reject():
        say(world, link.Rejected(world.run.checkpoints.steps()[-1], "it seems damaged"))

    world.plan(restart(world), Cue(ev.Restored, reject))
    finish(world)
    assert not world.run.checkpoints.damaged.exists()


def test_a_step_that_the_supervisor_died_before_hearing_of_is_not_kept(world):
    def is_step(seen):
        event = getattr(getattr(seen, "message", None), "event", None)
        return isinstance(event, ev.Step)

    world.plan(restart(world), Cue(ev.Restored, lambda: None), Cue(is_step, world.kill_supervisor))
    (answer,) = finish(world)
    _, trial, after = world.events(ev.Restored)
    assert (answer.granted, after.step) == (False, trial.step)
    assert (trial.step + 1, trial.attempt) in world.lineages


def test_a_restart_is_refused_while_the_run_cannot_save(world):
    world.plan(restart(world), Cue(wire.Preloaded, partial(world.fill_disk, 4.0)))
    (answer,) = finish(world)
    assert (answer.granted, launches(world)) == (False, [(1, False), (1, False)])


@pytest.mark.parametrize(
    ("overrides", "origin", "says"),
    [
        (["optimizer.lr=0.5"], {}, "would change its training"),
        (["cluster.spares=3"], {}, "only a new job can change cluster.spares"),
        (["train.device=cuda"], {}, "only a new job"),
        (["recovery.notify_command=[echo]"], {}, "only a new job"),
        ([], {"interface": "other"}, "outlast submit"),
        ([], {"replaces": 7}, "has been replaced"),
    ],
)
def test_the_supervisor_checks_a_restart_itself(world, overrides, origin, says):
    world.plan(restart(world, *overrides, **origin))
    (answer,) = finish(world)
    assert (answer.granted, launches(world)) == (False, [(1, False)])
    assert says in answer.text


@pytest.mark.parametrize("opened", ["requests/*.json", "jobs/0002", "jobs/0002/settings.yaml"])
def test_what_others_could_have_written_is_not_run(world, opened):
    def ask():
        world.ask_to_restart()
        (path,) = world.run.root.glob(opened)
        path.chmod(path.stat().st_mode | 0o020)

    world.plan(Cue(step(3), ask))
    (answer,) = finish(world)
    assert (answer.granted, launches(world)) == (False, [(1, False)])
    assert "owner" in answer.text


def test_a_second_restart_is_refused_until_the_first_has_ended(world):
    world.plan(restart(world), Cue(wire.Preload, world.ask_to_restart))
    assert sorted(each.granted for each in finish(world)) == [False, True]
    assert len(world.events(ev.Restarted)) == 1


def test_staging_interrupts_nothing_and_has_the_waiting_job_looked_at_again(tmp_path):
    world = World(tmp_path, "slurm.queue_ahead=true", job_seconds=math.inf, freezes=True)

    def stage():
        world.life.scheduler.job.successor = None
        world.ask(requests.Stage(world.freeze("slurm.time=5").number))

    queued = []
    world.plan(
        Cue(step(3), stage),
        Cue(step(15), lambda: queued.append(world.life.scheduler.job.successor)),
    )
    (answer,) = finish(world)
    assert (answer.granted, launches(world), queued) == (True, [(1, False)], ["2"])
    assert read_state(world.run.journal).newest_submission == 2


@pytest.mark.parametrize("seed", range(30))
def test_the_invariants_hold_whatever_befalls_a_restart(tmp_path, seed):
    draw = random.Random(seed)
    job_seconds = draw.choice([None, math.inf])
    cluster = ["cluster.nodes=2", "cluster.spares=2"]
    world = World(tmp_path, *cluster, seed=seed, job_seconds=job_seconds, freezes=True)
    moments = [wire.Preload, wire.Preloaded, wire.Halt, ev.Incident, wire.WarmUp, on_trial]
    moments += [ev.Restored, ev.Restarted]
    mishaps = [
        partial(world.crash_rank, 1),
        partial(world.lose_node, 1),
        partial(world.fill_disk, 1.0),
        world.ask_to_rewind,
        world.ask_to_stop,
        world.send_sigterm,
        world.kill_supervisor,
    ]
    later = [
        Cue(moment, draw.choice(mishaps), draw.choice([0, draw.uniform(0, 0.2)]))
        for moment in draw.choices(moments, k=2)
    ]
    world.plan(restart(world, draw.choice(["train.micro_batch=2", "parallel.tensor=2"])), *later)
    finish(world)
    tried = {each.attempt for each in world.events(ev.Launched) if each.on_trial}
    stepped = tried & {each.attempt for each in world.events(ev.Step)}
    assert len(stepped) == len(world.events(ev.Restarted))
