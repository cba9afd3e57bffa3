import socket
from dataclasses import replace

import pytest
import torch

from outlast.train.failures import KnownFailure
from outlast.train.setup import network as module
from outlast.train.setup.network import (
    Network,
    bytes_through_sockets,
    judge_network,
    measure_network,
)


def test_bytes_sent_through_a_socket_are_counted():
    before = bytes_through_sockets()
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]
        with sender, receiver:
            for _ in range(1000):
                sender.sendall(bytes(10_000))
                receiver.recv(10_000, socket.MSG_WAITALL)
    assert bytes_through_sockets() - before >= 10_000_000


FALLEN_BACK = Network(ranks=16, bus_rate=3e9, on_sockets=True, has_rdma=True)


@pytest.mark.parametrize(
    ("network", "device", "allowed", "warning"),
    [
        (replace(FALLEN_BACK, on_sockets=False), "cuda", False, None),
        (FALLEN_BACK, "cpu", False, None),
        (FALLEN_BACK, "cuda", True, "cluster.allow_sockets is set"),
        (replace(FALLEN_BACK, has_rdma=False), "cuda", False, "no node shows an RDMA adapter"),
    ],
)
def test_a_run_goes_on_where_sockets_are_no_fall_back_or_are_allowed(
    network, device, allowed, warning
):
    speed, *warnings = judge_network(network, device, allowed, is_new_run=True)
    assert "3 GB/s" in speed.text
    assert [warning in each.text for each in warnings] == [True] * bool(warning)


def refusal(is_new_run):
    with pytest.raises(KnownFailure) as raised:
        judge_network(FALLEN_BACK, "cuda", False, is_new_run)
    return raised.value.message


def test_a_fall_back_ends_a_new_run_and_is_a_fault_of_the_network_later():
    new, later = refusal(is_new_run=True), refusal(is_new_run=False)
    assert (new.cause, new.final) == ("user_error", True)
    assert (later.cause, later.final) == ("interconnect", False)
    assert "aws-ofi-nccl" in new.text and "cluster.allow_sockets=true" in new.text


@pytest.mark.parametrize(("name", "value"), [("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "Socket")])
def test_a_variable_that_turns_rdma_off_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert f"Unset {name}={value}" in refusal(is_new_run=True).text


@pytest.mark.parametrize("adapters", [[], ["mlx5_0"]])
@pytest.mark.parametrize("by_all_reduce", [0, 1 << 20])
@pytest.mark.parametrize("by_others", [0, 1 << 30])
def test_what_a_node_sends_anyway_is_not_taken_for_the_all_reduce(
    monkeypatch, tmp_path, adapters, by_all_reduce, by_others
):
    sent = []
    for name in adapters:
        (tmp_path / name).mkdir()
    monkeypatch.setattr(module, "_ADAPTER_CLASSES", [tmp_path, tmp_path / "missing"])
    monkeypatch.setattr(module, "bytes_through_sockets", lambda: sum(sent))
    monkeypatch.setattr(module.dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(
        module.dist, "all_reduce", lambda *_: sent.append(by_all_reduce + by_others)
    )
    monkeypatch.setattr(module.time, "sleep", lambda seconds: sent.append(by_others))
    network = measure_network(torch.device("cpu"))
    assert (network.on_sockets, network.has_rdma) == (bool(by_all_reduce), bool(adapters))
