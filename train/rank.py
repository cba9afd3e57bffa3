"""A rank that has its place: sets up, restores and trains."""

from datetime import timedelta

import torch
import torch.distributed as dist

from ..run.journal.events import Restored
from ..run.link.base import ControlClient
from ..run.link.messages import JournalEvent
from ..run.model.arithmetic import flops_per_token
from ..run.model.layout import Layout
from ..run.runtime.environment import collective_timeout
from ..run.schedule import TrainingSchedule
from ..run.settings import Settings
from ..run.system.software import rank_software
from .batches import Batches
from .checkpoint.restoring import restore
from .checkpoint.saving import Saver
from .checkpoint.staging import Stager
from .checkpoint.state import ShardedState
from .data.stream import Stream
from .evaluation import Evaluator
from .faults import Rehearsal
from .groups import claim_device, connect_groups, join_world, split_world
from .kernel_handover import KernelHandover
from .loop import Loop
from .model.kernels import choose_kernels, describe_kernels
from .network import judge_network, measure_network
from .peak import describe_device
from .start_timer import StartTimer
from .trainer import Trainer
from .warm_up import warm_up
from .watch.traffic import TrafficLog


def train(
    settings: Settings, link: ControlClient, store: dist.Store, traffic: TrafficLog | None
) -> None:
    config, timer = link.assignment.config, StartTimer(link)
    layout, schedule = (
        Layout.of(settings, config.ranks),
        TrainingSchedule(settings, config.edits),
    )
    kernels = choose_kernels(settings, config.device)
    # First, so that the watchdog sees all the rest, up to restoring, as one wait and learns it.
    stream = _open_stream(schedule, link, store)
    timer.end("data")

    device = claim_device(config.device, link.local_rank)
    if settings.train.deterministic:
        torch.use_deterministic_algorithms(True)
        # Or every empty tensor is filled, a dummy gradient per weight and micro-batch among them.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    described = link.local_rank == 0 and describe_device(device, settings.train.precision, config)
    timer.end("context", device)

    timeout = collective_timeout(settings) if traffic else settings.watchdog.startup_seconds
    join_world(store, link.assignment.rank, config.ranks, device, timeout)
    split_world(layout, settings.run.seed, timeout)
    connect_groups(layout, device)
    if config.measure_network:
        is_new_run = config.memory_step is None and not config.disk_steps
        network, allowed = measure_network(device), settings.cluster.allow_sockets
        notices = judge_network(network, device.type, allowed, is_new_run)
        for notice in notices if link.assignment.rank == 0 else ():
            link.send(JournalEvent(notice))
    timer.end("communicators", device)

    batches = Batches(settings, layout, kernels, stream, device)
    trainer = Trainer(settings, layout, kernels, device)
    state = ShardedState(trainer, settings.model)
    timer.end("building", device)

    handover = KernelHandover(settings, link, store)
    handover.fetch()
    warm_up(trainer, batches)
    timer.end("compiling", device)
    handover.publish()

    rehearsal = Rehearsal(settings, link, device)
    stager = Stager(state, link, device, rehearsal.during_snapshot)
    link.enter("restoring")
    counters, source = restore(state, stager.restored, settings, link)
    rehearsal.during_restore(counters.step)
    timer.end("restoring", device)

    link.step = counters.step
    if described:
        name, peak, peak_source = described
        link.record(
            Restored(
                attempt=config.attempt,
                step=counters.step,
                source=source,
                device=name,
                kernels=describe_kernels(kernels, config.device),
                peak_flops=peak,
                peak_source=peak_source,
                flops_per_token=flops_per_token(settings.model, settings.train.seq_len),
                tokens_per_step=settings.tokens_per_step,
                software=rank_software(),
                reports_suspensions=True,
            )
        )
    saver = Saver(schedule, link, stager, counters.step)
    evaluator = Evaluator(schedule, link, trainer, batches, stream)
    loop = Loop(schedule, link, trainer, state, batches, saver, evaluator, rehearsal, traffic)
    loop.run(counters.step)


def _open_stream(schedule: TrainingSchedule, link: ControlClient, store: dist.Store) -> Stream:
    if link.assignment.rank == 0:
        Stream(schedule, announce=lambda _: link.enter("indexing"))
        store.set("indexes", "built")
    # Not a barrier: building can take longer than any collective may.
    store.wait(["indexes"], timedelta(days=1))
    link.enter("starting")
    return Stream(schedule)
