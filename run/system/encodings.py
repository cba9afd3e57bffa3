"""Decodes text as editors and shells save it, Windows' included."""

import codecs
import json
from collections.abc import Iterator
from itertools import chain
from typing import Literal

# UTF-32 is read only with its byte-order mark. Without one, it cannot be told from a UTF-8 log that
# begins with zero bytes, as one does that was truncated under its writer.
_DECODED = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")


def as_utf8(chunks: Iterator[bytes], errors: Literal["strict", "replace"]) -> Iterator[bytes]:
    """Gives a stream of text as UTF-8 with no byte-order mark. UTF-8 itself passes unchecked."""
    first = next(chunks, b"")
    if (encoding := json.detect_encoding(first)) in _DECODED:
        return map(str.encode, codecs.iterdecode(chain([first], chunks), encoding, errors))
    return chain([first.removeprefix(codecs.BOM_UTF8)], chunks)


def as_text(content: bytes) -> str:
    """Decodes a whole file. Bad bytes become U+FFFD, which does no harm in a comment."""
    text = b"".join(as_utf8(iter([content]), "replace")).decode(errors="replace")
    return text.removesuffix("\x1a")  # DOS's end-of-file mark
