"""Text as editors and shells save it, Windows' included."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain
from typing import Literal

# In this order, since UTF-32's mark begins with UTF-16's. Without a mark, ASCII gives UTF-16 away.
_WIDE = {
    "utf-32": rb"\xff\xfe\0\0|\0\0\xfe\xff",
    "utf-16": rb"\xff\xfe|\xfe\xff",
    "utf-16-le": rb"(?:[\t-~]\0){4}",
    "utf-16-be": rb"(?:\0[\t-~]){4}",
}


def as_utf8(chunks: Iterator[bytes], errors: Literal["strict", "replace"]) -> Iterator[bytes]:
    """With no byte-order mark. What is not UTF-16 or UTF-32 passes unchecked."""
    first = next(chunks, b"")
    for encoding, start in _WIDE.items():
        if re.match(start, first):
            return map(str.encode, codecs.iterdecode(chain([first], chunks), encoding, errors))
    return chain([first.removeprefix(codecs.BOM_UTF8)], chunks)


def as_text(content: bytes) -> str:
    """Bytes that cannot be decoded become U+FFFD, which does no harm in a comment."""
    text = b"".join(as_utf8(iter([content]), "replace")).decode(errors="replace")
    return text.removesuffix("\x1a")  # DOS's end-of-file mark
