"""Writes the report as one HTML page, from `page.html` and `style.css`.

The page has no script and fetches nothing. Whatever a log said is escaped, and stays text.
"""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from ...run.errors import UserError
from ...run.progress import ACTIONS, describe_incident
from ...run.text import duration, percent, plural, si
from ..ledger import Ledger
from ..summary import breakdown_wording, wording
from ..summary.schema import Report
from .charts import compare_losses, run_charts
from .marks import named
from .metrics import metric_charts
from .timeline import timeline
from .training import compare_evaluations, training_charts

# Together these keep a page under 5 MB.
_SHOWN_INCIDENTS = 500
_EVIDENCE_CHARACTERS = 500_000


def write_page(path: Path, ledgers: Mapping[str, Ledger], reports: Mapping[str, Report]) -> None:
    """Writes the page to `path`, and raises UserError if it cannot."""
    page = render_page(ledgers, reports).encode(errors="backslashreplace")
    try:
        path.write_bytes(page)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def render_page(ledgers: Mapping[str, Ledger], reports: Mapping[str, Report]) -> str:
    """Gives the page for these runs, by name. Several are also compared with each other."""
    jinja = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.filters |= {"duration": duration, "si": si, "plural": plural}
    jinja.filters |= {"percent": percent, "amount": wording.amount, "dollars": wording.dollars}
    jinja.globals |= {"wording": wording, "ACTIONS": ACTIONS, "describe": describe_incident}
    jinja.globals["step_wording"] = breakdown_wording
    files = resources.files(__name__)
    several = len(ledgers) > 1
    return jinja.from_string((files / "page.html").read_text("utf-8")).render(
        style=(files / "style.css").read_text("utf-8"),
        runs=[_run_variables(name, ledger, reports[name]) for name, ledger in ledgers.items()],
        table=wording.comparison(reports) if several else None,
        losses=compare_losses(ledgers) if several else None,
        evaluations=compare_evaluations(reports) if several else [],
    )


def _run_variables(name: str, ledger: Ledger, report: Report) -> dict[str, Any]:
    """Gives what the template shows of one run. Incidents keep their numbers if some are cut."""
    numbered = enumerate(ledger.interruptions, 1)
    costliest = sorted(numbered, key=lambda each: -each[1].lost_seconds)[:_SHOWN_INCIDENTS]
    shown = dict(sorted(costliest, key=lambda each: each[0]))
    return {
        "name": name,
        "report": report,
        "incidents": shown,
        "interventions": named(ledger.interventions),
        "evidence_limit": _EVIDENCE_CHARACTERS // max(len(shown), 1),
        "timeline": timeline(ledger, shown),
        "charts": [
            *run_charts(ledger, shown),
            *training_charts(ledger, report),
            *metric_charts(ledger),
        ],
    }
