"""Does for a script's state what `TrainingLoop` does for the built-in trainer's."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

from ...run.checkpoint.snapshot import Counters
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.events import Notice, Step
from ...run.journal.metrics import storable
from ...run.link.client import AgentClient
from ...run.link.messages import JournalEvent, NotFinite
from ...run.settings import Settings
from ..checkpoint.restoring import RestoredFrom, restore
from ..checkpoint.saving import SaveDecision, Saver
from ..checkpoint.staging import Stager
from ..step import StepTimer
from ..watch.collectives import CollectiveTracker
from . import ddp
from .agreement import Agreement, Outcome
from .last_weights import LastWeights
from .objects import Generators, ScriptObjects
from .peers import GroupPeers, StorePeers
from .state import ScriptState
from .updates import Updates


class ScriptKeeper:
    """A script's `StateKeeper`. Making it restores the state, so every rank must do so at once."""

    def __init__(
        self,
        client: AgentClient,
        settings: Settings,
        collectives: CollectiveTracker,
        stop: Callable[[], NoReturn],
        *,
        objects: Mapping[str, Any],
        last_step: int | None,
        resizable: bool,
    ) -> None:
        """`stop` ends the rank, once the agent has the step at which the ranks agreed to stop."""
        _check_size(settings, resizable)
        self._client = client
        self._collectives = collectives
        self._stop = stop
        self._last_step = last_step
        self._saver: Saver | None = None
        peers = GroupPeers(client.assignment)
        self._agreement = Agreement(peers)
        self._updates = Updates(self._before_update)
        self._buckets = [
            ddp.Buckets(each, collectives.begin_unseen_wait) for each in ddp.wrappers()
        ]
        named = ScriptObjects(objects)
        self._state = ScriptState(named, peers, self._updates, self._buckets, resizable)
        self._weights = LastWeights(named)
        self.skips_last_save = False
        self._device = torch.device("cpu")
        if torch.cuda.is_initialized():
            self._device = torch.device("cuda", torch.cuda.current_device())

        stager = Stager(self._state, client, self._device)
        counters, source = restore(self._state, stager.restored, RunDirectory.of(settings), client)
        self._generators = Generators.now()
        """As the last step left them."""
        self.restored_step = self._saved_step = counters.step
        self.source: RestoredFrom = source
        self._saver = Saver(settings, last_step, client, stager, counters.step)
        self._timer = StepTimer()
        client.outlive_sigterm()

    def wait_for_copy(self) -> None:
        if self._saver:
            self._saver.wait_for_copy()

    @torch.no_grad()
    def end_step(self, step: int, loss: float | None, metrics: Mapping[str, float]) -> None:
        """Reports the step, and takes a snapshot if one is due. On a stop it does not return."""
        client, saver = self._client, self._saver
        assert saver
        self._collectives.end_unseen_wait()
        saver.wait_for_copy()
        self._updates.end_step()
        for buckets in self._buckets:
            buckets.end_step()
        self._generators = Generators.now()
        if client.step == self.restored_step:  # an optimizer has its state only now
            self._state.encode()
            self._weights.list_anew()

        flags = saver.local_flags(step)
        is_due = flags.memory_due or flags.disk_due or flags.stop or flags.is_milestone
        problem = self._what_is_not_finite(loss, will_save=is_due or step == self._last_step)
        mine = Outcome(flags, bool(problem), loss, metrics, saver.take_blocked_seconds())
        agreed = self._agreement.reach(step, mine)
        if agreed.is_spoiled:
            self._await_replay(step, problem)
        decision = saver.decide(step, agreed.flags)
        self._report(step, agreed, has_snapshot=decision.to_buddy)
        self._save(decision)
        if self._saved_step == step:
            self._weights.list_anew()
        else:
            self._weights.note(self._updates.parameters())
        if agreed.flags.stop and step != self._last_step:
            saver.finish()
            self._stop()

    @torch.no_grad()
    def finish(self) -> None:
        """Gives the agent the last step, when the script has ended well. Every rank must call it.

        If that step has no snapshot, the objects are saved now, unless the weights have changed.
        """
        assert self._saver
        self._saver.finish()
        if self._saved_step < self._client.step:
            self._client.enter("paused")  # other ranks may have more to do before they end
            self._state.peers = StorePeers(self._client.assignment)
            self._state.earlier_generators = self._generators
            if not self._state.peers.all_have(self._client.step):
                raise UserError("the script's ranks have ended after different steps")
            if any(self._state.peers.gather(self._weights.have_changed())):
                self._skip_last_save()
                return
            problem = self._what_is_not_finite(None, will_save=True)
            if any(self._state.peers.gather(problem)):
                self._await_replay(self._client.step, problem)
            self._save(SaveDecision(to_buddy=False, to_disk=True, buddies_hold_last=False))
            self._saver.finish()

    def _skip_last_save(self) -> None:
        self.skips_last_save = True
        if self._client.assignment.rank != 0:
            return
        text = f"step {self._client.step} is not saved, since the weights changed after it."
        if self._saved_step:
            text += f" An export, or a longer run, will start from step {self._saved_step}."
        if self._last_step is None:
            text += " Pass steps= to Tracker, so that the last step is saved in time."
        self._client.send(JournalEvent(Notice("warning", text)))

    def _before_update(self) -> None:
        self._collectives.end_unseen_wait()
        self.wait_for_copy()

    def _what_is_not_finite(self, loss: float | None, will_save: bool) -> str | None:
        """Gives the loss in words, if the step must not be saved."""
        if loss is not None and not math.isfinite(loss):
            return str(loss)
        if will_save and self._updates.has_made_nans():
            return f"{'unknown' if loss is None else loss}, and has left NaN in the weights"
        return None

    def _await_replay(self, step: int, problem: str | None) -> NoReturn:
        """Waits to be ended, so that no rank saves the step."""
        if problem:
            self._client.send(NotFinite(step, problem))
        while True:
            threading.Event().wait()

    def _report(self, step: int, agreed: Outcome, has_snapshot: bool) -> None:
        client, seconds = self._client, self._timer.lap()
        blocked = min(agreed.save_seconds, seconds)
        on_gpu = self._device.type == "cuda"
        client.step = step
        client.record(
            Step(
                attempt=client.assignment.config.attempt,
                step=step,
                loss=agreed.loss,
                seconds=seconds - blocked,
                save_seconds=blocked,
                memory_bytes=torch.cuda.max_memory_allocated() if on_gpu else 0,
                snapshot=has_snapshot,
                metrics=storable(agreed.metrics),
            )
        )

    def _save(self, decision: SaveDecision) -> None:
        assert self._saver
        client = self._client
        client.enter("saving")
        self._saver.save(Counters(client.assignment.config.attempt, client.step, 0), decision)
        if decision.to_buddy or decision.to_disk:
            self._saved_step = client.step


def _check_size(settings: Settings, resizable: bool) -> None:
    cluster = settings.cluster
    if cluster.fewest_nodes < cluster.nodes and not resizable:
        raise UserError(
            f"cluster.min_nodes={cluster.min_nodes} lets the run shrink, and the script does not "
            "say that it can. Pass resizable=True to Tracker if its batches and loader can change "
            "their number of ranks, or set cluster.min_nodes=null."
        )
