"""Random sequences of all that can happen to a run's checkpoints, with the real supervisor's code.

After every event, the run is at the step where it was, unless it was rewound or its checkpoints
were damaged, and every checkpoint that was once kept for good is still there.
"""

import asyncio
import random
import shutil

import numpy as np
import pytest

from outlast.run import requests
from outlast.run.checkpoint.folder import list_checkpoints
from outlast.run.checkpoint.stored import CheckpointReader, checkpoint_name, shard_name
from outlast.run.control.forking import plan_fork, write_fork
from outlast.run.directory import RunDirectory
from support.fuzzing import SCALE
from support.run_without_ranks import NODES, RunWithoutRanks
from support.run_without_ranks import storage as storage
from support.snapshots import WHOLE, values

EVENTS = 30
FAILURES = [["open"], ["stat"], ["listdir", "scandir"], ["rename"], ["replace"]]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Story:
    def __init__(self, folder, storage, seed):
        self.folders, self.storage = (folder / f"run-{n}" for n in range(99)), storage
        self.dice, self.folder = random.Random(seed), next(self.folders)
        self.step, self.kept, self.left_behind = 0, set(), {}

    @property
    def checkpoints(self):
        return RunDirectory(self.folder).checkpoints

    def sound_steps(self):
        return [each.step for each in list_checkpoints(self.checkpoints) if each.valid]

    def spoil_storage(self):
        match self.dice.randrange(6):
            case 0 | 1:
                self.storage.fill()
            case 2:
                self.storage.fail(*self.dice.choice(FAILURES))
            case 3:
                self.storage.fail("listdir", "scandir", part="requests")

    async def start(self):
        """With other retention and another size each time."""
        self.storage.mend()
        if self.dice.random() < 0.5:  # as an earlier release left it
            for mark in self.checkpoints.folder.glob("step-*/kept"):
                mark.unlink()
        keep, self.every = self.dice.randint(1, 3), self.dice.choice([0, 3, 4, 7])
        retention = f"checkpoint={{keep: {keep}, keep_every_steps: {self.every}}}"
        self.live = RunWithoutRanks(self.folder, self.storage, retention)
        assert await self.live.start(self.dice.randint(2, 3)) is None

    async def train(self):
        self.spoil_storage()
        await self.live.train(steps := self.dice.randint(1, 4), save=self.dice.random() < 0.7)
        self.step += steps

    async def resize(self):
        await self.live.train()
        self.step += 1
        self.spoil_storage()
        away = [node for node in NODES if node not in self.live.connections.present]
        if len(away) > self.dice.randrange(2):
            await self.live.join(away[0])
            return await self.live.restart()
        if len(self.live.pool.active) > 1:
            return await self.live.lose(self.dice.choice(self.live.pool.active))
        return await self.live.restart()

    async def rewind(self):
        """Training goes on until it is served, and retention must leave its target alone."""
        if not (steps := self.sound_steps()):
            return
        run, target = self.live.run, self.dice.choice([0, *steps, *steps])
        name = requests.leave(run, requests.Rewind(target))
        await self.train()
        self.storage.fail("listdir", "scandir", part="requests")
        await self.live.train(save=True)
        self.step += 1
        self.storage.mend()
        assert not target or target in self.sound_steps()
        if is_full := self.dice.random() < 0.3:
            self.storage.fill()
        await self.live.restart()
        self.storage.mend()
        if self.live.state.answers[name].granted:
            for step in {self.step, *self.kept} - set(self.checkpoints.steps()):
                assert list(self.checkpoints.rewound.glob(f"*/{checkpoint_name(step)}*"))
            self.step, self.kept = target, {step for step in self.kept if step <= target}
        else:
            assert is_full

    async def stop(self):
        self.spoil_storage()
        assert (await self.live.stop()).state == "stopped"
        self.storage.mend()
        self.check_kept()

    async def resume(self):
        await self.stop()
        await self.start()

    async def kill_supervisor(self):
        await self.live.die()
        await self.start()

    async def damage(self):
        await self.stop()
        if len(steps := self.sound_steps()) > 1:
            shard = self.checkpoints.path(steps[-1]) / shard_name(0)
            content = shard.read_bytes()
            shard.unlink()  # a fork may share the file
            shard.write_bytes(content[: -self.dice.randint(1, 99)])
            self.step, self.kept = steps[-2], self.kept - {steps[-1]}
        await self.start()

    async def fork(self):
        await self.stop()
        if steps := self.sound_steps():
            self.step, self.kept = self.dice.choice(steps), set()
            source = RunDirectory(self.move_on())
            write_fork(plan_fork(source, self.step, self.folder, {}, None))
        await self.start()

    async def copy(self):
        await self.stop()
        shutil.copytree(self.move_on(), self.folder, copy_function=shutil.copy)
        await self.start()

    def move_on(self):
        left, self.folder = self.folder, next(self.folders)
        self.left_behind[left] = files_of(left)
        return left

    def check_kept(self):
        steps = self.checkpoints.steps()
        self.kept |= {step for step in steps if self.every and step % self.every == 0}
        assert self.kept <= set(steps)

    async def play(self):
        await self.start()
        events = [self.train] * 5 + [self.resize] * 3 + [self.rewind, self.resume] * 2
        events += [self.kill_supervisor, self.damage, self.fork, self.copy]
        for event in self.dice.choices(events, k=EVENTS):
            assert await event() is None
            self.storage.mend()
            assert self.live.state.step == self.step, event.__name__
            self.check_kept()
        await self.stop()
        for step in {self.step, *self.kept} - {0}:
            checkpoint = self.checkpoints.open(step)
            stored = CheckpointReader(checkpoint, checkpoint.verify()).read(WHOLE)
            assert np.array_equal(stored, values(step, "master"))
        assert {left: files_of(left) for left in self.left_behind} == self.left_behind


@pytest.mark.parametrize("seed", range(6 * SCALE))
def test_the_newest_step_and_the_kept_checkpoints_outlive_anything(tmp_path, storage, seed):
    asyncio.run(Story(tmp_path, storage, seed).play())
