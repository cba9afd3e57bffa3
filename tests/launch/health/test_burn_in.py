from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.launch.health.burn_in import burn_in, judge_burn_in
from outlast.launch.health.gpus import Gpu
from outlast.run.runtime.burn_in import BurnInResult
from support.listeners import listeners_until

HERE = "127.0.0.1"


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
