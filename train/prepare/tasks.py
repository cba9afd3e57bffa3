"""Tokenises files in tasks, each of which takes consecutive files and can resume after a kill.

Each task has a process of its own, because one Python process can feed only a few cores.
"""

import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import wait as wait_for_handles
from pathlib import Path
from threading import Thread
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...run.data.catalogue import digest
from ...run.data.tokenizer import Tokenizer, Tokens, Vocabulary, load_like
from ...run.data.writer import ShardWriter, holds
from ...run.errors import UserError
from ...run.system.files import write_atomically
from .readers import Block, ReadOptions, read_blocks

SAVE_EVERY_SECONDS = 2.0
PROBLEMS_SHOWN = 5

_shared: dict[str, Any] = {}
"""In a worker process, the counters and the flag that it shares with its parent."""


class FileProgress(msgspec.Struct, frozen=True):
    """How far one file has got. The counts include the task's earlier files."""

    stamp: str = ""
    blocks: int = 0
    finished: bool = False
    documents: int = 0
    tokens: int = 0
    empty: int = 0
    skipped: int = 0
    problems: tuple[str, ...] = ()


class _Progress(msgspec.Struct):
    marks: list[FileProgress]
    version: Literal[1] = 1


@dataclass(frozen=True)
class _Encoded:
    tokens: Tokens
    lengths: NDArray[np.int32]
    empty: int
    problems: list[str]


def stamp(file: Path, vocabulary: Vocabulary, reading: ReadOptions) -> str:
    """Gives a digest that changes with anything that would change the file's tokens."""
    status = file.stat()
    identity = (str(file.resolve()).encode(errors="replace"), status.st_size, status.st_mtime_ns)
    return digest(identity, *vocabulary.rules, reading)


