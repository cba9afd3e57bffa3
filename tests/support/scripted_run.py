"""A supervisor's journal, written by the real Journal with no training behind it."""

from pathlib import Path

from outlast.run.control.opening import open_run
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.settings import load_settings
from support.snapshots import snapshot_bytes


def settings_for(folder, *overrides):
    return load_settings("toy", [f"run.dir={folder}", *overrides])


class ScriptedRun:
    """A step's loss is 1 / step, plus `drift`."""

    def __init__(self, settings, observer=lambda event: None, script=()):
        self.root = Path(settings.run.dir)
        self.journal, past = open_run(settings, observer, script)
        self.attempt, self.head = past.attempt, 0
        for node in ("node0", "node1", "node2"):
            self.write(ev.NodeJoined(node, self.journal.state.started.supervisor))

    def write(self, event):
        self.journal.write(event)
        return self

    def launch(self, step=0, source="start", nodes=("node0", "node1")):
        self.attempt, self.head = self.attempt + 1, step
        self.write(ev.Launched(self.attempt, 2, {node: [1] for node in nodes}, "DP 2"))
        # A step of half a second then makes 2,000 tokens a second, and an MFU of 0.4.
        return self.write(
            ev.Restored(self.attempt, step, source, "CPU", "torch", 2.5e6, "stated", 1e3, 1000)
        )

    def train(self, through, drift=0.0):
        for step in range(self.head + 1, through + 1):
            self.write(ev.Step(self.attempt, step, 1 / step + drift, 0.5, grad_norm=1.0, lr=0.1))
        self.head = through
        return self

    def save(self, step=None):
        step, checkpoints = step or self.head, RunDirectory(self.root).checkpoints
        if step not in checkpoints.steps():
            checkpoints.write_shard(
                self.attempt, step, 0, snapshot_bytes(step, attempt=self.attempt)
            )
            checkpoints.commit(self.attempt, step)
        return self.write(ev.Saved(step, 4096, 1.5))

    def crash(self, node="node1", exclude=False):
        excluded, now = [node] * exclude, self.journal.now()
        action, evidence = "swap" if exclude else "restart", ["<b>rank 1</b> was killed"]
        self.write(
            ev.Incident(
                self.attempt, self.head + 1, now, "crash", 1, node, excluded, action, evidence, ""
            )
        )
        return self.write(ev.NodeExcluded(node, "it crashed twice")) if exclude else self

    def end(self, state="finished"):
        self.write(ev.Ended(state, "as scripted")).journal.close()
        return self
