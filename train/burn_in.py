"""Works a node's devices, or the link between two nodes, and checks every answer.

torchrun … -m outlast.train.burn_in node --device cuda --seconds 60 --folder DIR
python -m outlast.train.burn_in pair --rank 0 --address HOST --port N --timeout 30 --gpus 8
"""

import argparse
import ipaddress
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import NoReturn

import msgspec
import torch
import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store, TCPStore

from ..run.runtime.burn_in import CANNOT_TEST, BurnInResult, PairRate
from ..run.runtime.environment import allow_pinned_memory
from .known_answer import factors, is_the_answer

# A test does one round, and returns the work done per second and whether the answer was right.
type Test = Callable[[], tuple[float, bool]]

_COLLECTIVE_TIMEOUT = timedelta(seconds=120)
# A pair's rate is the best of so many rounds or so many seconds, whichever takes longer.
_PAIR_ROUNDS = 3
_PAIR_SECONDS = 0.5


def matmul_test(device: torch.device) -> Test:
    """Makes a test that multiplies large matrices whose product is known."""
    tiles, pairs, repeats = (64, 32, 8) if device.type == "cuda" else (2, 1, 1)
    left, right = factors(device, tiles, pairs)
    flops = 2 * left.numel() * right.shape[1] * repeats

    def test() -> tuple[float, bool]:
        seconds, products = _timed(device, lambda: [left @ right for _ in range(repeats)])
        return flops / seconds, all(map(is_the_answer, products))

    return test


