import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from ..run.errors import UserError
from ..run.text import duration, plural
from .arguments import local_path

if TYPE_CHECKING:
    from ..train.prepare.job import Job, Outcome


def prepare(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="JSON Lines, Parquet or text; folders and globs."),
    ],
    tokenizer: Annotated[
        str, Option(metavar="NAME_OR_PATH", help="A Hugging Face tokenizer, or `bytes`.")
    ],
    output: Annotated[str, Option(metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")],
    text_key: Annotated[str, Option(help="The key or column that holds the text.")] = "text",
    text_unit: Annotated[
        Literal["file", "paragraph", "line"], Option(help="What a document is in plain text.")
    ] = "file",
    format: Annotated[
        Literal["jsonl", "parquet", "text"] | None, Option(help="Unless set, told by the name.")
    ] = None,
    end_of_text: Annotated[
        str | None, Option(metavar="TOKEN", help="Ends each document. Unless set, the eos_token.")
    ] = None,
    bos: Annotated[
        bool | None,
        Option(help="Begin each document with BOS. Unless set, if the tokenizer adds one."),
    ] = None,
    parse_special_tokens: Annotated[
        bool,
        Option("--parse-special-tokens", help="Turn markers in the text into special tokens."),
    ] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Count bad records, and go on.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a finished output.")] = False,
    part: Annotated[
        str | None, Option(metavar="I/N", help="Do only share I of N, from 0, as in a job array.")
    ] = None,
    workers: Annotated[int | None, Option(min=1, help="Cores to use. Unless set, all.")] = None,
) -> None:
    """Tokenise documents into Megatron's indexed format. The same command resumes."""
    from ..run.data import load_tokenizer
    from ..run.data.boundaries import describe_begin
    from ..run.data.shard import part_prefix
    from ..train.prepare.inputs import find_files, share_out
    from ..train.prepare.job import Job
    from ..train.prepare.parts import check_other_parts
    from ..train.prepare.readers import Reading

    started = time.monotonic()
    paths, prefix = find_files(files), _prefix(output)
    loaded = load_tokenizer(
        tokenizer, end_of_text, bos=bos, parse_special_tokens=parse_special_tokens
    )
    if part is not None:
        number, parts = _parse_part(part, len(paths))
        if not overwrite:
            check_other_parts(prefix, number, parts, loaded.vocabulary)
        paths, prefix = share_out(paths, parts)[number], part_prefix(prefix, number, parts)
    reading = Reading(text_key, format, text_unit)
    by_default = bos is None and not parse_special_tokens
    job = Job(paths, prefix, loaded, reading, skip_bad, overwrite, workers, by_default)
    outcome = _run_with_progress(job)

    note = outcome.note
    if outcome.empty:
        print(f"Left out {plural(outcome.empty, 'empty document')}.")
    if note.skipped:
        print(f"Skipped {plural(note.skipped, 'bad record')}.", *outcome.problems, sep="\n  ")
    took = "already prepared" if outcome.was_done else f"in {duration(time.monotonic() - started)}"
    print(
        f"{prefix}.bin and .idx: {plural(note.documents, 'document')} and "
        f"{plural(note.tokens, 'token')} from {plural(len(paths), 'file')}, {took}. "
        f"Each document begins with {describe_begin(note.tokenizer.begin_of_text)} and ends "
        f"with token {note.tokenizer.end_of_text}."
    )
    if note.tokenizer.rules != loaded.vocabulary.rules:
        print(
            "An earlier version prepared it, which added no BOS and turned markers in the text "
            "into special tokens. It trains as it did. Add --overwrite to prepare it anew."
        )


def _prefix(output: str) -> str:
    local_path(output)  # refuses a URL
    path = Path(re.sub(r"\.(bin|idx)$", "", output)).expanduser()
    if output.endswith("/") or path.name in ("", ".."):
        raise UserError(f"--output {output} is a folder. Add a name, as in {path / 'corpus'}.")
    return str(path)


def _parse_part(part: str, files: int) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", part)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--part {part}: should be I/N with I below N, such as 0/8 up to 7/8")
    if int(match[2]) > files:
        raise UserError(f"--part {part}: {plural(files, 'file')} cannot make {match[2]} parts")
    return int(match[1]), int(match[2])


def _run_with_progress(job: "Job") -> "Outcome":
    """A bar on a terminal; in a log, a line now and then."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    console, total = Console(stderr=True), sum(file.stat().st_size for file in job.files)
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    logged_at = time.monotonic()

    def report(done: int) -> None:
        nonlocal logged_at
        bar.update(task, completed=done)
        if bar.disable and time.monotonic() - logged_at > 30:
            logged_at = time.monotonic()
            console.print(f"Tokenising: {done / total:.0%}")

    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Tokenising", total=total)
        return job.run(report)
