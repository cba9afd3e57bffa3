import json
import re
from pathlib import Path

import pytest

from outlast.launch.diagnosis import diagnose, read_logs
from outlast.launch.diagnosis.scanner import LogScanner

CASES = sorted(path.parent for path in Path(__file__).parent.glob("cases/*/expected.json"))
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def expected(case):
    answer = json.loads((case / "expected.json").read_text())
    return answer["cause"], answer["nodes"], answer["rank"]


def test_the_cases_are_there():
    assert len(CASES) >= 42


@each_case
def test_gives_the_expected_answer_and_quotes_real_lines(case):
    verdict = diagnose(read_logs([case])[0])
    assert (verdict.cause, verdict.nodes, verdict.rank) == expected(case)
    assert verdict.known and verdict.evidence and verdict.rank not in verdict.collateral
    for evidence in verdict.evidence:
        file, line, text = re.fullmatch(r"(.*?):(\d+): (.*)", evidence).groups()
        assert text[:30] in Path(file).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize("prefix", [b"[pod/train-0/main] ", b"trainer-1  | "])
@each_case
def test_a_containers_prefix_changes_no_answer(case, prefix):
    scanner = LogScanner()
    for log in sorted(case.glob("*.log")):
        start = prefix if log.name.startswith("job") else b""
        lines = (start + line for line in log.read_bytes().splitlines(True))
        scanner.scan(log.name, [b"".join(lines)])
    verdict = diagnose(scanner.clues())
    assert (verdict.cause, verdict.nodes, verdict.rank) == expected(case)


@pytest.mark.slow
@each_case
def test_losing_any_one_line_never_excludes_an_innocent_node(case):
    logs = {log.name: log.read_bytes().splitlines(True) for log in sorted(case.glob("*.log"))}
    guilty = set(expected(case)[1])
    for lost in [(name, at) for name, lines in logs.items() for at in range(len(lines))]:
        scanner = LogScanner()
        for name, lines in logs.items():
            kept = (line for at, line in enumerate(lines) if (name, at) != lost)
            scanner.scan(name, [b"".join(kept)])
        assert set(diagnose(scanner.clues()).nodes) <= guilty, f"without {lost}"
