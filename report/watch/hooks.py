"""Where alerts go. A hook comes from the watcher's command line, never from the run's directory."""

import contextlib
import http.client
import json
import os
import shlex
import shutil
import signal
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from typing import Protocol

from ...run.errors import UserError
from ...run.system.logs import log
from .rules import Alert

WEBHOOK_VARIABLE = "OUTLAST_WEBHOOK"

_SECONDS = 30.0


class Undelivered(Exception):
    """Its text is safe to print."""


class Hook(Protocol):
    name: str
    identity: str
    """Tells it from other hooks. It may be a secret."""

    def send(self, text: str, alert: Alert) -> None: ...


class TerminalHook:
    name = identity = "terminal"

    def send(self, text: str, alert: Alert) -> None:
        log.info(text)


class CommandHook:
    name = "command"

    def __init__(self, line: str) -> None:
        try:
            self._words = shlex.split(line)
        except ValueError as error:
            raise UserError(f"--command cannot be split into words: {error}") from None
        if not self._words or not shutil.which(self._words[0]):
            raise UserError(f"--command: {next(iter(self._words), '')!r} is not a program")
        self.identity = shlex.join(self._words)

    def send(self, text: str, alert: Alert) -> None:
        variables = os.environ | {"OUTLAST_ALERT": alert.kind}
        try:
            process = subprocess.Popen(
                [*self._words, text], stdin=subprocess.DEVNULL, env=variables, process_group=0
            )
        except OSError as error:
            raise Undelivered(error.strerror) from None
        try:
            if status := process.wait(_SECONDS):
                raise Undelivered(f"it ended with status {status}")
        except subprocess.TimeoutExpired:
            raise Undelivered(f"it did not end within {_SECONDS:g} s") from None
        finally:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET, which delivers nothing and may well succeed."""

    def redirect_request(self, *_: object) -> None:
        return None


class Webhook:
    name = "webhook"

    def __init__(self, url: str) -> None:
        self.identity = url.strip()
        if not _is_usable(self.identity):
            raise UserError(
                f"the webhook (--webhook or {WEBHOOK_VARIABLE}) should be an http or https URL, "
                "in ASCII, with no spaces and no user:password@"
            )

    def send(self, text: str, alert: Alert) -> None:
        # Logs are quoted in alerts, and must not be able to call a whole channel or plant a link.
        inert = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        body = {
            "text": inert.replace("@", "@\N{ZERO WIDTH SPACE}").replace("](", "] ("),
            "content": text.replace("](", "] ("),
            "allowed_mentions": {"parse": []},
            "outlast": {"kind": alert.kind, "step": alert.step, "time": alert.time},
        }
        headers = {"Content-Type": "application/json", "User-Agent": "outlast"}
        request = urllib.request.Request(self.identity, json.dumps(body).encode(), headers)
        try:
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_SECONDS).close()
        except urllib.error.HTTPError as error:
            error.close()
            raise Undelivered(f"HTTP status {error.code}") from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            # Only the kind of error: its text may quote the URL.
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise Undelivered(type(cause).__name__) from None


def _is_usable(url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        plain = url.isascii() and url.isprintable() and " " not in url and "@" not in parts.netloc
        return (
            plain and parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        )
    except ValueError:
        return False
