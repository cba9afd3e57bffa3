import pytest

from outlast.run.system.encodings import as_text, as_utf8

TEXT = "né 東京 🙂\r\nsecond line\n"


@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        *((name, mark) for name in ("utf-8", "utf-16-le", "utf-16-be") for mark in ("", "\ufeff")),
        ("utf-32-le", "\ufeff"),
        ("utf-32-be", "\ufeff"),
    ],
)
def test_each_encoding_that_the_manual_names_is_read(encoding, mark):
    content = (mark + TEXT).encode(encoding)
    chunks = (content[start : start + 5] for start in range(0, len(content), 5))
    assert b"".join(as_utf8(chunks, "strict")) == TEXT.encode()
    assert as_text(content) == TEXT


def test_a_log_that_begins_with_a_hole_is_still_utf8():
    content = bytes(4096) + b"CUDA out of memory\n"
    assert b"".join(as_utf8(iter([content]), "replace")) == content
