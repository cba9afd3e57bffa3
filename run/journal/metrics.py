"""The rules for the metrics that callbacks and scripts record with a step."""

import math
from collections.abc import Mapping

from ..errors import UserError

MOST_METRICS = 128
"""How many one step can have."""
LONGEST_NAME = 100


def check_metric_name(name: object) -> None:
    """Raises UserError unless `name` can name a metric.

    No name is reserved, since metrics are kept apart from the built-in figures everywhere.
    """
    is_text = isinstance(name, str) and name.isprintable() and name.strip()
    if not is_text or len(str(name)) > LONGEST_NAME:
        raise UserError(
            f"a metric's name should be printable text of 1 to {LONGEST_NAME} characters, "
            f"not {name!r:.120}"
        )


def storable(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Checks a step's metrics, and gives them with None for each value that JSON cannot hold."""
    if len(metrics) > MOST_METRICS:
        raise UserError(f"a step can have {MOST_METRICS} metrics, and this one has {len(metrics)}")
    for name in metrics:
        check_metric_name(name)
    return {name: float(x) if math.isfinite(x) else None for name, x in metrics.items()}
