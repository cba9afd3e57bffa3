"""Agents' snapshot memory and transfers, over real sockets and with no ranks."""

import asyncio
import contextlib
import gc
import random
from pathlib import Path

import pytest

from outlast.launch.agent import snapshots
from outlast.launch.agent.snapshots import SnapshotReplicator
from outlast.launch.policy.snapshots import complete_sets
from outlast.launch.protocol import AgentWarning, FetchSnapshots, SnapshotKey
from outlast.run.checkpoint.folder import CheckpointFolder
from outlast.run.link import messages as rank
from support.snapshots import snapshot_bytes, write_as_a_rank

RANKS = 4


class Node:
    def __init__(self, number, checkpoints):
        self.number, self.said, self.copied = number, [], asyncio.Event()
        self.replicator = SnapshotReplicator(
            checkpoints, b"secret", self.said.append, self._hear, pytest.fail
        )

    def _hear(self, _, message):
        if isinstance(message, rank.Copied):
            self.copied.set()
        elif isinstance(message, rank.Slots):
            self.slots = message

    async def stage(self, step, slot):
        content = snapshot_bytes(step, self.number, RANKS)
        self.copied.clear()
        self.replicator.staging(self.number, slot)
        (await self.replicator.buffers.provide(self.number, 3, len(content)))[slot].memory[:] = (
            content
        )
        self.replicator.staged(
            SnapshotKey(step, 1, RANKS, self.number),
            rank.Staged(slot, step, True, False, 0, len(content)),
        )

    def warnings(self):
        return [message.text for message in self.said if isinstance(message, AgentWarning)]


async def ring(folder):
    nodes = [Node(number, CheckpointFolder(folder)) for number in range(RANKS)]
    for node in nodes:
        node.address = await node.replicator.transport.listen("127.0.0.1")
    for node in nodes:
        node.replicator.buddy = nodes[(node.number + 1) % RANKS].address
        node.replicator.begin(None, [node.number])
        await node.replicator.lend(
            node.number, rank.NeedSlots(3, len(snapshot_bytes(1, node.number, RANKS)))
        )
    return nodes


async def snapshot_all(nodes, step):
    for node in nodes:
        await node.stage(step, step % 2)
    for node in nodes:
        await node.copied.wait()


def test_at_every_instant_any_node_can_be_lost(tmp_path):
    async def main():
        nodes, dice = await ring(tmp_path), random.Random(5)
        await snapshot_all(nodes, 1)
        instants = 0
        for step in range(2, 12):
            for node in nodes:
                node.replicator.buddy_delay = dice.choice([0, 0, 0.01])
            saving = asyncio.create_task(snapshot_all(nodes, step))
            while not saving.done():
                for lost in nodes:
                    held = {n.number: n.replicator.buffers.held() for n in nodes if n is not lost}
                    assert complete_sets(held)[0].step >= step - 1
                instants += 1
                await asyncio.sleep(0)
        assert instants > 100
        assert all(len(node.replicator.buffers.held()) == 4 for node in nodes)

    asyncio.run(main())


def test_snapshots_that_grow_and_shrink_reach_the_buddy_and_the_disk_whole(tmp_path):
    async def main():
        owner, buddy, *_ = await ring(tmp_path)
        paths, previous = owner.slots.paths, None
        for step, more in enumerate([0, 100, 90_000, 90_100, 90_200, 50, 0, 400_000, 10], 1):
            content = snapshot_bytes(step, 0, RANKS, values_bytes=more)
            key, index = SnapshotKey(step, 1, RANKS, 0), step % 3
            owner.copied.clear()
            owner.replicator.staging(0, index)
            write_as_a_rank(paths[index], content)
            owner.replicator.staged(key, rank.Staged(index, step, True, False, 0, len(content)))
            await owner.copied.wait()
            await buddy.replicator.flush([key])
            written = CheckpointFolder(tmp_path).pending_path(1, step) / "rank-00000.safetensors"
            assert written.read_bytes() == content
            assert set(buddy.replicator.buffers.held()) == {key, previous or key}
            previous = key
        await owner.replicator.settle()
        owner.replicator.begin(key.set_id, [0])
        await owner.replicator.lend(0, rank.NeedSlots(3, 100))  # the state before it is restored
        assert owner.slots.paths[owner.slots.restored] == paths[index]
        assert owner.replicator.buffers.find(key).memory == content

    asyncio.run(main())


