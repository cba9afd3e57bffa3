"""Lets one process play one rank of a world of any size, on torch's real NCCL backend."""

import atexit
import os

import torch.distributed as dist

_NCCL_ID_BYTES = 128


class _EmptyStore(dist.Store):
    """Answers at once, as if the other ranks had done their part."""

    def set(self, key: str, value: object) -> None:
        pass

    def get(self, key: str) -> bytes:
        return bytes(_NCCL_ID_BYTES)

    def add(self, key: str, amount: int) -> int:
        return amount

    def wait(self, *_: object) -> None:
        pass

    def check(self, keys: list[str]) -> bool:
        return False  # torch's watchdog asks whether another rank wants a dump

    def delete_key(self, key: str) -> bool:
        return True

    def clone(self) -> "_EmptyStore":
        return self


# torch does not keep the Python half of a store alive.
_STORE = _EmptyStore()


def store() -> dist.Store:
    """Gives the store for `init_process_group`. Peers then seem to hold what this rank does."""
    # Multicast user buffers would wait for their peers' descriptors.
    os.environ.update(EMULATED_GPU_ALONE="1", UB_SKIPMC="1")
    atexit.register(_leave)
    return _STORE


def _leave() -> None:
    """Ends the backend's threads, which would call the store while Python shuts down."""
    if dist.is_initialized():
        dist.destroy_process_group()
