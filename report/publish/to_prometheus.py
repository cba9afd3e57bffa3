"""Serves the run's present figures, and each node's, for Prometheus to scrape."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.causes import Cause
from ...run.journal.events import Ending
from ...run.journal.reading import Follower
from ...run.settings.publishing import Prometheus
from ..ledger.nodes import ROLES
from ..summary.figures import steering_fields
from .gauges import Gauges

_POLL_SECONDS = 1.0
_STATES = ("starting", "training", "recovering", *get_args(Ending))
_STEP_FIGURES = {
    "loss": "Training loss of the last step",
    "grad_norm": "Gradient norm of the last step",
    "lr": "Learning rate of the last step",
    "step_seconds": "Duration of the last step, with its waits for data and saves",
    "data_seconds": "The longest that any rank waited for data in the last step",
    "save_seconds": "The longest that any rank was blocked on saves in the last step",
    "memory_bytes": "The most device memory that any rank has used",
    "tokens": "Tokens trained on, up to the last step",
    "tokens_per_second": "Throughput of the last step",
    "mfu": "Model FLOPs utilisation of the last step, as a fraction",
}


def serve_until(
    ending: threading.Event,
    run: RunDirectory,
    settings: Prometheus,
    announce: Callable[[str], None],
) -> None:
    """Serves the metrics until `ending` is set, and gives `announce` their URL."""
    assert settings.port
    collector, registry = RunCollector(run), CollectorRegistry()
    registry.register(collector)
    # It catches up before it listens, since half a journal would look like counters being reset.
    collector.catch_up()
    host = f"[{settings.address}]" if ":" in settings.address else settings.address
    try:
        start_http_server(settings.port, settings.address, registry)
    except OSError as error:
        raise UserError(f"cannot listen on {host}:{settings.port}: {error.strerror}") from None
    announce(f"http://{host}:{settings.port}/metrics")
    while not ending.wait(_POLL_SECONDS):
        collector.catch_up()


class RunCollector(Collector):
    """Gives Prometheus the figures as of the last call to `catch_up`."""

    def __init__(self, run: RunDirectory) -> None:
        self._name = run.root.name
        self._follower = Follower(run.journal)
        self._gauges = Gauges()
        self._lock = threading.Lock()

    def catch_up(self) -> None:
        with self._lock:
            for event in self._follower.news():
                self._gauges.apply(event)

    def collect(self) -> list[Metric]:
        with self._lock:
            return [*self._run_metrics(), *self._node_metrics()]

    def _run_metrics(self) -> Iterator[Metric]:
        gauges = self._gauges
        run, ledger, saved = gauges.run, gauges.ledger, gauges.saved
        saved_step = run.saved_step if saved else None
        single = {
            "step": ("The last completed step; it falls in a rollback", ledger.step),
            "attempt": ("How often ranks have been launched", run.attempt),
            "rewinds_total": ("How often it was rewound", len(steering_fields(ledger)["rewinds"])),
            "goodput": ("Tokens kept, over those of full size with nothing lost", ledger.goodput),
            "goodput_is_estimated": (
                "1 if the rate at full size was not measured",
                ledger.sizes.loss().is_estimated,
            ),
            "ettr": ("Productive time as a fraction of wall time", ledger.ettr),
            "ettr_is_upper_bound": ("1 for a script that reports no steps", ledger.is_stepless),
            "last_event_timestamp_seconds": ("When the journal last grew", gauges.time or None),
            "checkpoint_step": ("The step of the last checkpoint", saved_step),
            "checkpoint_seconds": ("How long writing it took", saved.seconds if saved else None),
            **{name: (text, gauges.step.get(name)) for name, text in _STEP_FIGURES.items()},
        }
        for name, (text, value) in single.items():
            if value is not None:
                yield self._family(name, text, [], {(): value})
        if restored := run.restored:
            text, labels = "What the speed and the MFU are of", ["device", "kernels"]
            yield self._family(
                "device_info", text, labels, {(restored.device, restored.kernels): 1}
            )
        states = {(state,): state == run.state for state in _STATES}
        yield self._family("state", "1 for the run's present state", ["state"], states)
        # Not a counter: a rollback moves seconds from productive to recomputed.
        spent = {(name,): seconds for name, seconds in ledger.seconds.items()}
        yield self._family("time_seconds", "Where the wall time went", ["category"], spent)
        losses = {(name,): loss for name, loss in gauges.validation.items()}
        yield self._family("validation_loss", "Loss in the last evaluation", ["set"], losses)
        metrics = {(name,): math.nan if x is None else x for name, x in gauges.metrics.items()}
        yield self._family("metric", "The last value of a recorded metric", ["name"], metrics)
        failures = ledger.failures_by_cause()
        causes = {(cause,): failures[cause] for cause in get_args(Cause)}
        yield self._family("failures_total", "Unplanned interruptions", ["cause"], causes)

    def _node_metrics(self) -> Iterator[Metric]:
        gauges, roles = self._gauges, self._gauges.roles()
        held = {(node, role): role == roles[node] for node in roles for role in ROLES}
        yield self._family("node_role", "1 for the node's present role", ["node", "role"], held)
        counts = gauges.ledger.failures_by_node()
        failures = {(node,): counts[node] for node in roles}
        yield self._family("node_failures_total", "Failures that point to it", ["node"], failures)
        readings: dict[str, dict[tuple[str, ...], float]] = {}
        for node, values in gauges.readings.items():
            for name, value in values.items():
                readings.setdefault(name, {})[node,] = value
        for name, by_node in readings.items():
            yield self._family(f"node_{name}", "The last reading of its GPUs", ["node"], by_node)

    def _family[K: tuple[str, ...]](
        self, name: str, text: str, labels: list[str], samples: Mapping[K, float]
    ) -> Metric:
        """Builds one metric from its samples, whose keys are the values of `labels`."""
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"outlast_{name}", text, labels=["run", *labels])
        for key, value in samples.items():
            family.add_metric([self._name, *key], float(value))
        return family
