"""Keeps the parts of a job array alike, since a run takes them all as one source."""

from pathlib import Path

from ...run.data.shard import part_prefix, read_note
from ...run.data.tokenizer import Vocabulary
from ...run.errors import UserError


def check_other_parts(prefix: str, number: int, parts: int, vocabulary: Vocabulary) -> None:
    """Refuses to make a part by other rules than those of the parts that are finished."""
    prefixes = (part_prefix(prefix, each, parts) for each in range(parts))
    finished = [each for each in prefixes if Path(f"{each}.idx").exists()]
    if part_prefix(prefix, number, parts) in finished:
        return
    for other in finished:
        if (note := read_note(other)) and (used := note.tokenizer).rules != vocabulary.rules:
            flags = [
                f"--tokenizer {used.name}",
                f"--end-of-text {used.end_of_text}",
                "--bos" if used.begin_of_text else "--no-bos",
                *["--parse-special-tokens"] * used.parses_special_tokens,
            ]
            raise UserError(
                f"{other} was prepared by other rules than this part would be. Finish the array "
                f"with {' '.join(flags)}, or do all its parts again with --overwrite."
            )
