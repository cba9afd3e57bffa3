"""A hash of tensors' bits, which is computed on their device."""

import functools
import hashlib

import torch
from torch import Tensor

_ROW_WORDS = 1 << 16
# This bounds the temporaries, at twice 32 MB.
_ROWS_AT_ONCE = 64


class Fingerprint:
    """Changes with any one bit of the tensors that it is given, and with their order.

    Each 64-bit word is multiplied by an odd number for its place and folded, and each row's words
    are added. Integer sums are exact in any order, so every kernel gives the same.
    """

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, tensor: Tensor) -> None:
        """Takes in a tensor as it is now. It does not wait for the device."""
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        if len(data) % 8 or data.storage_offset() % 8:
            data = torch.cat([data, data.new_zeros(-len(data) % 8)])
        words = data.view(torch.int64)
        whole = len(words) - len(words) % _ROW_WORDS
        pieces = (*words[:whole].view(-1, _ROW_WORDS).split(_ROWS_AT_ONCE), words[None, whole:])
        for rows in pieces:
            if rows.numel():
                mixed = rows * _multipliers(rows.device)[: rows.size(1)]
                mixed ^= mixed >> 32  # or else two flipped top bits would cancel
                self._sums.append(mixed.sum(1))

    def value(self) -> int:
        """Waits for the device, and gives 53 bits, which any reader of JSON keeps exact."""
        digest = hashlib.sha256(torch.cat(self._sums).cpu().numpy().tobytes()).digest()
        return int.from_bytes(digest[:8]) >> 11


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    random = bytearray(hashlib.shake_128(b"outlast").digest(8 * _ROW_WORDS))
    return (torch.frombuffer(random, dtype=torch.int64) | 1).to(device)
