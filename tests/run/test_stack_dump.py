"""Reading a process's stacks, and showing those of many ranks."""

import random
import threading

import msgspec

from outlast.run.link.stacks import MAIN_THREAD, MAX_FRAMES, Frame, ThreadStack, read_own_stacks
from outlast.run.stack_dump import StackDump, Unanswered, group_stacks


def test_a_deep_thread_with_a_name_that_json_cannot_hold_is_read():
    arrived, leave = threading.Event(), threading.Event()

    def descend(depth):
        return descend(depth - 1) if depth else (arrived.set(), leave.wait())

    threading.Thread(target=descend, args=(500,), name="odd-17\udc80").start()
    arrived.wait()
    stacks = msgspec.json.decode(msgspec.json.encode(read_own_stacks()), type=list[ThreadStack])
    leave.set()
    (found,) = [stack for stack in stacks if stack.thread.startswith("odd-N")]
    assert (len(found.frames), found.frames[-1].function) == (MAX_FRAMES, "descend")


def test_1024_ranks_fit_a_screen_that_shows_the_odd_one_out():
    dice = random.Random(0)

    def stack(thread, function, line):
        return ThreadStack(thread, (Frame("/lib/torch/module.py", line, function),) * 40)

    found = [(stack(MAIN_THREAD, "odd_one_out", 1), [517])]
    for rank in set(range(1024)) - {517, 3}:
        found += [(stack(MAIN_THREAD, "forward", dice.randrange(50)), [rank])]
        found += [(stack(f"helper{n}", "wait", dice.randrange(3)), [rank]) for n in "abcdefgh"]
    nodes = {f"gpu{node}": list(range(8 * node, 8 * node + 8)) for node in range(128)}
    dump = StackDump(1, 7, nodes, group_stacks(found), [Unanswered("it has ended", [3])])
    screen = dump.summary()
    assert len(screen.splitlines()) <= 48 and max(map(len, screen.splitlines())) <= 100
    assert "rank 517 on gpu64:\n  torch/module.py:1 in odd_one_out" in screen
    assert "rank 3 on gpu0" in screen
    assert dump.full_text().count(f"{MAIN_THREAD} of") == 51
