"""Starts an attempt: warm ranks, healthy nodes and the newest state, all sought at once."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...run.journal.events import Launched, Restored
from ...run.journal.state import RunState
from ...run.link.messages import AttemptConfig
from ...run.model.layout import Layout
from ...run.saving.intervals import Intervals
from ...run.saving.missing import explain_lost_checkpoints
from ...run.schedule import TrainingSchedule
from ...run.settings import Settings
from ...run.settings.schema import Fault
from .. import protocol as wire
from ..channel import Address
from ..policy.blame import is_shared
from ..policy.deaths import judge_findings
from ..policy.snapshots import CompleteSet
from ..policy.verdict import Verdict
from .checkpoints import CheckpointCommitter
from .cluster import ClusterInfo
from .connections import AgentConnections
from .node_checks import NodeChecks
from .nodes import NodePool
from .services import Services
from .versions import Versions, program_of, running_folder


def pending_faults(settings: Settings, state: RunState) -> list[int]:
    """Gives the indices of the faults that have yet to be injected.

    They are matched by content, so that editing the list between resumes repeats none.
    """
    defaults = {name: field.default for name, field in Fault.model_fields.items()}
    fired = Counter(repr(sorted((defaults | fault).items())) for fault in state.fired_faults)
    pending = []
    for index, fault in enumerate(settings.faults):
        content = repr(sorted(fault.model_dump().items()))
        if fired[content]:
            fired[content] -= 1
        else:
            pending.append(index)
    return pending


@dataclass(frozen=True)
class AttemptLauncher:
    """Gets the active nodes' ranks going, from the newest state that all of them can load."""

    services: Services
    cluster: ClusterInfo
    connections: AgentConnections
    pool: NodePool
    checks: NodeChecks
    saves: CheckpointCommitter
    versions: Versions

    async def launch(
        self, attempt: int, in_memory: Sequence[CompleteSet], intervals: Intervals
    ) -> Verdict | None:
        """Launches the ranks, or gives the reason that it cannot."""
        settings, pool, active = self.services.settings, self.pool, self.pool.active
        per_node, timeout = settings.cluster.ranks_per_node, settings.watchdog.startup_seconds
        program = program_of(self.services, self.versions.trial)
        claims = {
            node: wire.WarmUp(attempt, place * per_node, program)
            for place, node in enumerate(active)
        }
        is_first = not self.services.state.active  # the job's nodes have just been checked
        warmed, resumed, _ = await asyncio.gather(
            self.connections.ask(claims, wire.WarmedUp, timeout),
            self.choose_source(in_memory),
            self.checks.check([] if is_first else active, thorough=False),
        )
        if isinstance(resumed, Verdict):
            return resumed
        if unfit := judge_findings({node: pool.findings.of(node) for node in active}):
            return unfit
        if late := tuple(node for node in active if node not in warmed):
            evidence = (f"the ranks on {', '.join(late)} were not ready within {timeout:g} s",)
            if is_shared("hang", len(late)):
                return Verdict("hang", evidence)
            return Verdict("hang", evidence, nodes=late, blame="strike")
        config = self._config(attempt, warmed[active[0]].store, resumed, intervals)
        self._send_launch(config, {node: warmed[node].pids for node in active}, resumed)
        return None

    async def choose_source(self, in_memory: Sequence[CompleteSet]) -> CompleteSet | Verdict | None:
        """Brings the newest state to the ranks, and gives its set in memory, or None for the disk.

        A launch drops all other snapshots. So a verdict says that there must be no launch yet,
        because it would lose the newest step, or would start over a run that has saved.
        """
        services, saves = self.services, self.saves
        for snapshots in in_memory:
            if snapshots.step < saves.newest:
                break
            if await self._fetch(snapshots):
                await saves.keep_milestones(snapshots)
                return snapshots
            if not await saves.flush_to_disk([snapshots], wait=True):
                held = f"step {snapshots.step} is held in memory, since it can go on only from disk"
                return Verdict("storage", (f"{saves.problem}", held))
        await saves.settle()
        if not saves.steps and (saved := services.state.saved_step):
            why = await services.from_storage(lambda: explain_lost_checkpoints(services.run, saved))
            return Verdict("storage", (why,), final=True)
        return None

    def buddies(self) -> Mapping[str, str]:
        """Gives the node that should now hold copies of each active node's snapshots."""
        return self.cluster.buddies(self.pool.active, self.pool.spares)

    async def _fetch(self, snapshots: CompleteSet) -> bool:
        """Has each node get its ranks' snapshots, and gives whether all of them could."""
        active, per_node = self.pool.active, self.services.settings.cluster.ranks_per_node
        if not self.cluster.snapshots or snapshots.ranks != len(active) * per_node:
            return False  # only the disk serves another layout
        fetches = {node: wire.FetchSnapshots([]) for node in active}
        for key, holders in snapshots.holders.items():
            node = active[key.rank // per_node]
            others = [self.pool.peer_address(holder) for holder in holders if holder != node]
            fetches[node].holders.append((key, others))
        replies = await self.connections.ask(fetches, wire.SnapshotsFetched)
        if sum(reply.complete for reply in replies.values()) == len(active):
            return True
        self.services.warn(f"not every rank can get step {snapshots.step} from memory")
        return False

    @property
    def _settings(self) -> Settings:
        """The settings that the ranks get."""
        trial = self.versions.trial
        return trial.settings if trial else self.services.settings

    def _known_device(self) -> Restored | None:
        """Gives this job's account of the device, unless its peak may be for another precision."""
        state, trial = self.services.state, self.versions.trial
        if not (state.active and state.restored) or state.restored.attempt in state.unproven:
            return None
        return None if trial and trial.changes("train.precision") else state.restored

    def _config(
        self, attempt: int, store: Address, resumed: CompleteSet | None, intervals: Intervals
    ) -> AttemptConfig:
        settings, state, cluster = self._settings, self.services.state, self.cluster
        crosses_network = len(self.pool.active) > 1 and cluster.real_nodes
        return AttemptConfig(
            settings=settings.model_dump_json(),
            attempt=attempt,
            ranks=len(self.pool.active) * settings.cluster.ranks_per_node,
            device=cluster.device,
            store=store,
            intervals=intervals,
            snapshots=cluster.snapshots,
            memory_step=resumed.step if resumed else None,
            disk_steps=sorted(self.saves.steps, reverse=True),
            faults=pending_faults(settings, state),
            edits=state.edits,
            evaluated_step=state.evaluated_step,
            known=self._known_device(),
            answers=state.check_answers,
            corrupt_devices=state.corrupt_devices,
            # NCCL chooses its transport anew in each attempt.
            measure_network=crosses_network and (cluster.device == "cuda" or not state.active),
        )

    def _send_launch(
        self, config: AttemptConfig, pids: dict[str, list[int]], resumed: CompleteSet | None
    ) -> None:
        """Journals the launch, and tells every node, since spares hold snapshots too."""
        services, pool, trial = self.services, self.pool, self.versions.trial
        launched = Launched(config.attempt, config.ranks, pids, "the script's own layout")
        if services.workload.uses_recipe:
            launched.layout = str(Layout.of(self._settings, config.ranks))
            schedule = TrainingSchedule.of(trial.settings, services.state) if trial else None
            schedule = schedule or services.schedule
            launched.last_step, launched.step_tokens = schedule.last_step, schedule.step_tokens
        if frozen := trial.candidate.frozen if trial else running_folder(services):
            launched.submission, launched.on_trial = frozen.number, trial is not None
        services.journal.write(launched)
        buddies, kept = self.buddies(), resumed.set_id if resumed else None
        program = program_of(services, trial)
        for node in self.connections.present:
            buddy = pool.peer_address(buddies[node]) if node in buddies else None
            its_config = config if node in pids else None
            launch = wire.Launch(its_config, kept, buddy, pool.is_excluded(node))
            launch.program = None if its_config else program
            self.connections.send([node], launch)
