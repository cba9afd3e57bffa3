"""What a command prints."""

from ..run.text import printable_lines


def echo(text: str) -> None:
    """Prints text that may quote a user or another program, with control characters escaped."""
    print(printable_lines(text), flush=True)
