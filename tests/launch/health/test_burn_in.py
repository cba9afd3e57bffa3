import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from outlast.launch.health.burn_in import burn_in, judge_burn_in
from outlast.launch.health.gpus import Gpu
from outlast.launch.health.pair_test import PairResult, both_passed, free_port, pair_test
from outlast.run.runtime.burn_in import BurnInResult

HERE = "127.0.0.1"


def listeners_until(*futures):
    """The addresses that this process's descendants listen on, until the futures are done."""
    seen = set()
    while True:
        for child in psutil.Process(os.getpid()).children(recursive=True):
            try:
                sockets = child.net_connections("tcp")
            except psutil.Error:
                continue
            seen |= {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
        try:
            for future in futures:
                future.exception(0.05)
            return seen
        except TimeoutError:
            pass


def test_wrong_answers_exclude_and_a_slow_gpu_is_swapped():
    results = [
        BurnInResult(0, 9, ("all_reduce",), 100, 100, 1),
        BurnInResult(1, 9, ("matmul", "all_reduce"), 100, 100, 1),
        BurnInResult(2, 9, ("all_reduce",), 90, 50, 1),
    ]
    assert [(f.severity, f.cause, f.gpu) for f in judge_burn_in(results, [4, 5, 6])] == [
        ("exclude", "interconnect", None),
        ("exclude", "gpu_hardware", 5),
        ("swap", "straggler", 6),
    ]


def test_a_half_that_could_not_start_voids_the_pair():
    passed, failed, void = (PairResult(outcome, "") for outcome in (True, False, None))
    assert [both_passed(passed, other) for other in (passed, failed, void)] == [True, False, None]
    assert both_passed(void, failed) is None


@pytest.mark.slow
def test_a_burn_in_on_the_cpu_passes_and_listens_on_loopback_only():
    with ThreadPoolExecutor() as pool:
        future = pool.submit(burn_in, 1.5, [])
        assert listeners_until(future) == {HERE}
    results, findings = future.result()
    assert findings == []
    assert [result.rank for result in results] == [0, 1]
    assert results[0].rounds == results[1].rounds >= 1


@pytest.mark.slow
def test_a_gpu_that_cuda_cannot_use_fails_the_burn_in_with_its_ranks_error():
    pytest.importorskip("nvidia.nccl", reason="needs a torch built with CUDA")
    _, (finding,) = burn_in(1, [Gpu(0, "GPU-absent", "", 0)])
    assert finding.severity == "exclude"
    assert "rank 0: " in finding.message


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
