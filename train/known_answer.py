"""A matrix product whose every bit is known beforehand, to catch a device that computes wrongly.

bf16 holds every integer up to 256. The factors are so small that no sum, whole or partial, exceeds
that, so nothing is rounded, in whatever order a kernel adds.
"""

import functools

import torch

BLOCK = 128
# Enough tiles to give every multiprocessor of a large GPU some work.
_GPU_TILES = 32


def matmul_is_exact(device: torch.device | str) -> bool:
    """Tests the device, on a GPU its tensor cores. It waits, and leaves the generators alone."""
    device = torch.device(device)
    left, right = factors(device, _GPU_TILES if device.type == "cuda" else 2)
    return is_the_answer(left @ right)


def factors(device: torch.device, tiles: int, pairs: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives two matrices whose product repeats one known block.

    Each of `pairs` adds two blocks' worth of work that cancels out.
    """
    left, right, _ = _blocks(device)
    row = torch.cat([left, *[-left, left] * pairs], dim=1)
    return row.repeat(tiles, 1), right.repeat(1 + 2 * pairs, tiles)


def is_the_answer(product: torch.Tensor) -> bool:
    """Whether this product of `factors` is right in every element."""
    tiles = product.view(len(product) // BLOCK, BLOCK, -1, BLOCK)
    return bool((tiles == _blocks(product.device)[2][:, None, :]).all())


@functools.cache
def _blocks(device: torch.device) -> tuple[torch.Tensor, ...]:
    """Gives one block of each factor, and their product."""
    generator = torch.Generator().manual_seed(0)
    left = torch.randint(-2, 3, (BLOCK, BLOCK), generator=generator, device="cpu")
    right = torch.randint(-1, 2, (BLOCK, BLOCK), generator=generator, device="cpu")
    # The answer comes from the CPU's integer unit, which shares nothing with the unit under test.
    return tuple(block.to(device, torch.bfloat16) for block in (left, right, left @ right))
