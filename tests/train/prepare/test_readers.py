import bz2
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from outlast.run.errors import UserError
from outlast.train.prepare.readers import LONGEST_TEXT_BYTES, ReadOptions, read_blocks

# Several blocks' worth, with characters that other line splitters would break at.
TEXTS = [f"{n} naïve\u2028日本語\x85\n🙂 " * (1 + n % 40) for n in range(1000)]
JSONL = "".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) + "\n" for t in TEXTS)
RAW = JSONL.encode()


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content)
    blocks = [block() for block, _ in read_blocks(path, ReadOptions(**options))]
    return [t for b in blocks for t in b.texts], [p for b in blocks for p in b.problems]


def in_halves(compress):
    return compress(RAW[:70_001]) + compress(RAW[70_001:])


SAVED_AS = {
    "plain.jsonl": lambda: RAW,
    "no-suffix": lambda: RAW,
    "a.json.gz": lambda: in_halves(gzip.compress),
    "a.jsonl.zst": lambda: in_halves(zstandard.compress),
    "a.jsonl.bz2": lambda: bz2.compress(RAW, 1),
    "a.jsonl.xz": lambda: lzma.compress(RAW, preset=0),
    "secretly-gzip.jsonl": lambda: gzip.compress(RAW),
    "bom.jsonl": lambda: JSONL.encode("utf-8-sig"),
    "joined-boms.jsonl": lambda: JSONL.replace("\n", "\n\ufeff").encode(),
    "utf16.jsonl": lambda: JSONL.encode("utf-16"),
    "utf16-no-bom.jsonl": lambda: JSONL.encode("utf-16-be"),
    "utf32.jsonl": lambda: JSONL.encode("utf-32"),
    "crlf.jsonl": lambda: RAW.replace(b"\n", b"\r\n"),
    "cr.jsonl": lambda: RAW.replace(b"\n", b"\r"),
    "blank-lines.jsonl": lambda: b"\n" + RAW.replace(b"\n", b"\n \n\n"),
    "no-last-newline.jsonl": lambda: RAW[:-1],
    "nan.jsonl": lambda: RAW.replace(b'"id": 1', b'"id": NaN'),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_json_lines_read_the_same_however_they_were_saved(tmp_path, name):
    assert read(tmp_path / name, SAVED_AS[name]()) == (TEXTS, [])


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"body": "x"}', "no 'text' among the keys ['body']"),
        (b'{"text": null}', "should be a string, not null"),
        (b'["x"]', "should be an object"),
        (b'{"text": "caf\xe9"}', "not UTF-8 (byte 0xe9)"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"a": ' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_gets_its_line_and_reason(tmp_path, record, reason):
    texts, (problem,) = read(tmp_path / "a.jsonl", RAW + b"\n" + record + b"\n" + RAW)
    assert texts == TEXTS * 2
    assert problem.startswith(f"{tmp_path}/a.jsonl, line 1002: ")
    assert reason in problem


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", gzip.compress(RAW)[:-30], "damaged or truncated"),
        ("a.jsonl.zst", zstandard.compress(RAW)[:-30], "damaged or truncated"),
        ("a.parquet", b"PAR1 and no more", "damaged or truncated"),
        ("a.json", b'[\n  {"text": "x"}\n]', "not JSON Lines"),
        ("a.json", b'{\n  "text": "x"\n}', "not JSON Lines"),
        ("a.csv", b"id,text\n1,x\n", "--format text"),
        ("a.txt", b"\x7fELF\0\0", "not text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_an_error_and_not_a_bad_record(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


def test_parquet_and_another_key(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"body": [*TEXTS, None]}), path, row_group_size=300)
    problem = f"{path}, row 1001: 'body' should be a string, not null"
    assert read(path, text_key="body") == (TEXTS, [problem])
    with pytest.raises(UserError, match=r"no 'text' among \['body'\]"):
        read(path)
    assert read(tmp_path / "a.jsonl", b'{"text": 1, "a b": "x"}', text_key="a b") == (["x"], [])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_is_split_as_asked(tmp_path, newline):
    paragraphs = [f"{number}\n  indented" for number in range(20_000)]
    text = "\n \n\n".join(paragraphs) + "\n"
    path, content = tmp_path / "a.txt", text.replace("\n", newline).encode("utf-8-sig")
    assert read(path, content) == ([text], [])
    assert read(path, text_unit="paragraph") == (paragraphs, [])
    assert read(path, text_unit="line") == ("\n".join(paragraphs).split("\n"), [])
    _, problems = read(path, content + b"\nfine\ncaf\xe9", text_unit="paragraph")
    assert problems == [f"{path}, line 80001: not UTF-8 (byte 0xe9)"]


def test_a_huge_text_file_becomes_several_documents_and_loses_nothing(tmp_path):
    text = "a line of text\n" * (LONGEST_TEXT_BYTES // 10)
    texts, _ = read(tmp_path / "a.txt", text.encode())
    assert len(texts) == 2
    assert "".join(texts) == text
