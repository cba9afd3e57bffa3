from support.one_rank import CPU, one_rank  # isort: skip

from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state


def test_a_cpu_run_sees_no_gpu_even_where_torch_has_found_one(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 1, raising=False)
    assert not torch.cuda.is_available()


def test_each_gloo_group_has_one_worker_and_keeps_its_timeout():
    """Two workers race in torch, which now and then aborted a rank in `malloc`."""
    with one_rank():
        for group in (dist.group.WORLD, parallel_state.get_data_parallel_group()):
            options = group._get_backend(CPU).options
            assert (options._threads, options._timeout) == (1, timedelta(seconds=60))
