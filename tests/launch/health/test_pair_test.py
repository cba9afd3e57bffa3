import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.launch.health.pair_test import (
    PairResult,
    PairTrial,
    both_passed,
    culprits,
    free_port,
    next_round,
    pair_test,
)
from support.listeners import listeners_until

HERE = "127.0.0.1"


def search(count, passes):
    nodes, rounds = [f"n{index}" for index in range(count)], []
    while pairs := next_round(nodes, rounds):
        busy = [node for pair in pairs for node in pair]
        assert len(busy) == len(set(busy))
        rounds.append([PairTrial(a, b, passes({int(a[1:]), int(b[1:])})) for a, b in pairs])
    return {int(node[1:]) for node in culprits(nodes, rounds)}, len(rounds)


@pytest.mark.parametrize("count", range(1, 10))
def test_no_innocent_is_ever_named_and_a_lone_culprit_always_is(count):
    for size in range(count + 1):
        for bad in map(set, itertools.combinations(range(count), size)):
            named, _ = search(count, bad.isdisjoint)
            assert named <= bad
            if 2 * size >= count:
                assert not named
            elif size <= 2:
                assert named == bad


def test_a_large_job_takes_few_rounds():
    assert search(128, lambda pair: True) == (set(), 1)
    assert search(128, {77}.isdisjoint) == ({77}, 2)
    assert search(128, {3, 67, 100}.isdisjoint) == ({3, 67, 100}, 3)
    assert search(128, lambda pair: False) == (set(), 2)


def test_one_bad_path_or_a_test_that_cannot_run_names_nobody():
    assert search(8, lambda pair: pair != {0, 4})[0] == set()
    assert search(8, lambda pair: None if 2 in pair else True)[0] == set()


def test_a_half_that_could_not_start_voids_the_pair():
    passed, failed, void = (PairResult(outcome, "") for outcome in (True, False, None))
    assert [both_passed(passed, other) for other in (passed, failed, void)] == [True, False, None]
    assert both_passed(void, failed) is None


@pytest.mark.slow
def test_a_real_pair_passes():
    port = free_port(HERE)
    with ThreadPoolExecutor() as pool:
        halves = [pool.submit(pair_test, rank, HERE, port, 120, 0) for rank in (0, 1)]
        assert listeners_until(*halves) <= {HERE}
    assert both_passed(*(half.result() for half in halves)) is True


@pytest.mark.slow
def test_a_silent_partner_fails_the_test_and_a_taken_port_voids_it():
    with socket.create_server((HERE, 0)) as silent, ThreadPoolExecutor() as pool:
        port = silent.getsockname()[1]
        server, client = pool.map(lambda rank: pair_test(rank, HERE, port, 1, 0), (0, 1))
    assert server.passed is None
    assert "in use" in server.detail
    assert client == PairResult(False, "no result within 1 s (waiting for the partner)")