@dataclass(frozen=True)
class Task:
    """Tokenises its files in order into its folder, where it also saves its progress."""

    folder: Path
    files: list[Path]
    reading: ReadOptions
    skip_bad: bool
    threads: int

    def run(self, tokenizer: Tokenizer, report: Callable[[int], None]) -> FileProgress:
        """Gives the last file's progress. Meanwhile it calls `report` with the input bytes done."""
        self.folder.mkdir(parents=True, exist_ok=True)
        stamps = [stamp(file, tokenizer.vocabulary, self.reading) for file in self.files]
        marks = self._still_valid(stamps, tokenizer)
        # It is saved before the files are cut back, so that no older mark outlives its tokens.
        self._save(marks)
        last = marks[-1] if marks else FileProgress()
        with ShardWriter(self.folder, tokenizer.dtype, last.documents, last.tokens) as writer:
            saved_at = time.monotonic()
            try:
                for number, encoded, bytes_done in self._encoded(tokenizer, tuple(marks)):
                    if number == len(marks):
                        marks.append(replace(last, stamp=stamps[number], blocks=0, finished=False))
                    last = marks[-1] = self._append(writer, marks[-1], encoded)
                    if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                        writer.sync()
                        self._save(marks)
                        saved_at = time.monotonic()
                    report(bytes_done)
            finally:
                writer.sync()
                self._save(marks)
        return last

    def _append(
        self, writer: ShardWriter, mark: FileProgress, encoded: _Encoded | None
    ) -> FileProgress:
        """Writes a block, or for None ends the file, and gives the progress after that."""
        if encoded is None:
            return replace(mark, finished=True)
        if encoded.problems and not self.skip_bad:
            raise UserError(f"{encoded.problems[0]}. Fix it, or add --skip-bad to leave it out.")
        writer.append(encoded.tokens, encoded.lengths)
        return replace(
            mark,
            blocks=mark.blocks + 1,
            documents=writer.documents,
            tokens=writer.tokens,
            empty=mark.empty + encoded.empty,
            skipped=mark.skipped + len(encoded.problems),
            problems=(*mark.problems, *encoded.problems)[:PROBLEMS_SHOWN],
        )

    def _encoded(
        self, tokenizer: Tokenizer, marks: tuple[FileProgress, ...]
    ) -> Iterator[tuple[int, _Encoded | None, int]]:
        """Tokenises `_blocks_left` in order, with every thread busy and few blocks in memory."""

        def encode(block: Block | None) -> _Encoded | None:
            if block is None:
                return None
            documents = block()
            texts = list(filter(None, documents.texts))
            tokens, lengths = tokenizer.encode_documents(texts)
            return _Encoded(tokens, lengths, len(documents.texts) - len(texts), documents.problems)

        waiting: deque[tuple[int, Future[_Encoded | None], int]] = deque()

        def oldest() -> tuple[int, _Encoded | None, int]:
            number, future, bytes_done = waiting.popleft()
            return number, future.result(), bytes_done

        with ThreadPoolExecutor(self.threads) as pool:
            for number, block, bytes_done in self._blocks_left(marks):
                waiting.append((number, pool.submit(encode, block), bytes_done))
                if len(waiting) > 2 * self.threads:
                    yield oldest()
            while waiting:
                yield oldest()

    def _blocks_left(
        self, marks: tuple[FileProgress, ...]
    ) -> Iterator[tuple[int, Block | None, int]]:
        """Gives a file's number, a block or None at its end, and the input bytes done by then."""
        before = 0
        for number, file in enumerate(self.files):
            mark = marks[number] if number < len(marks) else FileProgress()
            size = file.stat().st_size
            if not mark.finished:
                for block, done in islice(read_blocks(file, self.reading), mark.blocks, None):
                    yield number, block, before + done
                yield number, None, before + size
            before += size

    def _still_valid(self, stamps: list[str], tokenizer: Tokenizer) -> list[FileProgress]:
        """Gives the saved progress, up to the first file that has changed."""
        saved, valid = [], []
        with suppress(FileNotFoundError, msgspec.DecodeError):
            content = (self.folder / "progress").read_bytes()
            saved = msgspec.json.decode(content, type=_Progress).marks
        for mark, expected in zip(saved, stamps, strict=False):
            is_there = holds(self.folder, tokenizer.dtype, mark.documents, mark.tokens)
            if mark.stamp != expected or not is_there or (mark.skipped and not self.skip_bad):
                break
            valid.append(mark)
        return valid

    def _save(self, marks: list[FileProgress]) -> None:
        write_atomically(self.folder / "progress", msgspec.json.encode(_Progress(marks)))


class _Stopped(Exception):
    """Ends a worker's task because another has failed, or the user has interrupted the job."""


def run_tasks(
    tasks: list[Task], tokenizer: Tokenizer, report: Callable[[int], None]
) -> list[FileProgress]:
    """Runs the tasks side by side, and gives where each one ended."""
    if len(tasks) == 1:
        tokenizer.leave_threads_to_caller()
        return [tasks[0].run(tokenizer, report)]
    context = multiprocessing.get_context("spawn")
    done, stop = context.RawArray("q", len(tasks)), context.RawValue("b")
    vocabulary = tokenizer.vocabulary
    with ProcessPoolExecutor(len(tasks), context, _start_worker, (done, stop)) as pool:
        try:
            futures = [
                pool.submit(_run_in_worker, task, n, vocabulary) for n, task in enumerate(tasks)
            ]
            while True:
                finished, running = wait(futures, timeout=0.2)
                marks = [future.result() for future in futures if future in finished]
                report(sum(done))
                if not running:
                    return marks
        except BrokenProcessPool:
            raise UserError(
                "a worker was killed, perhaps for memory. Run this again, with fewer --workers."
            ) from None
        finally:
            stop.value = True


def _start_worker(done: Any, stop: Any) -> None:
    _shared.update(done=done, stop=stop)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait_for_handles([parent.sentinel])
    os._exit(1)


def _run_in_worker(task: Task, number: int, vocabulary: Vocabulary) -> FileProgress:
    def report(bytes_done: int) -> None:
        _shared["done"][number] = bytes_done
        if _shared["stop"].value:
            raise _Stopped

    return run_tasks([task], load_like(vocabulary.name, vocabulary), report)[0]
