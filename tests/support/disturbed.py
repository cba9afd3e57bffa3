"""Takes a user's script through a killed rank, a killed node and a stop, in one run.

The script calls `cue(step)`, from scripts/cues.py, just before each `tracker.step`, and makes more
than `STOP_AT` steps. What it writes at its end is for the test to compare with an undisturbed run.
"""

import os
import signal

from outlast.run.journal import events as ev
from support.runs import SCRIPTS, Run, outlast
from support.scripts.cues import FOLDER

KILL_RANK_AT, KILL_NODE_AT, STOP_AT = 3, 6, 9


class ScriptRun(Run):
    """A run of a script with a snapshot at every step, on nodes of one rank and with one spare."""

    def __init__(self, path, script, *overrides, nodes=2, environment=(), prefix=()):
        super().__init__(path)
        self.script, self.nodes, self._prefix = script, nodes, prefix
        self.cues = self.path.with_name(f"{self.path.name}.cues")
        self.cues.mkdir(parents=True)
        self.environment = dict(environment) | {FOLDER: str(self.cues)}
        search = self.environment.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SCRIPTS), search]))
        self._overrides = [
            f"cluster.nodes={nodes}",
            "cluster.spares=1",
            "checkpoint.memory_every_steps=1",
            "checkpoint.every_steps=1000",
            "recovery.standby=false",  # it would only take the cores from the ranks
            "watchdog.hang_seconds=400",
            *overrides,
        ]

    def go(self, *overrides):
        """Starts the run, or resumes it. It has no file of settings."""
        first, *rest = [*self._overrides, *overrides]
        return self.start(
            first, *rest, script=self.script, environment=self.environment, prefix=self._prefix
        )

    def hold(self, *steps):
        for step in steps:
            (self.cues / f"hold-{step}").touch()

    def until_held(self, step):
        self.until(lambda: len(list(self.cues.glob(f"held-{step}-*"))) == self.nodes)

    def release(self, step):
        for file in [self.cues / f"hold-{step}", *self.cues.glob(f"held-{step}-*")]:
            file.unlink()

    def disturb(self):
        """Runs the script to its end through all three, and checks that none costs over a step."""
        self.hold(KILL_RANK_AT, KILL_NODE_AT, STOP_AT)
        self.go()
        self._kill_at(KILL_RANK_AT, lambda: self.rank_pids()[-1])
        self._kill_at(KILL_NODE_AT, lambda: self.agent_pid("node0"))
        self.until_held(STOP_AT)
        outlast("stop", self.path)
        self.finish()
        self.release(STOP_AT)
        assert self.status()["state"] == "stopped"
        self.first_output = self.output
        self.go().finish()

        assert [(each.step, each.source) for each in self.events(ev.Restored)] == [
            (0, "start"),
            (KILL_RANK_AT - 1, "memory"),
            (KILL_NODE_AT - 1, "memory"),
            (STOP_AT, "disk"),
        ]
        report = self.report()
        incidents = [(each["cause"], each["steps_lost"]) for each in report["incidents"]]
        assert incidents == [("crash", 0), ("node_lost", 0)]
        assert self.status()["state"] == "finished"
        assert self.directory.checkpoints.steps()[-1] == report["steps"]
        return self

    def _kill_at(self, step, pid):
        self.until_held(step)
        earlier = len(self.events(ev.Incident))
        os.kill(pid(), signal.SIGKILL)
        self.until(lambda: len(self.events(ev.Incident)) > earlier)
        self.release(step)
