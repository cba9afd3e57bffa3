"""Runs `dcgmi diag -j`, and judges the output of DCGM 3 and 4."""

import json
import re
from collections.abc import Iterator, Sequence

import msgspec

from ...run.journal.causes import Cause
from ...run.system.commands import CommandResult, run_command
from .findings import HealthFinding, Severity, unchecked

SECONDS_BY_LEVEL = {0: 0, 1: 300, 2: 1200, 3: 3600, 4: 10_800}

_ROOTS = ("DCGM Diagnostic", "DCGM GPU Diagnostic")
# These are values of DCGM's dcgmErrorSeverity_t.
_ISOLATE = 2
_CONFIGURATION = 5
_RESET = 6
_VERDICTS_BY_STATUS = {
    205: "found an error that needs the GPU isolated",
    237: "found a GPU that needs a reset",
    238: "found a lost GPU",
}
_LINKS = re.compile(r"nvlink|nvswitch|nvbandwidth|nccl|fabric", re.IGNORECASE)


class _Warning(msgspec.Struct):
    warning: str = ""
    warnings: str = ""  # DCGM 3.3's deployment tests spell it so.
    error_severity: int | None = None


class _Result(msgspec.Struct):
    status: str
    warnings: list[_Warning | str] | str = []
    gpu_id: int | str | None = None
    gpu_ids: str = ""
    entity_group: str = "GPU"
    entity_id: int | None = None


class _Test(msgspec.Struct):
    name: str
    results: list[_Result] = []
    test_summary: _Result | None = None


class _Category(msgspec.Struct):
    tests: list[_Test] = []


class _Diagnostic(msgspec.Struct):
    test_categories: list[_Category] = []
    runtime_error: str = ""


def run_dcgm(level: int, only_gpus: Sequence[int] | None) -> list[HealthFinding]:
    """Runs DCGM's diagnostics at this level, on the given GPUs or on all."""
    chosen = [] if only_gpus is None else ["-i", ",".join(map(str, only_gpus))]
    command = ["dcgmi", "diag", "-r", str(level), "-j", *chosen]
    findings = judge_dcgmi(run_command(command, SECONDS_BY_LEVEL[level]))
    if only_gpus is None:
        return findings
    return [finding for finding in findings if finding.gpu is None or finding.gpu in only_gpus]


def judge_dcgmi(dcgmi: CommandResult) -> list[HealthFinding]:
    """Judges a run of dcgmi by its report, or by its exit status if that shows worse."""
    try:
        findings = judge_report(dcgmi.output)
    except ValueError:
        findings = [unchecked("dcgm", f"dcgmi gave no verdict: {dcgmi.last_output}")]
    verdict = _VERDICTS_BY_STATUS.get(dcgmi.status or 0)
    if verdict and all(finding.severity != "exclude" for finding in findings):
        return [HealthFinding("dcgm", "exclude", "gpu_hardware", None, f"dcgmi {verdict}")]
    return findings


def judge_report(text: str) -> list[HealthFinding]:
    """Gives the findings in a report. Raises ValueError if the text is not one."""
    diagnostic = _parse(text)
    tests = [test for category in diagnostic.test_categories for test in category.tests]
    findings = [finding for test in tests for finding in _judge_test(test)]
    if diagnostic.runtime_error or not tests:
        why = diagnostic.runtime_error or "it ran no test"
        findings.append(unchecked("dcgm", f"dcgmi gave no verdict: {why}"))
    return findings


def _parse(text: str) -> _Diagnostic:
    try:
        # dcgmi may print a line or two before and after.
        document, _ = json.JSONDecoder().raw_decode(text, max(0, text.find("{")))
        if isinstance(document, dict):
            roots = [document[key] for key in _ROOTS if key in document]
            if roots or "runtime_error" in document:
                return msgspec.convert(roots[0] if roots else document, _Diagnostic, strict=False)
    except (RecursionError, msgspec.ValidationError) as error:
        raise ValueError(str(error)) from None
    raise ValueError(f"it has no {_ROOTS[0]!r} or {_ROOTS[1]!r} key")


def _judge_test(test: _Test) -> Iterator[HealthFinding]:
    results = list(test.results)
    summary = test.test_summary
    # The summary repeats the worst result, unless the error belongs to no device.
    if summary and (summary.warnings or all(r.status != summary.status for r in results)):
        results.append(summary)
    for result in results:
        notes = [result.warnings] if isinstance(result.warnings, str) else result.warnings
        warnings = [_Warning(note) if isinstance(note, str) else note for note in notes]
        severity = _severity(result.status, {warning.error_severity for warning in warnings})
        if severity is None:
            continue
        said = " ".join(warning.warning or warning.warnings for warning in warnings)
        cause: Cause = "interconnect" if _LINKS.search(f"{test.name} {said}") else "gpu_hardware"
        message = f"DCGM's {test.name} test: {said or result.status}"
        for gpu in _gpus(result) or [None]:
            yield HealthFinding("dcgm", severity, cause, gpu, message, test.name)


def _severity(status: str, levels: set[int | None]) -> Severity | None:
    """Gives the severity of a result with this status and these levels, or None for a pass."""
    match status.lower():
        case "fail":
            # A setting such as persistence mode is wrong on every node alike, and breaks nothing.
            return "warning" if levels == {_CONFIGURATION} else "exclude"
        case "warn":
            return "swap" if levels & {_ISOLATE, _RESET} else "warning"
    return None


def _gpus(result: _Result) -> Sequence[int | None]:
    """Gives the GPUs that a result is about, in whichever way this version names them."""
    if result.entity_id is not None:
        return [result.entity_id] if result.entity_group == "GPU" else []
    named = result.gpu_ids if result.gpu_id is None else str(result.gpu_id)
    return [int(part) for part in named.split(",") if part.strip().isdecimal()]
