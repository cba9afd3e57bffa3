"""Tries the emulated GPU itself, with two ranks. Rank 0 prints each check that holds."""

import ctypes
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from emulated_gpu import calls

peer = os.fork()
rank = int(peer == 0)
torch.cuda.set_device(rank)
dist.init_process_group("nccl", store=dist.FileStore(sys.argv[1], 2), rank=rank, world_size=2)


def on_gpu(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def stop(stream):
    """Gives what lets it go on."""
    gate = ctypes.c_uint32()
    wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
    assert wait(ctypes.c_void_p(stream.cuda_stream), ctypes.byref(gate), 1, 0) == 0
    return lambda: setattr(gate, "value", 1)


def stays_unreached(event):
    return not any(time.sleep(0.01) or event.query() for _ in range(20))


def collectives_move_real_data():
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for operation, expected in [(dist.ReduceOp.SUM, [3, 11]), (dist.ReduceOp.MAX, [2, 6])]:
            dist.all_reduce(values := on_gpu(1 + rank, 6 - rank, dtype=dtype), operation)
            assert values.tolist() == expected
    dist.all_gather_into_tensor(both := on_gpu(0, 0), on_gpu(10 + rank))
    assert both.tolist() == [10, 11]
    dist.reduce_scatter_tensor(share := on_gpu(0), on_gpu(1 + rank, 10))
    assert share.item() == [3, 20][rank]
    dist.broadcast(values := on_gpu(rank), src=1)
    assert values.item() == 1


def large_transfers_cross_in_one_group():
    mine, theirs = torch.full((2, 1 << 20), float(rank), device="cuda")
    both_ways = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
    for work in dist.batch_isend_irecv(both_ways):
        work.wait()
    assert theirs.unique().tolist() == [1 - rank]


def the_host_runs_ahead_and_only_events_order_streams():
    values, side, other = on_gpu(1), torch.cuda.Stream(), torch.cuda.Stream()
    go_on = stop(side)
    with torch.cuda.stream(side):
        values.add_(1)
    written = side.record_event()
    other.wait_event(written)
    with torch.cuda.stream(other):
        ordered = values.clone()
    assert values.clone().item() == 1
    assert stays_unreached(written)
    go_on()
    other.synchronize()
    assert ordered.item() == 2


def kernels_that_only_a_gpu_has_give_the_cpus_gradients():
    def gradients(device):
        generator = torch.Generator().manual_seed(0)
        drawn = (torch.randn(size, generator=generator) for size in [(1, 2, 8, 16), 16])
        inputs, weight = (each.to(device).requires_grad_() for each in drawn)
        normed = torch.rms_norm(inputs, [16], weight)
        mixed = torch.nn.functional.scaled_dot_product_attention(normed, inputs, normed)
        return [each.cpu() for each in torch.autograd.grad(mixed.square().sum(), (inputs, weight))]

    torch.testing.assert_close(gradients("cuda"), gradients("cpu"), rtol=1e-4, atol=1e-4)


def calls_are_recorded():
    values = on_gpu(1)
    with calls.recording() as seen:
        dist.all_reduce(values, group=dist.new_group([0, 1]))
        values.neg().item()
    found = {(call.kind, call.size) for call in seen}
    assert {("communicator", 2), ("collective", 4), ("launch", 0), ("wait", 0)} <= found


def memory_runs_out():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(81 << 30, dtype=torch.uint8, device="cuda")


def a_lost_peer_blocks_the_stream_until_an_abort():
    dist.barrier()
    if rank == 1:
        os._exit(0)
    assert os.waitpid(peer, 0)[1] == 0
    dist.all_reduce(on_gpu(1))
    after = torch.cuda.current_stream().record_event()
    assert stays_unreached(after)
    dist.group.WORLD.abort()
    after.synchronize()


def a_kernel_that_cannot_be_computed_is_an_error():
    one = ctypes.c_char_p(b"somebodys_kernel")  # the stand-in's handle of a kernel is its name
    assert ctypes.CDLL("libcuda.so.1").cuLaunchKernel(one, *[1] * 6, 0, None, None, None) != 0
    with pytest.raises(RuntimeError, match="launch failure"):
        torch.cuda.synchronize()


for check in (
    collectives_move_real_data,
    large_transfers_cross_in_one_group,
    the_host_runs_ahead_and_only_events_order_streams,
    kernels_that_only_a_gpu_has_give_the_cpus_gradients,
    calls_are_recorded,
    memory_runs_out,
    a_lost_peer_blocks_the_stream_until_an_abort,
    a_kernel_that_cannot_be_computed_is_an_error,
):
    check()
    if rank == 0:
        print(check.__name__, flush=True)
os._exit(0)
