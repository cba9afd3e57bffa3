"""Lets a training loader go on from the middle of an epoch, which Lightning's loop does not."""

import copy
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DistributedSampler

from .generators import get_generators, set_generators


def samplers_of(loader: Any) -> list[Any]:
    """Gives a loader's sampler and its batch sampler's. Lightning may put its own in either."""
    owners = loader, getattr(loader, "batch_sampler", None)
    return [getattr(owner, "sampler", None) for owner in owners]


class ResumableLoader:
    """Stands for a loader, and winds it forward by reading its epoch again from the start."""

    def __init__(self, loader: Any, before_fetch: Callable[[], None]) -> None:
        self._loader = loader
        self._before_fetch = before_fetch
        self._iterator: Iterator[Any] = iter(())
        self._fetched = 0
        self._generators: dict[str, Any] = {}
        self._pending: tuple[dict[str, Any], int, dict[str, Any]] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        """Lightning gives the loader a `worker_init_fn`."""
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._loader, name, value)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._fetched = 0
        if not self._pending:
            self._generators = {"iter": get_generators(self._loader)}
            self._iterator = iter(self._loader)
        return _Batches(self._fetch)

    @property
    def has_read_ahead(self) -> bool:
        return self._fetched > 0

    def position(self, batches: int | None) -> dict[str, Any]:
        """Gives what `resume_at` needs after that many batches, or with None, after this epoch."""
        own = get_generators(self._loader)["loader"]
        return {"batches": batches, "generators": self._generators, "own_generator": own}

    def resume_at(self, position: dict[str, Any], epoch: int, generators: dict[str, Any]) -> None:
        """Makes the next batch the one after `position`, read with these global generators."""
        self._pending = position, epoch, generators | {"loader": position["own_generator"]}

    def _fetch(self) -> Any:
        if self._pending:
            (position, epoch, generators), self._pending = self._pending, None
            # A resumed loop sets the epoch only after it has begun to read.
            for sampler in samplers_of(self._loader):
                if set_epoch := getattr(sampler, "set_epoch", None):
                    set_epoch(epoch)
            if position["batches"] is None:
                set_generators(self._loader, generators)
                iter(self)
            else:
                self._generators, self._fetched = position["generators"], position["batches"]
                self._wind_forward(position)
                set_generators(self._loader, generators)
        if not self._fetched:
            self._generators["next"] = get_generators(self._loader)
        self._announce_fetch()
        batch = next(self._iterator)
        self._fetched += 1
        return batch

    def _announce_fetch(self) -> None:
        self._before_fetch()

    def _wind_forward(self, position: dict[str, Any]) -> None:
        """A loader draws its workers' seeds when it is begun, and its order at the first batch."""
        set_generators(self._loader, self._generators["iter"])
        self._iterator = iter(self._loader)
        set_generators(self._loader, self._generators["next"])
        for _ in islice(self._iterator, position["batches"]):
            pass


class StatefulResumableLoader(ResumableLoader):
    """The same for a loader with a `state_dict`, which need not be read again."""

    def __init__(self, loader: Any, before_fetch: Callable[[], None]) -> None:
        super().__init__(loader, before_fetch)
        self._states: dict[int | None, Any] = {}

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)

    def position(self, batches: int | None) -> dict[str, Any]:
        return super().position(batches) | {"state": self._states.get(batches)}

    def _announce_fetch(self) -> None:
        """Keeps two states, since Lightning reads one batch ahead if it knows no length."""
        previous = self._fetched - 1
        self._states = {previous: self._states.get(previous)}
        self._states[self._fetched] = copy.deepcopy(self._loader.state_dict())
        super()._announce_fetch()

    def _wind_forward(self, position: dict[str, Any]) -> None:
        # Until an epoch's first batch, a StatefulDistributedSampler has the last epoch's count.
        is_by_epoch = any(isinstance(s, DistributedSampler) for s in samplers_of(self._loader))
        if position["state"] is None or (is_by_epoch and not position["batches"]):
            super()._wind_forward(position)
            return
        self._loader.load_state_dict(position["state"])
        set_generators(self._loader, self._generators["iter"])
        self._iterator = iter(self._loader)


class _Batches:
    """An iterator that, unlike a generator, is still asked for a batch after its end."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        return self._fetch()
