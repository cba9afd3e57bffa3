import socket

import pytest

from outlast.train.network import bytes_through_sockets, judge_network


def test_bytes_sent_through_a_socket_are_counted():
    before = bytes_through_sockets()
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]
        with sender, receiver:
            for _ in range(1000):
                sender.sendall(bytes(10_000))
                receiver.recv(10_000, socket.MSG_WAITALL)
    assert bytes_through_sockets() - before >= 10_000_000


@pytest.mark.parametrize(
    ("device", "nodes", "on_sockets", "warned"),
    [("cuda", 2, True, True), ("cuda", 2, False, False), ("cpu", 2, True, False)],
)
def test_only_nccl_on_sockets_is_warned_of(device, nodes, on_sockets, warned):
    speed, *warnings = judge_network(device, nodes, 16, 3e9, on_sockets)
    assert "3 GB/s" in speed.text
    assert [each.level for each in warnings] == ["warning"] * warned
