"""A W&B workspace that lays out what the publisher sends."""

from ..ledger.time_account import CATEGORIES
from .client import wandb  # first, since it switches wandb's error reporting off
from .history import AXES

# isort: split
import wandb_workspaces.workspaces as workspaces
from wandb_workspaces.reports.v2.interface import LinePlot, WeavePanelSummaryTable

# Each plot's title, and a regular expression for the names of its curves.
_BRANCHES = r"(_branch\d+)?"
PLOTS = {
    "Training": {
        "Loss, up to the last checkpoint": f"train/loss{_BRANCHES}",
        "Loss, as it happened": "live/loss",
        "Validation loss": "validation/.*",
        "Milestones' scores": "scores/.*",
        "Gradient norm": f"train/grad_norm{_BRANCHES}",
        "Learning rate": f"train/lr{_BRANCHES}",
        "Step, with rollbacks": "live/step",
    },
    "Recorded metrics": {"All metrics": "metrics/.*"},
    "Norms by layer": {"Gradients": "gradient_norm/.*", "Weights": "weight_norm/.*"},
    "Speed": {
        "Tokens per second": "live/tokens_per_second",
        "MFU": "live/mfu",
        "Step time and waits (s)": f"train/(step|data|save)_seconds{_BRANCHES}",
    },
    "Where a step's time goes": {
        "Computing, and the plan (s)": "breakdown/(plan_)?(forward|backward|optimizer)",
        "Traffic and bubble, and the plan (s)": "breakdown/(.*_parallel|(plan_)?bubble)",
        "The rest (s)": "breakdown/(data|sync|saving|callbacks|unaccounted)",
        "Computing by stage (s)": "slowest/stage_.*",
        "Slowest rank or group, over the median (s)": "slowest/.*_excess",
        "Which rank that is": "slowest/.*_rank",
    },
    "Where the time went": {
        "Goodput and ETTR so far": "run/(goodput|ettr)",
        "Time lost (s)": f"time/({'|'.join(name for name in CATEGORIES if name != 'productive')})",
        "Time to write a checkpoint (s)": "checkpoint/seconds",
    },
    "Incidents": {"Failures": "run/failures", "Nodes": "cluster/.*_nodes"},
    "Node health": {
        "Hottest GPU of all (°C)": "cluster/max_hottest_celsius",
        "Hottest GPU by node (°C)": "node/hottest_celsius/.*",
        "Power (W)": "node/power_watts/.*",
        "Throttled GPUs": "node/throttled_gpus/.*",
        "Corrected ECC errors": "node/ecc_corrected/.*",
        "Uncorrected ECC errors": "node/ecc_uncorrected/.*",
    },
}
TABLES = {"Training": ["steering"], "Incidents": ["incidents"], "Node health": ["nodes"]}


def build_workspace(entity: str, project: str) -> workspaces.Workspace:
    """Lays out `PLOTS` and `TABLES` as a workspace, without asking a server."""
    sections = [
        workspaces.Section(
            name=name,
            is_open=True,
            panels=[
                *(WeavePanelSummaryTable(table_name=each) for each in TABLES.get(name, [])),
                *(_plot(title, curves) for title, curves in plots.items()),
            ],
        )
        for name, plots in PLOTS.items()
    ]
    return workspaces.Workspace(entity=entity, project=project, name="Outlast", sections=sections)


def create_dashboard(entity: str | None, project: str) -> str:
    """Saves the workspace in the W&B project, and gives its URL."""
    entity = entity or wandb.setup().settings.entity or wandb.Api().default_entity
    if not entity:
        raise wandb.Error("your account has no default team: name one with --entity")
    return str(build_workspace(entity, project).save().url)  # type: ignore[no-untyped-call]


def _plot(title: str, curves: str) -> LinePlot:
    axis = AXES[curves.partition("/")[0]]
    return LinePlot(title=title, x=axis, metric_regex=f"^{curves}$")
