"""The life of a rank that has its place in an attempt: it sets up, restores and trains."""

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from ..run.breakdown.sampling import period
from ..run.journal.events import Restored
from ..run.journal.metrics import MOST_METRICS
from ..run.link.client import ControlClient
from ..run.model.arithmetic import flops_per_token
from ..run.model.layout import Layout
from ..run.runtime.environment import collective_timeout
from ..run.schedule import TrainingSchedule
from ..run.settings import Settings
from ..run.system.software import rank_software
from .callbacks.base import Callback, CallbackList
from .callbacks.delays import Delays
from .callbacks.evaluation import Evaluator
from .callbacks.fault_injection import FaultInjector
from .callbacks.housekeeping import GarbageCollector, StepMarker
from .callbacks.norms import NormRecorder
from .callbacks.numerics import FiniteCheck, KnownAnswerCheck
from .callbacks.profiling import Profiler
from .callbacks.replay import CorruptionCheck
from .callbacks.users import UserCallbacks, make_callbacks, stateful
from .callbacks.z_loss import ZLossMetric
from .checkpoint.saving import Saver
from .checkpoint.staging import Stager
from .checkpoint.state import ShardedState
from .data.batches import Batches
from .data.stream import Stream
from .loop import TrainingLoop
from .metrics import Metrics
from .model.kernels import choose_kernels, describe_kernels
from .setup.groups import claim_device, connect_groups, join_world, split_world
from .setup.kernel_handover import KernelHandover
from .setup.network import check_network
from .setup.peak import device_peak
from .setup.timer import StartTimer
from .setup.warm_up import warm_up
from .step import StepTimer
from .trainer import Trainer
from .watch.breakdown import BreakdownTimer
from .watch.collectives import CollectiveTracker, unwatched_tracker

# Each place for a metric makes the all-reduce larger, so a run without callbacks has few.
_BUILT_IN_METRICS = 4


def train(
    settings: Settings,
    client: ControlClient,
    store: dist.Store,
    collectives: CollectiveTracker | None,
    more_callbacks: Sequence[Callable[[Trainer], Callback]] = (),
) -> None:
    """Runs this rank through one attempt.

    `collectives` is None where no watchdog looks for hangs. Each of `more_callbacks` is given the
    trainer, and makes a callback that runs after the built-in ones.
    """
    config = client.assignment.config
    start = StartTimer(client)
    layout = Layout.of(settings, config.ranks)
    schedule = TrainingSchedule(settings, config.edits)
    kernels = choose_kernels(settings, config.device)
    # The data comes first, so that the watchdog sees all the rest, up to restoring, as one wait.
    stream = _open_stream(schedule, client, store)
    start.end("data")

    device = claim_device(config.device, client.local_rank)
    if settings.train.deterministic:
        _use_deterministic_kernels()
    peak = device_peak(device, settings.train.precision, config) if client.local_rank == 0 else None
    start.end("context", device)

    timeout = collective_timeout(settings) if collectives else settings.watchdog.startup_seconds
    join_world(store, client.assignment.rank, config.ranks, device, timeout)
    split_world(layout, settings.run.seed, timeout)
    connect_groups(layout, device)
    if config.measure_network:
        check_network(settings, client, device)
    start.end("communicators", device)

    users = make_callbacks(settings.train.callbacks)
    batches = Batches(settings, layout, kernels, stream, device)
    trainer = Trainer(settings, layout, kernels, device)
    state = ShardedState(trainer, settings.model)
    state.track(stateful(users))
    start.end("building", device)

    handover = KernelHandover(settings, client, store)
    handover.fetch()
    warm_up(trainer, batches)
    start.end("compiling", device)
    handover.publish()

    tracker = collectives or unwatched_tracker()
    every = period(layout, settings.model.layers, device.type, is_watched=bool(collectives))
    breakdown = BreakdownTimer(
        tracker,
        trainer.chunks[0].config,
        layout,
        every,
        client.send,
        only_when_measuring=not collectives,
    )
    faults = FaultInjector(settings, client, trainer, Delays(batches, trainer, tracker))
    timer = StepTimer()
    check = CorruptionCheck(schedule, layout, client, trainer, batches, timer, faults.during_check)
    stager = Stager(state, client, device, faults.during_snapshot)
    client.enter("restoring")
    counters, source = state.restore(stager.restored, client)
    faults.during_restore(counters.step)
    start.end("restoring", device)

    client.step, check.restored_from = counters.step, counters.attempt
    if peak:
        client.record(
            Restored(
                attempt=config.attempt,
                step=counters.step,
                source=source,
                device=peak.name,
                kernels=describe_kernels(kernels, config.device),
                peak_flops=peak.flops,
                peak_source=peak.source,
                flops_per_token=flops_per_token(settings.model, settings.train.seq_len),
                tokens_per_step=settings.tokens_per_step,
                software=rank_software(),
                reports_suspensions=True,
            )
        )

    names = dist.PrefixStore(f"metrics-{config.attempt}", store)
    metrics = Metrics(names, MOST_METRICS if users else _BUILT_IN_METRICS, device)
    callbacks = [
        GarbageCollector(settings.train.gc_every_steps),
        Profiler(settings, client),
        KnownAnswerCheck(settings, client, device),
        FiniteCheck(trainer.nans),
        # An injected collective must fall inside the marked step, and the norms' one outside it.
        *([StepMarker(collectives)] if collectives else []),
        faults,
        NormRecorder(client, state, device),
        Evaluator(schedule, client, trainer, batches, stream, timer),
        ZLossMetric(metrics),
        *([UserCallbacks(users, trainer, state, metrics)] if users else []),
        *(make(trainer) for make in more_callbacks),
        check,
    ]
    saver = Saver(schedule.base, schedule.last_step, client, stager, counters.step)
    hooks = CallbackList(callbacks, timed=breakdown.part("callbacks"))
    loop = TrainingLoop(schedule, client, batches, trainer, saver, hooks, timer, breakdown, metrics)
    loop.run(counters.step)


def _open_stream(schedule: TrainingSchedule, client: ControlClient, store: dist.Store) -> Stream:
    """Opens the data, once rank 0 has checked it and built the indexes that are missing."""
    if client.assignment.rank == 0:
        Stream(schedule, announce=lambda _: client.enter("indexing"))
        store.set("indexes", "built")
    # A barrier would not do, since building can take longer than any collective may.
    store.wait(["indexes"], timedelta(days=1))
    client.enter("starting")
    return Stream(schedule)


def _use_deterministic_kernels() -> None:
    torch.use_deterministic_algorithms(True)
    # torch would also fill every empty tensor, such as a dummy gradient per weight and micro-batch.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
