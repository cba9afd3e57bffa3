import random

import pytest

from outlast.run.journal.events import Answer
from outlast.run.replay.verdict import judge, without_peers, worth_keeping

RIGHT = 7


def said(node, *fingerprints, local_rank=0, question="q"):
    return [Answer(question, each, node, local_rank) for each in fingerprints]


def healthy(*nodes, times=2, **options):
    return [answer for node in nodes for answer in said(node, *[RIGHT] * times, **options)]


def found(*arguments):
    verdict = judge(*arguments)
    return verdict.finding, verdict.nodes


@pytest.mark.parametrize("wrong", [(1, 1), (1, 2), (1, RIGHT, RIGHT, 2)])
def test_a_majority_names_a_device_that_errs_twice(wrong):
    assert found(healthy("a", "c") + said("b", *wrong)) == ("outvoted", ["b"])


def test_the_devices_of_one_node_vote_too():
    answers = healthy("a") + healthy("a", local_rank=1) + said("a", 1, 1, local_rank=2)
    assert judge(answers).devices == (("a", 2),)


def test_two_that_disagree_are_tied_until_an_earlier_answer_or_a_spare_decides():
    answers = healthy("a", times=17) + said("b", *[1] * 17)
    assert found(answers) == ("tied", ["a", "b"])
    assert found(answers, healthy("b")) == ("outvoted", ["b"])
    kept = worth_keeping(answers, judge(answers))
    assert len(kept) == 4
    assert found(healthy("a", "spare"), kept) == ("outvoted", ["b"])
    assert found(healthy("spare") + said("b", 1, 1), kept) == ("outvoted", ["b"])


def test_a_lone_device_that_changes_its_answer_is_a_suspect_and_no_culprit():
    earlier, now = healthy("a"), said("a", *[1] * 17)
    assert found(now, earlier) == ("tied", ["a"])
    kept = worth_keeping(earlier + now, judge(now, earlier))
    verdict = judge(healthy("spare"), kept)
    assert (verdict.finding, verdict.nodes) == ("outvoted", ["a"])
    assert found(healthy("spare"), worth_keeping(kept + healthy("spare"), verdict))[0] == "agreed"


@pytest.mark.parametrize(("peers", "then"), [((), "tied"), (("a", "c"), "outvoted")])
def test_one_odd_result_is_only_doubted_until_it_comes_again(peers, then):
    answers = healthy(*peers, times=17) + said("b", 1, *[RIGHT] * 16)
    assert found(answers, healthy("b")) == ("erred_once", ["b"])
    assert found(answers, healthy("b"), {("b", 0)}) == (then, ["b"])


def test_one_odd_result_beside_a_culprits_is_not_counted_again_in_later_checks():
    answers = healthy("a", "c") + said("b", 1, 1) + said("d", 2, RIGHT)
    assert (verdict := judge(answers)).nodes == ["b"]
    assert found(healthy("a", "c", "d"), worth_keeping(answers, verdict)) == ("agreed", [])


def test_unlike_devices_are_not_compared():
    answers = healthy("a", "b") + said("c", 1, 1, question="on another model")
    assert found(answers) == ("agreed", [])
    assert without_peers(answers) == {("c", 0)}
    assert without_peers(answers, said("gone", 1, question="on another model")) == set()


def test_a_node_whose_devices_all_round_in_another_way_is_not_blamed():
    other = said("c", 1, 1) + said("c", 1, 1, local_rank=1)
    assert found(healthy("a", "b", "d") + other) == ("agreed", [])


@pytest.mark.parametrize("nodes", [1, 2, 3, 128])
@pytest.mark.parametrize("results", [2, 50, 2**53])
def test_kernels_that_do_not_repeat_blame_nobody(nodes, results):
    dice = random.Random(nodes)
    for _ in range(20):
        answers = [
            answer
            for node in range(nodes)
            for answer in said(f"n{node}", *(dice.randrange(results) for _ in range(17)))
        ]
        assert judge(answers).finding in ("agreed", "unrepeatable")


def test_a_kernel_that_seldom_strays_blames_nobody_but_hides_no_bad_device():
    dice = random.Random(0)
    answers = [
        answer
        for node in range(128)
        for answer in said(
            f"n{node}",
            *(RIGHT if dice.random() > 0.02 else dice.getrandbits(53) for _ in range(17)),
        )
    ]
    assert found(answers) == ("unrepeatable", [])
    assert found(answers + said("bad", *range(100, 117))) == ("outvoted", ["bad"])


def test_what_is_kept_does_not_grow_with_the_job():
    answers = healthy(*map(str, range(1024)), times=3)
    assert len(worth_keeping(answers, judge(answers))) == 6
