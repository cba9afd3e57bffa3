"""Has every rank answer the same questions, until the answers allow a verdict."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch.distributed as dist
from megatron.core import parallel_state

from ...run.journal.events import Answer
from ...run.link.client import ControlClient
from ...run.model.layout import Layout
from ...run.replay.verdict import Device, Verdict, device_of, judge, without_peers, worth_keeping
from ...run.system.software import rank_software
from ..data.batches import Batches, MicroBatch
from ..trainer import Trainer
from ..verification import Ranks
from .fingerprint import Fingerprint
from .passes import Replayer
from .questions import describe_device, describe_work, question

REPEATS = 16
"""How often all is computed again after a mismatch, for an intermittent fault to show twice."""


@dataclass
class Result:
    """What a check has found. It is the same on every rank, but for the time."""

    verdict: Verdict = field(default_factory=lambda: Verdict("agreed"))
    by_peers: bool = True
    devices: list[Device] = field(default_factory=list)
    """Each rank's."""
    usual_seconds: float = 0.0
    """What of it every check costs."""
    kept: list[Answer] | None = None
    """The answers for later attempts, if they have changed."""


class Ballot:
    """Holds the checks' votes, and the answers that count in later ones. All ranks call it."""

    def __init__(
        self, trainer: Trainer, batches: Batches, layout: Layout, client: ControlClient
    ) -> None:
        self._settings = trainer.settings
        self._device = trainer.device
        self._batches = batches
        self._layout = layout
        self._client = client
        self._replayer = Replayer(trainer)
        self._ranks = Ranks(dist.get_rank(), dist.get_world_size())
        self._earlier = list(client.assignment.config.answers)
        self._doubted: set[Device] = set()
        self._has_begun = False

    def hold(
        self,
        state: tuple[int, int],
        samples: Sequence[int],
        *,
        is_mid_step: bool = False,
        is_suspicious: bool = False,
        midway: Callable[[], None] = lambda: None,
    ) -> Result:
        """Checks the devices on the first of these samples. It overwrites the gradients.

        `state` names the weights, by the attempt and the step that made them. If it
        `is_suspicious`, it goes on as after a mismatch. `midway` follows the first answers.
        """
        began = time.perf_counter()
        if self._layout.data > 1 and not is_mid_step:
            self._replayer.gather_weights()
        real = self._real_question(state, samples) if self._layout.data > 1 else None
        questions = [real, self._fixed_question] if real else [self._fixed_question]
        answers = questions[0]()
        midway()
        if real and without_peers(answers):
            answers += self._fixed_question()
        result = Result(usual_seconds=time.perf_counter() - began)
        result.devices = list(map(device_of, answers[: self._ranks.count]))
        if not self._has_begun:
            answers += self._first_answers(answers)

        verdict = judge(answers, self._earlier, self._doubted)
        for _ in range(REPEATS if is_suspicious or verdict.finding != "agreed" else 0):
            answers += [answer for ask in questions for answer in ask()]
            if (verdict := judge(answers, self._earlier, self._doubted)).finding == "outvoted":
                break
        result.verdict, result.by_peers = verdict, not without_peers(answers, self._earlier)
        result.kept = self._remember(answers, verdict)
        return result

    def read(self, samples: Sequence[int]) -> list[MicroBatch]:
        """Gives this rank's part of a batch, in the phase in which a stall is the storage's."""
        phase = self._client.phase
        self._client.enter("data")
        batch = self._batches.again(samples)
        self._client.enter(phase)
        return batch

    def _first_answers(self, so_far: list[Answer]) -> list[Answer]:
        """Asks the fixed question, and again if some answer is new, to see that it repeats."""
        answers = self._fixed_question() if self._layout.data > 1 else []
        known = {answer.question for answer in self._earlier}
        if any(answer.question not in known for answer in answers or so_far):
            answers += self._fixed_question()
        return answers

    def _remember(self, answers: list[Answer], verdict: Verdict) -> list[Answer] | None:
        if verdict.finding == "erred_once":
            self._doubted.update(verdict.devices)
        is_first = verdict.finding == "agreed" and not self._has_begun
        if not is_first and verdict.finding not in ("outvoted", "tied"):
            return None
        self._has_begun = True
        asked = {answer.question for answer in answers}
        earlier = [answer for answer in self._earlier if answer.question in asked]
        self._earlier = worth_keeping([*earlier, *answers], verdict)
        return self._earlier

    def _real_question(
        self, state: tuple[int, int], samples: Sequence[int]
    ) -> Callable[[], list[Answer]]:
        size = self._settings.train.micro_batch
        first = [samples[row % len(samples)] for row in range(size)]
        micro = self.read(first * self._layout.data)[0]
        text = Fingerprint()
        text.add(micro.tokens)
        share = self._replayer.first_layer, parallel_state.get_tensor_model_parallel_rank()
        name = question(self._conditions, share, state, text.value())
        return lambda: self._ask(name, self._replayer.real_weights(micro))

    def _fixed_question(self) -> list[Answer]:
        # In a family of the user's, layers may differ by their number.
        is_built_in = isinstance(self._settings.model.family, str)
        name = question(self._conditions, None if is_built_in else self._replayer.first_layer)
        return self._ask(name, self._replayer.fixed_weights(self._fixed_micro_batch))

    def _ask(self, name: str, fingerprint: int) -> list[Answer]:
        client = self._client
        client.enter(client.phase)  # progress, for the watchdog
        mine = Answer(name, fingerprint, client.assignment.node, client.local_rank)
        return self._ranks.gather(mine)

    @cached_property
    def _fixed_micro_batch(self) -> MicroBatch:
        train = self._settings.train
        text = np.arange(train.seq_len + 1) % self._settings.model.vocab
        samples = range(self._layout.data * train.micro_batch)
        return self._batches.any_samples(lambda _: text, samples)[0]

    @cached_property
    def _conditions(self) -> str:
        """Sums up this rank's software, device and settings. One rank of a node reads the code."""
        client = self._client
        found = self._ranks.gather(None if client.local_rank else rank_software())
        software = found[self._ranks.rank - client.local_rank]
        place = parallel_state.get_context_parallel_rank()
        return question(
            software, describe_device(self._device), describe_work(self._settings), place
        )
