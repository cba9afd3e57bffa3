"""The state that a snapshot holds beside the optimizer's: model buffers, and callbacks' state."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...run.checkpoint.snapshot import Snapshot
from ...run.checkpoint.stored import CheckpointReader
from ...run.errors import UserError
from .capture import Stateful, read_tensor, stored_tensor
from .codec import Encoded, decode, encode

_LAYER = re.compile(r"^decoder\.layers\.(\d+)\.")


class ModelBuffers:
    """The persistent buffers of a rank's pieces of the model, such as a router's running bias.

    In another layout a buffer is that of the first data-parallel replica. If the tensor-parallel
    size differs too, it must have been the same on all ranks of that group, since nothing says how
    it would be split.
    """

    def __init__(self, chunks: Sequence[Any], tensor_rank: int, tensor_size: int) -> None:
        self._places = {name: place for chunk in chunks for name, place in _persistent(chunk)}
        self._rank, self._size = tensor_rank, tensor_size
        self._initial = {name: buffer.clone() for name, buffer in self._buffers()}

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Looks each one up anew, since a module may replace its buffer with another tensor."""
        return ((name, chunk.get_buffer(own)) for name, (chunk, own) in self._places.items())

    def capture(self) -> dict[str, Tensor]:
        """Gives copies, since the next forward pass may change a buffer."""
        return {
            _stored_name(name, self._rank, self._size): buffer.detach().clone()
            for name, buffer in self._buffers()
        }

    def reset(self) -> None:
        """Undoes what warming up has done to the buffers."""
        self._load(self._initial)

    def fits(self, snapshot: Snapshot) -> bool:
        names = {_stored_name(name, self._rank, self._size) for name in self._places}
        return names.issubset(snapshot.tensor_names)

    def load_own(self, snapshot: Snapshot) -> None:
        stored = {name: _stored_name(name, self._rank, self._size) for name in self._places}
        self._load({name: stored_tensor(snapshot, each) for name, each in stored.items()})

    def load_resharded(self, reader: CheckpointReader, tensor_size: int) -> None:
        """`tensor_size` is that of the checkpoint's layout."""
        ranks = [self._rank] if tensor_size == self._size else range(tensor_size)
        for name in self._places:
            first, *others = (
                read_tensor(reader, _stored_name(name, r, tensor_size)) for r in ranks
            )
            if not all(torch.equal(first, other) for other in others):
                raise UserError(
                    f"the model's buffer {name} differs between tensor-parallel ranks, so "
                    f"{reader.checkpoint.folder} needs parallel.tensor={tensor_size}"
                )
            self._load({name: first})

    @torch.no_grad()
    def _load(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            chunk, own = self._places[name]
            if (buffer := chunk.get_buffer(own)).shape != value.shape:
                raise UserError(
                    f"the model's buffer {name} has the shape {list(buffer.shape)}, and was saved "
                    f"with {list(value.shape)}"
                )
            buffer.copy_(value)


def _stored_name(name: str, tensor_rank: int, tensor_size: int) -> str:
    return f"buffers/{name}/{tensor_rank}-of-{tensor_size}"


def _persistent(chunk: Any) -> Iterator[tuple[str, tuple[Any, str]]]:
    """Gives each one's name, with layers counted over all stages, and its chunk and name there."""
    names = [name for name, _ in chunk.named_buffers()]
    persistent = chunk.state_dict() if names else {}
    for own in filter(persistent.__contains__, names):
        name = own
        if found := _LAYER.match(own):
            number = chunk.decoder.layers[int(found[1])].layer_number - 1
            name = _LAYER.sub(f"decoder.layers.{number}.", own)
        yield name, (chunk, own)


class TrackedObjects:
    """Named objects whose state is saved with the model's. Every rank has the same names."""

    def __init__(self, device: torch.device) -> None:
        self.objects: dict[str, Stateful] = {}
        self.notices: list[str] = []
        """What the user should know of the last load."""
        self._device = device

    def capture(self) -> Encoded:
        return encode({"callbacks": {n: each.state_dict() for n, each in self.objects.items()}})

    def load(self, snapshot: Snapshot, tree: Any) -> None:
        """Gives each object its state. One that has none in the snapshot stays as it was made."""
        states = self._states(snapshot, tree)
        step = snapshot.counters.step
        self.notices = [
            f"{name} is no longer among the callbacks, so snapshots after step {step} do not keep "
            "its state"
            for name in states
            if name not in self.objects
        ]
        for name, each in self.objects.items():
            if name not in states:
                self.notices.append(f"{name} has no state saved at step {step}, and starts afresh")
                continue
            try:
                each.load_state_dict(states[name])
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise UserError(
                    f"{name} cannot load the state that it saved at step {step} ({error!r}). Mend "
                    "its load_state_dict, or rename the class to let it start afresh."
                ) from error

    def note_differences(self, *snapshots: Snapshot) -> None:
        """Adds a notice for each object whose state is not the same in these ranks' snapshots."""
        states = [self._states(each, (each.values or {}).get("tracked")) for each in snapshots]
        self.notices += [
            f"{name} had state that differed between ranks, and in this layout all have rank 0's. "
            "State that changes only in after_step is the same on all."
            for name in self.objects
            if len({_fingerprint(each.get(name)) for each in states}) > 1
        ]

    def _states(self, snapshot: Snapshot, tree: Any) -> dict[str, Any]:
        if tree is None:
            return {}
        built = decode(tree, lambda name: stored_tensor(snapshot, name).clone(), self._device)
        return dict(built["callbacks"])


def _fingerprint(state: Any) -> tuple[str | bytes, ...]:
    tree, tensors = encode(state)
    flat = (tensor.cpu().reshape(-1).view(torch.uint8) for tensor in tensors.values())
    return repr(tree), *(each.numpy().tobytes() for each in flat)
