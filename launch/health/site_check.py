"""The site's own check."""

from ...run.system.commands import run_command
from .findings import HealthFinding, unchecked

# A shell's "cannot execute" and "not found", and above them deaths by signal.
_FIRST_STATUS_WITHOUT_A_VERDICT = 126


def run_site_check(script: str, seconds: float) -> list[HealthFinding]:
    outcome = run_command([script], seconds)
    if outcome.status == 0:
        return []
    if outcome.status is None or not 0 < outcome.status < _FIRST_STATUS_WITHOUT_A_VERDICT:
        why = outcome.last_output or f"status {outcome.status}"
        return [unchecked("script", f"{script} gave no verdict: {why}")]
    message = f"{script} exited with {outcome.status}: {outcome.last_output or 'no output'}"
    return [HealthFinding("script", "exclude", "gpu_hardware", None, message)]
