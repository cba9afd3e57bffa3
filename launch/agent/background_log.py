"""Writes the agent's log from a thread, so that a stalled disk cannot stop its heartbeats.

The node's torchrun writes to the same file, and its end is diagnosed if that torchrun dies. So the
agent's routine lines quote no error text: the supervisor is sent that, and journals it.
"""

import logging
import os
import queue
from logging.handlers import QueueHandler, QueueListener
from typing import NoReturn

from ...run.system.logs import log

_FLUSH_SECONDS = 2.0


class _BackgroundHandler(QueueHandler):
    """Queues each record, with the time at which it was made, for a thread to pass on."""

    def __init__(self, handlers: list[logging.Handler]) -> None:
        self._records: queue.Queue[logging.LogRecord] = queue.Queue()
        super().__init__(self._records)
        QueueListener(self._records, *handlers).start()

    def flush(self) -> None:
        """Waits for the queue to be written, as `Queue.join` does, but not for ever."""
        records = self._records
        with records.all_tasks_done:
            records.all_tasks_done.wait_for(lambda: not records.unfinished_tasks, _FLUSH_SECONDS)


def log_in_background() -> None:
    """Makes `log` return at once. Call it after `configure_logging`."""
    log.handlers = [_BackgroundHandler(log.handlers)]


def flush_log_and_exit(status: int) -> NoReturn:
    """Gives queued records a moment to be written, and ends the process.

    This skips Python's own shutdown, which would wait for a stream that is stalled.
    """
    for handler in log.handlers:
        handler.flush()
    os._exit(status)
