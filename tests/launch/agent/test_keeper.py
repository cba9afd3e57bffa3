"""Agents' snapshot memory and transfers, over real sockets and with no ranks."""

import asyncio
import gc
import random
from pathlib import Path

import pytest

from outlast.launch.agent.snapshots import SnapshotReplicator
from outlast.launch.policy.snapshots import complete_sets
from outlast.launch.protocol import AgentWarning, FetchSnapshots, SnapshotKey
from outlast.run.checkpoint.folder import CheckpointFolder
from outlast.run.link import messages as rank
from support.snapshots import snapshot_bytes

RANKS = 4


class Node:
    def __init__(self, number, checkpoints):
        self.number, self.said, self.copied = number, [], asyncio.Event()
        self.keeper = SnapshotReplicator(
            checkpoints, b"secret", self.said.append, self._hear, pytest.fail
        )

    def _hear(self, _, message):
        if isinstance(message, rank.Copied):
            self.copied.set()

    async def stage(self, step, slot):
        content = snapshot_bytes(step, self.number, RANKS)
        self.copied.clear()
        self.keeper.staging(self.number, slot)
        (await self.keeper.buffers.provide(self.number, 3, len(content)))[slot].memory[:] = content
        self.keeper.staged(
            SnapshotKey(step, 1, RANKS, self.number), rank.Staged(slot, step, True, False, 0)
        )

    def warnings(self):
        return [message.text for message in self.said if isinstance(message, AgentWarning)]


async def ring(folder):
    nodes = [Node(number, CheckpointFolder(folder)) for number in range(RANKS)]
    for node in nodes:
        node.address = await node.keeper.transport.listen("127.0.0.1")
    for node in nodes:
        node.keeper.buddy = nodes[(node.number + 1) % RANKS].address
        node.keeper.begin(None, [node.number])
        await node.keeper.lend(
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
                node.keeper.buddy_delay = dice.choice([0, 0, 0.01])
            saving = asyncio.create_task(snapshot_all(nodes, step))
            while not saving.done():
                for lost in nodes:
                    held = {n.number: n.keeper.buffers.held() for n in nodes if n is not lost}
                    assert complete_sets(held)[0].step >= step - 1
                instants += 1
                await asyncio.sleep(0)
        assert instants > 100
        assert all(len(node.keeper.buffers.held()) == 4 for node in nodes)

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
        damage(owner.keeper.buffers.find(key))
        assert await owner.keeper.fetch(fetch)
        assert owner.keeper.buffers.find(key).memory == snapshot_bytes(1, 0, RANKS)

        damage(owner.keeper.buffers.find(key))
        damage(buddy.keeper.buffers.find(key))
        assert not await owner.keeper.fetch(fetch)
        assert "damaged or gone" in owner.warnings()[-1]

    asyncio.run(main())


def test_orphaned_agents_flush_a_whole_step_even_with_one_of_them_gone(tmp_path):
    async def main():
        nodes = await ring(tmp_path)
        await snapshot_all(nodes, 1)
        await nodes[1].stage(2, 0)  # the supervisor's death caught one rank a step ahead
        for node in nodes[1:]:
            await node.keeper.settle()
            await node.keeper.flush_unasked([node.number])

    asyncio.run(main())
    CheckpointFolder(tmp_path).commit(1, 1)
    assert len(CheckpointFolder(tmp_path).open(1).verify()) == RANKS


def test_memory_of_another_size_is_freed_at_once_after_transfers_were_cut_short(tmp_path):
    def slots():
        links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
        return {link.stat().st_ino for link in links if "outlast-snapshot" in str(link.readlink())}

    async def main(turns):
        nodes = await ring(tmp_path)
        await snapshot_all(nodes, 1)
        for node in nodes:
            await node.stage(2, 0)
        for _ in range(turns):
            await asyncio.sleep(0)
        for node in nodes:
            await node.keeper.settle()
        before = slots()
        for node in nodes:
            node.keeper.begin(None, [node.number])
            await node.keeper.lend(node.number, rank.NeedSlots(3, 4096))
        return before & slots()

    gc.collect()
    gc.disable()  # an agent may go for days without a full collection
    try:
        others = slots()
        for turns in range(0, 40, 3):
            assert asyncio.run(main(turns)) - others == set()
            gc.collect()
    finally:
        gc.enable()
