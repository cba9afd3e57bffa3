"""What one of Outlast's own checkpoints says of its model, for `model.init_from`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ..checkpoint.stored import DESCRIPTION
from ..errors import UserError
from ..settings.schema import Model
from ..settings.stored import SETTINGS
from ..system.files import is_folder, is_there
from ..system.small_files import MALFORMED
from .copies import load_stored_settings


def run_around(checkpoint: Path) -> Path | None:
    """Gives the folder of the run in whose `checkpoints` this one lies."""
    run = checkpoint.parent.parent
    return run if checkpoint.parent.name == "checkpoints" and is_folder(run / "journal") else None


def trained_with(checkpoint: Path) -> tuple[Model, str]:
    """Gives a checkpoint's model and the name of its tokenizer. It reads none of the shards."""
    if not is_there(checkpoint / DESCRIPTION) and (run := run_around(checkpoint)):
        settings = load_stored_settings(run / SETTINGS)
        return settings.model, settings.data.tokenizer
    with reading_description(checkpoint) as content:
        described = msgspec.json.decode(content)
        tokenizer = described["settings"]["data"]["tokenizer"]
        return Model.model_validate(described["model"]), str(tokenizer)


@contextmanager
def reading_description(checkpoint: Path) -> Iterator[bytes]:
    """Gives the bytes of `run.json`, and turns a failure to read or parse them into a UserError."""
    path = checkpoint / DESCRIPTION
    try:
        yield path.read_bytes()
    except FileNotFoundError:
        raise UserError(
            f"{checkpoint} has no {DESCRIPTION}, which would say what model it holds. A checkpoint "
            "of format 1 has none, nor has a script's. Use it inside its run."
        ) from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (*MALFORMED, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or from a newer Outlast: {str(error)[:200]}") from None
