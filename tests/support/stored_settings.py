"""Settings as a run stores them."""

import tempfile
from pathlib import Path

from outlast.run.settings import store_settings


def dump_settings(settings):
    """Gives the text of a run's settings.yaml, in which every setting is spelled out."""
    with tempfile.TemporaryDirectory() as folder:
        store_settings(Path(folder), settings)
        return Path(folder, "settings.yaml").read_text()
