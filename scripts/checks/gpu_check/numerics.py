"""Whether the device, and the fast kernels on it, compute the right thing."""

from collections.abc import Iterator

import torch

from outlast.run.settings import Settings
from outlast.train.known_answer import matmul_is_exact

from .models import StockModel, by_region, our_trainer, random_batch
from .results import Result, judged

# bf16's rounding alone gives about 0.01. A micro-batch that is lost gives 0.7.
_TOLERANCE = 0.05


def check(settings: Settings, device: torch.device) -> Iterator[Result]:
    exact = matmul_is_exact(device)
    yield judged("known answer", exact, f"a bf16 matmul is {'exact' if exact else 'wrong'}")

    stock = StockModel(settings, torch.float32, device)
    trainer, batch = our_trainer(settings, device), random_batch(settings, device)
    ours, theirs = by_region(trainer.chunks[0], settings), by_region(stock.model, settings)
    for regions, weight in theirs.items():
        weight.data.copy_(ours[regions].data)
    loss = trainer.compute_gradients(batch).item() / settings.tokens_per_step
    expected = stock.compute_gradients(batch).item()
    errors = {
        regions[0].name: _error(ours[regions].main_grad, weight.main_grad)
        for regions, weight in theirs.items()
    }
    worst = max(errors, key=errors.__getitem__)
    yield judged(
        "gradients",
        all(error < _TOLERANCE for error in errors.values()) and abs(loss - expected) < 0.01,
        f"bf16 against stock fp32: loss {loss:.4f} and {expected:.4f}; worst relative error "
        f"{errors[worst]:.4f}, in {worst}; limit {_TOLERANCE}",
        relative_errors=errors,
    )


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).item()
