from support.one_rank import one_rank  # isort: skip

import pytest
import torch
from torch.nn.functional import cross_entropy

from outlast.train.model.loss import token_losses


@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("spread", [1, 100])
def test_the_loss_the_log_partition_and_their_gradients_equal_torchs(dtype, within, spread):
    generator = torch.Generator().manual_seed(0)
    logits = (spread * torch.randn(5, 3, 40, generator=generator)).to(dtype).requires_grad_()
    labels = torch.randint(40, (3, 5), generator=generator)
    upstream = torch.randn(2, 5, 3, generator=generator)
    exact = logits.detach().double().requires_grad_()
    expected = torch.stack(
        [cross_entropy(exact.mT, labels.T, reduction="none"), exact.logsumexp(-1)]
    )
    expected.backward(upstream.double())
    with one_rank():
        found = token_losses(logits, lambda hidden, weight: (hidden, None), None, labels)
        found.backward(upstream)
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-6)
    torch.testing.assert_close(logits.grad.double(), exact.grad, atol=5 * within, rtol=within)
