"""Splits a `state_dict()` into tensors and a JSON tree, and puts it together again.

Nothing is pickled, so loading a checkpoint runs no code from it. In the tree, None, booleans,
strings, lists and ordinary numbers stand for themselves, and every other value is an object with
one key, which names its type.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...run.errors import UserError

_AS_THEY_ARE = {type(None), bool, str}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_SEQUENCES["Size"] = torch.Size
_MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": Counter}
_FACTORIES: dict[str | None, Any] = {each.__name__: each for each in (int, float, list, dict, set)}
_FACTORIES[None] = None
_LARGEST_INT = 2**64
TORCH_DTYPES = {
    str(each).removeprefix("torch."): each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype)
}


class NotStorable(UserError):
    """A state holds a value that a snapshot cannot."""

    def __init__(self, path: str, what: str) -> None:
        super().__init__(
            f"{path or 'the state'} is {what}, which cannot be saved. A state_dict() may hold "
            "dense tensors, NumPy arrays, numbers, strings, bytes and None, in dicts, lists, "
            "tuples, sets and deques."
        )


class Encoded(NamedTuple):
    """A state's JSON tree, and the tensors that the tree names."""

    tree: Any
    tensors: dict[str, Tensor]


def encode(value: object, borrow: Callable[[Tensor], bool] = lambda _: False) -> Encoded:
    """Splits a state, or raises NotStorable. Tensors are named by their paths, such as `a/0/b`.

    The result shares nothing with the state, which may change at once, except for the tensors for
    which `borrow` is true.
    """
    encoder = _Encoder(borrow)
    return Encoded(encoder.encode(value, ""), encoder.tensors)


class _Encoder:
    def __init__(self, borrow: Callable[[Tensor], bool]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._borrow = borrow
        self._enclosing: set[int] = set()

    def encode(self, value: Any, path: str) -> Any:
        """Goes by the exact type, since a subclass would not come back as itself."""
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is int:
            return value if abs(value) < _LARGEST_INT else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind in (Tensor, torch.nn.Parameter, DTensor):
            return self._tensor(value, path)
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, path)
        if kind in (bytes, bytearray):
            return {kind.__name__: base64.b64encode(value).decode()}
        if kind is complex:
            return {"complex": self._items([value.real, value.imag], path)}
        if kind in (torch.dtype, torch.device):
            return {kind.__name__: str(value).removeprefix("torch.")}
        if id(value) in self._enclosing:
            raise NotStorable(path, f"a {kind.__name__} that holds itself")
        self._enclosing.add(id(value))
        tree = self._container(value, path)
        self._enclosing.remove(id(value))
        return tree

    def _container(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is list:
            return self._items(value, path)
        if kind in _SEQUENCES.values():
            return {kind.__name__: self._items(value, path)}
        if kind is deque:
            return {"deque": [self._items(value, path), value.maxlen]}
        if kind in _MAPPINGS.values():
            return {kind.__name__: self._pairs(value, path)}
        if kind is OrderedDict:  # a module's state_dict() keeps its layers' versions in attributes
            return {"OrderedDict": [self._pairs(value, path), self._pairs(vars(value), path)]}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            factory = getattr(value.default_factory, "__name__", None)
            return {"defaultdict": [self._pairs(value, path), factory]}
        raise NotStorable(path, f"a {kind.__module__}.{kind.__qualname__}")

    def _items(self, items: Iterable[Any], path: str) -> list[Any]:
        items = list(items)
        # Long lists of plain numbers, such as a generator's state, take no call for each.
        kinds = set(map(type, items))
        if kinds == {int} and max(map(abs, items)) < _LARGEST_INT:
            return items
        if kinds == {float} and all(map(math.isfinite, items)):
            return items
        return [self.encode(item, _join(path, index)) for index, item in enumerate(items)]

    def _pairs(self, mapping: dict[Any, Any], path: str) -> list[Any]:
        pairs = []
        for key, value in mapping.items():
            inner = _join(path, key)
            if isinstance(key, Tensor):  # it is found by identity, which does not come back
                raise NotStorable(path, "a dict with a tensor as a key")
            pairs.append([self.encode(key, inner), self.encode(value, inner)])
        return pairs

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise NotStorable(path, "a sparse or nested torch.Tensor")
        if tensor.is_quantized or tensor.is_meta:
            raise NotStorable(path, "a quantized or meta torch.Tensor")
        if isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements):
            raise NotStorable(path, "a DTensor that is yet to be reduced")
        is_borrowed = self._borrow(tensor)
        plain = tensor.detach() if tensor.requires_grad else tensor
        name = self._keep(plain if is_borrowed else plain.clone(), path)
        return {"tensor": [name, tensor.device.type]}

    def _array(self, value: Any, path: str) -> Any:
        array = np.asarray(value)
        if array.dtype.kind not in "biufcmMSU":
            raise NotStorable(path, f"a numpy.ndarray of {array.dtype}")
        if isinstance(value, np.generic):
            return {"scalar": [array.dtype.str, base64.b64encode(array.tobytes()).decode()]}
        content = torch.from_numpy(array.flatten().view(np.uint8))
        return {"array": [self._keep(content, path), array.dtype.str, list(array.shape)]}

    def _keep(self, tensor: Tensor, name: str) -> str:
        name = name.encode(errors="backslashreplace").decode()
        while name in self.tensors:  # the keys 1 and "1" give one path
            name += "'"
        self.tensors[name] = tensor
        return name


def _join(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def decode(tree: Any, read: Callable[[str], Tensor], device: torch.device | None = None) -> Any:
    """Rebuilds a state from its tree. `read` gives each tensor by name, and it is not copied.

    If `device` is given, the tensors that were on an accelerator go there.
    """

    def pairs(listed: list[Any]) -> dict[Any, Any]:
        return {build(key): build(value) for key, value in listed}

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [build(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        match kind, content:
            case "tensor", [name, was_on]:
                return read(name).to(device) if device and was_on != "cpu" else read(name)
            case "array", [name, dtype, shape]:
                stored = bytearray(read(name).cpu().numpy())
                return np.frombuffer(stored, dtype).reshape(shape)
            case "OrderedDict", [items, attributes]:
                ordered = OrderedDict(pairs(items))
                vars(ordered).update(pairs(attributes))
                return ordered
            case "defaultdict", [items, factory]:
                return defaultdict(_FACTORIES[factory], pairs(items))
            case "deque", [items, longest]:
                return deque(build(items), longest)
            case "complex", _:
                return complex(*build(content))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](pairs(content))
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](build(content))
        return _LEAVES[kind](content)

    return build(tree)


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "scalar": lambda stored: np.frombuffer(base64.b64decode(stored[1]), stored[0])[0],
    "dtype": lambda name: TORCH_DTYPES[name],
    "device": torch.device,
}
