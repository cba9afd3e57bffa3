from collections import Counter
from collections.abc import Sequence

from bench_recovery.common import table

from .campaign import Outcome
from .checks import CHECKS, FINISHES
from .faults import CORRUPTION, KINDS
from .leaks import SLACK, growth
from .workloads import WORKLOADS

_SITES = ("local", "slurm")
_COMPANY = ("singly", "together", "in recovery")


def print_tables(outcomes: Sequence[Outcome]) -> None:
    faults: Counter[tuple[str, str]] = Counter()
    responses: Counter[tuple[str, str]] = Counter()
    for outcome in outcomes:
        site = outcome.plan.site
        for hit in outcome.notes.hits:
            faults.update((row, each) for row in (hit.kind, "all") for each in (site, hit.company))
        responses.update({(name, site): count for name, count in outcome.responses.items()})
    columns = (*_SITES, *_COMPANY)
    print()
    kinds = [*KINDS, CORRUPTION, "all"]
    table(["Fault", *columns], ([k, *(faults[k, c] for c in columns)] for k in kinds))
    hits = [(each.plan.workload, each.plan.site) for each in outcomes for _ in each.notes.hits]
    table(
        ["Faults by workload", *_SITES],
        ([each.name, *(hits.count((each, site)) for site in _SITES)] for each in WORKLOADS),
    )
    names = sorted({name for name, _ in responses})
    table(["Response", *_SITES], ([n, *(responses[n, site] for site in _SITES)] for n in names))
    grown = [each for outcome in outcomes for each in growth(outcome.notes.readings)]
    table(
        ["Growth of one process", "most", "allowed"],
        ([n, max((g[2] for g in grown if g[1] == n), default=0), SLACK[n]] for n in SLACK),
    )
    table(
        ["The run", "met", "missed", "not reached"],
        ([name, *_tally(outcomes, name)] for name in [FINISHES, *CHECKS]),
    )


def _tally(outcomes: Sequence[Outcome], check: str) -> tuple[int, int, int]:
    made = [bool(each.misses[check]) for each in outcomes if check in each.misses]
    return made.count(False), made.count(True), len(outcomes) - len(made)
