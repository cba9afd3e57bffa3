import support.one_rank  # noqa: F401  # isort: skip

import torch


def test_a_cpu_run_sees_no_gpu_even_where_torch_has_found_one(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 1, raising=False)
    assert not torch.cuda.is_available()
