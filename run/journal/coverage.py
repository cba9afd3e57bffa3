"""Which steps the checks for silent corruption vouch for, and which a failed one puts in doubt.

A run keeps the newest checkpoint from before the last passed check.

An older checkpoint also stays for a spare that has made unchecked steps, and the run goes back that
far if the spare returns and fails. After a node has erred just once, the checkpoint from before
that stays for 100 more checks. If the kernels give other results each time, a rollback goes back by
two checks.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from . import events as ev
from .unchecked import UncheckedSteps

# A node that has erred once may pass by luck, so this many of its passes vouch for nothing.
PASSES_AFTER_A_DOUBT = 100


@dataclass
class Coverage:
    """The part of `RunState` that follows the checks.

    A failed check needs no further event to take effect. So a supervisor that is killed just after
    journalling one leaves its successor all that a rollback needs.
    """

    sound_through: dict[str, int] = field(default_factory=dict)
    """For each node that may have made unchecked steps, the step before the first of them."""
    passes_owed: dict[str, int] = field(default_factory=dict)
    """For each node that has erred once, how many more checks it must pass to be trusted."""
    checked_step: int | None = None
    """The step of the newest passed check, which covers only the nodes that took part in it."""
    peers_step: int | None = None
    """The same, for the checks in which every device was compared with another."""
    unchecked: UncheckedSteps = field(default_factory=UncheckedSteps)
    """What the passed checks leave out, such as a lost node's last steps. Nothing waits for it."""
    unchecked_by_peers: UncheckedSteps = field(default_factory=UncheckedSteps)
    settled_step: int | None = None
    """The step of the last check after which training went on, doubtful ones included."""
    first_saved: int | None = None
    """The run's first checkpoint. Before it, only step 0 can be gone back to."""
    mismatch: ev.Checked | None = None
    """The check that has ended the last attempt, if one has."""
    disputed: dict[str, int] = field(default_factory=dict)
    """The suspects of a tie that has yet to be broken, each with its `sound_through`."""
    spoiled_after: int | None = None
    """No state after this step may be used. It is set from a mismatch until its rollback."""
    sound_aside: dict[str, dict[int, int]] = field(default_factory=dict)
    """For each node, its `sound_through` at each rewind since it last passed, by attempt."""
    spoiled_aside: dict[int, int] = field(default_factory=dict)
    """By a rewind's attempt, the step after which what it set aside has been found to be spoiled.
    It is kept until the next launch, by when those checkpoints are marked."""

    def is_spoiled(self, step: int) -> bool:
        return self.spoiled_after is not None and step > self.spoiled_after

    def sound_steps(self) -> set[int]:
        """Gives each step that a rollback may have to go back to, or beyond."""
        pending = [] if self.spoiled_after is None else [self.spoiled_after]
        return {*self.sound_through.values(), *self.disputed.values(), *pending}

    def launch(self) -> None:
        self.mismatch = None
        self.spoiled_aside = {}

    def fork(self, event: ev.Forked) -> None:
        self.first_saved = event.step
        self.unchecked = UncheckedSteps({**event.unchecked})
        self.unchecked_by_peers = UncheckedSteps({**event.unchecked_by_peers})

    def restore(self, nodes: Collection[str], step: int) -> None:
        """Notes that these nodes hold the state after `step`, whether or not checks are on."""
        self._go_back(step)
        self.unchecked.resume(nodes, step)
        self.unchecked_by_peers.resume(nodes, step)

    def begin(self, nodes: Iterable[str], step: int) -> None:
        """Notes that these nodes go on from the state after `step`."""
        self.sound_through = dict.fromkeys(nodes, step) | self.sound_through

    def pause(self) -> None:
        """Notes that the checks are off, so that no step made meanwhile is ever undone."""
        self.sound_through = {}
        self.passes_owed = {}
        self.disputed = {}
        self.settled_step = None

    def _go_back(self, step: int) -> None:
        """Forgets what is known of the steps after `step`, which are undone."""
        self.sound_through = {node: n for node, n in self.sound_through.items() if n < step}
        self.disputed = {node: n for node, n in self.disputed.items() if n < step}
        self.checked_step, self.peers_step, self.settled_step = (
            None if each is None else min(each, step)
            for each in (self.checked_step, self.peers_step, self.settled_step)
        )

    def rewind(self, event: ev.Rewound) -> None:
        if event.spoiled_after is None:
            self._set_aside(event.attempt)
        self._go_back(event.step)
        if event.spoiled_after is not None or not self.is_spoiled(event.step):
            self.spoiled_after = None
        if not event.step:
            self.first_saved = None

    def _set_aside(self, attempt: int) -> None:
        """Remembers who answers for the checkpoints that a person's rewind takes out of the run."""
        for node, step in self.sound_through.items():
            self.sound_aside[node] = {attempt: step} | self.sound_aside.get(node, {})
        for step in self.disputed.values():
            self._spoil_aside(attempt, step)
        if self.spoiled_after is not None:
            self._spoil_aside(attempt, self.spoiled_after)

    def check(self, event: ev.Checked, active: Collection[str], usable: Collection[str]) -> None:
        """Takes in a check of the `active` nodes. The `usable` ones train now, or may later."""
        # Plain torchrun journals one node, which stands for all.
        of_all = min((self.sound_through.get(n, event.step) for n in active), default=event.step)
        named = {
            node: self.sound_through.get(node, event.step if node in usable else of_all)
            for node in event.nodes
        }
        match event.outcome:
            case "undecided":
                self.mismatch = event
                self.disputed = named | self.disputed
            case "failed":
                self.mismatch = event
                if self.disputed.keys() & named:
                    named |= {n: step for n, step in self.disputed.items() if n in named}
                    self.disputed = {}
                self._spoil(min(named.values(), default=of_all), event.step)
                culprits = [node for node in named if node in usable or node in self.sound_aside]
                self._blame_aside(culprits or active)
            case _ if self.disputed:  # one of the suspects did err, and nothing will say which
                self.mismatch = event
                self._spoil(min(self.disputed.values()), event.step)
                self._blame_aside(self.disputed)
                self.disputed = {}
            case _:
                self._go_on(event, active, usable)

    def _spoil(self, sound_step: int, step: int) -> None:
        if sound_step < step and not self.is_spoiled(sound_step):
            self.spoiled_after = sound_step
            self.checked_step, self.peers_step = (
                None if each is None else min(each, sound_step)
                for each in (self.checked_step, self.peers_step)
            )

    def _blame_aside(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            for attempt, sound_step in self.sound_aside.pop(node, {}).items():
                self._spoil_aside(attempt, sound_step)

    def _spoil_aside(self, attempt: int, sound_step: int) -> None:
        self.spoiled_aside[attempt] = min(sound_step, self.spoiled_aside.get(attempt, sound_step))

    def _go_on(self, event: ev.Checked, active: Collection[str], usable: Collection[str]) -> None:
        """A node that has left can never fail a check, so no state is kept for it any longer.

        A doubtful check holds the state from before it only until the next. With kernels that do
        not repeat, all checks are doubtful, and one mismatch would otherwise undo the whole run.
        """
        has_passed = event.outcome == "passed"
        sound = event.step if has_passed else self.settled_step
        self.settled_step = event.step
        self.sound_through = {n: step for n, step in self.sound_through.items() if n in usable}
        owed = {node: count for node, count in self.passes_owed.items() if node in usable}
        self.passes_owed = {node: count - 1 for node, count in owed.items() if count > 1}
        self.passes_owed |= dict.fromkeys(event.nodes, PASSES_AFTER_A_DOUBT)
        trusted = [node for node in active if node not in owed]
        if sound is not None:
            for node in trusted:
                self.sound_through[node] = max(sound, self.sound_through.get(node, 0))
        if has_passed:
            self.checked_step = event.step
            self.unchecked.cover(trusted, event.step)
            for node in trusted:
                self.sound_aside.pop(node, None)
            if event.by_peers:
                self.peers_step = event.step
                self.unchecked_by_peers.cover(trusted, event.step)


class NoCoverage(Coverage):
    """Follows no node, for a reader that never asks which steps are checked.

    On thousands of nodes, following them takes longer than all the rest of a simulation.
    """

    def restore(self, nodes: Collection[str], step: int) -> None:
        pass

    def begin(self, nodes: Iterable[str], step: int) -> None:
        pass

    def check(self, event: ev.Checked, active: Collection[str], usable: Collection[str]) -> None:
        pass
