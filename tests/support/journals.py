"""Journals written by hand, on a clock that the test moves."""

import msgspec

from outlast.report.ledger import Ledger
from outlast.run.journal import events as ev
from outlast.run.journal.reading import SEGMENT, epoch_folder
from outlast.run.settings import Settings
from outlast.run.system.processes import ProcessId

GONE = ProcessId("elsewhere", 1, "another host", 0)
SETTINGS = Settings.model_validate({"cluster": {"nodes": 2, "spares": 1}})


class Story:
    """Each method waits `after` seconds, then adds an event. A step does 1,000 FLOP."""

    def __init__(self, settings=SETTINGS):
        self.events, self.now, self.settings = [], 1_000_000.0, settings
        self.attempt = self.step = 0

    def add(self, event, after=0):
        self.now += after
        event.t = self.now
        self.events.append(event)
        return self

    def start(self, after=0, queued=None, script=(), job=None):
        since = None if queued is None else self.now + after - queued
        dumped = self.settings.model_dump(mode="json")
        self.add(ev.Started(ev.VERSION, {}, GONE, dumped, "", list(script), job, since), after)
        for index in range(self.settings.cluster.nodes + self.settings.cluster.spares):
            self.add(ev.NodeJoined(f"node{index}", GONE))
        return self

    def launch(self, after=0, nodes=("node0", "node1")):
        self.attempt, layout = self.attempt + 1, f"DP {len(nodes)}"
        return self.add(
            ev.Launched(self.attempt, len(nodes), {n: [7] for n in nodes}, layout), after
        )

    def set_up(self, after=0, **phases):
        """The ranks begin, and end each of these phases after its seconds."""
        ended = {}
        self.add(ev.Starting(self.attempt, {}), after)
        for name, seconds in phases.items():
            self.add(ev.Starting(self.attempt, ended := ended | {name: seconds}), seconds)
        return self

    def restore(self, step, after=0, source="memory", flops_per_token=100, device="CPU"):
        self.step = step
        facts = device, "kernels", 1000.0, "a test's peak", flops_per_token, 10
        return self.add(ev.Restored(self.attempt, step, source, *facts), after)

    def train(
        self, steps, seconds=1.0, data=0.0, save=0.0, every=1, tokens=None, off=0.0, after=None
    ):
        """With `after`, each reaches the journal after that time, and not after its own."""
        for _ in range(steps):
            self.step += every
            step = ev.Step(self.attempt, self.step, 1 / self.step + off, seconds + data)
            step.data_seconds, step.save_seconds, step.tokens = data, save, tokens
            self.add(step, seconds + data + save if after is None else after)
        return self

    def fail(self, after=0, cause="crash", action="restart", nodes=(), planned=False, evidence=()):
        blame = 1, nodes[0] if nodes else "node1", list(nodes), action, list(evidence), "advice"
        self.now += after
        self.add(ev.Incident(self.attempt, self.step + 1, self.now, cause, *blame, planned=planned))
        for node in nodes:
            self.add(ev.NodeExcluded(node, cause))
        return self

    def end(self, state="finished", after=0):
        return self.add(ev.Ended(state, "the reason"), after)

    def offline(self, *events, after=0, ending="stopped"):
        """The short segment of a command on a run that has no supervisor."""
        dumped = self.settings.model_dump(mode="json")
        self.add(ev.Started(ev.VERSION, {}, GONE, dumped, "", [], trains=False), after)
        for event in events:
            self.add(event, 0.5)
        return self.add(ev.Ended.as_asked() if ending == "stopped" else ev.Ended(ending, ""), 0.5)

    def rewind(self, step):
        return self.fail(0, "none", planned=True).add(ev.Rewound(step, self.attempt, by="ada"))

    def ledger(self):
        return Ledger.of(self.events)

    def segments(self):
        segments = []
        for event in self.events:
            if isinstance(event, ev.Started):
                segments.append(bytearray())
            segments[-1] += msgspec.json.encode(event) + b"\n"
        return segments

    def write(self, run):
        for epoch, content in enumerate(self.segments(), 1):
            (folder := epoch_folder(run / "journal", epoch)).mkdir(parents=True, exist_ok=True)
            (folder / SEGMENT).write_bytes(content)
        return run


def running(**start):
    """A story that has taken 10 s to start."""
    return Story().start(**start).launch(8).restore(0, 2, "start")
