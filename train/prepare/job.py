"""One `outlast prepare`: from files to a finished shard, by way of the folder PREFIX.partial."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from ...run.data.catalogue import digest
from ...run.data.shard import Note, Provenance, part_prefix, read_note, read_shard
from ...run.data.tokenizer import Tokenizer, Vocabulary
from ...run.data.writer import ShardWriter, is_half_published, publish
from ...run.errors import UserError
from ...run.system.globbing import matching_in
from .inputs import share_out
from .readers import ReadOptions
from .tasks import PROBLEMS_SHOWN, Task, run_tasks, stamp

THREADS_PER_TASK = 4
FILES_LISTED = 100
# Each task has a folder of this name and its number, which a later `prepare` resumes from.
_TASK_FOLDER = "lane-"


@dataclass(frozen=True)
class PrepareResult:
    """What a job has made, or has found already made."""

    note: Note
    was_done: bool = False
    empty: int = 0
    problems: tuple[str, ...] = ()
    """The first few records that were skipped."""


@dataclass(frozen=True)
class PrepareJob:
    """Tokenises files into one shard. Running it again resumes it, or finds it done."""

    files: list[Path]
    prefix: str
    tokenizer: Tokenizer
    reading: ReadOptions = ReadOptions()  # noqa: RUF009 (it is frozen)
    skip_bad: bool = False
    overwrite: bool = False
    workers: int | None = None
    keep_first_rules: bool = False
    """Whether an output that version 0.1.0 finished, by its own rules, counts as done."""

    def run(self, report: Callable[[int], None] = lambda _: None) -> PrepareResult:
        """Makes the shard, and meanwhile calls `report` with the input bytes that are done."""
        work = Path(f"{self.prefix}.partial")
        identity = self._identity(self.tokenizer.vocabulary)
        try:
            with _claimed(work):
                if is_half_published(work / f"{_TASK_FOLDER}0"):
                    publish(work / f"{_TASK_FOLDER}0", self.prefix)
                outcome = self._earlier(identity) or self._tokenise(work, identity, report)
                shutil.rmtree(work, ignore_errors=True)
                return outcome
        except OSError as error:
            where = error.filename or work
            raise UserError(f"cannot write {where}: {error.strerror}") from None

    def _identity(self, vocabulary: Vocabulary) -> str:
        """Gives a digest of all that decides the shard's tokens."""
        return digest([stamp(file, vocabulary, self.reading) for file in self.files])

    def _is_kept(self, note: Note) -> bool:
        """Whether a shard by version 0.1.0's rules counts as done. A run may be training on it."""
        as_then = replace(self.tokenizer.vocabulary, begin_of_text=(), parses_special_tokens=True)
        return self.keep_first_rules and not note.made and note.job == self._identity(as_then)

    def _provenance(self) -> Provenance:
        listed = self.files[:FILES_LISTED]
        return Provenance(
            len(self.files),
            [os.fsencode(file.resolve()).decode(errors="replace") for file in listed],
            asdict(self.reading),
            {package: version(package) for package in ("outlast", "tokenizers")},
        )

    def _earlier(self, identity: str) -> PrepareResult | None:
        """Gives the result if the shard exists already. Refuses one that was made otherwise."""
        if self.overwrite or not Path(f"{self.prefix}.idx").exists():
            return None
        note = read_note(self.prefix)
        if note is None or not (note.job == identity or self._is_kept(note)):
            raise UserError(
                f"{self.prefix}.idx exists, and was made from other files or options. "
                "Choose another --output, or add --overwrite."
            )
        try:
            read_shard(self.prefix)
        except UserError as error:
            raise UserError(f"{error}. Add --overwrite to make it again.") from None
        return PrepareResult(note, was_done=True)

    def _tokenise(self, work: Path, identity: str, report: Callable[[int], None]) -> PrepareResult:
        tasks = self._tasks(work)
        marks = run_tasks(tasks, self.tokenizer, report)
        problems = tuple(problem for mark in marks for problem in mark.problems)[:PROBLEMS_SHOWN]
        if not any(mark.documents for mark in marks):
            where = self.files[0] if len(self.files) == 1 else f"the {len(self.files):,} files"
            raise UserError("\n".join([f"there are no documents in {where}", *problems]))
        first = tasks[0].folder
        with ShardWriter(first, self.tokenizer.dtype, marks[0].documents, marks[0].tokens) as shard:
            for task in tasks[1:]:
                shard.extend(task.folder)
            skipped = sum(mark.skipped for mark in marks)
            note = Note(self.tokenizer.vocabulary, shard.documents, shard.tokens, skipped, identity)
            note = replace(note, made=self._provenance())
            shard.seal(note)
        publish(first, self.prefix)
        return PrepareResult(note, empty=sum(mark.empty for mark in marks), problems=problems)

    def _tasks(self, work: Path) -> list[Task]:
        """Shares the files out. Work that has begun keeps its tasks, even on other cores."""
        cores = self.workers or len(os.sched_getaffinity(0))
        count = len(matching_in(work, f"{_TASK_FOLDER}*")) or -(-cores // THREADS_PER_TASK)
        shares = share_out(self.files, min(count, len(self.files)))
        threads = -(-cores // len(shares))
        return [
            Task(work / f"{_TASK_FOLDER}{number}", files, self.reading, self.skip_bad, threads)
            for number, files in enumerate(shares)
        ]


@contextmanager
def _claimed(work: Path) -> Iterator[None]:
    """Keeps a second `prepare` out, and removes the folder if it ends up with no tokens."""
    work.mkdir(parents=True, exist_ok=True)
    with (work / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another `outlast prepare` is writing {work}. "
                "In a job array, give each task its own --part."
            ) from None
        except OSError as error:
            # Lustre may be mounted without locks.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        try:
            yield
        finally:
            has_work = any(
                path.stat().st_size for path in matching_in(work, f"{_TASK_FOLDER}*/lengths")
            )
            if not has_work:
                lock.close()  # NFS cannot remove a folder that holds an open file
                shutil.rmtree(work, ignore_errors=True)


def check_other_parts(prefix: str, number: int, parts: int, vocabulary: Vocabulary) -> None:
    """Refuses to make a part of a job array by other rules than those of its finished parts.

    A run takes all the parts as one source.
    """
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
            ]
            if used.parses_special_tokens:
                flags.append("--parse-special-tokens")
            raise UserError(
                f"{other} was prepared by other rules than this part would be. Finish the array "
                f"with {' '.join(flags)}, or do all its parts again with --overwrite."
            )
