"""The environment that has Transformer Engine, and ways to break it."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def engine():
    """The bin folder of .venv-engine, which is built if it is missing."""
    built = subprocess.run([ROOT / "scripts/engine-env"], capture_output=True, text=True)
    if built.returncode:
        reason = f"scripts/engine-env failed:\n{built.stderr[-3000:]}"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return ROOT / ".venv-engine/bin"


def lend_engine(engine, folder):
    """Gives a PYTHONPATH that adds Transformer Engine to this environment, and not its cuBLAS."""
    (packages,) = engine.parent.glob("lib/*/site-packages")
    folder.mkdir()
    for path in packages.iterdir():
        own = Path(sysconfig.get_path("purelib"), path.name)
        if not own.exists() and not path.name.startswith("nvidia_cublas"):
            (folder / path.name).symlink_to(path)
    return str(folder)


def write_engine(folder, files, version="2.21.0"):
    """Gives a PYTHONPATH with a package of that name and version, made of these files."""
    info = f"transformer_engine-{version}.dist-info/METADATA"
    files = {f"transformer_engine/{name}": text for name, text in files.items()}
    for name, text in (files | {info: f"Name: transformer_engine\nVersion: {version}\n"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return str(folder)
