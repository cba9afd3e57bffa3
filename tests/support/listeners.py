"""Watches which addresses the processes that a test starts listen on."""

import os

import psutil


def listeners_until(*futures):
    """The addresses that this process's descendants listen on, until the futures are done."""
    seen = set()
    while True:
        for child in psutil.Process(os.getpid()).children(recursive=True):
            try:
                sockets = child.net_connections("tcp")
            except psutil.Error:
                continue
            seen |= {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
        try:
            for future in futures:
                future.exception(0.05)
            return seen
        except TimeoutError:
            pass
