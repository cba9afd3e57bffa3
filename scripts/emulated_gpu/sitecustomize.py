"""Run by every Python on the emulated GPU as it starts. It adapts torch once that is imported."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


def _emulate_kernels(torch: Any) -> None:
    import ctypes

    aten = ctypes.CDLL(os.environ["EMULATED_GPU_ATEN"])
    aten.emulated_gpu_replace_kernels()
    torch.cuda._lazy_call(aten.emulated_gpu_allocator_started)


def _avoid_triton(swiglu: Any) -> None:
    """Triton's kernels cannot be computed here, so Megatron takes its version in plain torch."""
    swiglu.HAVE_TRITON = False


_AFTER_IMPORT: dict[str, Callable[[Any], None]] = {"torch": _emulate_kernels}
if "EMULATED_GPU_DRY" not in os.environ:
    _AFTER_IMPORT["megatron.core.fusions.fused_bias_swiglu"] = _avoid_triton


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _AFTER_IMPORT else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                _AFTER_IMPORT[name](module)

            spec.loader.exec_module = execute_and_adapt
        return spec  # type: ignore[no-any-return]


sys.meta_path.insert(0, _Finder())
