"""Paid time, as nodes come with spare jobs and are given back. A job has three nodes at first."""

import pytest

from outlast.report.ledger.nodes import present_roles
from outlast.run.journal import events as ev
from support.journals import GONE, Story, running


def paid(story):
    ledger = story.ledger()
    return ledger.nodes.paid_gpu_seconds(ledger.wall_seconds)


def active(story):
    ledger = story.ledger()
    return ledger.nodes.active_seconds(ledger.wall_seconds)


def swapped():
    """node1 is excluded after 20 s."""
    story = running().train(10).fail(0, "node_lost", "swap", ["node1"])
    return story.launch(0, ["node0", "node2"]).restore(10)


def test_an_excluded_node_is_paid_for_until_it_is_given_back():
    story = swapped().train(10)
    assert paid(story) == 3 * 30
    assert paid(story.add(ev.NodeReleased("node1", "")).train(70)) == 2 * 100 + 30
    assert present_roles(story.ledger().run)["node1"] == "excluded"


def test_a_node_that_slurm_took_stays_unpaid_once_it_is_excluded():
    story = running().train(10).add(ev.NodeReleased("node1", ""))
    story.fail(5, "node_lost", "swap", ["node1"]).launch(5, ["node0", "node2"]).restore(10)
    assert paid(story.train(70)) == 2 * 100 + 20


def test_a_spare_job_is_paid_for_from_its_start_even_if_its_node_never_joins():
    story = running().add(ev.SpareJobSubmitted("8")).train(30).add(ev.SpareJobStarted("8", "late"))
    assert paid(story.train(10)) == 3 * 50 + 10
    assert paid(story.add(ev.NodeReleased("late", "")).train(50)) == 3 * 100 + 10
    assert active(story)["late"] == 0


def test_a_spare_that_is_given_back_has_no_role():
    story = running().add(ev.SpareJobStarted("8", "late")).add(ev.NodeJoined("late", GONE))
    assert present_roles(story.ledger().run)["late"] == "spare"
    assert "late" not in present_roles(story.add(ev.NodeReleased("late", "")).ledger().run)


def test_a_node_that_comes_back_repaired_is_not_paid_for_meanwhile():
    story = running().train(10).fail(0, "node_lost", "swap", ["node1"])
    story.add(ev.NodeReleased("node1", "")).add(ev.SpareJobStarted("8", "node1"), 30)
    story.add(ev.NodeReadmitted("node1", ""), 10).launch().restore(10).train(40)
    assert (paid(story), active(story)["node1"]) == (3 * 100 - 30, 20 + 40)


def test_a_spare_jobs_node_in_the_first_attempt_is_paid_for_from_its_own_start():
    story = Story().start().add(ev.SpareJobStarted("8", "late"), 20)
    story.launch(10, ["node0", "late"]).restore(0).train(70)
    assert (paid(story), active(story)["late"]) == (3 * 100 + 80, pytest.approx(70))


def test_spare_jobs_end_with_the_job_that_made_them():
    story = running().add(ev.SpareJobStarted("8", "late")).train(40).end("queued")
    story.add(ev.NodeReleased("late", ""), 5).start(45).launch().restore(40).train(50)
    assert paid(story) == 3 * 100 + 40