def test_a_rank_is_told_when_the_node_has_no_memory_for_its_slots(tmp_path):
    async def main():
        owner, *_ = await ring(tmp_path)
        await owner.replicator.lend(0, rank.NeedSlots(3, 10**15))
        assert "more of main memory" in owner.slots.problem

    asyncio.run(main())


def flip(slot):
    slot.memory[-50] ^= 1


def truncate(slot):
    slot.memory[-50:] = bytes(50)


def forget(slot):
    slot.key = None


@pytest.mark.parametrize("damage", [flip, truncate, forget])
def test_a_damaged_or_missing_copy_is_replaced_by_the_buddys_until_both_are(tmp_path, damage):
    async def main():
        owner, buddy, *_ = nodes = await ring(tmp_path)
        await snapshot_all(nodes, 1)
        key = SnapshotKey(1, 1, RANKS, 0)
        fetch = FetchSnapshots([(key, [buddy.address])])
        damage(owner.replicator.buffers.find(key))
        assert await owner.replicator.fetch(fetch)
        assert owner.replicator.buffers.find(key).memory == snapshot_bytes(1, 0, RANKS)

        damage(owner.replicator.buffers.find(key))
        damage(buddy.replicator.buffers.find(key))
        assert not await owner.replicator.fetch(fetch)
        assert "damaged or gone" in owner.warnings()[-1]

    asyncio.run(main())


def test_orphaned_agents_flush_a_whole_step_even_with_one_of_them_gone(tmp_path):
    async def main():
        nodes = await ring(tmp_path)
        await snapshot_all(nodes, 1)
        await nodes[1].stage(2, 0)  # the supervisor's death caught one rank a step ahead
        for node in nodes[1:]:
            await node.replicator.settle()
            await node.replicator.flush_unasked([node.number])

    asyncio.run(main())
    CheckpointFolder(tmp_path).commit(1, 1)
    assert len(CheckpointFolder(tmp_path).open(1).verify()) == RANKS


def test_memory_of_another_size_is_freed_at_once_after_transfers_were_cut_short(tmp_path):
    def slots():
        found = set()
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # another thread may close it meanwhile
                if "outlast-snapshot" in str(link.readlink()):
                    found.add(link.stat().st_ino)
        return found

    async def main(yields):
        nodes = await ring(tmp_path)
        await snapshot_all(nodes, 1)
        for node in nodes:
            await node.stage(2, 0)
        for _ in range(yields):
            await asyncio.sleep(0)
        for node in nodes:
            await node.replicator.settle()
        before = slots()
        for node in nodes:
            node.replicator.begin(None, [node.number])
            await node.replicator.lend(node.number, rank.NeedSlots(3, 1024))
        return before & slots()

    gc.collect()
    gc.disable()  # an agent may go for days without a full collection
    try:
        others = slots()
        for yields in range(0, 40, 3):
            assert asyncio.run(main(yields)) - others == set()
            gc.collect()
    finally:
        gc.enable()


def test_a_fetch_that_times_out_says_so(tmp_path, monkeypatch):
    async def main():
        owner, buddy, *_ = await ring(tmp_path)
        monkeypatch.setattr(snapshots, "_TRANSFER_SECONDS", 0)
        key = SnapshotKey(1, 1, RANKS, 0)
        assert not await owner.replicator.fetch(FetchSnapshots([(key, [buddy.address])]))
        assert owner.warnings()[-1].endswith("cannot be fetched: it takes too long")

    asyncio.run(main())
