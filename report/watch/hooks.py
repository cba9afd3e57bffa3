"""Where alerts go. A hook comes from the watcher's command line, never from the run's directory."""

import contextlib
import http.client
import json
import shlex
import shutil
import sys
import urllib.error
import urllib.parse
import urllib.request
from typing import Protocol

from ...run.errors import UserError
from ...run.system.commands import run_command
from ...run.system.logs import log
from ..alert import Alert

WEBHOOK_VARIABLE = "OUTLAST_WEBHOOK"

_SECONDS = 30.0


class Undelivered(Exception):
    """A hook could not deliver an alert. The message holds no secret, and is safe to print."""


class Hook(Protocol):
    """A destination for alerts."""

    name: str
    identity: str
    """What tells it from other hooks, such as its URL. It may be a secret."""

    def send(self, text: str, alert: Alert) -> None:
        """Delivers `text`, which describes the alert, or raises Undelivered."""


class TerminalHook:
    """Prints each alert."""

    name = identity = "terminal"

    def send(self, text: str, alert: Alert) -> None:
        log.info(text)


class CommandHook:
    """Runs a program with each alert as its last argument, and passes on what it prints."""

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
        result = run_command([*self._words, text], _SECONDS, {"OUTLAST_ALERT": alert.kind})
        errors, problem = result.errors, None
        if result.status is None:  # the last line then says why it could not start or finish
            errors, _, problem = result.errors.rpartition("\n")
        elif result.status:
            problem = f"it ended with status {result.status}"
        with contextlib.suppress(OSError):  # a closed terminal does not undo the delivery
            print(result.output, end="", flush=True)
            print(errors, end="", file=sys.stderr, flush=True)
        if result.status != 0:
            raise Undelivered(problem)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects. urllib would follow with a GET, which delivers nothing and succeeds."""

    def redirect_request(self, *_: object) -> None:
        return None


class Webhook:
    """Posts each alert as JSON that Slack, Discord and their like all accept."""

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
