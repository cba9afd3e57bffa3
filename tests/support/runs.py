"""Drives `outlast` as a user does, and reads what it leaves."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from outlast.run.checkpoint.snapshot import ADAM_PARTS
from outlast.run.checkpoint.stored import CheckpointReader
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events
from outlast.run.model.weights import Region, weight_shapes

OUTLAST = str(Path(sys.executable).with_name("outlast"))
SCRIPTS = Path(__file__).with_name("scripts")
PATIENCE = 500
# Steps of a few milliseconds, for tests of everything but learning.
TINY = ["model.layers=2", "train.seq_len=16", "train.global_batch=8", "train.micro_batch=2"]


def wait_for(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while True:
        began = time.thread_time()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # Looking must not take the cores from what is awaited.
        time.sleep(min(max(0.02, 20 * (time.thread_time() - began)), 0.25))


def outlast(*arguments, status=0, **options):
    command = [OUTLAST, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def faults(*each):
    return f"faults={json.dumps(each)}"


class Run:
    def __init__(self, path):
        self.path, self.directory = Path(path), RunDirectory(Path(path))
        self.process = None
        self._output = self.path.with_name(f"{self.path.name}.out")
        self._mark = uuid.uuid4().hex

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        if self.process:
            self.process.wait()

    def start(self, config, *overrides, script=(), environment=(), prefix=()):
        command = [*prefix, OUTLAST, "run", config, f"run.dir={self.path}", "wandb.mode=disabled"]
        command += [*overrides, *(["--", *script] if script else [])]
        return self.spawn(command, environment)

    def spawn(self, command, environment=()):
        variables = os.environ | dict(environment) | {"OUTLAST_TEST_RUN": self._mark}
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=output, stderr=output, env=variables
            )
        return self

    def finish(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.output
        # What the kernel kills when its parent dies may take a moment longer to be gone.
        psutil.wait_procs(self.processes(), timeout=10)
        assert self.processes() == []
        return self

    @property
    def output(self):
        return self._output.read_text()

    def processes(self):
        """All that the run started and that still live."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("OUTLAST_TEST_RUN") == self._mark:
                    found.append(process)
        return found

    def events(self, kind=ev.Event):
        return [event for event in read_events(self.directory.journal) if isinstance(event, kind)]

    def until(self, condition):
        def holds():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"the run ended first:\n{self.output}"
            return value

        return wait_for(holds)

    def until_step(self, step=1, attempt=1):
        """Gives the first step that is at least this one, of at least this attempt."""
        steps = lambda: (s for s in self.events(ev.Step) if s.step >= step and s.attempt >= attempt)  # noqa: E731
        return self.until(lambda: next(steps(), None))

    def until_attempt(self, attempt):
        return self.until(lambda: [e for e in self.events(ev.Launched) if e.attempt >= attempt])[0]

    def rank_pids(self):
        return [pid for pids in self.events(ev.Launched)[-1].pids.values() for pid in pids]

    def agent_pid(self, node):
        return [each.agent.pid for each in self.events(ev.NodeJoined) if each.node == node][-1]

    def warnings(self):
        return [notice.text for notice in self.events(ev.Notice) if notice.level == "warning"]

    def status(self):
        return json.loads(outlast("status", self.path, "--json").stdout)

    def report(self):
        return json.loads(outlast("report", self.path, "--json").stdout)

    def steps(self):
        lines = outlast("report", self.path, "--steps").stdout.splitlines()
        return [json.loads(line) for line in lines]

    def losses(self):
        steps = self.steps()
        assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
        return [step["loss"] for step in steps]

    def state(self, step=None):
        """A digest of every weight's masters and moments, from the newest checkpoint."""
        checkpoints = self.directory.checkpoints
        checkpoint = checkpoints.open(step or checkpoints.steps()[-1])
        reader = CheckpointReader(checkpoint, checkpoint.verify())
        return {
            (name, part): hashlib.sha256(reader.read(Region(name, 0, 0, *shape), part)).hexdigest()
            for name, shape in weight_shapes(self.directory.read_settings().model).items()
            for part in ADAM_PARTS
        }