def memory_test(device: torch.device) -> Test:
    """Makes a test that copies through half of the free memory, flipping every bit each round."""
    size = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 2**25
    words = min(size // 8, 2**27)
    pattern = torch.arange(words, device=device).mul_(0x1E3779B97F4A7C15)
    source = pattern.repeat(size // 8 // words, 1)
    copy = torch.empty_like(source)

    def test() -> tuple[float, bool]:
        pattern.bitwise_not_()
        source.bitwise_not_()
        seconds, _ = _timed(device, lambda: copy.copy_(source))
        return 2 * copy.nbytes / seconds, all(torch.equal(row, pattern) for row in copy)

    return test


def all_reduce_test(device: torch.device) -> Test:
    """Makes a test that sums a known pattern over all ranks."""
    ranks = dist.get_world_size()
    pattern = (torch.arange(2**26 if device.type == "cuda" else 2**18, device=device) % 251).float()

    def test() -> tuple[float, bool]:
        values = pattern * (dist.get_rank() + 1)
        # The ranks meet first, so that waiting for a slower one does not count as a slow link.
        dist.all_reduce(torch.zeros(1, device=device))
        seconds, _ = _timed(device, lambda: dist.all_reduce(values))
        return values.nbytes / seconds, torch.equal(values, pattern * (ranks * (ranks + 1) // 2))

    return test


def burn(device: torch.device, seconds: float) -> BurnInResult:
    """Repeats all the tests for about `seconds`. Every rank must call it."""
    tests = {
        "matmul": matmul_test(device),
        "memory": memory_test(device),
        "all_reduce": all_reduce_test(device),
    }
    rounds: list[dict[str, tuple[float, bool]]] = []
    end = time.monotonic() + seconds
    over = torch.zeros(1, device=device)
    while not over.item():
        rounds.append({name: test() for name, test in tests.items()})
        # The ranks must leave in the same round.
        dist.all_reduce(over.fill_(time.monotonic() >= end))
    wrong = tuple(name for name in tests if not all(done[name][1] for done in rounds))
    matmul, memory, all_reduce = (median(done[name][0] for done in rounds) for name in tests)
    return BurnInResult(dist.get_rank(), len(rounds), wrong, matmul, memory, all_reduce)


def work_node(kind: str, seconds: float, folder: Path) -> None:
    """Tests this rank's device, with the node's other ranks, and writes the result to `folder`."""
    rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if kind == "cuda" and torch.version.cuda is None:
        (folder / "refused").write_text("this torch was built without CUDA")
        return
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    _join(FileStore(str(folder / "store"), ranks), rank, ranks, device, _COLLECTIVE_TIMEOUT)
    (folder / f"{rank}.json").write_bytes(msgspec.json.encode(burn(device, seconds)))
    dist.destroy_process_group()


def work_pair(rank: int, address: str, port: int, seconds: float, gpus: int) -> None:
    """Tests the link to another node. Rank 0 listens at the address.

    Each GPU in turn is paired with the same one of the other node, so that every rail is tried.
    """
    if gpus and torch.version.cuda is None:
        _cannot_test("this torch was built without CUDA")
    try:
        family, *_, endpoint = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server(endpoint, family=family).detach() if rank == 0 else None
    except OSError as error:
        _cannot_test(f"cannot use {address}:{port}: {error}")
    if ipaddress.ip_address(endpoint[0]).is_loopback:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    allow_pinned_memory()
    # SIGALRM's default action ends the process even inside a call that ignores its timeout.
    signal.setitimer(signal.ITIMER_REAL, seconds)
    timeout = timedelta(seconds=seconds)
    store = TCPStore(str(endpoint[0]), port, 2, rank == 0, timeout, master_listen_fd=listener)
    best_rates = []
    for device in [torch.device("cuda", gpu) for gpu in range(gpus)] or [torch.device("cpu")]:
        print(f"testing {device}", flush=True)
        signal.setitimer(signal.ITIMER_REAL, seconds)  # each starts CUDA and NCCL anew
        _join(PrefixStore(str(device), store), rank, 2, device, timeout)
        rates, right = zip(*_repeat(all_reduce_test(device), device), strict=True)
        dist.destroy_process_group()
        if not all(right):
            sys.exit(f"{device}: the all-reduce gave a wrong sum")
        print(f"{device}: {max(rates) / 1e9:.3g} GB/s", flush=True)
        best_rates.append(max(rates))
    print(msgspec.json.encode(PairRate(min(best_rates))).decode(), flush=True)


def _repeat(test: Test, device: torch.device) -> list[tuple[float, bool]]:
    """Repeats a pair's test until both ranks have timed it for long enough."""
    rounds = [test() for _ in range(_PAIR_ROUNDS - 1)]
    end = time.monotonic() + _PAIR_SECONDS
    over = torch.zeros(1, device=device)
    while not over.item():
        rounds.append(test())
        dist.all_reduce(over.fill_(time.monotonic() >= end))
    return rounds


def _join(store: Store, rank: int, ranks: int, device: torch.device, timeout: timedelta) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)


def _timed[T](device: torch.device, work: Callable[[], T]) -> tuple[float, T]:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    result = work()
    return now() - start, result


def _cannot_test(why: str) -> NoReturn:
    print(why, file=sys.stderr)
    sys.exit(CANNOT_TEST)


def main() -> None:
    parser = argparse.ArgumentParser(prog="outlast.train.burn_in")
    modes = parser.add_subparsers(dest="mode", required=True)
    node, pair = modes.add_parser("node"), modes.add_parser("pair")
    node.add_argument("--device", choices=["cuda", "cpu"], required=True)
    node.add_argument("--seconds", type=float, required=True)
    node.add_argument("--folder", type=Path, required=True)
    pair.add_argument("--rank", type=int, choices=[0, 1], required=True)
    pair.add_argument("--address", required=True)
    pair.add_argument("--port", type=int, required=True)
    pair.add_argument("--timeout", type=float, required=True)
    pair.add_argument("--gpus", type=int, default=0)
    given = parser.parse_args()
    if given.mode == "node":
        work_node(given.device, given.seconds, given.folder)
    else:
        work_pair(given.rank, given.address, given.port, given.timeout, given.gpus)


if __name__ == "__main__":
    main()
