import json

import pytest

from outlast.launch.health.dcgm import judge_dcgmi, judge_report
from outlast.run.system.commands import CommandResult


def report(name="memory", summary=None, **result):
    test = {"name": name, "results": [result] if result else [], "test_summary": summary}
    return json.dumps({"DCGM Diagnostic": {"test_categories": [{"tests": [test]}]}})


def brief(findings):
    return [(finding.severity, finding.cause, finding.gpu) for finding in findings]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (report(status="Fail", gpu_id="0"), [("exclude", "gpu_hardware", 0)]),
        (
            report(status="Fail", gpu_ids="1,2", warnings="hot"),
            [("exclude", "gpu_hardware", 1), ("exclude", "gpu_hardware", 2)],
        ),
        (
            report("nvbandwidth", status="Fail", entity_group="Switch", entity_id=3),
            [("exclude", "interconnect", None)],
        ),
        (report(summary={"status": "Fail"}), [("exclude", "gpu_hardware", None)]),
        (
            report(status="Fail", warnings=[{"warning": "persistence", "error_severity": 5}]),
            [("warning", "gpu_hardware", None)],
        ),
        (
            report(status="Warn", entity_id=1, warnings=[{"error_severity": 6}]),
            [("swap", "gpu_hardware", 1)],
        ),
        (f"Starting\n{report(status='Not Run')}\nDone", []),
        ('{"DCGM Diagnostic": {"runtime_error": "no host engine"}}', [("warning", "none", None)]),
        ('{"DCGM GPU Diagnostic": {}}', [("warning", "none", None)]),
    ],
)
def test_results_are_judged_by_meaning(text, expected):
    assert brief(judge_report(text)) == expected


@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", '{"DCGM Diagnostic": 3}', report()[:-9], '{"a":' * 100_000],
    ids=range(6),
)
def test_other_text_is_refused(text):
    with pytest.raises(ValueError):
        judge_report(text)


@pytest.mark.parametrize(("status", "severity"), [(238, "exclude"), (235, "warning")])
def test_without_a_report_only_some_exit_statuses_are_a_verdict(status, severity):
    (finding,) = judge_dcgmi(CommandResult(status, "", "Error"))
    assert finding.severity == severity
