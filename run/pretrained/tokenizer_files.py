"""Finds a Hugging Face tokenizer's files, in a folder or in the hub's cache."""

from collections.abc import Sequence
from pathlib import Path

from ..checkpoint.stored import is_checkpoint
from ..errors import UserError
from ..settings.data import BYTES, tokenizer_name
from ..system.files import is_file, is_folder, is_there
from ..system.globbing import matching_in
from .copies import Copy
from .hf_config import CONFIG
from .hub import download

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
OTHER_FORMS = ("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "tekken.json")
"""A vocabulary as other libraries store it. Outlast copies these files, but cannot read them."""

TOKENIZER_FILES = (
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS_MAP,
    "added_tokens.json",
    *CHAT_TEMPLATES,
    *OTHER_FORMS,
)
HOW_TO_CONVERT = (
    "In transformers, `AutoTokenizer.from_pretrained(SOURCE).save_pretrained(FOLDER)` "
    f"writes a {TOKENIZER}."
)


def tokenizer_files(name: str) -> dict[str, Path]:
    """Gives the tokenizer's files, by their names in a model's folder. `bytes` has none."""
    files = {} if name == BYTES else find_tokenizer(name)
    return {file: path for file, path in files.items() if file != CONFIG}


def find_tokenizer(name: str) -> dict[str, Path]:
    """Gives the tokenizer's files, after downloading them if a name's are not cached.

    They include the config.json beside them, which may name the end-of-text token.
    """
    name = tokenizer_name(name)
    main = Path(name)
    if not main.is_absolute():
        main = _cached(name) or _download(name)
    elif is_checkpoint(main):
        main = Copy.of_tokenizer(main).folder / TOKENIZER
    elif is_folder(main):
        main /= TOKENIZER
    elif main.name in OTHER_FORMS:
        raise UserError(f"{main} is not in the form of a {TOKENIZER}. {HOW_TO_CONVERT}")
    beside = files_in(main.parent, [CONFIG, *TOKENIZER_FILES])
    if not is_file(main):
        hint = f". {HOW_TO_CONVERT}" if beside.keys() & set(OTHER_FORMS) else ""
        raise UserError(f"there is no tokenizer at {name}: {main} does not exist{hint}")
    return beside | {TOKENIZER: main}


def needs_no_network(name: str) -> bool:
    return name == BYTES or Path(name).is_absolute() or _cached(name) is not None


def files_in(folder: Path, patterns: Sequence[str]) -> dict[str, Path]:
    """Gives the files that match, by their paths from the folder."""
    found = (path for pattern in patterns for path in matching_in(folder, pattern))
    return {str(path.relative_to(folder)): path for path in found if is_file(path)}


def _cached(name: str) -> Path | None:
    """Finds a cached tokenizer by the hub's documented layout, as its client is slow to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    home = Path(HF_HUB_CACHE) / "--".join(["models", *name.split("/")])
    try:
        folder = home / "snapshots" / (home / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None
    is_whole = is_there(folder / TOKENIZER) and is_there(folder / TOKENIZER_CONFIG)
    return folder / TOKENIZER if is_whole else None


def _download(name: str) -> Path:
    return download(name, [CONFIG, *TOKENIZER_FILES], f"the tokenizer {name}") / TOKENIZER
