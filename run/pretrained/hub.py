"""Downloads from the Hugging Face hub, whose client is slow to import."""

import contextlib
import sys
from pathlib import Path

from ..errors import UserError


def download(
    name: str, files: list[str], what: str, revision: str | None = None, *, progress: bool = False
) -> Path:
    """Downloads the files, and gives their folder in the cache. An error calls `name` `what`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    shown = progress and sys.stderr.isatty()
    try:
        with contextlib.nullcontext() if shown else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except Exception as error:  # the hub's errors share no base class with its HTTP client's
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{what} is not a local path, and could not be fetched from huggingface.co: {reason} "
            "A gated one needs `hf auth login`."
        ) from None
