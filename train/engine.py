"""Imports Transformer Engine, or hides it. Do either before Megatron is imported.

Megatron imports it wherever it is installed, survives only an ImportError from it, and then takes
its optimizer and gradient clipping whichever layers were asked for.
"""

import ctypes
import sys
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from ..run.settings.kernels import HOW_TO_INSTALL

OLDEST = (2, 21)

_PACKAGE = "transformer_engine"
_EXTENSION = "transformer_engine_torch"
_fault: str | None = None


def load_engine() -> str | None:
    """Imports the engine if it is installed. If it is broken, hides it and says why."""
    global _fault
    if not _is_installed():
        hide_engine()
    elif fault := _too_old() or _import_fault():
        _fault = fault
        hide_engine()
    return _fault


def has_engine() -> bool:
    """Whether `load_engine` found one that works."""
    return sys.modules.get(_PACKAGE) is not None


def hide_engine() -> None:
    """Makes every import of the engine raise ImportError, even after one that failed halfway."""
    for name in [name for name in sys.modules if name.startswith(f"{_PACKAGE}.")]:
        del sys.modules[name]
    for name in (_PACKAGE, _EXTENSION):
        sys.modules[name] = None  # type: ignore[assignment]


def load_torchs_libraries() -> None:
    """Loads the NVIDIA libraries that came with torch, so that Transformer Engine uses those.

    It prefers the system's cuDNN and NVRTC, which on a cluster are often another CUDA's.
    """
    wheels = Path(import_module("torch").__path__[0]).with_name("nvidia")
    # cuDNN's other parts need the first two, and would look for them on LD_LIBRARY_PATH.
    cudnn = [f"cudnn/lib/libcudnn_{part}.so.*" for part in ("graph", "ops", "*")]
    for pattern in (*cudnn, "*/lib/libnvrtc.so.*"):
        for library in sorted(wheels.glob(pattern)):
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def _is_installed() -> bool:
    if _PACKAGE in sys.modules:
        return has_engine()
    # An uninstall can leave an empty folder, which Python takes for a package with no origin.
    spec = find_spec(_PACKAGE)
    return bool(spec and spec.origin) or _version() is not None


def _version() -> str | None:
    try:
        return metadata.version(_PACKAGE)
    except metadata.PackageNotFoundError:
        return None


def _too_old() -> str | None:
    from packaging.version import Version

    version = _version()
    if version is None or Version(version).release >= OLDEST:
        return None
    oldest = ".".join(map(str, OLDEST))
    return f"it is version {version}, and Outlast needs {oldest}. {HOW_TO_INSTALL}"


def _import_fault() -> str | None:
    try:
        load_torchs_libraries()
        import_module(f"{_PACKAGE}.pytorch")
    except Exception as error:
        cause = f"importing it raised {type(error).__name__}: {' '.join(str(error).split())}"
        if "cublas" in str(error).lower():
            return (
                f"{cause.rstrip('.')}. It needs a newer cuBLAS than torch asks for, and pip puts "
                "torch's back. In a clone of Outlast, run: scripts/install-engine"
            )
        return f"{cause.rstrip('.')}. {HOW_TO_INSTALL}"
    return None
