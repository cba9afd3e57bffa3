"""A CPU run compiles nothing, so only these tests would see a change that splits a fused kernel."""

import support.one_rank  # noqa: F401  # isort: skip

import inspect

import pytest
import torch

from outlast.train import private
from outlast.train.model.loss import local_statistics, logit_gradient
from outlast.train.model.torch_layers import rms_norm


def random(*shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


LABELS, WIDE = torch.arange(8).view(4, 2) - 2, torch.float32
CALLS = [
    (rms_norm, (random(4, 2, 16), random(16), 1e-5)),
    (private._plain_rope, (random(4, 2, 3, 8), random(4, 1, 1, 8, dtype=WIDE).detach())),
    (local_statistics, (random(4, 2, 5), LABELS)),
    (logit_gradient, (random(4, 2, 5), LABELS, random(4, 2, dtype=WIDE), random(2, 4, 2))),
]


@pytest.mark.parametrize(("function", "arguments"), CALLS, ids=[f.__name__ for f, _ in CALLS])
def test_each_compiled_function_traces_as_one_graph(function, arguments, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    plain, graphs = inspect.unwrap(function), []

    def keep(graph, _inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(plain, backend=keep, fullgraph=True, dynamic=False)
    for _ in range(2):
        assert torch.equal(compiled(*arguments), plain(*arguments))
    assert len(graphs) == 1
